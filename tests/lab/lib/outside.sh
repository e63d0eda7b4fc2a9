# shellcheck shell=bash
# shellcheck disable=SC2016,SC2034,SC2154 # scripts are expanded outside; variables are shared with the other files
# Runs targets and Ceph natively, in the namespace of tools/lab/outside. The script needs "# Guest: GUEST_OUTSIDE=1".
#
# Commands there start in a folder that is emptied after each scenario. Target NAME keeps its files in NAME.target,
# and the cluster is in ceph. The guest caches the host's files, so read those with `outside cat`.

# For targets to listen on. The guest is 203.0.113.2.
outside_addresses=(203.0.113.11 203.0.113.12 203.0.113.13)

# Each scenario begins with this. Sets $outside_work, the path of the folder.
plug_outside() {
  modprobe virtio_net
  [[ -e /sys/class/net/eth0 ]] || fail "the script lacks the line '# Guest: GUEST_OUTSIDE=1'"
  ip addr replace 203.0.113.2/24 dev eth0
  ip link set eth0 up
  wait_for "the server outside" outside true
  outside_work=$(outside pwd)
  : >"$work/outside"
}

is_plugged_outside() { [[ -e $work/outside ]]; }

# feed_outside INPUT COMMAND...: gives the command's status, output and errors, which must be text. It may take 120 s.
feed_outside() {
  local server answer
  exec {server}<>/dev/tcp/203.0.113.1/7000 || return 255
  printf '%s\0' "$1" $(($# - 1)) "${@:2}" >&"$server"
  # Bash would read a socket byte by byte.
  mapfile -d '' answer < <(cat <&"$server")
  exec {server}>&-
  ((${#answer[@]} == 3)) || return 255
  printf %s "${answer[1]}"
  printf %s "${answer[2]}" >&2
  return "${answer[0]}"
}

# outside COMMAND...
outside() { feed_outside '' "$@"; }

# write_outside FILE: from standard input.
write_outside() { feed_outside "$(cat)"$'\n' tee "$1" >/dev/null; }

# launch_outside NAME [serve's arguments]: does not wait. The same name gets the same state folder again.
launch_outside() {
  outside bash -ec '
    mkdir -p "$0"
    [[ ! -e $0/pid ]] || { echo "$0 is still running" >&2; exit 1; }
    rm -f "$0/status"
    : >"$0/stdout"
    (
      set +e
      "$@" --socket "$PWD/$0/socket" --state-dir "$PWD/$0/state" >"$0/stdout" 2>>"$0/stderr" &
      echo $! >"$0/pid"
      wait $!
      echo $? >"$0/status"
      rm "$0/pid"
    ) </dev/null &>/dev/null &
    until [[ -s $0/pid || -e $0/status ]]; do sleep 0.01; done' "$1.target" "$tiderace" serve "${@:2}"
}

has_ended_outside() { outside test ! -e "$1.target/pid"; }

is_ready_outside() {
  if has_ended_outside "$1"; then fail "$1 ended before it was ready"; fi
  outside grep -q '^ready' "$1.target/stdout"
}

# start_outside NAME [serve's arguments]
start_outside() {
  launch_outside "$@"
  wait_for "the ready line of $1" is_ready_outside "$1"
}

# ask_outside NAME [tiderace's arguments]
ask_outside() { outside "$tiderace" "${@:2}" --socket "$outside_work/$1.target/socket"; }

# signal_outside NAME SIGNAL: STOP freezes it, and CONT thaws it.
signal_outside() { outside bash -c 'kill -s "$1" "$(<"$0/pid")"' "$1.target" "$2"; }

kill_outside() {
  signal_outside "$1" KILL
  wait_for "the end of $1" has_ended_outside "$1"
}

stop_outside() {
  local status
  signal_outside "$1" TERM
  wait_for "$1 to stop on SIGTERM" has_ended_outside "$1"
  status=$(outside cat "$1.target/status")
  ((status == 0)) || fail "$1 ended with status $status on SIGTERM"
}

# ceph_outside up|down|run|full [ARG...]: tools/ceph, without its DIR. The config is $outside_work/ceph/ceph.conf.
ceph_outside() { outside "${BASH_SOURCE[0]%/*}/../../../tools/ceph" "$1" ceph "${@:2}"; }

# The rest is for harness.sh.

outside_logs() { if is_plugged_outside; then outside bash -c 'tail -vn +1 ./*.target/std{out,err}'; fi; }

# signal_all_outside SIGNAL
signal_all_outside() { outside bash -c 'cat ./*.target/pid ceph/*.pid | xargs -r kill -s "$0"' "$1"; }

# A logout would wait for a frozen target.
thaw_outside() { if is_plugged_outside; then signal_all_outside CONT; fi; }

clear_outside() {
  is_plugged_outside || return 0
  signal_all_outside KILL
  outside bash -c 'while compgen -G "*.target/pid"; do sleep 0.05; done; find . -mindepth 1 -delete'
}
