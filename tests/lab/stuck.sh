#!/bin/bash
# Disks that hang, and disks that are pulled.
source "${0%/*}/lib/harness.sh"

iqn=iqn.2026-12.local.tiderace

# Nothing but the scenario may end a stuck command, so the initiator's own timeouts are long.
# serve_and_attach iser|tcp FILE: sets $session, $disk and $healthy.
serve_and_attach() {
  local scheme=iscsi interface=default
  if [[ $1 == iser ]]; then scheme=iser interface=iser; fi
  add_rdma_device
  configure "$2" "$scheme://$address"
  start_target --config "$work/config.toml"
  discover -I "$interface"
  set_node node.session.iscsi.DefaultTime2Wait 0 node.session.queue_depth 100 node.session.timeo.replacement_timeout 60
  iscsiadm -m node -l
  logged_in "$1" 2
  session=$(session_at "$address")
  disk=$(disk_of "$session" 0)
  healthy=$(disk_of "$session" 1)
}

volume_filter() { echo ".volumes[] | select(.name == \"$1\") | $2"; }

expect_hanging() { expect_status "$(volume_filter hanging "$1")"; }

assert_hanging() { assert_status "$(volume_filter hanging "$1")"; }

# write_block DISK NAME: WRITE(10) of 4 KiB at 1 MiB, with new data that is kept in $work/NAME. The kernel never retries it.
write_block() {
  head -c 4096 /dev/urandom >"$work/$2"
  sg_raw -t 300 -s 4k -i "$work/$2" "$1" 2a 00 00 00 08 00 00 00 08 00
}

# TEST UNIT READY, whose answer takes the unit attention that follows a login.
take_attention() { sg_raw "$1" 00 00 00 00 00 00 || true; }

# The target's answer, not the initiator's.
expect_not_ready() {
  take_attention "$disk"
  expect_sense 'Not Ready' '' -s 4k -i /dev/zero "$disk" 2a 00 00 00 08 00 00 00 08 00
}

# holds_block DISK NAME
holds_block() { dd if="$1" bs=4k skip=256 count=1 iflag=direct status=none | cmp - "$work/$2"; }

# SYNCHRONIZE CACHE(10). The block layer would merge its own flushes into one.
flush() { sg_raw -t 300 "$1" 35 00 00 00 00 00 00 00 00 00; }

stick_old_write() {
  hang
  write_block "$disk" old &
  old_write=$!
  expect_hanging '.requests_in_disk == 1 and .stuck and .orphaned_writes == 0 and .fenced_writes == 0'
}

expect_old_write_to_fail() {
  wait_for "the host to give up the old write" has_ended "$old_write"
  if wait "$old_write"; then fail "the stuck write was acknowledged"; fi
}

# newer_write_waits_and_wins DISK
newer_write_waits_and_wins() {
  local new_write
  take_attention "$1"
  write_block "$1" new &
  new_write=$!
  expect_hanging '.held_writes == 1'
  sleep 1
  assert_hanging ".held_writes == 1 and .fenced_writes == 1 and .requests_in_disk == 1 and .orphaned_writes == 1"
  if has_ended "$new_write"; then fail "the newer write ended before the resume"; fi
  resume
  wait_for "the newer write" has_ended "$new_write"
  wait "$new_write"
  expect_hanging '.held_writes == 0 and .orphaned_writes == 0 and .requests_in_disk == 0 and (.stuck | not)'
  holds_block "$1" new
  holds_block "$under" new
}

another_host_uses_its_volume() {
  local disk
  iscsiadm -m iface -I "other-$1" -o new
  iscsiadm -m iface -I "other-$1" -o update -n iface.transport_name -v "$1"
  iscsiadm -m iface -I "other-$1" -o update -n iface.initiatorname -v iqn.2026-12.local.test:other
  discover -I "other-$1" -o new
  iscsiadm -m node -T "$iqn:second" -l
  logged_in "$1" 3
  disk=$(disk_of "$(dirname "$(grep -l ':other$' /sys/class/iscsi_session/session*/initiatorname)")")
  write_pattern 1
  holds_pattern "$disk" 1
  assert_status "$(volume_filter spare '.written_bytes == 1048576')"
}

# log_in_past_a_stuck_write iser|tcp
log_in_past_a_stuck_write() {
  local old start
  create_hanging_disk
  serve_and_attach "$1" "$hanging"
  old=$(from_status '.connections[0].id')
  stick_old_write

  if [[ $1 == iser ]]; then
    remove_rdma_device 0
    add_rdma_device 0
  else
    ss --kill dst "$address:3260"
  fi
  start=$(now)
  expect_status "[.connections[] | select(.state == \"active\").id] | length == 1 and .[0] != $old"
  wait_for "the new login" is_logged_in "$session"
  note "logged in again after $(($(now) - start)) ms"
  expect_old_write_to_fail

  another_host_uses_its_volume "$1"
  newer_write_waits_and_wins "$disk"
  detach
  stop_target
}

