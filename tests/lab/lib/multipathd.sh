# shellcheck shell=bash
# shellcheck disable=SC2120,SC2154 # the other files set the variables and pass the optional arguments
# Runs the real multipathd, and the udev that it needs. udev runs scsi_id whenever a disk is closed after a write.

# Prints where a file of the guest's programs is: among those that were unpacked, or else on the system.
packaged() {
  local root candidate
  root=$(dirname "$(command -v multipath)")/../guest-programs
  for candidate in {"$root",}{,/usr}"/$1"; do
    if [[ -e $candidate ]]; then realpath "$candidate" && return; fi
  done
  fail "the guest's programs have no $1"
}

# exec_packaged NAME PATH [ARG...]: with the libraries that the other programs have.
exec_packaged() {
  local program
  program=$(packaged "$2")
  eval "$(grep '^export ' "$(command -v multipath)")"
  exec -a "$1" "$program" "${@:3}"
}

multipathd() { (exec_packaged multipathd sbin/multipathd "$@"); }

multipathd_is_idle() { [[ $(multipathd show daemon) == *idle* ]]; }

# start_multipathd [CONFIG]: without one, a map with no path keeps its writes, and sends them down the first path that
# passes a check.
start_multipathd() {
  modprobe -a dm_multipath dm_service_time scsi_dh_alua
  [[ -e /lib/multipath ]] || ln -s "$(packaged lib/multipath)" /lib/multipath
  rm -rf /{etc,lib,usr/lib}/udev/rules.d
  mkdir -p /etc/udev/rules.d /etc/multipath
  cat >/etc/udev/rules.d/60-disks.rules <<RULES
KERNEL=="sd*", IMPORT{program}="$(packaged lib/udev/scsi_id) --export --whitelisted -d \$devnode", OPTIONS+="watch"
KERNEL=="dm-*", ENV{DM_NAME}="\$attr{dm/name}", ENV{DM_UUID}="\$attr{dm/uuid}"
RULES
  cat >/etc/multipath.conf <<CONF
defaults {
  find_multipaths greedy
  no_path_retry queue
  polling_interval 1
  max_polling_interval 1
}
CONF
  if (($#)); then echo "$1" >/etc/multipath.conf; fi
  exec_packaged systemd-udevd bin/udevadm &>"$OUT/udevd.log" &
  echo $! >>"$work/daemons"
  wait_for udev test -S /run/udev/control
  exec_packaged multipathd sbin/multipathd -d &>"$OUT/multipathd.log" &
  echo $! >>"$work/daemons"
  wait_for multipathd multipathd_is_idle
}

stop_daemons() {
  local pid
  [[ -e $work/daemons ]] || return 0
  multipathd disablequeueing maps
  while read -r pid; do
    kill "$pid"
    wait_for "process $pid to end" has_ended "$pid"
  done <"$work/daemons"
  rm "$work/daemons"
}
