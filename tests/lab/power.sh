#!/bin/bash
# A host, which is peers/power.sh in a second guest, loses power. It has a session with each of six targets.
# Runs alone: it has two guests, and little time to spare.
source "${0%/*}/lib/harness.sh"

names=(iser-busy iser-idle tcp-busy tcp-idle nvme-rdma nvme-tcp)

serve_targets() {
  local name
  {
    echo "listen = [$(printf '"%s",' "iser://$target_guest:$iser_port" "nvme+rdma://$target_guest:$nvme_rdma_port" \
      {iscsi,nvme+tcp}"://$target_guest")]"
    for name in "${names[@]}"; do
      printf '[volumes.%s]\nfile = "%s"\nsize = "16MiB"\n' "$name" "$work/store/$name.img"
      printf '[targets.%s]\nluns = { 0 = "%s" }\nallow = ["any"]\n' "$name" "$name"
    done
  } >"$work/config.toml"
  start_target --config "$work/config.toml"
}

# Prints the time at which a packet last came. It errs early, which only makes the target look slower.
time_of_silence() {
  local seen=0 packets before last
  before=$(now) last=$before
  while :; do
    packets=$(</sys/class/net/eth0/statistics/rx_packets)
    ((packets == seen)) || seen=$packets last=$before
    before=$(now)
    ((before - last < 4000)) || break
    sleep 0.05
  done
  echo "$last"
}

dead_hosts_resources_are_freed() {
  local before cut name pending=("${names[@]}") answer index
  plug_cable "$target_guest"
  # Keeps the host out until the resources have been counted.
  ip route add blackhole "$peer_guest"
  mount_store
  serve_targets
  expect_status 'all(.listeners[]; .state == "listening") and .devices[0].state == "ready"'
  before=$(resources)
  ip route del blackhole "$peer_guest"

  expect_status '.connections | length > 0'
  expect_status '[.volumes[].writes > 0] == [true, false, true, false, true, false]'
  assert_status '[.connections[] | select(.state == "active") | .device] | group_by(.) | map(length) == [4, 4]'
  [[ $(rdma_objects qp) == 4 ]] || fail "the target's four QPs are not seen"

  cut=$(time_of_silence)
  while ((${#pending[@]})); do
    answer=$(ask_status)
    for index in "${!pending[@]}"; do
      name=${pending[index]}
      [[ $answer =~ \"target\":\ ?\"[^\"]*:$name\" ]] && continue
      note "$name gone after $(($(now) - cut)) ms"
      unset 'pending[index]'
    done
    (($(now) - cut < 60000)) || fail "still connected: ${pending[*]}"
    sleep 0.1
  done
  # A connection leaves the status once its queue pair is destroyed. Counting takes a second under emulation.
  within 10000 "all freed after" $(($(now) - cut))
  resources_are "$before" || fail "had $before; now has $(<"$work/resources")"
  note "closed: $(from_status .closed_connections)"
  stop_target
}

run_scenarios --full dead_hosts_resources_are_freed
