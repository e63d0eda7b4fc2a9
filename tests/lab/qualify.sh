#!/bin/bash
# tools/qualify, with this guest as the host and peers/qualify.sh as the target's machine. Its figures mean nothing here.
# Runs alone: it has two guests.
# A full run may take 2400 s.
source "${0%/*}/lib/harness.sh"

tool=${0%/*}/../../tools/qualify
shell="${0%/*}/lib/remote_shell $target_guest"
usual=(--remote "$shell" --address "$target_guest" --program "$tiderace" --folder "$work/store"
  --size 16M --cycles 2 --seconds 1 --outage 2)

there() { $shell "$@" </dev/null; }

reach_target_machine() {
  has_rdma_device 0 || plug_cable "$peer_guest"
  load_nvme
  wait_for "the other guest" there true
  out=$OUT/${FUNCNAME[1]}
}

qualify() { "$tool" "${usual[@]}" --out "$out" "$@"; }

# expect_failure PATTERN [the tool's arguments]
expect_failure() {
  rm -rf "$out"
  if qualify "${@:2}" &>"$work/said"; then fail "it passed: $(<"$work/said")"; fi
  grep -E "$1" "$work/said" || fail "it did not say '$1': $(<"$work/said")"
}

# expect_rows COUNT PATTERN
expect_rows() { [[ $(grep -cE "^\| $2" "$out/report.md") == "$1" ]] || fail "not $1 rows of '$2' in: $(<"$out/report.md")"; }

# expect_nothing_left [DISKS]: but the bystander's.
expect_nothing_left() {
  find_disks "${1:-0}" || fail "the host has the disks ${disks[*]}"
  if iscsiadm -m node 2>/dev/null | grep local.qualify; then fail "an iSCSI node is left"; fi
  if pgrep -x fio; then fail "fio still runs"; fi
  there "! pgrep -af 'tiderace-[q]ualify-run' && ! ls -d $work/store/tiderace-*" || fail "the target's machine is not clean"
}

ask_bystander() { there "$tiderace status --json --socket $work/socket" | jq -c "$1"; }

bystander_state() { ask_bystander '[[.connections[] | select(.target).id], .volumes[0].writes]'; }

# attach_bystander nvme|iser|srp: another target on the same machine, with a disk here.
attach_bystander() {
  there "[[ -e $work/socket ]] || { $tiderace serve --ram 16MiB --allow any $(printf -- '--listen %s ' {iser,srp,nvme+rdma}"://$target_guest")" \
    "--socket $work/socket --state-dir $work/state &>$work/stdout & }"
  wait_for "the bystander" there grep -q ^ready "$work/stdout"
  # shellcheck disable=SC2094 # it reads the other guest's file
  there cat "$work/stdout" >"$work/stdout"
  case $1 in
    nvme) connect_nvme rdma --keep-alive-tmo=60 ;;
    srp) add_srp_target rxe0 "$(grep -m1 '^id_ext=' "$work/stdout")" ;;
    iser) bash -c "$(grep -m1 '^iscsiadm .*iser -l$' "$work/stdout")" ;;
  esac
  wait_for "the bystander's disk" find_disks 1
  write_pattern 1
  bystander=$(bystander_state)
}

expect_bystander_untouched() {
  expect_nothing_left 1
  [[ $(bystander_state) == "$bystander" ]] || fail "the bystander had $bystander, and now has $(bystander_state)"
  holds_pattern "$disk" 1
}

qualify_survives_a_kill_beside_a_bystander() {
  reach_target_machine
  attach_bystander nvme
  qualify --protocol nvme+rdma --check kill
  expect_rows 1 'nvme\+rdma.kill \| passed'
  expect_rows 32 '.* \| not run'
  expect_bystander_untouched
}

# pass_every_check PROTOCOL DRIVER
pass_every_check() {
  attach_bystander "$2"
  qualify --protocol "$1" --remote "env PASSWORD=hunter2 $shell"
  expect_rows 12 '.* \| passed'
  expect_rows 3 '.*link \| not run .* needs --flap'
  expect_rows 6 '(nvme\+rdma|iser|srp) \| .*iB'
  grep -q '^ok  *rdma' "$out/report.md" || fail "the report lacks the doctor's findings"
  if grep -r hunter2 "$out"; then fail "a secret is in the report"; fi
  expect_bystander_untouched
}

qualify_passes_over_nvme() {
  reach_target_machine
  pass_every_check nvme+rdma nvme
}

qualify_passes_over_iser() {
  reach_target_machine
  pass_every_check iser iser
}

qualify_passes_over_srp() {
  reach_target_machine
  pass_every_check srp srp
}

qualify_reports_corrupted_data() {
  local spoil="dd if=/dev/urandom of=\$(echo $work/store/tiderace-*/disk.img) bs=4k seek=3000 count=1 conv=notrunc,nocreat,fsync"
  reach_target_machine
  BEFORE="kill_and_start $spoil" expect_failure 'written before the fault has changed' --protocol iser --check kill
  expect_rows 1 'iser.kill \| FAILED'
  expect_nothing_left
  BEFORE="image_checksum $spoil" expect_failure 'stores other bytes' --protocol nvme+rdma --check file
  expect_nothing_left
}

