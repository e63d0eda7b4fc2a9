#!/bin/bash
# Kinds of volume, and disks that fill up or fail.
source "${0%/*}/lib/harness.sh"

volume_with_4096_byte_blocks_verifies() {
  add_rdma_device
  mount_store
  serve iser "$work/store/disk.img" --size 32MiB --block-size 4096
  attach iser
  [[ $(blockdev --getss "$disk") == 4096 ]] || fail "the host sees other blocks"
  verify_sizes 4096
  carry_ext4
  detach
  stop_target
}

block_device_volume_verifies() {
  serve iscsi /dev/ram1
  expect_status '.volumes[0] | .kind == "device" and .direct'
  attach tcp
  [[ $(blockdev --getsize64 "$disk") == "$(blockdev --getsize64 /dev/ram1)" ]] || fail "the sizes differ"
  [[ $(cat "/sys/block/${disk##*/}/queue/discard_max_bytes") == 0 ]] || fail "a disk that cannot zero offers discard"
  verify_sizes
  write_pattern 4
  detach
  stop_target
  holds_pattern /dev/ram1 4
}

# add_debug_disk [scsi_debug's parameters]: sets $device.
add_debug_disk() {
  modprobe scsi_debug dev_size_mb=16 "$@"
  wait_for "the disk" compgen -G '/sys/bus/pseudo/drivers/scsi_debug/adapter*/host*/target*/*/block/*'
  device=/dev/$(basename /sys/bus/pseudo/drivers/scsi_debug/adapter*/host*/target*/*/block/*)
  wait_for "its node" test -b "$device"
}

# As a zvol has them.
large_physical_blocks_are_only_the_preferred_granularity() {
  local device
  add_debug_disk physblk_exp=8
  [[ $(blockdev --getpbsz "$device") == 131072 ]] || fail "the device has other physical blocks"
  serve iscsi "$device" --listen "nvme+tcp://$address"
  attach tcp
  [[ $(blockdev --getpbsz "$disk") == 4096 ]] || fail "the host sees physical blocks of $(blockdev --getpbsz "$disk")"
  [[ $(blockdev --getiomin "$disk") == 131072 ]] || fail "the host prefers $(blockdev --getiomin "$disk") bytes"
  detach
  attach nvme-tcp
  (($(blockdev --getpbsz "$disk") <= 4096)) || fail "the NVMe host sees physical blocks of $(blockdev --getpbsz "$disk")"
  [[ $(blockdev --getiomin "$disk") == 131072 ]] || fail "the NVMe host prefers $(blockdev --getiomin "$disk") bytes"
  detach
  stop_target
  modprobe -r scsi_debug
}

# expect_attribute DEVICE NAME VALUE
expect_attribute() {
  local found
  found=$(<"/sys/class/block/${1##*/}/$2")
  [[ $found == "$3" ]] || fail "$1 has a $2 of $found instead of $3"
}

# discard_twice_the_largest COMMAND...: of sectors 256 to 7935. That is whole units in one command, since scsi_debug
# zeroes nothing less, and blkdiscard would cut the range inside a unit.
discard_twice_the_largest() {
  write_pattern 4
  "$@"
  dd if=/dev/zero of="$work/pattern" bs=64k seek=2 count=60 conv=notrunc status=none
  holds_pattern "$disk" 4
}