iser_hosts_log_in_past_a_stuck_write() { log_in_past_a_stuck_write iser; }

tcp_hosts_log_in_past_a_stuck_write() { log_in_past_a_stuck_write tcp; }

srp_host_logs_in_past_a_stuck_write() {
  add_rdma_device
  create_hanging_disk
  configure "$hanging" "srp://$address"
  start_target --config "$work/config.toml" --cores 0,1
  attach_srp 2 ch_count=2
  healthy=${disks[1]}
  stick_old_write
  sg_reset --no-esc --host "$disk"
  expect_old_write_to_fail
  expect_status '[.connections[].id] == [3, 4]'
  take_attention "$healthy"
  write_block "$healthy" beside
  newer_write_waits_and_wins "$disk"
  forgive_drops
  detach
  stop_target
}

# connect_past_a_stuck_write tcp|rdma: the host sends the write again after the reset.
connect_past_a_stuck_write() {
  local writer
  add_rdma_device
  create_hanging_disk
  configure "$hanging" "nvme+$1://$address"
  start_target --config "$work/config.toml" --cores 0,1
  connect_nvme "$1"
  wait_for "2 disks" find_disks 2
  # The kernel names namespaces in the order in which it finds them.
  [[ $(<"/sys/block/${disk##*/}/nsid") == 1 ]] || disks=("${disks[1]}" "$disk")
  disk=${disks[0]}
  head -c 4096 /dev/urandom >"$work/old"
  hang
  dd if="$work/old" of="$disk" bs=4k seek=256 oflag=direct conv=nocreat status=none &
  writer=$!
  expect_hanging '.requests_in_disk == 1 and .stuck'
  nvme reset "/dev/$(controller_over "$1")"
  expect_hanging '.orphaned_writes == 1 and .held_writes == 1 and .requests_in_disk == 1'
  disk=${disks[1]} write_pattern 1
  holds_pattern "${disks[1]}" 1
  if has_ended "$writer"; then fail "the write ended before the resume"; fi
  resume
  wait "$writer"
  holds_block "$under" old
  forgive_drops
  detach
  stop_target
}

nvme_tcp_host_connects_past_a_stuck_write() { connect_past_a_stuck_write tcp; }

nvme_rdma_host_connects_past_a_stuck_write() { connect_past_a_stuck_write rdma; }

stuck_write_holds_back_a_newer_one_from_another_path_and_core() {
  create_hanging_disk
  add_rdma_device 0
  add_rdma_device 1
  configure "$hanging" "iser://${addresses[0]}" "iser://${addresses[1]}"
  start_target --config "$work/config.toml" --cores 0,1
  discover -I iser
  expect_status '.connections == []'
  set_node node.session.timeo.replacement_timeout 1
  log_in_twice 4
  assert_status '[.connections[].core] | sort == [0, 1]'
  disk=$(disk_of "${sessions[0]}")
  stick_old_write

  remove_rdma_device 0
  within 5000 "removal with the write stuck" "$elapsed"
  expect_old_write_to_fail
  expect_hanging '.orphaned_writes == 1'
  newer_write_waits_and_wins "$(disk_of "${sessions[1]}")"
  add_rdma_device 0
  wait_for "the first path's login" is_logged_in "${sessions[0]}"
  forgive_drops
  detach
  stop_target
}

healthy_volume_flushes() {
  local before start writer
  before=$(from_status "$(volume_filter healthy .flushes)")
  start=$(now)
  (write_block "$healthy" beside && flush "$healthy") &
  writer=$!
  wait_for "a write and a flush of the healthy volume" has_ended "$writer"
  wait "$writer"
  note "the other volume wrote and flushed in $(($(now) - start)) ms"
  assert_status "(.cores | length == 1 and .[0].responding) and ($(volume_filter healthy ".flushes > $before"))"
  holds_block "$healthy" beside
}

has_commands_in_flight() { (($(<"/sys/block/${disk##*/}/device/device_busy") == $1)); }

# finish_stuck PID...
finish_stuck() {
  local pid
  has_commands_in_flight $# || fail "a command ended before the resume"
  resume
  for pid; do
    wait_for "a stuck command" has_ended "$pid"
    wait "$pid"
  done
}

