# shellcheck shell=bash
# shellcheck disable=SC2034,SC2154 # variables are shared with the other files
# Reaches the target's machine, and attaches this run's disk and no other.

protocol='' srp_id=''

random_digits() { od -An -N16 -tx1 /dev/urandom | tr -d ' \n' | cut -c "1-$1"; }

# The device behind the route: RoCE and iWARP name their interface, and IPoIB shares its card's PCI function.
find_srp_port() {
  local port card
  for port in $(with_value "$interface" /sys/class/infiniband/*/ports/*/gid_attrs/ndevs/* 2>/dev/null); do
    [[ $port =~ infiniband/([^/]+)/ports/([0-9]+) ]]
    echo "/sys/class/infiniband_srp/srp-${BASH_REMATCH[1]}-${BASH_REMATCH[2]}"
    return
  done
  for card in "/sys/class/net/$interface"/device/infiniband/*; do
    [[ ! -e $card ]] || echo "/sys/class/infiniband_srp/srp-${card##*/}-$(($(<"/sys/class/net/$interface/dev_port") + 1))"
  done
}

need_initiator() {
  local module=ib_$1
  case $1 in
    nvme+rdma) need nvme nvme-cli && module=nvme_rdma ;;
    iser) need iscsiadm open-iscsi ;;
  esac
  if [[ $1 != nvme+rdma ]] && is_among reset "${checks[@]}"; then need sg_reset sg3-utils; fi
  modprobe "$module" || die "cannot load $module; install the kernel's extra modules, or choose others with --protocol"
  [[ $1 == srp ]] || return 0
  SRP_PORT=${SRP_PORT:-$(find_srp_port)}
  [[ -e $SRP_PORT/add_target ]] || die "found no SRP port for $interface; set SRP_PORT to its folder in /sys/class/infiniband_srp"
}

check_host() {
  local route each
  ((EUID == 0)) || die "attaching disks needs root; run this with sudo"
  need fio fio
  need jq jq
  need rdma iproute2
  compgen -G '/sys/class/infiniband/*' >/dev/null || die "$HOSTNAME has no RDMA device; load its card's driver"
  route=$(ip -j route get "$address") || die "there is no route to $address; give this machine's card an address beside it"
  read -r host interface < <(jq -r '.[0] | "\(.prefsrc) \(.dev)"' <<<"$route")
  for each in "${protocols[@]}"; do need_initiator "$each"; done
}

# on_target FUNCTION [ARG...]: one of target.sh. That machine needs no copy of this tree.
on_target() {
  local status=0
  {
    # Nothing runs before all has arrived, and no command can eat the script.
    echo '{ set -euo pipefail; shopt -s inherit_errexit'
    declare -p tiderace folder given_disk flap size name address host port protocol cpus outage
    declare -f say die await
    cat "$repo/benches/fio/targets.sh" "$repo"/tools/lib/qualify/{machine,target}.sh
    echo "${*@Q}; exit; } </dev/null"
  } | timeout --foreground "$deadline" bash -c "$remote bash -s" || status=$?
  ((status != 255)) || die "the command of --remote failed; it must reach the target's machine without a password"
  return "$status"
}

# from_status JQ_FILTER
from_status() { on_target ask status --json | jq -cr "$1"; }

connection_ids() { from_status '[.connections[] | select(.state == "active").id] | sort | join(" ")'; }

# serve ram|file: with a new identity, so that no disk of an earlier check passes for it.
serve() {
  local problem
  disk_id=6$(random_digits 31)
  on_target serve "$1" "$disk_id" >"$step.started.json"
  problem=$(jq -r '[(.listeners[] | select(.state != "listening")), (.volumes[] | select(.state != "online")) | .reason // .state] |
    join("; ")' "$step.started.json")
  [[ -z $problem ]] || die "the target cannot serve: $problem"
  srp_line=$(jq -r '.targets[0].add_target[0] // ""' "$step.started.json")
}

nvme_controllers() { with_value "$nqn" /sys/class/nvme/*/subsysnqn; }

# The host is to wait out each fault. These settings belong to this run's connections, and go with them.
make_patient() {
  local each
  for each in $(iscsi_sessions); do echo 120 >"$each/recovery_tmo"; done
  for each in $(srp_hosts); do
    each=/sys/class/srp_remote_ports/port-${each##*host}:1
    echo 1 >"$each/reconnect_delay"
    echo off >"$each/fast_io_fail_tmo"
  done
  for each in $(nvme_controllers); do
    echo 1 >"$each/reconnect_delay"
    echo 120 >"$each/ctrl_loss_tmo"
  done
}

# While a disk is open, the kernel gives its name to no other. So it is opened first, and identified then.
claim() {
  local block=/sys/block/${1##*/} fd wwid
  exec {fd}<"$1"
  claimed+=("$fd")
  if [[ -e $block/wwid ]]; then wwid=$(<"$block/wwid"); else wwid=$(<"$block/device/wwid"); fi
  [[ ${wwid//-/} == *".$disk_id" ]] || die "$1 is $wwid instead of this run's disk $disk_id, so it is left alone"
  if compgen -G "$block/holders/*" >/dev/null; then
    die "another driver has taken $1; if it is multipathd, blacklist the vendor TIDERACE with the product Qualify"
  fi
}

# connect QUEUES: sets $disks, and $disk to the first.
connect() {
  local each
  claimed=()
  attach "$1"
  for each in "${disks[@]}"; do claim "$each"; done
  disk=${disks[0]}
  make_patient
}

disconnect() {
  local fd
  for fd in "${claimed[@]}"; do exec {fd}<&-; done
  detach
  await "the disk to go" find_disks 0
}

# Detaches what a check has left. That ran in another process, so only the run's names are known here.
clear_host() {
  srp_id=$(grep -so 'id_ext=[0-9a-f]*' "$step.started.json" | sed -n '1s/.*=//p') || true
  attached=$protocol
  if [[ -n $(iscsi_sessions)$(srp_hosts)$(nvme_controllers) ]]; then
    detach
  elif [[ $protocol == iser ]]; then
    iscsi_node -o delete 2>/dev/null || true
  fi
  [[ -z $(iscsi_sessions)$(srp_hosts)$(nvme_controllers) ]] || die "the host is still attached to $name"
}
