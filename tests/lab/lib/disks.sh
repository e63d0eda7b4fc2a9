# shellcheck shell=bash
# shellcheck disable=SC2119,SC2120,SC2154 # the other files set the variables and pass the optional arguments
# Backing stores, and checks on the attached $disk.

export DM_DISABLE_UDEV=1

# mount_store [SIZE]: a real ext4, since the guest's root is not one that takes O_DIRECT.
mount_store() {
  mke2fs -qF -t ext4 -b 4096 -m 0 /dev/ram0 "$@"
  mount /dev/ram0 "$work/store"
}

# fio would make a plain file where the device is missing, and verify that.
run_fio() {
  fio --allow_file_create=0 --filename="$disk" --direct=1 --ioengine=libaio --iodepth=16 --rw=randwrite \
    --verify=crc32c --verify_fatal=1 --verify_state_save=0 --randrepeat=0 "$@"
}

allow_largest_requests() { cat "/sys/block/${disk##*/}/queue/max_hw_sectors_kb" >"/sys/block/${disk##*/}/queue/max_sectors_kb"; }

# verify_sizes [SMALLEST]: the odd sizes straddle the usual segment and burst limits. Needs 32 MiB.
verify_sizes() {
  local block=${1:-512} size jobs=()
  for size in "$block" 4096 $((8192 + block)) $((131072 + block)) $((262144 - block)); do
    jobs+=(--name="$size-bytes" --bs="$size" --size=$((size * (size < 65536 ? 200 : 24))) --stonewall)
  done
  run_fio "${jobs[@]}" --name=1MiB --bs=1m --offset=20m --size=12m --stonewall \
    --name=mixed --bsrange="$block-1m" --offset=8m --size=12m --stonewall
}

read_direct() { dd if="$1" bs=1M iflag=direct status=none "${@:2}"; }

# write_pattern MIB: leaves the same bytes in $work/pattern.
write_pattern() {
  head -c "$1M" /dev/urandom >"$work/pattern"
  dd if="$work/pattern" of="$disk" bs=1M oflag=direct conv=nocreat,fsync status=none
}

# holds_pattern FILE MIB
holds_pattern() { read_direct "$1" count="$2" | cmp - "$work/pattern"; }

carry_ext4() {
  local file
  mkdir -p "$work/tree/sub"
  for file in 1 511 4097 70000 1048576 sub/3000000; do head -c "${file#*/}" /dev/urandom >"$work/tree/$file"; done
  mke2fs -qF -t ext4 "$disk"
  mount "$disk" "$work/mnt"
  cp -r "$work/tree" "$work/mnt/"
  umount "$work/mnt"
  blockdev --flushbufs "$disk"
  e2fsck -fn "$disk"
  mount -o ro "$disk" "$work/mnt"
  diff -r "$work/tree" "$work/mnt/tree"
  umount "$work/mnt"
}

# verify_ram_volume SCHEME DRIVER
verify_ram_volume() {
  serve "$1" --ram 32MiB
  attach "$2"
  verify_sizes
  carry_ext4
  detach
  stop_target
}

# verify_file_volume SCHEME DRIVER
verify_file_volume() {
  local image=$work/store/disk.img
  mount_store
  serve "$1" "$image" --size 32MiB
  expect_status '.volumes[0] | .kind == "file" and .direct'
  attach "$2"
  verify_sizes
  write_pattern 8
  holds_pattern "$image" 8
  carry_ext4
  read_direct "$disk" >"$work/seen"
  detach
  stop_target
  cmp "$work/seen" "$image"
  e2fsck -fn "$image"
}

writes_done() { awk '{print $5}' "/sys/block/${disk##*/}/stat"; }

has_written_since() { (($(writes_done) > $1 + 50)); }

# survive_resets SCHEME DRIVER
survive_resets() {
  local load
  mount_store
  serve "$1" "$work/store/disk.img" --size 32MiB
  attach "$2"
  run_fio --name=load --bsrange=4k-128k --size=16m --verify_backlog=64 --time_based --runtime=10 &
  load=$!
  wait_for "the load to start" has_written_since "$(writes_done)"
  if has_ended "$load"; then fail "the load ended before the first reset"; fi
  until has_ended "$load"; do
    sg_reset --no-esc --device "$disk"
    sleep 2
  done
  wait "$load"
  detach
  stop_target
}
