# shellcheck shell=bash
# Unpacks a distribution kernel for the guest, and builds its initrd. Source tools/lib/packages.sh first.

# Debian 12's 6.12, else the distribution's own: 6.12 on Debian 13, the generic kernel on Ubuntu.
default_kernel() {
  local package
  for package in linux-image-6.12-amd64 linux-image-amd64 linux-image-generic; do
    if [[ -n $(offered_version "$package") ]]; then
      echo "$package"
      return
    fi
  done
  die "found no kernel package; name one in GUEST_KERNEL"
}

# Prints the package and the versioned image and module packages behind it.
kernel_packages() {
  echo "$1"
  apt-cache depends --recurse --important "$1" |
    grep -E '^linux-(image|binary|modules|modules-extra)-[0-9]+\.[0-9]+\.[0-9]+' | grep -v unsigned
}

# Done once here, because decompressing is slow under emulation.
decompress_modules() {
  local wanted='.*/kernel/\(drivers/\(infiniband\|nvme\|scsi\|target\|virtio\|md\|block\)\|fs\|net\|lib\|crypto\)/.*'
  find "$1" -regex "$wanted" -name '*.ko.xz' -print0 | xargs -0r -P2 -n64 unxz
  find "$1" -regex "$wanted" -name '*.ko.zst' -print0 | xargs -0r -P2 -n64 unzstd -q --rm
}

build_initrd() {
  local dir=$1 version=$2 number=10 module modules
  mkdir -p "$dir/initrd"/{bin,mod,proc,host,rw,new}
  modules=$(modprobe -d "$dir/root" -S "$version" -a --show-depends virtio_pci 9pnet_virtio 9p overlay)
  while read -r module; do
    cp "$module" "$dir/initrd/mod/$((number++)).ko"
  done < <(awk '/^insmod/ && !seen[$2]++ {print $2}' <<<"$modules")
  cp "$(find "${cache:?}/busybox" -path '*bin/busybox' -type f)" "$dir/initrd/bin/"
  cat >"$dir/initrd/init" <<INIT
#!/bin/busybox sh
/bin/busybox mount -t proc proc /proc; /bin/busybox --install -s /bin
for m in /mod/*; do insmod \$m; done
mount -t 9p -o trans=virtio,version=9p2000.L,msize=512000,cache=loose,ro host /host
mount -t tmpfs rw /rw; mkdir /rw/up /rw/work
mount -t overlay -o lowerdir=/host,upperdir=/rw/up,workdir=/rw/work root /new
mkdir -p /new/guest-out /new/lib/modules
mount -t 9p -o trans=virtio,version=9p2000.L,msize=512000 out /new/guest-out
mount --bind "/host$(realpath "$dir/root/lib/modules")" /new/lib/modules
mount -t devtmpfs dev /new/dev
exec switch_root /new /bin/bash /guest-out/.boot
INIT
  chmod +x "$dir/initrd/init"
  (cd "$dir/initrd" && find . | cpio -o -H newc --quiet) >"$dir/initrd.img"
}

# need_kernel DIR [PACKAGE]
need_kernel() {
  local dir=$1 package=$2 stamp version packages
  # An edit to this file, or a cache that has moved, makes the initrd stale.
  stamp="$dir $(cksum <"${BASH_SOURCE[0]}")"
  [[ $(cat "$dir/.stamp" 2>/dev/null) != "$stamp" ]] || return 0
  refresh_lists
  [[ -n $package ]] || package=$(default_kernel)
  say "unpacking $package into $dir"
  mapfile -t packages < <(kernel_packages "$package" | sort -u)
  rm -rf "$dir"
  download_into "$dir/root" "${packages[@]}"
  [[ -d $dir/root/lib ]] || ln -s usr/lib "$dir/root/lib"
  version=$(ls "$dir/root/lib/modules")
  decompress_modules "$dir/root/lib/modules/$version"
  depmod -b "$dir/root" "$version"
  build_initrd "$dir" "$version"
  echo "Linux $version from $package" >"$dir/.package"
  echo "$stamp" >"$dir/.stamp"
}
