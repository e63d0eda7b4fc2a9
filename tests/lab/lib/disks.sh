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
  # A job's own file would be added to this one.
  [[ $* == *--filename=* ]] || set -- --filename="$disk" "$@"
  fio --allow_file_create=0 --direct=1 --ioengine=libaio --iodepth=16 --rw=randwrite \
    --verify=crc32c --verify_fatal=1 --verify_state_save=0 --randrepeat=0 "$@"
}

# Prints the sysfs folders of what sends the commands of $disk, which for an NVMe disk is its paths.
paths_of_disk() {
  local name=${disk##*/}
  if [[ $name =~ ^(nvme[0-9]+)(n[0-9]+)$ ]]; then
    printf '%s\n' "/sys/block/${BASH_REMATCH[1]}"c*"${BASH_REMATCH[2]}"
  else
    echo "/sys/block/$name"
  fi
}

allow_largest_requests() {
  local folder
  for folder in $(paths_of_disk) "/sys/block/${disk##*/}"; do
    cat "$folder/queue/max_hw_sectors_kb" >"$folder/queue/max_sectors_kb"
  done
}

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

# verify_file_volume SCHEME DRIVER [serve's arguments]
verify_file_volume() {
  local image=$work/store/disk.img
  mount_store
  serve "$1" "$image" --size 32MiB "${@:3}"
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

# Linux 6.1 counts an NVMe disk's writes only on its paths.
writes_done() {
  local folder counters=()
  for folder in $(paths_of_disk); do counters+=("$folder/stat"); done
  awk '{writes += $5} END {print writes}' "${counters[@]}"
}

has_written_since() { (($(writes_done) > $1 + 50)); }

# A load that starts quickly, for a guest that is about to lose power.
keep_writing() {
  while dd if=/dev/zero of="$disk" bs=16k count=1024 oflag=direct conv=nocreat status=none; do :; done &
  wait_for "writes to $disk" has_written_since "$(writes_done)"
}

# start_load [fio's arguments]: writes to $disk and verifies, until `stop_load`. Needs 16 MiB.
start_load() { start_loads --name=load "$@"; }

# The same, with jobs of the caller's.
start_loads() {
  # A write that a fault delays must not be overtaken by fio's next one to the same block.
  # With --time_based, fio would not check a block's sequence number, and so miss a lost write.
  run_fio --bs=32k --size=16m --verify_backlog=64 --serialize_overlap=1 --loops=1000000 \
    --trigger-file="$work/load.stop" --aux-path="$work" --output-format=json --output="$work/load.json" "$@" &
  load_pid=$!
  echo "$load_pid" >"$work/load.pid"
  expect_load_on "$disk"
}

load_has_written() {
  if has_ended "$load_pid"; then fail "fio ended early: $(head -n 20 "$work/load.json")"; fi
  has_written_since "$1"
}

# expect_load_on DISK: fio lives, and that disk completes its writes.
expect_load_on() {
  local disk
  disk=$(realpath "$1")
  wait_for "writes to $1" load_has_written "$(writes_done)"
}

end_load() {
  touch "$work/load.stop"
  wait_for "fio to stop" has_ended "$(<"$work/load.pid")"
  rm "$work/load.pid"
}

stop_load() {
  if has_ended "$load_pid"; then fail "fio ended early: $(head -n 20 "$work/load.json")"; fi
  end_load
  wait "$load_pid" || fail "fio ended with status $?"
  sed -n '/^{/,$p' "$work/load.json" >"$work/load.result"
  jq -e '.jobs[0] | .error == 0 and .read.total_ios > 0' "$work/load.result" >/dev/null || fail "fio verified nothing, or failed"
  note "$(jq -r '.jobs[0] | "fio wrote \(.write.total_ios) blocks and verified \(.read.total_ios)"' "$work/load.result")"
}

# survive_resets SCHEME DRIVER
survive_resets() {
  mount_store
  serve "$1" "$work/store/disk.img" --size 32MiB
  attach "$2"
  start_load
  for _ in 1 2 3 4; do
    sg_reset --no-esc --device "$disk"
    expect_load_on "$disk"
  done
  stop_load
  detach
  stop_target
}
