#!/bin/bash
# The host of ../power.sh. A guest ends as in a power cut: nothing is stopped or logged out.
source "${0%/*}/../lib/harness.sh"

# log_in TARGET INTERFACE PORT
log_in() {
  local node=(iscsiadm -m node -T "iqn.2026-12.local.tiderace:$1" -p "$target_guest:$3" -I "$2")
  "${node[@]}" -o new
  # No pings from this side, so that an idle session is silent unless the target asks.
  "${node[@]}" -o update -n 'node.conn[0].timeo.noop_out_interval' -v 0
  "${node[@]}" -l
}

disk_of_target() { disk_of "$(dirname "$(grep -l ":$1\$" /sys/class/iscsi_session/session*/targetname)")"; }

host_is_under_load() {
  local name busy
  prepare_guest
  mkdir -p "$work"
  plug_cable "$peer_guest"
  wait_for "the target" target_answers
  for name in idle busy; do
    log_in "iser-$name" iser "$iser_port"
    log_in "tcp-$name" default 3260
  done
  load_nvme
  nvme connect -t rdma -a "$target_guest" -s "$nvme_rdma_port" -n nqn.2026-12.local.tiderace:nvme-rdma
  nvme connect -t tcp -a "$target_guest" -s 4420 -n nqn.2026-12.local.tiderace:nvme-tcp
  wait_for "6 disks" find_disks 6
  busy=("$(disk_of_target iser-busy)" "$(disk_of_target tcp-busy)" /dev/nvme0n1)
  for disk in "${busy[@]}"; do keep_writing; done
  # Longer than the target waits for a silent peer: a live one must keep its idle sessions.
  sleep 11
  if dmesg | grep -E 'conn error|ping timeout|error recovery'; then fail "a connection dropped before the power cut"; fi
  for disk in "${busy[@]}"; do wait_for "writes to $disk" has_written_since "$(writes_done)"; done
}

in_strict_shell host_is_under_load