another_volume_flushes_while_64_flushes_are_stuck() {
  local stuck=()
  create_hanging_disk
  serve_and_attach iser "$hanging"
  write_block "$disk" old
  hang
  while ((${#stuck[@]} < 64)); do
    flush "$disk" &
    stuck+=($!)
  done
  wait_for "64 flushes" has_commands_in_flight 64
  expect_hanging .stuck
  healthy_volume_flushes
  finish_stuck "${stuck[@]}"
  detach
  stop_target
}

create_file_on_hanging_disk() {
  create_hanging_disk
  mke2fs -qF -t ext4 -b 4096 "$hanging"
  mount "$hanging" "$work/store"
  truncate -s 32M "$work/store/disk.img"
}

another_volume_flushes_while_a_file_on_ext4_is_stuck() {
  local mib stuck=()
  create_file_on_hanging_disk
  serve_and_attach iser "$work/store/disk.img"
  hang
  # Into holes, so that ext4 has to allocate, and takes its locks and its journal.
  write_block "$disk" old &
  stuck+=($!)
  for mib in 2 3 4 5 6 7; do
    sg_raw -t 300 -s 4k -i /dev/urandom "$disk" 2a 00 00 00 "$(printf %02x $((mib * 8)))" 00 00 00 08 00 &
    stuck+=($!)
  done
  wait_for "7 writes" has_commands_in_flight 7
  flush "$disk" &
  stuck+=($!)
  expect_hanging '.stuck and .requests_in_disk == 8'
  healthy_volume_flushes
  finish_stuck "${stuck[@]}"
  holds_block "$work/store/disk.img" old
  detach
  stop_target
}

# The first write to a clean array waits in its submission until the superblocks are written, whatever the no-wait flag says.
# ram_answers_while_md_blocks FILE
ram_answers_while_md_blocks() {
  local writer reader
  healthy_keys='ram = "8MiB"' serve_and_attach tcp "$1"
  # The stuck write then overwrites, which a file system passes straight to its disk.
  write_block "$disk" old
  flush "$disk"
  sync -f "$1"
  wait_for "a clean array" mirror_is clean
  hang
  write_block "$disk" new &
  writer=$!
  wait_for "a write that waits for the superblock" mirror_is write-pending
  (write_block "$healthy" beside && holds_block "$healthy" beside) &
  reader=$!
  wait_for "a write and a read of the RAM volume" has_ended "$reader"
  wait "$reader"
  expect_hanging '.stuck and .requests_in_disk == 1'
  assert_status '.cores | length == 1 and .[0].responding'
  mirror_is write-pending || fail "the array went on before the resume"
  finish_stuck "$writer"
  holds_block "$disk" new
  assert_hanging '.state == "online" and .disk_errors == 0'
  detach
  stop_target
  holds_block "$1" new
}

ram_answers_while_a_write_to_md_blocks_in_submission() {
  create_hanging_mirror
  ram_answers_while_md_blocks /dev/md0
}

ram_answers_while_a_write_to_a_file_on_md_blocks_in_submission() {
  create_hanging_mirror
  # Lazy initialization would write to the array in the background.
  mke2fs -qF -t ext4 -b 4096 -E lazy_itable_init=0,nodiscard /dev/md0
  mount /dev/md0 "$work/store"
  truncate -s 32M "$work/store/disk.img"
  ram_answers_while_md_blocks "$work/store/disk.img"
}

# The file has too many extents for its inode, so a read needs a block of its map, which is not in memory.
another_volume_flushes_while_a_read_waits_for_a_files_map() {
  local mib reader
  create_file_on_hanging_disk
  for mib in {0..15}; do dd if=/dev/urandom of="$work/store/disk.img" bs=4k seek=$((mib * 256)) count=1 conv=notrunc,fsync; done
  serve_and_attach iser "$work/store/disk.img"
  stop_target
  umount "$work/store"
  mount "$hanging" "$work/store"
  start_target --config "$work/config.toml"
  expect_status 'any(.connections[]; .state == "active")'
  take_attention "$disk"
  take_attention "$healthy"
  hang
  sg_raw -t 300 -r 4k -o /dev/null "$disk" 28 00 00 00 08 00 00 00 08 00 &
  reader=$!
  expect_hanging .stuck
  healthy_volume_flushes
  finish_stuck "$reader"
  forgive_drops
  detach
  stop_target
}

# outlive_kill FILE WHERE_IT_LANDS
outlive_kill() {
  local start
  serve_and_attach iser "$1"
  stick_old_write
  kill -KILL "$target_pid"
  expect_old_write_to_fail

  start_target --config "$work/config.toml"
  assert_hanging '.state == "offline" and (.reason | length > 0)'
  wait_for "the new login" is_logged_in "$session"
  take_attention "$healthy"
  healthy_volume_flushes
  expect_not_ready
  # Long enough for two of its attempts to open the disk.
  sleep 2
  assert_hanging '.state == "offline" and .writes == 0'
  if holds_block "$under" old; then fail "the old write was not stuck"; fi

  start=$(now)
  resume
  expect_hanging '.state == "online"'
  note "online $(($(logged_at 'volume hanging is (back|online)') - start)) ms after the resume"
  holds_block "$2" old
  wait_for "the volume to take a write" write_block "$disk" new
  holds_block "$2" new
  forgive_drops
  detach
  stop_target
}

new_process_waits_for_a_killed_ones_write() {
  create_hanging_disk
  outlive_kill "$hanging" "$under"
}

new_process_waits_for_a_killed_ones_write_to_a_file() {
  create_file_on_hanging_disk
  # For a write into a hole, ext4 may read its bitmap from the stuck disk, and Linux then keeps the whole process.
  dd if=/dev/zero of="$work/store/disk.img" bs=1M count=2 conv=notrunc,fsync status=none
  outlive_kill "$work/store/disk.img" "$work/store/disk.img"
}

names_the_disk() { grep -q "still holding I/O of volume hanging ($hanging)" "$work/stderr"; }

# The kernel keeps the process until a flush that it has begun ends, so only the message can be on time.
sigterm_names_the_stuck_disk_and_frees_the_rest() {
  local start remnant status=0
  create_hanging_disk
  serve_and_attach iser "$hanging"
  stick_old_write
  start=$(now)
  kill -TERM "$target_pid"
  wait_for "the disk to be named" names_the_disk
  # By the file's time, which leaves out the time that this script takes to look.
  within 5000 "named after" $(($(date -r "$work/stderr" +%s%3N) - start))
  if grep 'still holding.*healthy' "$work/stderr"; then fail "a healthy disk was blamed"; fi
  sleep 0.5
  if has_ended "$target_pid"; then note "ended with the disk stuck"; else note "ended after the resume"; fi
  remnant=$target_pid
  start_target --config "$work/config.toml"
  assert_status '[.volumes[] | select(.state == "offline").name] == ["hanging"]'
  resume
  wait_for "the first target's end" has_ended "$remnant"
  wait "$remnant" || status=$?
  ((status == 1)) || fail "the target ended with status $status instead of 1"
  expect_hanging '.state == "online"'
  stop_target
}

holds_open() { [[ -n $(find "/proc/$target_pid/fd" -lname "$1*") ]]; }

has_closed() { ! holds_open "$1"; }

pulled_disk_serves_again_only_when_the_same_one_returns() {
  local name start
  modprobe scsi_debug dev_size_mb=16 max_luns=2
  wait_for "scsi_debug's disks" debug_disk 1
  pull 1
  name=$(debug_disk 0)
  serve_and_attach iser "$name"
  write_block "$disk" old
  holds_open "$name" || fail "the target's descriptor is not seen"

  pull 0
  start=$(now)
  expect_hanging '.state == "offline"'
  wait_for "the disk to be closed" has_closed "$name"
  note "offline and closed after $(($(now) - start)) ms"
  healthy_volume_flushes

  plug 1
  [[ $(debug_disk 1) == "$name" ]] || fail "the other disk did not take the name $name"
  expect_hanging '.reason | test("WWID|another")'
  expect_not_ready
  assert_hanging '.state == "offline"'
  has_closed "$name" || fail "the target holds the other disk"
  pull 1

  start=$(now)
  plug 0
  expect_hanging '.state == "online"'
  note "online after $(($(logged_at 'volume hanging is (back|online)') - start)) ms"
  holds_block "$disk" old
  write_block "$disk" new
  holds_block "$name" new
  detach
  stop_target
}

run_scenarios \
  stuck_write_holds_back_a_newer_one_from_another_path_and_core \
  another_volume_flushes_while_64_flushes_are_stuck \
  ram_answers_while_a_write_to_md_blocks_in_submission \
  new_process_waits_for_a_killed_ones_write \
  pulled_disk_serves_again_only_when_the_same_one_returns \
  sigterm_names_the_stuck_disk_and_frees_the_rest \
  --full \
  iser_hosts_log_in_past_a_stuck_write \
  ram_answers_while_a_write_to_a_file_on_md_blocks_in_submission \
  tcp_hosts_log_in_past_a_stuck_write \
  srp_host_logs_in_past_a_stuck_write \
  nvme_tcp_host_connects_past_a_stuck_write \
  nvme_rdma_host_connects_past_a_stuck_write \
  another_volume_flushes_while_a_file_on_ext4_is_stuck \
  another_volume_flushes_while_a_read_waits_for_a_files_map \
  new_process_waits_for_a_killed_ones_write_to_a_file
