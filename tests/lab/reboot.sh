#!/bin/bash
# A host, which is peers/reboot.sh in a second guest, loses power under load LAB_REBOOTS times.
source "${0%/*}/lib/harness.sh"

has_logins() { (($(grep -c "at $1://.* logged in" "$work/stderr" || true) >= $2)); }

rebooted_host_attaches_at_its_first_try() {
  # Each wait spans a boot of the other guest.
  local boot patience=240 last=$((${LAB_REBOOTS:-2} + 1))
  plug_cable "$target_guest"
  # The host waits for the TCP listener, which opens before those over RDMA.
  ip route add blackhole "$peer_guest"
  address=$target_guest:$iser_port serve iser /dev/ram1 --listen "srp://$target_guest" --listen "iscsi://$target_guest"
  ip route del blackhole "$peer_guest"
  for boot in $(seq "$last"); do
    wait_for "the SRP logins of boot $boot" has_logins srp $((2 * boot))
    wait_for "the iSER login of boot $boot" has_logins iser "$boot"
  done
  expect_status '[.connections[] | select(.device)] == []'
  if has_logins srp $((2 * last + 1)) || has_logins iser $((last + 1)); then fail "the host logged in more often than it booted"; fi
  assert_status '.closed_connections | has("refused") or has("handshake_failed") | not'
  note "closed: $(from_status .closed_connections)"
  stop_target
}

run_scenarios --full rebooted_host_attaches_at_its_first_try
