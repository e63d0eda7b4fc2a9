# shellcheck shell=bash
# shellcheck disable=SC2034,SC2154 # variables are shared with the other files
# Attaches disks with the kernel's initiators.

start_iscsid() {
  mkdir -p /etc/iscsi /run/lock/iscsi /var/lib/iscsi
  # The host's own nodes show through the overlay.
  rm -rf /etc/iscsi/* /var/lib/iscsi/*
  echo InitiatorName=iqn.2026-12.local.test:guest >/etc/iscsi/initiatorname.iscsi
  # Without these, open-iscsi's built-in defaults apply, and they differ from what distributions ship.
  cat >/etc/iscsi/iscsid.conf <<CONF
node.conn[0].timeo.noop_out_interval = 5
node.conn[0].timeo.noop_out_timeout = 5
node.session.timeo.replacement_timeout = 15
node.session.initial_login_retry_max = 2
CONF
  iscsid -f &>"$OUT/iscsid.log" &
  wait_for iscsid grep -q ISCSIADM_ABSTRACT_NAMESPACE /proc/net/unix
}

# Sets $disks to every attached disk, and $disk to the first.
find_disks() {
  local path
  disks=()
  for path in /sys/class/{iscsi_session,srp_host}/*/device/target*/*/block/* /sys/class/nvme-subsystem/*/nvme*n*; do
    if [[ -b /dev/${path##*/} ]]; then disks+=("/dev/${path##*/}"); fi
  done
  disk=${disks[0]:-}
  ((${#disks[@]} == $1))
}

# logged_in DRIVER COUNT
logged_in() {
  local drivers
  wait_for "$2 disks" find_disks "$2"
  drivers=$(iscsiadm -m session | cut -d: -f1 | sort -u)
  [[ $drivers == "$1" ]] || fail "attached through $drivers instead of $1"
  forgive_drops
}

# attach tcp|iser|srp|nvme-tcp|nvme-rdma: uses the very line that the target printed, and any $attach_options.
attach() {
  local ending='[0-9] -l'
  case $1 in
    srp) attach_srp 1 "${attach_options:-}" ;;
    nvme-*)
      connect_nvme "${1#nvme-}" "${attach_options:-}"
      wait_for "the disk" find_disks 1
      forgive_drops
      ;;
    *)
      [[ $1 != iser ]] || ending='iser -l'
      bash -c "$(grep -m1 "^iscsiadm .*$ending\$" "$work/stdout")"
      logged_in "$1" 1
      ;;
  esac
}

discover() { iscsiadm -m discovery -t st -p "$address:3260" "$@"; }

# set_node NAME VALUE...
set_node() {
  local pairs=()
  while (($#)); do
    pairs+=(-n "$1" -v "$2")
    shift 2
  done
  iscsiadm -m node -o update "${pairs[@]}"
}

# session_at ADDRESS: prints the sysfs folder of the session with that portal.
session_at() {
  local connection
  for connection in /sys/class/iscsi_connection/connection*; do
    [[ $(<"$connection/persistent_address") == "$1" ]] || continue
    connection=${connection##*/connection}
    echo "/sys/class/iscsi_session/session${connection%:*}"
    return
  done
  fail "there is no session with $1"
}

# disk_of SESSION [LUN]
disk_of() {
  local found=("$1"/device/target*/*:"${2:-0}"/block/*)
  [[ -b /dev/${found[0]##*/} ]] || fail "$1 has no LUN ${2:-0}"
  echo "/dev/${found[0]##*/}"
}

is_logged_in() { [[ $(<"$1/state") == LOGGED_IN ]]; }

has_dropped() { ! is_logged_in "$1"; }

# After a fault, so that `detach` objects only to later drops.
forgive_drops() { kernel_log_at_login=$(dmesg | wc -l); }

detach() {
  # The initiator reconnects and retries by itself, which would hide a dropped connection.
  dmesg | tail -n "+$((kernel_log_at_login + 1))" >"$work/attached.log"
  if grep -E 'conn error|ping timeout|recovery timed out|ib_srp: (failed|reconnect|received DREQ)|nvme.*(error recovery|Reconnecting|timeout)' "$work/attached.log"; then fail "the connection dropped"; fi
  if compgen -G '/sys/class/iscsi_session/*' >/dev/null; then iscsiadm -m node -u; fi
  remove_srp_hosts
  remove_controllers
  expect_status '.connections == []'
}

# expect_sense KEY DESCRIPTION [sg_raw's arguments]
expect_sense() {
  local key=$1 description=$2 answer
  shift 2
  if answer=$(sg_raw "$@" 2>&1); then fail "sg_raw $* succeeded"; fi
  [[ $answer == *"Sense key: $key"*"$description"* ]] || fail "expected $key, $description; got: $answer"
}
