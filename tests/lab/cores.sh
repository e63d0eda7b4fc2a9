#!/bin/bash
# The default cores and their pools, on a machine with two NUMA nodes: CPUs 0-3 and 4-7.
# Guest: GUEST_CPUS=8 GUEST_NODES=2
source "${0%/*}/lib/harness.sh"

reserve_hugepages() { echo "$2" >"/sys/devices/system/node/node$1/hugepages/hugepages-2048kB/nr_hugepages"; }

# Each mapping of a pool's size or more, as its page size in KiB and the MiB that it has on each node.
large_mappings() {
  awk '{
    kib = substr($NF, 19); mib = 0; nodes = ""
    for (i = 3; i < NF; i++) if (split($i, pair, "=") == 2 && pair[1] ~ /^N[0-9]+$/) {
      mib += pair[2] * kib / 1024; nodes = nodes " " pair[1] "=" pair[2] * kib / 1024
    }
    if (mib >= 32 && / anon=/) print kib nodes
  }' "/proc/$target_pid/numa_maps" | sort | paste -sd,
}

# expect_doctor PATTERN [FILE]
expect_doctor() {
  ask doctor "${@:2}" --state-dir "$work/state" >"$work/doctor" || true
  grep -Eq "$1" "$work/doctor" || fail "doctor does not say '$1': $(<"$work/doctor")"
}

each_node_gets_a_core_with_its_pool() {
  local node other
  echo 'volumes.a.null = "1GiB"' >"$work/config.toml"
  "$tiderace" check "$work/config.toml" | grep -F 'data cores 3,7, control cores 0-2,4-6'

  # One node has enough hugepages for both pools. The page size then tells the two pools apart.
  for node in 0 1; do
    other=$((1 - node))
    reserve_hugepages "$node" 32
    reserve_hugepages "$other" 0
    expect_doctor "^warn +hugepages +node $other has 0 free .* another node" "$work/config.toml"
    start_target --config "$work/config.toml"
    assert_status "[.cores[].cpu] == [3, 7] and .cores[$node].pool.pages == \"hugetlb\""
    [[ $(large_mappings) == "2048 N$node=32,4 N$other=32" ]] || fail "the pools lie on $(large_mappings)"
    wait_for "the warning" grep "node $other has too few free hugepages" "$work/stderr"
    grep 'data cores 3 on node 0 and 7 on node 1, .*--cores' "$work/stderr"
    # The thread that reads this config runs on the control cores alone.
    echo "volumes.b$node.null = \"1GiB\"" >>"$work/config.toml"
    ask apply "$work/config.toml" >"$work/plan"
    if grep -E 'cores|restart' "$work/plan"; then fail "a new volume changes the cores"; fi
    stop_target
  done

  echo 'runtime = { cores = "3,3", control_cores = "2-3" }' >"$work/bad.toml"
  expect_doctor '^warn +cores +CPU 3 has more than one data core' "$work/bad.toml"
  expect_doctor 'fix: set control_cores = "0-2,4-7"' "$work/bad.toml"

  # A process that could not afford two cores gets one.
  prlimit --memlock=$((8 << 20)) setpriv --bounding-set=-ipc_lock "$tiderace" check "$work/config.toml" |
    grep -F 'data cores 7,'
  prlimit --as=$((1 << 30)) "$tiderace" check "$work/config.toml" | grep -F 'data cores 7,'
}

run_scenarios each_node_gets_a_core_with_its_pool
