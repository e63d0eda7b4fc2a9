# shellcheck shell=bash
# shellcheck disable=SC2154 # harness.sh sets the variables
# Starts, asks and stops the target.

is_ready() {
  if has_ended "$target_pid"; then fail "the target ended before it was ready"; fi
  grep -q '^ready' "$work/stdout"
}

# start_target [serve's arguments]
start_target() {
  : >"$work/stdout"
  "$tiderace" serve "$@" --socket "$work/socket" --state-dir "$work/state" >"$work/stdout" 2>>"$work/stderr" &
  target_pid=$!
  echo "$target_pid" >"$work/pid"
  wait_for "the ready line" is_ready
}

# serve SCHEME [serve's arguments]
serve() { start_target "${@:2}" --listen "$1://$address" --allow any; }

ask() { "$tiderace" "$@" --socket "$work/socket"; }

ask_status() { ask status --json; }

status_is() { ask_status >"$work/status" && jq -e "$1" "$work/status" >/dev/null; }

# from_status JQ_FILTER
from_status() { ask_status | jq -cr "$1"; }

# assert_status JQ_CONDITION: true now.
assert_status() { status_is "$1" || fail "not $1: $(jq -c . "$work/status")"; }

# expect_status JQ_CONDITION: true now or soon.
expect_status() { (wait_for "status: $1" status_is "$1") || fail "the last status was $(jq -c . "$work/status")"; }

stop_target() {
  kill -TERM "$target_pid"
  wait_for "the target to stop on SIGTERM" has_ended "$target_pid"
  rm "$work/pid"
  wait "$target_pid" || fail "the target ended with status $? on SIGTERM"
  [[ ! -e $work/socket ]] || fail "the target left its socket behind"
}

# expect_refusal PATTERN [serve's arguments]: status 1 and one line.
expect_refusal() {
  local pattern=$1 status=0
  shift
  timeout 60 "$tiderace" serve "$@" --socket "$work/socket" --state-dir "$work/state" 2>"$work/stderr" || status=$?
  ((status == 1)) || fail "serve ended with status $status instead of 1"
  [[ $(grep -c '^tiderace: ' "$work/stderr") == 1 ]] || fail "not one error line"
  grep -Eq "^tiderace: .*$pattern" "$work/stderr" || fail "the error does not say '$pattern'"
}

# is_refused REASON COMMAND...: the target's log must give the reason.
is_refused() {
  local lines
  lines=$(wc -l <"$work/stderr")
  if "${@:2}"; then fail "${*:2} got in"; fi
  wait_for "the log to say '$1'" target_has_logged "$lines" "$1"
}

target_has_logged() { tail -n "+$(($1 + 1))" "$work/stderr" | grep -q "$2"; }
