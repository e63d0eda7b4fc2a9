#!/bin/bash
# One of two iSER paths fails and returns, again and again, under dm-multipath. tools/soak sets the number of cycles.
source "${0%/*}/lib/harness.sh"

cycles=${LAB_CYCLES:-4}
# The allocator's heaps keep the most that they ever held, which rises early on. Rings of one connection are more than
# the second margin, and a steady leak shows there.
memory_margin_kib=2048
second_half_margin_kib=512

# path_is PATH A|F: active or failed, as dm-multipath sees it.
path_is() { [[ $(dmsetup status paths) == *" $(<"/sys/block/${legs[$1]##*/}/dev") $2 "* ]]; }

# Sets $connections to the target's ids, by path.
find_connections() {
  local ids
  ids=$(from_status '.connections | map(select(.state == "active")) | sort_by(.device)[].id')
  mapfile -t connections <<<"$ids"
}

# break_and_restore PATH link|device
break_and_restore() {
  local path=$1 fault=$2 other=$((1 - $1)) broken=${connections[$1]} kept=${connections[1 - $1]}
  if [[ $fault == link ]]; then
    pull_cable "$path"
  else
    remove_rdma_device "$path"
    ((elapsed <= slowest_removal)) || slowest_removal=$elapsed
  fi
  wait_for "path $path to fail" path_is "$path" F
  expect_load_on "${legs[other]}"

  if [[ $fault == link ]]; then insert_cable "$path"; else add_rdma_device "$path"; fi
  wait_for "a new login on path $path" is_logged_in "${sessions[path]}"
  wait_for "path $path to carry writes" reinstate "$path" "$(disk=${legs[path]} writes_done)"
  find_connections
  [[ ${#connections[@]} == 2 && ${connections[path]} != "$broken" && ${connections[other]} == "$kept" ]] ||
    fail "path $path's connection was $broken and the other's $kept; now they are ${connections[*]}"
}

# reinstate PATH WRITES: does the work of multipathd. A request from before the login may fail the path once more.
reinstate() {
  dmsetup message paths 0 reinstate_path "${legs[$1]}" && disk=${legs[$1]} load_has_written "$2" && path_is "$1" A
}

paths_fail_and_return_without_an_error_or_a_leak() {
  local cycle faults=(link device) fault before memory halfway growth late slowest_removal=0
  count_memory_by_the_page
  lay_cable 0
  lay_cable 1
  serve_two_paths /dev/ram1
  discover -I iser
  set_node node.session.timeo.replacement_timeout 1 node.session.iscsi.DefaultTime2Wait 0 \
    'node.conn[0].timeo.login_timeout' 3 'node.conn[0].timeo.noop_out_interval' 1 'node.conn[0].timeo.noop_out_timeout' 3
  log_in_twice 2
  legs=("$(disk_of "${sessions[0]}")" "$(disk_of "${sessions[1]}")")
  create_multipath
  find_connections
  before=$(resources)
  [[ $before == *"qp 2,"* ]] || fail "the target's two QPs are not seen: $before"
  memory=$(resident_kib)

  # The pauses leave the emulated CPUs some time for the logins.
  start_load --bs=8k --thinktime=250ms --thinktime_blocks=32 --verify_backlog=16
  for ((cycle = 0; cycle < cycles; cycle++)); do
    ((cycle != cycles / 2)) || halfway=$(resident_kib)
    fault=${faults[cycle / 2 % 2]}
    break_and_restore $((cycle % 2)) "$fault"
    progress "cycle $((cycle + 1)) of $cycles, at $SECONDS s: $fault $((cycle % 2)); $(descriptors) descriptors, $(resident_kib) KiB"
  done
  stop_load

  expect_resources "$before"
  growth=$(($(resident_kib) - memory)) late=$((memory + growth - halfway))
  ((growth <= memory_margin_kib && late <= second_half_margin_kib)) ||
    fail "resident memory grew by $growth KiB from $memory, $late of them in the second half"
  note "$cycles cycles; as at the start: $before; resident memory grew by $growth KiB, $late in the second half"
  if ((cycles > 2)); then within 5000 "slowest removal" "$slowest_removal"; fi
  note "closed: $(from_status .closed_connections)"
  read_direct "$disk" count=16 >"$work/pattern"
  dmsetup remove --retry paths
  forgive_drops
  detach
  stop_target
  holds_pattern /dev/ram1 16
}

run_scenarios --full paths_fail_and_return_without_an_error_or_a_leak
