#!/bin/bash
# Another disk comes under a LUN or NSID that Linux is writing to.
source "${0%/*}/lib/harness.sh"

# serve_disk VOLUME: as LUN 0, on two ports of $scheme.
serve_disk() {
  cat >"$work/tiderace.toml" <<TOML
ports.a.listen = "$scheme://${addresses[0]}"
ports.b.listen = "$scheme://${addresses[1]}"
volumes.$1 = { file = "store/$1.img", size = "4MiB" }
[targets.t]
luns = { 0 = "$1" }
allow = "any"
TOML
  start_target --config "$work/tiderace.toml"
}

# add_disk VOLUME [OPTION...]
add_disk() { ask volume add "$1" --file "$work/store/$1.img" --size 4MiB --target t "${@:2}"; }

kill_target() {
  kill -KILL "$target_pid"
  wait_for "the target's end" has_ended "$target_pid"
}

uuid_of() { from_status ".volumes[] | select(.name == \"$1\").uuid"; }

# has_disk UUID: sets $disk, and $legs to the SCSI disks that lead there. True once it has $paths paths.
has_disk() {
  local found holders
  legs=()
  if [[ $scheme == nvme* ]]; then
    found=$(grep -lx "$1" /sys/block/nvme*n*/uuid | cut -d/ -f4) || return 1
    disk=/dev/$(grep -v c <<<"$found")
    [[ -b $disk && $(grep -c c <<<"$found") == "$paths" ]]
    return
  fi
  mapfile -t legs < <(grep -la "${1//-/}" /sys/block/sd*/device/vpd_pg80 | cut -d/ -f4)
  ((${#legs[@]} == paths)) || return 1
  disk=/dev/${legs[0]}
  if ((paths > 1)); then
    holders=("/sys/block/${legs[0]}"/holders/*)
    disk=/dev/${holders[0]##*/}
    [[ -e /sys/block/${legs[1]}/holders/${disk##*/} ]] || return 1
  fi
  [[ -b $disk ]]
}

# use_disk VOLUME: checks that its data goes to its file, and then keeps writing. Some pages are always dirty.
use_disk() {
  wait_for "the disk of $1" has_disk "$(uuid_of "$1")"
  write_pattern 1
  holds_pattern "$work/store/$1.img" 1
  perl -MIO::Handle -e 'open(my $disk, "+<", $ARGV[0]) or die;
    while (1) { sysseek($disk, 0, 0); syswrite($disk, "x" x 8192); $disk->sync; syswrite($disk, "y" x 8192); select(undef, undef, undef, 0.1) }' "$disk" &
  writer=$!
  wait_for "the writer" grep -qa yyyyyyyy "$work/store/$1.img"
}

is_blank() { cmp -n $((4 << 20)) "$work/store/$1.img" /dev/zero || fail "a write for another disk has reached $1"; }

scan() { echo '- - -' | tee /sys/class/scsi_host/*/scan; }

# old_disk_misses VOLUME: whatever a host does short of dropping its devices.
old_disk_misses() {
  local leg
  if [[ $scheme != nvme* ]]; then scan; fi
  for leg in "${legs[@]}"; do
    if dd if=/dev/urandom of="/dev/$leg" bs=4k count=1 oflag=direct conv=nocreat; then fail "$leg took a write"; fi
    # The close has udev look at it.
    scan
  done
  # Time for multipathd to check each path again.
  sleep 2
  is_blank "$1"
}

# As the manual has it. Linux does all but the first step by itself for NVMe.
rediscover() {
  local leg map
  if [[ $disk == /dev/dm-* ]]; then
    map=$(<"/sys/block/${disk##*/}/dm/name")
    multipathd disablequeueing map "$map"
  fi
  kill "$writer"
  wait_for "the writer's end" has_ended "$writer"
  for leg in "${legs[@]}"; do echo 1 >"/sys/block/$leg/device/delete"; done
  if [[ $scheme != nvme* ]]; then scan; fi
  expect_status 'all(.connections[]; .held == [])'
}

# has_been_held TIMES: since the target's start.
has_been_held() {
  if [[ $scheme == nvme* ]]; then
    expect_status "[.events[] | select(.kind == \"host_released\")] | length == $1 * $paths"
  else
    expect_status "[.connections[] | select(.held == [0])] | length >= $paths"
  fi
}

# After `serve_disk first`, and an attach.
replace_the_disk_in_four_ways() {
  use_disk first
  ask volume remove first --force
  add_disk second
  old_disk_misses second
  assert_status '.targets[0].luns | map(.lun) == [1]'

  add_disk third --lun 0
  old_disk_misses third
  has_been_held 1
  rediscover
  is_blank third
  use_disk third

  kill_target
  serve_disk fourth
  has_been_held 1
  old_disk_misses fourth
  rediscover
  is_blank fourth
  use_disk fourth

  sed s/fourth/fifth/g "$work/tiderace.toml" >"$work/next.toml"
  ask apply --force "$work/next.toml"
  old_disk_misses fifth
  has_been_held 2
  rediscover
  is_blank fifth
  use_disk fifth
  is_blank second
  kill "$writer"
  wait "$writer" || true
  stop_daemons
  forgive_drops
  detach
  stop_target
}

prepare() {
  scheme=$1
  paths=$2
  add_rdma_device 0
  add_rdma_device 1
  mount_store
  serve_disk first
}

no_write_reaches_the_next_disk_under_multipathd_over_iser() {
  prepare iser 2
  start_multipathd
  discover -I iser
  iscsiadm -m node -l
  replace_the_disk_in_four_ways
}

no_write_reaches_the_next_disk_under_native_multipath_over_nvme_rdma() {
  local each
  prepare nvme+rdma 2
  load_nvme
  for each in "${addresses[@]}"; do
    nvme connect -t rdma -a "$each" -n nqn.2026-12.local.tiderace:t --reconnect-delay=1 --nr-io-queues=1
  done
  replace_the_disk_in_four_ways
}

no_write_reaches_the_next_disk_over_srp() {
  prepare srp 1
  attach srp
  replace_the_disk_in_four_ways
}

# lose_ram_under_ext4 SCHEME DRIVER
lose_ram_under_ext4() {
  scheme=$1
  paths=1
  serve "$1" --ram 32MiB
  attach "$2"
  mke2fs -qF -t ext4 "$disk"
  mount "$disk" "$work/mnt"
  echo dirty >"$work/mnt/file"
  kill_target
  serve "$1" --ram 32MiB
  if sync "$work/mnt/file"; then fail "the file was written"; fi
  umount "$work/mnt"
  assert_status '.volumes[0].writes == 0'
  if [[ $1 != nvme* ]]; then
    echo 1 >"/sys/block/${disk##*/}/device/delete"
    scan
  fi
  wait_for "the new disk" has_disk "$(uuid_of disk0)"
  carry_ext4
  forgive_drops
  detach
  stop_target
}

ext4_writes_nothing_to_the_ram_of_the_next_start_over_iscsi() { lose_ram_under_ext4 iscsi tcp; }

ext4_writes_nothing_to_the_ram_of_the_next_start_over_nvme_tcp() {
  attach_options=--reconnect-delay=1 lose_ram_under_ext4 nvme+tcp nvme-tcp
}

hosts_log_in_while_the_state_folder_hangs() {
  mount_store
  mkdir "$work/store/state"
  ln -s store/state "$work/state"
  serve iscsi --ram 32MiB --listen "nvme+tcp://$address"
  wait_for "the first save" test -e "$work/state/numbers.json"
  fsfreeze --freeze "$work/store"
  trap 'fsfreeze --unfreeze "$work/store" || true' EXIT
  attach tcp
  connect_nvme tcp
  wait_for "both disks" find_disks 2
  fsfreeze --unfreeze "$work/store"
  wait_for "the hosts to be saved" grep -q 'iscsi .*nvme+tcp ' "$work/state/numbers.json"
  detach
  stop_target
}

run_scenarios \
  no_write_reaches_the_next_disk_under_native_multipath_over_nvme_rdma \
  --full \
  no_write_reaches_the_next_disk_under_multipathd_over_iser \
  no_write_reaches_the_next_disk_over_srp \
  hosts_log_in_while_the_state_folder_hangs \
  ext4_writes_nothing_to_the_ram_of_the_next_start_over_iscsi \
  ext4_writes_nothing_to_the_ram_of_the_next_start_over_nvme_tcp
