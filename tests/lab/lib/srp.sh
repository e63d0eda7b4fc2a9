# shellcheck shell=bash
# shellcheck disable=SC2119,SC2120,SC2154 # the other files set the variables and pass the optional arguments
# Attaches disks with the kernel's ib_srp.

# load_srp [PARAMETER...]: a lost host tries again each second, and holds its I/O back meanwhile.
load_srp() {
  modprobe -r ib_srp
  modprobe ib_srp reconnect_delay=1 fast_io_fail_tmo=off "$@"
}

# add_srp_target DEVICE LINE
add_srp_target() {
  [[ -e /sys/module/ib_srp ]] || load_srp
  printf %s "$2" >"/sys/class/infiniband_srp/srp-$1-1/add_target"
}

# attach_srp DISKS [OPTIONS]: with the first line that the target printed, through $host_device.
attach_srp() {
  add_srp_target "${host_device:-rxe0}" "$(grep -m1 '^id_ext=' "$work/stdout")${2:+,$2}"
  wait_for "$1 disks" find_disks "$1"
  forgive_drops
}

# srp_host ATTRIBUTE
srp_host() { cat /sys/class/srp_host/host*/device/scsi_host/host*/"$1"; }

remove_srp_hosts() {
  local port
  for port in /sys/class/srp_remote_ports/*/delete; do
    if [[ -e $port ]]; then echo 1 >"$port"; fi
  done
  wait_for "the SRP hosts to go" has_no_srp_host
}

has_no_srp_host() { ! compgen -G '/sys/class/srp_host/*' >/dev/null; }
