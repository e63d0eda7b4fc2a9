# shellcheck shell=bash
# shellcheck disable=SC2154 # tools/fio and tools/qualify set the variables
# Attaches the benchmark's disk with the kernel's initiator, and touches no other.

iscsi_node() {
  local interface=default
  [[ $protocol == iscsi ]] || interface=iser
  iscsiadm -m node -T "$iqn" -p "$address:$port" -I "$interface" "$@" >/dev/null
}

# with_value VALUE FILE...: prints the folders of the files that hold it.
with_value() {
  local file
  for file in "${@:2}"; do
    if [[ -e $file && $(<"$file") == "$1" ]]; then echo "${file%/*}"; fi
  done
}

iscsi_sessions() { with_value "$iqn" /sys/class/iscsi_session/*/targetname; }

srp_hosts() { with_value "0x$srp_id" /sys/class/scsi_host/*/id_ext; }

# Sets $disks, and says whether there are that many.
find_disks() {
  local owner path
  disks=()
  for owner in $(iscsi_sessions) $(srp_hosts) $(with_value "$nqn" /sys/class/{nvme,nvme-subsystem}/*/subsysnqn); do
    for path in "$owner"/device/target*/*/block/* "$owner"/nvme*n*; do
      if [[ -b /dev/${path##*/} ]]; then disks+=("/dev/${path##*/}"); fi
    done
  done
  ((${#disks[@]} == $1))
}

# The kernel makes a disk's node a moment before the disk can be opened.
can_open_disks() {
  local each
  for each in "${disks[@]}"; do true 2>/dev/null <"$each" || return; done
}

# add_srp_target PORT LINE: for a moment after its host has gone, ib_srp still says that the target exists.
add_srp_target() {
  local said
  if said=$(LC_ALL=C printf %s "$2" 2>&1 >"$1/add_target"); then return; fi
  [[ $said == *"File exists"* ]] || die "ib_srp cannot attach the target: $said"
  return 1
}

# attach CONNECTIONS: a connection stays on one data core, so each core needs one.
attach() {
  local count=1 ports
  attached=$protocol
  case $protocol in
    iscsi | iser)
      count=$1
      iscsi_node -o new
      iscsi_node -o update -n node.session.nr_sessions -v "$1"
      iscsi_node -l
      ;;
    srp)
      modprobe ib_srp
      ports=(/sys/class/infiniband_srp/*)
      srp_id=${srp_line#id_ext=} srp_id=${srp_id%%,*}
      await "ib_srp to forget the target" add_srp_target "${SRP_PORT:-${ports[0]}}" "$srp_line,ch_count=$1"
      ;;
    nvme+*)
      modprobe "nvme_${protocol#nvme+}"
      nvme connect -t "${protocol#nvme+}" -a "$address" -s "$port" -n "$nqn" --nr-io-queues "$1" >/dev/null
      ;;
  esac
  await "the disk over $protocol" find_disks "$count"
  await "the disk to open" can_open_disks
}

srp_is_gone() { [[ -z $(srp_hosts) ]]; }

detach() {
  local host
  case $attached in
    iscsi | iser)
      # A login that failed leaves a node without a session.
      [[ -z $(iscsi_sessions) ]] || iscsi_node -u
      iscsi_node -o delete
      ;;
    srp)
      for host in $(srp_hosts); do echo 1 >"/sys/class/srp_remote_ports/port-${host##*host}:1/delete"; done
      await "the SRP host to go" srp_is_gone
      ;;
    nvme+*) nvme disconnect -n "$nqn" >/dev/null ;;
  esac
  attached=
}
