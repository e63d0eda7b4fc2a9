# shellcheck shell=bash
# Gets Debian packages: installs those that hold no service, and unpacks the others into a cache.

cache=${XDG_CACHE_HOME:-$HOME/.cache}/tiderace
PATH=$PATH:/usr/sbin:/sbin

say() { echo "tools: $*" >&2; }

die() {
  say "$@"
  exit 1
}

apt_as_root() {
  local sudo=()
  command -v apt-get >/dev/null || die "this needs Debian or Ubuntu; docs/testing.md lists what to install elsewhere"
  if ((EUID != 0)); then
    command -v sudo >/dev/null || die "cannot run 'apt-get $*': run this as root, or install sudo"
    sudo=(sudo)
  fi
  # Ubuntu's needrestart would restart services after an install.
  "${sudo[@]}" env DEBIAN_FRONTEND=noninteractive NEEDRESTART_SUSPEND=1 \
    apt-get -qq -o DPkg::Lock::Timeout=300 "$@" </dev/null >&2
}

# Once in a run, and only when something has to be downloaded.
refresh_lists() {
  [[ -z ${TIDERACE_LISTS_FRESH:-} ]] || return 0
  apt_as_root update || say "apt-get update failed; trying the package lists as they are"
  export TIDERACE_LISTS_FRESH=1
}

is_installed() { [[ $(dpkg-query -W -f '${db:Status-Status}\n' "$1" 2>/dev/null) =~ (^|$'\n')installed ]]; }

# Prints the newest version that can be downloaded, which may be older than an installed backport.
offered_version() { apt-cache madison "$1" | awk -F' *[|] *' '/Packages$/ && !seen++ {print $2}'; }

