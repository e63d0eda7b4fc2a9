#!/bin/bash
# An RDMA device is removed under load, and returns.
source "${0%/*}/lib/harness.sh"

# Asks for the status again and again, and records how long each answer took.
watch_status() {
  local start answer
  until [[ -e $work/watch.stop ]]; do
    start=$(now)
    answer=$(ask_status)
    [[ $answer =~ \"responding\":\ ?true ]] || fail "the core did not answer: $answer"
    echo $(($(now) - start)) >>"$work/answers"
    sleep 0.25
  done
}

start_watching_status() {
  watch_status &
  watcher=$!
  wait_for "the first status" test -s "$work/answers"
}

stop_watching_status() {
  touch "$work/watch.stop"
  wait "$watcher" || fail "status did not answer throughout"
  within 5000 "slowest of $(wc -l <"$work/answers") statuses" "$(sort -n "$work/answers" | tail -1)"
}

# The CPU time of the target's threads, in milliseconds.
cpu_time() { awk '{print ($14 + $15) * 10}' "/proc/$target_pid/stat"; }

# A thread that spins would use all of the time. Answering `status` uses a little.
expect_idle() {
  local start used
  start=$(now) used=$(cpu_time)
  sleep 2
  used=$((($(cpu_time) - used) * 100 / ($(now) - start)))
  ((used <= 25)) || fail "the target uses $used% of a CPU with nothing to do"
  note "then $used% CPU"
}

has_opened_again() { (($(grep -c "RDMA device rxe$1 is open" "$work/stderr") == 2)); }

# Counts until the target both listens and has the device open, from before the command that adds it.
return_rdma_device() {
  local start back
  start=$(now)
  new_rdma_device "rxe$1" "d$1"
  wait_for "the target to open rxe$1" has_opened_again "$1"
  expect_status "all(.listeners[]; .state == \"listening\") and any(.devices[]; .name == \"rxe$1\" and .state == \"ready\")"
  # A wildcard listener's own state does not depend on the device.
  [[ $(rdma resource show cm_id link "rxe$1") == *LISTEN* ]] || fail "the kernel knows no listener on rxe$1"
  back=$(logged_at "RDMA (device rxe$1 is open|listener .* is listening)")
  within 2000 "listener back" $((back - start))
}

# survive_removal LISTEN_ADDRESS
survive_removal() {
  local session
  # A wildcard listener would open the device that an earlier scenario left.
  if has_rdma_device 1; then remove_rdma_device 1; fi
  add_rdma_device
  address=$1 serve iser /dev/ram1
  discover -I iser
  set_node node.session.timeo.replacement_timeout 120
  iscsiadm -m node -l
  logged_in iser 1
  session=$(session_at "$address")
  start_load
  start_watching_status

  remove_rdma_device 0
  within 5000 removal "$elapsed"
  expect_status '.devices == [] and .connections == [] and .cores[0].pool.in_use == 0 and .quarantined_buffers == 0'
  [[ $1 == 0.0.0.0 ]] || assert_status '.listeners[0].state == "waiting"'
  has_dropped "$session" || fail "the host is still logged in"
  expect_idle

  return_rdma_device 0
  expect_load_on "$disk"
  stop_watching_status
  forgive_drops
  stop_load
  read_direct "$disk" count=16 >"$work/pattern"
  detach
  stop_target
  holds_pattern /dev/ram1 16
}

only_device_is_removed_and_returns() { survive_removal "$address"; }

only_device_is_removed_and_returns_under_a_wildcard() { survive_removal 0.0.0.0; }

removing_one_device_leaves_the_other_serving() {
  local kept gone_load
  serve_two_paths /dev/ram1
  discover -I iser
  set_node node.session.timeo.replacement_timeout 120
  log_in_twice 2
  kept=$(connection_on 1)
  disk=$(disk_of "${sessions[1]}")
  start_load
  # The device that goes is busy too, elsewhere on the volume.
  disk=$(disk_of "${sessions[0]}") run_fio --name=gone --bs=32k --offset=32m --size=16m --iodepth=8 &
  gone_load=$!
  expect_load_on "$(disk_of "${sessions[0]}")"
  if has_ended "$gone_load"; then fail "the first path went idle before its removal"; fi

  remove_rdma_device 0
  within 5000 removal "$elapsed"
  expect_status "[.devices[].name] == [\"rxe1\"] and [.connections[].id] == [$kept]"
  expect_load_on "$disk"
  return_rdma_device 0
  wait_for "the first path's load" has_ended "$gone_load"
  wait "$gone_load"
  expect_load_on "$disk"
  stop_load
  [[ $(connection_on 1) == "$kept" ]] || fail "the other path reconnected"
  note "its slowest write $(jq '.jobs[0].write.lat_ns.max / 1e6 | round' "$work/load.result") ms"
  forgive_drops
  detach
  stop_target
}

# survive_removal_apart SCHEME DRIVER: Linux drops these hosts when their own device goes, so they have one apart.
survive_removal_apart() {
  [[ -e /sys/class/infiniband/host0 ]] || lay_cable 0
  add_rdma_device
  serve "$1" /dev/ram1
  host_device=host0 attach "$2"
  start_load
  remove_rdma_device 0
  within 5000 removal "$elapsed"
  expect_status '.devices == [] and .connections == [] and .cores[0].pool.in_use == 0 and .quarantined_buffers == 0'
  return_rdma_device 0
  expect_load_on "$disk"
  stop_load
  forgive_drops
  detach
  stop_target
}

only_device_is_removed_and_returns_under_srp() { survive_removal_apart srp srp; }

only_device_is_removed_and_returns_under_nvme() {
  attach_options='--reconnect-delay 1' survive_removal_apart nvme+rdma nvme-rdma
}

device_that_libibverbs_lacks_is_explained_once_and_served_later() {
  add_rdma_device
  mkdir /dev/hidden
  mv /dev/infiniband/uverbs* /dev/hidden/
  serve iser
  expect_status '.listeners[0].reason // "" | contains("ibverbs-providers")'
  expect_idle
  assert_status '.events | length <= 2'
  mv /dev/hidden/* /dev/infiniband/
  expect_status '.listeners[0].state == "listening" and .devices[0].state == "ready"'
  attach iser
  detach
  stop_target
}

run_scenarios \
  only_device_is_removed_and_returns \
  --full \
  removing_one_device_leaves_the_other_serving \
  only_device_is_removed_and_returns_under_a_wildcard \
  device_that_libibverbs_lacks_is_explained_once_and_served_later \
  only_device_is_removed_and_returns_under_srp \
  only_device_is_removed_and_returns_under_nvme