# The disk frees units of 384 sectors, so the first whole one of a partition at 1 MiB starts at its sector 256.
hosts_are_told_a_partitions_own_discard_limits() {
  local device preferred
  add_debug_disk lbpu=1 lbpws=1 unmap_granularity=384 unmap_max_blocks=3840
  addpart "$device" 1 2048 16384
  wait_for "the partition" test -b "${device}1"
  expect_attribute "${device}1" discard_alignment $((256 * 512))
  serve iscsi "${device}1" --listen "nvme+tcp://$address"

  attach tcp
  expect_attribute "$disk" queue/discard_granularity $((384 * 512))
  expect_attribute "$disk" queue/discard_max_bytes $((3840 * 512))
  # For a whole disk, many kernels show another alignment under that name.
  addpart "$disk" 1 384 384
  expect_attribute "${disk}1" discard_alignment $((256 * 512))
  delpart "$disk" 1
  printf '\0\x16\0\x10\0\0\0\0\0\0\0\0\0\0\x01\0\0\0\x1e\0\0\0\0\0' >"$work/unmap"
  discard_twice_the_largest sg_raw -s 24 -i "$work/unmap" "$disk" 42 00 00 00 00 00 00 00 18 00
  detach

  attach nvme-tcp
  # Linux 6.12 does not put these in sysfs.
  preferred=$(nvme id-ns "$disk" --output-format json | jq -c '[.npdg, .npda]')
  [[ $preferred == '[383,127]' ]] || fail "the NVMe host is told $preferred as NPDG and NPDA"
  discard_twice_the_largest nvme dsm "$disk" --ad --slbs=256 --blocks=7680
  detach
  stop_target
  modprobe -r scsi_debug
}

# The guest's RAM disks have no WWID.
another_device_at_a_known_node_is_served_only_on_the_operators_word() {
  printf 'volumes.v.file = "%s"\ntargets.t.luns.0 = "v"\n' "$work/node" >"$work/config.toml"
  cp -a /dev/ram1 "$work/node"
  head -c 4096 /dev/urandom >/dev/ram1
  for _ in first again; do
    start_target --config "$work/config.toml"
    assert_status '.volumes[0].state == "online"'
    stop_target
  done
  cp -a --remove-destination /dev/ram0 "$work/node"
  start_target --config "$work/config.toml"
  assert_status '.volumes[0] | .state == "offline" and (.reason | test("may be another disk"))'
  ask volume reopen v --force
  expect_status '.volumes[0].state == "online"'
  stop_target
}

nvme_interrupts() { awk '/nvme[0-9]+q[1-9]/ {sum += $2 + $3} END {print sum + 0}' /proc/interrupts; }

# count_interrupts: sets $interrupts to those of 400 writes to $disk and as many reads.
count_interrupts() {
  interrupts=$(nvme_interrupts)
  run_fio --name=small --bs=4k --size=1600k
  interrupts=$(($(nvme_interrupts) - interrupts))
}

# plug_nvme_disk POLL_QUEUES
plug_nvme_disk() {
  modprobe nvme poll_queues="$1"
  wait_for "the NVMe disk" test -b /dev/nvme0n1
}

# serve_nvme_disk POLL_QUEUES: sets $interrupts.
serve_nvme_disk() {
  plug_nvme_disk "$1"
  serve iscsi /dev/nvme0n1
  attach tcp
  count_interrupts
  assert_status ".volumes[0].polled == ($1 > 0)"
  write_pattern 4
  detach
  stop_target
  holds_pattern /dev/nvme0n1 4
  modprobe -r nvme
}

disk_is_polled_where_it_can_be_and_interrupts_elsewhere() {
  serve_nvme_disk 1
  ((interrupts < 10)) || fail "a polled disk raised $interrupts interrupts"
  serve_nvme_disk 0
  ((interrupts >= 10)) || fail "a disk without polled queues raised only $interrupts interrupts"
}

# start_with_volume KEYS: the volume v, as LUN 0 of the target t.
start_with_volume() {
  cat >"$work/config.toml" <<TOML
listen = ["iscsi://$address"]
[volumes.v]
$1
[targets.t]
luns = { 0 = "v" }
allow = "any"
TOML
  start_target --config "$work/config.toml"
}

# Ends the scenario.
expect_polling() {
  count_interrupts
  ((interrupts < 10)) || fail "a polled disk raised $interrupts interrupts"
  assert_status '.volumes[] | select(.kind == "device") | .polled and .writes >= 400'
  detach
  stop_target
  modprobe -r nvme
}

count_rings() { find "/proc/$target_pid/fd" -lname '*io_uring*' | wc -l; }

