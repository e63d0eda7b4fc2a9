# shellcheck shell=bash
# shellcheck disable=SC2034,SC2154 # variables are shared with the other files
# Runs each step under a deadline, keeps its verdict, and cleans up however it ends.

declare -A verdicts=() details=() durations=()
running='' step_pid='' needs_clearing=''

# Adds a remark to the step's row in the report.
note() { echo "$*" >"$step.note"; }

# record STEP VERDICT DETAIL
record() {
  verdicts[$1]=$2 details[$1]=$3
  echo "$1: $2${3:+: $3}"
}

# The step has a process group of its own, which holds all that it has started here.
end_step() {
  local tries=0
  [[ -n $step_pid ]] || return 0
  # An attach may still finish in the kernel. But fio with I/O under way may end only once its disk is detached.
  while kill -KILL -- "-$step_pid" 2>/dev/null && ((++tries < 50)); do sleep 0.2; done
  step_pid=''
}

# run_step NAME FUNCTION
run_step() {
  local start=$SECONDS status=0 reason=''
  running=$1 step=$logs/$1
  set -m
  (
    set -E
    trap 'echo "failed with status $?: $BASH_COMMAND" >&2' ERR
    "$2"
  ) </dev/null &>"$step.log" &
  step_pid=$!
  set +m
  while kill -0 "$step_pid" 2>/dev/null && ((SECONDS - start < deadline)); do sleep 0.5; done
  if kill -0 "$step_pid" 2>/dev/null; then
    status=1 reason="it did not end within $deadline s; if it was only slow, raise --deadline"
    disown "$step_pid"
  else
    wait "$step_pid" || status=$?
  fi
  end_step
  running='' durations[$1]=$((SECONDS - start))
  if ((status != 0)); then
    [[ -n $reason ]] || reason=$(sed -n '/^qualify: /{s///p;q}' "$step.log")
    [[ -n $reason ]] || reason=$(grep -m1 -B1 '^failed with status' "$step.log" | paste -sd' ') || true
    record "$1" FAILED "$reason (logs/$1.log)"
  elif [[ $1 == *.speed ]]; then
    record "$1" measured ''
  else
    record "$1" passed "$(cat "$step.note" 2>/dev/null || true)"
  fi
  rm -f "$step".{note,stop}
}

# The host goes first, since it detaches fastest from a target that answers.
clear_check() {
  local status=0
  (clear_host) &>>"$step.log" || status=1
  (on_target clear_target) >>"$step.target.log" 2>>"$step.log" || status=1
  return "$status"
}

run_check() {
  needs_clearing=1
  run_step "$protocol.$1" "check_$1"
  # The next check would meet what this one has left. `finish` tries again.
  clear_check || exit 1
  needs_clearing=''
}

finish() {
  local cleared=true
  trap '' INT TERM HUP PIPE
  set +e
  [[ -z $step_pid ]] || disown "$step_pid"
  end_step
  [[ -z $running ]] || record "$running" FAILED "it was interrupted"
  if [[ -n $needs_clearing ]]; then clear_check || cleared=false; fi
  if $cleared; then (on_target remove_image) &>"$logs/cleanup.log" || cleared=false; fi
  if $cleared; then
    record cleanup passed ''
  else
    record cleanup FAILED "if they are left, detach the target $name here, end the process that has $folder/socket on the target's machine, and remove that folder"
  fi
  write_report >"$out/report.md"
  echo "$(outcome). The report is $out/report.md"
  if [[ $(outcome) == PASSED* ]]; then exit 0; else exit 1; fi
}
