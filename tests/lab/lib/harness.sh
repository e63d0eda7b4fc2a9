# shellcheck shell=bash
# Runs scenarios inside the guest. A boot script sources this, defines one function for each scenario
# and ends with `run_scenarios NAME... [--full NAME...]`, where a quick run stops at --full.
# Its arguments: the program, then the scenarios wanted (default: all).
#
# A scenario runs under `set -e`, which ignores a failure in `! command`, left of `&&`, in `local x=$(...)`
# and in a function called as a condition. So write checks as `test || fail "why"`.

[[ -f /guest-out/.boot ]] || {
  echo "$0 changes disks and devices: run it through tools/lab/run" >&2
  exit 1
}

tiderace=${1:?the path of the tiderace program}
wanted=("${@:2}")
address=192.0.2.1
work=/run/lab

# shellcheck source=tests/lab/lib/target.sh
source "${BASH_SOURCE[0]%/*}/target.sh"
# shellcheck source=tests/lab/lib/initiator.sh
source "${BASH_SOURCE[0]%/*}/initiator.sh"
# shellcheck source=tests/lab/lib/srp.sh
source "${BASH_SOURCE[0]%/*}/srp.sh"
# shellcheck source=tests/lab/lib/nvme.sh
source "${BASH_SOURCE[0]%/*}/nvme.sh"
# shellcheck source=tests/lab/lib/tls.sh
source "${BASH_SOURCE[0]%/*}/tls.sh"
# shellcheck source=tests/lab/lib/hanging.sh
source "${BASH_SOURCE[0]%/*}/hanging.sh"
# shellcheck source=tests/lab/lib/cables.sh
source "${BASH_SOURCE[0]%/*}/cables.sh"
# shellcheck source=tests/lab/lib/disks.sh
source "${BASH_SOURCE[0]%/*}/disks.sh"
# shellcheck source=tests/lab/lib/paths.sh
source "${BASH_SOURCE[0]%/*}/paths.sh"
# shellcheck source=tests/lab/lib/multipathd.sh
source "${BASH_SOURCE[0]%/*}/multipathd.sh"
# shellcheck source=tests/lab/lib/measure.sh
source "${BASH_SOURCE[0]%/*}/measure.sh"
# shellcheck source=tests/lab/lib/upgrades.sh
source "${BASH_SOURCE[0]%/*}/upgrades.sh"
# shellcheck source=tests/lab/lib/outside.sh
source "${BASH_SOURCE[0]%/*}/outside.sh"

fail() {
  echo "FAIL: $*" >&2
  exit 1
}

# wait_for WHAT COMMAND...: the deadline only catches a hang.
wait_for() {
  local what=$1 deadline=$((SECONDS + ${patience:-60}))
  shift
  until "$@"; do
    ((SECONDS < deadline)) || fail "timed out waiting for $what"
    sleep 0.2
  done
}

# A line for whoever watches a long scenario.
progress() { echo "  $*" >&"$console"; }

has_ended() { ! kill -0 "$1" 2>/dev/null; }

prepare_guest() {
  modprobe -a dummy rdma_ucm sd_mod ib_iser iscsi_tcp ext4 dm_mod
  # Newer kernels have these built in, under other names.
  modprobe -aq crc32_generic crc32c_generic || true
  load_rdma_driver
  modprobe brd rd_nr=2 rd_size=$((256 * 1024))
  add_link 0
  start_iscsid
}

check_kernel_log() {
  dmesg >"$work/dmesg"
  if grep -E -A30 'WARNING:|BUG:|Oops|Call Trace|blocked for more than|segfault' "$work/dmesg"; then
    fail "the kernel complained"
  fi
}

# Undoes whatever a scenario left, so that one failure does not fail the rest.
clean_up() {
  local pid
  pid=$(cat "$work/pid" 2>/dev/null)
  dmsetup info -c --noheadings -o name -S suspended=Suspended | xargs -rn1 dmsetup resume
  (thaw_outside)
  (stop_daemons)
  if [[ -e $work/load.pid ]]; then (end_load); fi
  if [[ -e /dev/mapper/paths ]]; then dmsetup remove --force --retry paths; fi
  timeout 20 umount --recursive "$work/mnt"
  timeout 20 iscsiadm -m node -U all
  iscsiadm -m node -o delete
  (remove_srp_hosts)
  remove_controllers
  (stop_tlshd)
  (forget_tls_keys)
  if [[ -n $pid ]] && kill -KILL "$pid"; then (wait_for "the target's end" has_ended "$pid"); fi
  (clear_outside)
  umount "$work/store" || umount -l "$work/store"
  if [[ -e /sys/block/md0 ]]; then MDADM_NO_UDEV=1 mdadm --stop /dev/md0; fi
  dmsetup remove_all
  dmsetup mknodes
  losetup --detach-all
  rm -rf "$work"
} &>/dev/null

# in_strict_shell FUNCTION: must not be called as a condition, which would switch `set -e` off.
in_strict_shell() {
  (
    set -Eeuo pipefail
    shopt -s inherit_errexit
    trap 'echo "FAIL: status $? at ${BASH_SOURCE[0]##*/}:$LINENO: $BASH_COMMAND" >&2' ERR
    "$1"
  )
}

run_scenario() {
  local name=$1 start=$SECONDS status
  mkdir -p "$work"/{mnt,store}
  : >"$work/notes"
  dmesg -c >>"$OUT/kernel.log"
  in_strict_shell "$name" &>"$OUT/$name.log"
  status=$?
  (check_kernel_log) &>>"$OUT/$name.log" || status=1
  cat "$work/stdout" "$work/stderr" &>"$OUT/$name.target.log"
  if [[ -e $work/tlshd.log ]]; then cp "$work/tlshd.log" "$OUT/$name.tlshd.log"; fi
  (outside_logs) &>>"$OUT/$name.target.log"
  if ((status == 0)); then
    echo "ok $name ($((SECONDS - start)) s)$(sed '1s/^/: /; 2,$s/^/; /' "$work/notes" | tr -d '\n')"
  else
    echo "FAILED $name ($((SECONDS - start)) s)"
    tail -n 30 "$OUT/$name.log" "$OUT/$name.target.log" "$work/dmesg" | sed 's/^/    /'
  fi
  clean_up
  return "$status"
}

run_scenarios() {
  local name status failures=0 full=false
  exec {console}>&1
  set +e
  in_strict_shell prepare_guest
  status=$?
  ((status == 0)) || fail "could not prepare the guest"
  for name; do
    if [[ $name == --full ]]; then full=true && continue; fi
    ((${#wanted[@]} == 0)) || [[ " ${wanted[*]} " == *" $name "* ]] || continue
    if $full && [[ -n ${LAB_QUICK:-} ]]; then echo "left to a full run: $name" && continue; fi
    run_scenario "$name"
    failures=$((failures + ($? != 0)))
  done
  ((failures == 0))
}
