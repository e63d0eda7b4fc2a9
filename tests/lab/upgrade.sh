#!/bin/bash
# `tiderace upgrade` under the kernel's initiators. tcp.sh has the scenario that CI runs.
source "${0%/*}/lib/harness.sh"

iqn=iqn.2026-12.local.tiderace nqn=nqn.2026-12.local.tiderace

tcp_hosts_on_two_cores_notice_none_of_ten_upgrades() {
  mount_store
  load_nvme
  cat >"$work/tiderace.toml" <<TOML
listen = ["iscsi://$address", "nvme+tcp://$address"]
volumes.scsi.ram = "32MiB"
volumes.nvme = { file = "store/nvme.img", size = "32MiB" }
targets.scsi = { luns.0 = "scsi", allow = "any" }
targets.nvme = { luns.0 = "nvme", allow = "any" }
runtime.cores = [0, 1]
TOML
  start_target --config "$work/tiderace.toml"
  iscsiadm -m node -T "$iqn:scsi" -p "$address:3260" -o new
  iscsiadm -m node -l
  nvme connect -t tcp -a "$address" -s 4420 -n "$nqn:nvme"
  upgrade_under_tcp_hosts 10
  e2fsck -fn "$work/store/nvme.img"
}

# The SRP host takes the first target that is printed.
serve_rdma_hosts() {
  add_rdma_device
  mount_store
  load_nvme
  cat >"$work/tiderace.toml" <<TOML
listen = ["iser://$address", "srp://$address", "nvme+rdma://$address"]
volumes.srp = { file = "store/srp.img", size = "32MiB" }
volumes.iser.ram = "32MiB"
volumes.nvme = { file = "store/nvme.img", size = "32MiB" }
targets.first = { luns.0 = "srp", allow = "any" }
targets.iser = { luns.0 = "iser", allow = "any" }
targets.nvme = { luns.0 = "nvme", allow = "any" }
TOML
  start_target --config "$work/tiderace.toml"
  iscsiadm -m node -T "$iqn:iser" -p "$address:3260" -I iser -o new
  # As distributions ship it.
  set_node node.session.timeo.replacement_timeout 120
}

# upgrade_under_rdma_hosts [nvme connect's arguments]
upgrade_under_rdma_hosts() {
  local ids
  attach srp
  iscsiadm -m node -l
  nvme connect -t rdma -a "$address" -s 4420 -n "$nqn:nvme" "$@"
  wait_for "all three disks" find_disks 3
  start_ext4_loads iser srp nvme-rdma
  ids=$(connection_ids)
  forgive_drops
  fail_two_upgrades
  expect_loads
  assert_connections "$ids"
  assert_silent_kernel

  for _ in 1 2; do
    upgrade_target
    jq -e ".rdma_connections == ($ids | length)" "$work/upgraded" || fail "it did not count the connections $ids"
    expect_status "[.connections[] | select(.state == \"active\").id] - $ids | length == ($ids | length)"
    expect_loads
    ids=$(connection_ids)
  done
  stop_ext4_loads
  forgive_drops
  expect_nvme_host_to_notice_growth
  check_file_systems
  assert_connections "$ids"
  detach
  stop_upgraded_target
}

rdma_hosts_with_default_settings_return_without_an_error() {
  serve_rdma_hosts
  modprobe -r ib_srp
  modprobe ib_srp
  upgrade_under_rdma_hosts
}

rdma_hosts_with_short_delays_return_without_an_error() {
  serve_rdma_hosts
  load_srp
  set_node node.session.iscsi.DefaultTime2Wait 0
  upgrade_under_rdma_hosts --reconnect-delay 1
}

run_scenarios --full \
  tcp_hosts_on_two_cores_notice_none_of_ten_upgrades \
  rdma_hosts_with_default_settings_return_without_an_error \
  rdma_hosts_with_short_delays_return_without_an_error
