#!/bin/bash
# tools/fio, whose figures mean nothing here.
source "${0%/*}/lib/harness.sh"

run_tool() { TIDERACE=$tiderace "${0%/*}/../../tools/fio" --address "$address" --size 8M --rounds 1 --seconds 1 "$@"; }

fio_tool_attaches_each_protocol_and_leaves_nothing_behind() {
  add_rdma_device
  load_nvme
  run_tool --job mixed --out "$work/all.json"
  jq -e 'map(select(.iops > 0 and .p999_us > 0).protocol) | unique | length == 5' "$work/all.json"
  find_disks 0 || fail "a disk is still attached"
  if compgen -G '/dev/shm/tiderace-fio*'; then fail "its files are still there"; fi
}

fio_tool_sweeps_cores_and_fails_only_on_the_row_that_has_lost() {
  load_nvme
  jq -n '[{cores: 1, iops: 1}, {cores: 2, iops: 1e9}] | map(. + {protocol: "nvme+tcp", job: "read", target: "tiderace"})' >"$work/before.json"
  if run_tool --remote env --protocol nvme+tcp --job read --cores 0,1 --out "$work/now.json" --baseline "$work/before.json" 2>"$work/said"; then
    fail "the loss went unnoticed"
  fi
  [[ $(grep -o 'on . cores fell' "$work/said") == 'on 2 cores fell' ]] || fail "$(<"$work/said")"
}

run_scenarios --full \
  fio_tool_attaches_each_protocol_and_leaves_nothing_behind \
  fio_tool_sweeps_cores_and_fails_only_on_the_row_that_has_lost
