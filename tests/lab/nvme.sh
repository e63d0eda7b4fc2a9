#!/bin/bash
# The kernel's nvme_tcp, and nvme_rdma over Soft-RoCE.
source "${0%/*}/lib/harness.sh"

nqn=nqn.2026-12.local.tiderace:disk0

# expect_nvme JQ_CONDITION [nvme's arguments]
expect_nvme() {
  nvme "${@:2}" -o json >"$work/nvme.json"
  jq -e "$1" "$work/nvme.json" >/dev/null || fail "nvme ${*:2}: not $1: $(jq -c . "$work/nvme.json")"
}

# use_nvme_cli tcp|rdma: without a port, nvme-cli discovers at 8009 over TCP and at 4420 over RDMA.
use_nvme_cli() {
  local controller uuid
  add_rdma_device
  load_nvme
  mount_store
  serve "nvme+$1" "$work/store/disk.img" --size 32MiB --cores 0,1
  expect_nvme "[.records[] | [.trtype, .traddr, .trsvcid, .subnqn]] == [[\"$1\", \"$address\", \"4420\", \"$nqn\"]]" \
    discover -t "$1" -a "$address"
  nvme connect-all -t "$1" -a "$address"
  wait_for "the disk" find_disks 1
  forgive_drops
  controller=/dev/$(controller_over "$1") uuid=$(from_status '.volumes[0].uuid')
  assert_status '[.connections[] | select(.target).core] | sort | unique == [0, 1]'
  expect_nvme "(.mn | startswith(\"Tiderace\")) and .subnqn == \"$nqn\" and .vwc % 2 == 1" id-ctrl "$controller"
  expect_nvme ".nsze == 65536 and .nguid == \"${uuid//-/}\"" id-ns "$disk"

  write_pattern 2
  expect_nvme '(.data_units_written | tonumber) == 5 and .critical_warning == 0' smart-log "$controller"
  head -c 4096 "$work/pattern" >"$work/block"
  nvme compare "$disk" -s 0 -c 7 -z 4096 -d "$work/block"
  if nvme compare "$disk" -s 8 -c 7 -z 4096 -d "$work/block"; then fail "different blocks compared equal"; fi
  expect_nvme '.errors[0] | .error_count > 0 and .nsid == 1 and .sqid > 0' error-log "$controller" -e 1
  nvme fw-log "$controller"
  nvme effects-log "$controller"
  nvme changed-ns-list-log "$controller"
  nvme write-zeroes "$disk" -s 0 -c 1023
  nvme dsm "$disk" -d -s 1024 -b 1024
  dd if=/dev/zero of="$work/pattern" bs=1M count=1 conv=notrunc status=none

  nvme reset "$controller"
  holds_pattern "$disk" 2
  nvme disconnect -n "$nqn"
  expect_status '.connections == [] and (.closed_connections | keys - ["peer_closed", "session_ended"] == [])'
  check_nvme_warnings
  stop_target
}

nvme_cli_works_over_tcp() { use_nvme_cli tcp; }

nvme_cli_works_over_rdma() { use_nvme_cli rdma; }

serving_without_arguments_takes_nvme_hosts() {
  start_target
  attach nvme-tcp
  write_pattern 1
  holds_pattern "$disk" 1
  if nvme connect -t tcp -a 127.0.0.1 -s 8009 -n "$nqn"; then fail "the discovery port served a subsystem"; fi
  detach
  stop_target
}

namespace_outlives_a_restart_without_its_disk() {
  local image=$work/store/disk.img held blocks
  mount_store
  truncate -s 8M "$image"
  printf 'listen = "nvme+tcp://127.0.0.1"\nvolumes.v.file = "%s"\ntargets.t.luns.0 = "v"\n' "$image" >"$work/config.toml"
  start_target --config "$work/config.toml"
  attach_options='--reconnect-delay 1' attach nvme-tcp
  write_pattern 1
  exec {held}<"$disk"
  stop_target
  mv "$image" "$image.away"
  start_target --config "$work/config.toml"
  wait_for "the host to reconnect" has_logged 'Successfully reconnected'
  blocks=$(nvme id-ns "/dev/$(controller_over tcp)" --namespace-id 1 --output-format json | jq .nsze)
  ((blocks == 16384)) || fail "without its disk, the namespace has $blocks blocks"
  mv "$image.away" "$image"
  expect_status '.volumes[0].state == "online"'
  holds_pattern "/dev/fd/$held" 1
  if has_logged 'Identify namespace failed'; then fail "the host's scan could not identify the namespace"; fi
  exec {held}<&-
  forgive_drops
  detach
  stop_target
}

has_logged() { dmesg | grep -i "$1" >/dev/null; }

nvme_tcp_verifies() {
  verify_file_volume nvme+tcp nvme-tcp
  check_nvme_warnings
}

nvme_tcp_with_digests_verifies() {
  attach_options='--hdr-digest --data-digest' verify_ram_volume nvme+tcp nvme-tcp
  check_nvme_warnings
}

nvme_rdma_verifies() {
  add_rdma_device
  verify_file_volume nvme+rdma nvme-rdma
  check_nvme_warnings
}

# The host has a device apart. With ours, Linux can hold the removal up for a minute while it shuts its controller down.
# Last, since the cable stays.
multipath_rides_out_the_removal_of_its_rdma_device() {
  lay_cable 0
  add_rdma_device
  serve nvme+tcp /dev/ram1 --listen "nvme+rdma://$address:$nvme_rdma_port"
  attach_options='--reconnect-delay 1' attach nvme-rdma
  connect_nvme tcp
  echo round-robin | tee /sys/class/nvme-subsystem/*/iopolicy
  start_load
  remove_rdma_device 0
  within 5000 removal "$elapsed"
  expect_status '.devices == [] and all(.connections[]; .device == null)'
  expect_load_on "$disk"
  add_rdma_device
  wait_for "the RDMA path" grep -qx live "/sys/class/nvme/$(controller_over rdma)/state"
  nvme disconnect -d "$(controller_over tcp)"
  expect_load_on "$disk"
  stop_load
  forgive_drops
  detach
  stop_target
}

what_one_protocol_writes_the_other_four_read() {
  local drivers=(tcp iser srp nvme-tcp nvme-rdma) index
  add_rdma_device
  serve iscsi --ram 32MiB --listen "iser://$address:3261" --listen "srp://$address" --listen "nvme+tcp://$address" \
    --listen "nvme+rdma://$address:$nvme_rdma_port"
  head -c 5M /dev/urandom >"$work/pattern"
  for index in {0..9}; do
    attach "${drivers[index % 5]}"
    if ((index < 5)); then
      dd if="$work/pattern" of="$disk" bs=1M skip="$index" seek="$index" count=1 oflag=direct conv=nocreat status=none
    else
      holds_pattern "$disk" 5
    fi
    detach
  done
  stop_target
}

run_scenarios \
  nvme_cli_works_over_rdma \
  serving_without_arguments_takes_nvme_hosts \
  nvme_rdma_verifies \
  what_one_protocol_writes_the_other_four_read \
  multipath_rides_out_the_removal_of_its_rdma_device \
  --full \
  nvme_tcp_verifies \
  nvme_cli_works_over_tcp \
  namespace_outlives_a_restart_without_its_disk \
  nvme_tcp_with_digests_verifies
