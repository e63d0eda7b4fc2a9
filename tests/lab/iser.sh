#!/bin/bash
# The kernel's ib_iser over Soft-RoCE.
source "${0%/*}/lib/harness.sh"

# First, while the guest has no RDMA device at all.
iser_listener_waits_for_its_device() {
  serve iser --ram 32MiB
  expect_status '.listeners[0] | .state == "waiting" and (.reason | length > 0)'
  add_rdma_device
  expect_status '.listeners[0].state == "listening"'
  attach iser
  write_pattern 2
  holds_pattern "$disk" 2
  detach
  stop_target
}

iser_ram_volume_verifies() {
  add_rdma_device
  verify_ram_volume iser iser
}

iser_file_volume_verifies() {
  add_rdma_device
  verify_file_volume iser iser
}

iser_connections_spread_over_cores() {
  add_rdma_device
  serve iser --ram 32MiB --cores 0,1
  discover -I iser
  expect_status '.connections == []'
  set_node node.session.nr_sessions 4
  iscsiadm -m node -l
  logged_in iser 4
  expect_status '[.connections[] | select(.state == "active").core] | group_by(.) | map(length) == [2, 2]'
  write_pattern 2
  for path in "${disks[@]}"; do holds_pattern "$path" 2; done
  expect_status '[.cores[].read_bytes >= 4 * 1048576] == [true, true]'
  detach
  stop_target
}

iser_survives_resets_under_load() {
  add_rdma_device
  survive_resets iser iser
}

iser_target_stops_with_a_host_attached() {
  add_rdma_device
  serve iser --ram 32MiB
  attach iser
  write_pattern 2
  stop_target
}

# Soft-RoCE registers at most 511 pages, so a request ends just short of 2 MiB. Soft-iWARP registers half that.
iser_largest_transfers_verify() {
  local kib before volume least_kib=2040
  if is_iwarp; then least_kib=1020; fi
  add_rdma_device
  mount_store
  modprobe -r ib_iser
  modprobe ib_iser max_sectors=32768
  # For the target, and for fio, where they keep the block layer from splitting a request for its number of segments.
  echo 64 >/proc/sys/vm/nr_hugepages
  for volume in --ram=32MiB "$work/store/disk.img --size=32MiB"; do
    # shellcheck disable=SC2086 # a list of arguments
    serve iser $volume
    attach iser
    expect_status '.cores[0].pool.pages == "hugetlb"'
    allow_largest_requests
    kib=$(cat "/sys/block/${disk##*/}/queue/max_sectors_kb")
    ((kib >= least_kib)) || fail "requests are limited to $kib KiB"
    before=$(writes_done)
    run_fio --name=largest --bs="${kib}k" --size="$((kib * 8))k" --iodepth=4 --iomem=shmhuge --hugepage-size=2m
    (($(writes_done) - before == 8)) || fail "8 writes of $kib KiB became $(($(writes_done) - before)) requests"
    detach
    stop_target
  done
}

run_scenarios \
  iser_listener_waits_for_its_device \
  iser_ram_volume_verifies \
  iser_survives_resets_under_load \
  iser_target_stops_with_a_host_attached \
  --full \
  iser_file_volume_verifies \
  iser_connections_spread_over_cores \
  iser_largest_transfers_verify