install_packages() {
  local package missing=()
  for package; do is_installed "$package" || missing+=("$package"); done
  ((${#missing[@]})) || return 0
  say "installing ${missing[*]}"
  refresh_lists
  apt_as_root install -y --no-install-recommends --no-remove "${missing[@]}"
}

# download_into ROOT PACKAGE[=VERSION]...
download_into() {
  local root=$1 deb
  shift
  mkdir -p "$root/.debs"
  (cd "$root/.debs" && apt-get download -qq -o APT::Sandbox::User="$(id -un)" "$@" >&2)
  for deb in "$root"/.debs/*.deb; do dpkg-deb -x "$deb" "$root"; done
  rm -r "$root/.debs"
}

# Makes $cache/bin/PROGRAM, which runs the unpacked program with the unpacked libraries.
wrap_program() {
  local root=$1 program=$2 path libraries
  path=$(find "$root" -path "*bin/$program" -type f -print -quit)
  [[ -n $path ]] || die "the packages in $root hold no $program"
  libraries=$(find "$root" -name 'lib*.so.*' -printf '%h\n' | sort -u | paste -sd:)
  {
    echo '#!/bin/sh'
    [[ -z $libraries ]] || printf 'export LD_LIBRARY_PATH=%q\n' "$libraries"
    [[ $program != targetctl ]] || printf 'export PYTHONPATH=%q\n' "$root/usr/lib/python3/dist-packages"
    [[ $program != qemu-* ]] || printf 'export QEMU_MODULE_DIR=%q\n' "$root"/usr/lib/*-linux-*/qemu
    printf 'exec %q "$@"\n' "$path"
  } >"$cache/bin/$program"
  chmod +x "$cache/bin/$program"
}

# unpack BUNDLE "PACKAGE..." "PROGRAM...": the packages, and the dependencies that this system lacks.
unpack() {
  local root=$cache/$1 stamp="$2: $3" package version program plan wanted=() closure=()
  [[ $(cat "$root/.stamp" 2>/dev/null) != "$stamp" ]] || return 0
  say "unpacking $2 into $root"
  refresh_lists
  for package in $2; do
    version=$(offered_version "$package")
    [[ -n $version ]] || die "this distribution offers no $package"
    wanted+=("$package=$version")
  done
  # Only a simulation: nothing on the system is changed.
  plan=$(apt-get install --simulate --reinstall --allow-downgrades --no-install-recommends "${wanted[@]}")
  mapfile -t closure < <(sed -En 's/^Inst ([^ ]+) (\[[^]]*\] )?\(([^ ]+) .*/\1=\3/p' <<<"$plan")
  rm -rf "$root"
  mkdir -p "$cache/bin"
  download_into "$root" "${closure[@]}"
  for program in $3; do wrap_program "$root" "$program"; done
  echo "$stamp" >"$root/.stamp"
}

# QEMU loads only modules of its own build, so an installed qemu-img may not take the iSCSI module on offer.
need_qemu_img() { unpack qemu-img "qemu-utils qemu-block-extra" "qemu-img qemu-io"; }

need_tgt() { unpack tgt tgt "tgtd tgtadm"; }

need_promtool() { unpack prometheus prometheus promtool; }

# Tiderace loads librbd from the system. Clusters that start together must not both fill the cache.
need_ceph() {
  local lock
  mkdir -p "$cache"
  exec {lock}>"$cache/ceph.lock"
  flock "$lock"
  install_packages iproute2 librados2 librbd1 python3
  unpack ceph "ceph-common ceph-mon ceph-osd" ""
  exec {lock}>&-
}

need_guest() {
  install_packages cpio ibverbs-providers iproute2 kmod xz-utils zstd
  unpack qemu-system "qemu-system-x86 qemu-system-common qemu-system-data seabios" qemu-system-x86_64
  unpack busybox busybox-static ""
}

# trixie_apt FOLDER ARGUMENT...: apt-get as on a Debian 13 that has no package, with all its state in that folder.
trixie_apt() {
  local state=$1
  mkdir -p "$state"/{lists,archives}/partial "$state/empty"
  : >"$state/status"
  echo 'deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] http://deb.debian.org/debian trixie main' >"$state/sources.list"
  # The system's proxy still applies, but not its hooks, pins or trust in unsigned packages.
  cat >"$state/apt.conf" <<CONF
#clear APT;
#clear DPkg;
APT { Architecture "$(dpkg --print-architecture)"; Sandbox::User "$(id -un)"; Install-Recommends "false"; };
Acquire { Languages "none"; AllowInsecureRepositories "false"; };
Dir::State { lists "$state/lists"; status "$state/status"; extended_states "$state/extended_states"; };
Dir::Cache "$state";
Dir::Cache { archives "$state/archives"; pkgcache ""; srcpkgcache ""; };
Dir::Etc { sourcelist "$state/sources.list"; sourceparts "$state/empty"; preferences "$state/none"; preferencesparts "$state/empty"; };
CONF
  apt-get -qq -c "$state/apt.conf" "${@:2}" </dev/null >&2
}

# wrap_foreign_program ROOT PATH_IN_USR NAME: makes $cache/bin/NAME. The root's C library works only with its own loader.
wrap_foreign_program() {
  local root=$1 loader
  loader=$(find "$root/usr/lib" -name 'ld-linux*.so.*' -type f -print -quit)
  [[ -n $loader && -x $root/usr/$2 ]] || die "the packages in $root hold no $2, or no loader"
  printf '#!/bin/sh\nexec %q --library-path %q %q "$@"\n' "$loader" "${loader%/*}" "$root/usr/$2" >"$cache/bin/$3"
  chmod +x "$cache/bin/$3"
}

# NVMe/TCP over TLS takes tlshd and a newer nvme-cli, which Debian 12 lacks.
need_tls_host() {
  local root=$cache/tls-host packages=(keyutils ktls-utils nvme-cli) deb
  [[ $(cat "$root/.stamp" 2>/dev/null) != "${packages[*]}" ]] || return 0
  install_packages debian-archive-keyring
  say "unpacking Debian 13's ${packages[*]} into $root"
  rm -rf "$root"
  mkdir -p "$cache/bin"
  trixie_apt "$root/.apt" update --error-on=any
  trixie_apt "$root/.apt" install -y --download-only "${packages[@]}"
  for deb in "$root"/.apt/archives/*.deb; do dpkg-deb -x "$deb" "$root"; done
  rm -r "$root/.apt"
  wrap_foreign_program "$root" bin/keyctl keyctl
  wrap_foreign_program "$root" sbin/tlshd tlshd
  wrap_foreign_program "$root" sbin/nvme nvme-13
  echo "${packages[*]}" >"$root/.stamp"
}

need_guest_programs() {
  install_packages jq libconfig-general-perl procps python3 xfsprogs
  need_tgt
  need_tls_host
  unpack tgt-admin-helpers sg3-utils "sg_inq sg_readcap"
  unpack mdadm mdadm mdadm
  unpack rtslib python3-rtslib-fb targetctl
  unpack guest-programs "dmsetup e2fsprogs fio multipath-tools nvme-cli open-iscsi sg3-utils" \
    "dmsetup e2fsck mke2fs fio iscsiadm iscsid multipath nvme $(echo sg_{compare_and_write,copy_results,get_lba_status,persist,raw,reset,rtpg,xcopy})"
}