disk_that_is_added_live_is_polled_and_leaves_its_ring_to_the_next() {
  local rings
  plug_nvme_disk 1
  start_with_volume 'ram = "8MiB"'
  rings=$(count_rings)
  ask volume add first --file /dev/nvme0n1
  ask volume remove first --force
  expect_status '.volumes | length == 1'
  ask volume add second --file /dev/nvme0n1 --target t --lun 1 --force
  (($(count_rings) == rings + 1)) || fail "$rings rings have become $(count_rings)"
  discover -I default
  iscsiadm -m node -l
  logged_in tcp 2
  disk=$(disk_of "$(session_at "$address")" 1)
  expect_polling
}

disk_that_comes_after_the_start_is_polled() {
  start_with_volume 'file = "/dev/nvme0n1"'
  assert_status '.volumes[0] | .state == "offline" and (.polled | not)'
  plug_nvme_disk 1
  expect_status '.volumes[0].state == "online"'
  attach tcp
  expect_polling
}

mounted_device_is_refused() {
  mount_store
  expect_refusal '/dev/ram0.*mounted' /dev/ram0
}

discarded_blocks_read_as_zeroes() {
  local volume loop
  mount_store
  modprobe loop
  truncate -s 32M "$work/loop.img"
  loop=$(losetup --find --show "$work/loop.img")
  for volume in --ram=32MiB "$work/store/disk.img --size=32MiB" "$loop"; do
    # shellcheck disable=SC2086 # a list of arguments
    serve iscsi $volume
    attach tcp
    write_pattern 6
    blkdiscard --force --offset 1MiB --length 2MiB "$disk"
    blkdiscard --force --zeroout --offset 4MiB --length 1MiB "$disk"
    dd if=/dev/zero of="$work/pattern" bs=1M seek=1 count=2 conv=notrunc status=none
    dd if=/dev/zero of="$work/pattern" bs=1M seek=4 count=1 conv=notrunc status=none
    holds_pattern "$disk" 6
    detach
    stop_target
  done
  losetup --detach "$loop"
}

full_file_system_fails_only_that_write() {
  mount_store 16M
  serve iscsi "$work/store/disk.img" --size 32MiB
  attach tcp
  write_pattern 2
  if dd if=/dev/zero of="$work/store/filler" bs=64k oflag=direct status=none; then fail "the store never filled"; fi
  # WRITE(10) of 256 KiB at 16 MiB, which is a hole.
  expect_sense 'Data Protect' 'Space allocation failed write protect' \
    -s 256k -i "$work/pattern" "$disk" 2a 00 00 00 80 00 00 02 00 00
  holds_pattern "$disk" 2
  rm "$work/store/filler"
  sync -f "$work/store"
  write_pattern 6
  holds_pattern "$disk" 6
  detach
  stop_target
}

failing_disk_gives_medium_errors() {
  # The fifth MiB fails.
  dmsetup create failing <<TABLE
0 8192 linear /dev/ram1 0
8192 2048 error
10240 55296 linear /dev/ram1 10240
TABLE
  dmsetup mknodes
  serve iscsi /dev/mapper/failing
  attach tcp
  expect_sense 'Medium Error' 'Unrecovered read error' -r 4k "$disk" 28 00 00 00 20 00 00 00 08 00
  expect_sense 'Medium Error' 'Write error' -s 4k -i /dev/zero "$disk" 2a 00 00 00 20 00 00 00 08 00
  write_pattern 4
  holds_pattern "$disk" 4
  detach
  stop_target
}

run_scenarios \
  disk_is_polled_where_it_can_be_and_interrupts_elsewhere \
  disk_that_is_added_live_is_polled_and_leaves_its_ring_to_the_next \
  disk_that_comes_after_the_start_is_polled \
  mounted_device_is_refused \
  another_device_at_a_known_node_is_served_only_on_the_operators_word \
  large_physical_blocks_are_only_the_preferred_granularity \
  hosts_are_told_a_partitions_own_discard_limits \
  full_file_system_fails_only_that_write \
  failing_disk_gives_medium_errors \
  discarded_blocks_read_as_zeroes \
  --full \
  volume_with_4096_byte_blocks_verifies \
  block_device_volume_verifies