target_is_stopped() { there "grep -q '^State:.T' /proc/\$(cat $work/store/tiderace-*/pid)/status" 2>/dev/null; }

qualify_cleans_up_when_interrupted() {
  local pid
  reach_target_machine
  attach_bystander srp
  # As at a terminal, it has a process group of its own, and does not ignore SIGINT.
  set -m
  "$tool" "${usual[@]}" --out "$out" --protocol srp --check stop --check ram --outage 30 &
  pid=$!
  set +m
  wait_for "the target to be stopped" target_is_stopped
  kill -INT -- "-$pid"
  if wait "$pid"; then fail "an interrupted run passed"; fi
  expect_rows 1 'srp.stop \| FAILED .* interrupted'
  expect_rows 1 'srp.ram \| not run .* ended before'
  expect_rows 1 'cleanup \| passed'
  expect_bystander_untouched
}

qualify_writes_a_given_disk_only_if_it_may() {
  local before
  reach_target_machine
  there mke2fs -qF -t ext4 /dev/ram1
  before=$(there cksum /dev/ram1)
  expect_failure 'add --erase' --disk /dev/ram1
  expect_failure 'holds ext4' --disk /dev/ram1 --erase
  expect_failure 'lo .* does not have' --flap lo
  expect_failure 'give its path with --program' --program /nowhere
  [[ $(there cksum /dev/ram1) == "$before" ]] || fail "a refused disk has changed"
  there wipefs --all /dev/ram1
  rm -r "$out"
  qualify --disk /dev/ram1 --erase --protocol srp --check file
  expect_nothing_left
}

# A Soft-RoCE device never connects again once its link has been set down under load (see lib/cables.sh).
renew_device_after_flap() {
  [[ ${LAB_RDMA:-rxe} == rxe ]] || return 0
  {
    until [[ $(</sys/class/net/eth0/operstate) == down ]]; do sleep 0.1; done
    until [[ $(</sys/class/net/eth0/operstate) == up ]]; do sleep 0.1; done
    rdma link delete rxe0
    rdma link add rxe0 type rxe netdev eth0
  } </dev/null &>/dev/null &
}

qualify_flaps_the_link_that_it_is_given() {
  local before
  reach_target_machine
  before=$(there cat /sys/class/net/eth0/carrier_down_count)
  declare -f renew_device_after_flap | $shell "cat >$work/renew.sh"
  BEFORE="flap_link source $work/renew.sh; renew_device_after_flap" qualify --flap eth0 --check link --protocol iser
  (($(there cat /sys/class/net/eth0/carrier_down_count) > before)) || fail "the link never went down"
  expect_nothing_left
}

trap 'there touch /run/done' EXIT
run_scenarios --full \
  qualify_survives_a_kill_beside_a_bystander \
  qualify_reports_corrupted_data \
  qualify_cleans_up_when_interrupted \
  qualify_writes_a_given_disk_only_if_it_may \
  qualify_passes_over_nvme \
  qualify_passes_over_iser \
  qualify_passes_over_srp \
  qualify_flaps_the_link_that_it_is_given
