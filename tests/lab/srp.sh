#!/bin/bash
# The kernel's ib_srp over Soft-RoCE.
source "${0%/*}/lib/harness.sh"

srp_with_one_channel_verifies() {
  add_rdma_device
  attach_options=ch_count=1 verify_ram_volume srp srp
}

srp_with_several_channels_verifies() {
  add_rdma_device
  attach_options=ch_count=2 verify_file_volume srp srp --cores 0,1
  [[ $(grep -o 'logged in on core .' "$work/stderr" | sort -u | wc -l) == 2 ]] || fail "the channels shared a core"
}

# Without memory registration, Linux lists a request's pages, and leaves a long list in its own memory.
srp_uses_every_descriptor_format() {
  add_rdma_device
  serve srp --ram 32MiB
  attach srp
  run_fio --name=usual --bsrange=512-16k --size=1m
  assert_status '.srp_descriptors | .direct > 0 and .immediate > 0 and .partial_list == 0'
  detach
  load_srp register_always=N never_register=Y allow_ext_sg=1 cmd_sg_entries=4 indirect_sg_entries=512
  attach_srp 1 max_sect=2048
  allow_largest_requests
  run_fio --name=short --bsrange=8k-16k --size=1m --name=long --stonewall --bsrange=16k-1m --size=8m
  # Those buffers may be in one piece. These are 8 KiB apart, so a write of 16 of them has 16 pieces.
  run_fio --name=scattered --ioengine=vsync --rw=write --bs=8k,4k --iodepth_batch=16 --size=1m
  assert_status '.srp_descriptors | .indirect > 0 and .partial_list > 0'
  note "$(from_status .srp_descriptors)"
  detach
  load_srp
  stop_target
}

has_credits() { (($(srp_host req_lim) == $1)); }

srp_aborts_and_resets_under_load_lose_no_data_and_no_credit() {
  local credits stuck
  add_rdma_device
  create_hanging_disk
  configure "$hanging" "srp://$address"
  start_target --config "$work/config.toml"
  attach_srp 2 ch_count=2
  stuck=${disks[0]} disk=${disks[1]} credits=$(srp_host req_lim)
  start_load
  for _ in 1 2 3; do
    sg_reset --no-esc --device "$disk"
    expect_load_on "$disk"
  done
  hang
  for _ in 1 2 3; do
    if sg_raw -t 1 -s 4k -i /dev/zero "$stuck" 2a 00 00 00 08 00 00 00 08 00; then fail "a stuck write ended well"; fi
    expect_load_on "$disk"
  done
  (($(dmesg | grep -c 'Sending SRP abort') >= 3)) || fail "the host sent no abort"
  resume
  stop_load
  wait_for "all $credits credits" has_credits "$credits"
  note "$credits credits before and after"
  detach
  stop_target
}

srp_lun_serves_beside_a_stuck_one_with_a_full_queue() {
  local filler
  add_rdma_device
  create_hanging_disk
  configure "$hanging" "srp://$address"
  start_target --config "$work/config.toml"
  attach_srp 2 ch_count=1
  hang
  run_fio --name=filler --bs=4k --size=1m --iodepth=128 &
  filler=$!
  expect_status 'any(.volumes[]; .stuck and .requests_in_disk == 31)'
  disk=${disks[1]}
  write_pattern 1
  holds_pattern "$disk" 1
  resume
  wait "$filler"
  detach
  stop_target
}

srp_host_reconnects_by_itself_after_a_restart_under_load() {
  add_rdma_device
  serve srp /dev/ram1
  attach srp
  start_load
  stop_target
  dmesg | grep -q 'Got target logout request' || fail "the host was not told"
  serve srp /dev/ram1
  expect_load_on "$disk"
  stop_load
  forgive_drops
  detach
  stop_target
}

srp_and_iser_are_two_paths_to_one_disk() {
  local legs
  add_rdma_device
  serve iser /dev/ram1 --listen "srp://$address"
  attach iser
  attach_srp 2
  legs=("${disks[@]}")
  [[ $(sort -u "/sys/block/${legs[0]##*/}/device/wwid" "/sys/block/${legs[1]##*/}/device/wwid" | wc -l) == 1 ]] ||
    fail "the paths have different WWIDs"
  write_pattern 2
  holds_pattern "${legs[1]}" 2
  create_multipath
  start_load
  expect_load_on "${legs[0]}"
  expect_load_on "${legs[1]}"
  stop_load
  dmsetup remove --retry paths
  detach
  stop_target
}

run_scenarios \
  srp_with_several_channels_verifies \
  srp_uses_every_descriptor_format \
  srp_host_reconnects_by_itself_after_a_restart_under_load \
  --full \
  srp_aborts_and_resets_under_load_lose_no_data_and_no_credit \
  srp_with_one_channel_verifies \
  srp_lun_serves_beside_a_stuck_one_with_a_full_queue \
  srp_and_iser_are_two_paths_to_one_disk
