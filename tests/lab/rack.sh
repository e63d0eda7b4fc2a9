#!/bin/bash
# Many connections over RDMA: what each costs, and bursts into shared receive queues.
source "${0%/*}/lib/harness.sh"

nqn=nqn.2026-12.local.tiderace:disk0

# add_hosts PROTOCOL FIRST LAST: each is a controller, a session or a nexus of its own.
add_hosts() {
  local host
  for host in $(seq "$2" "$3"); do
    case $1 in
      nvme+rdma) echo "transport=rdma,traddr=$address,trsvcid=4420,nqn=$nqn,duplicate_connect" >/dev/nvme-fabrics ;;
      iser) iscsiadm -m session -r "$(iscsiadm -m session | sed -n '1s/.*\[\([0-9]*\)\].*/\1/p')" -o new ;;
      srp) add_srp_target rxe0 "$(grep -m1 '^id_ext=' "$work/stdout"),initiator_ext=$host" ;;
    esac
  done
}

# load_every_host PROTOCOL HOSTS [fio's arguments]: verifies a part of the volume through each, all at once.
load_every_host() {
  local index jobs=()
  if [[ $1 == nvme+rdma ]]; then
    wait_for "the disk" find_disks 1
    echo round-robin | tee /sys/class/nvme-subsystem/*/iopolicy >/dev/null
  else
    wait_for "$2 disks" find_disks "$2"
  fi
  for ((index = 0; index < $2; index++)); do
    jobs+=(--name="host$index" --filename="${disks[index % ${#disks[@]}]}" --offset="${index}m")
  done
  run_fio --thread "${@:3}" "${jobs[@]}"
}

connections() { from_status '.connections | length'; }

# measure_connections PROTOCOL LIMIT_KIB: the cost of those that 20 hosts add to 4, after each host has been busy.
measure_connections() {
  local count kib
  add_rdma_device
  serve "$1" --ram 32MiB
  attach "${1/+/-}"
  add_hosts "$1" 2 4
  load_every_host "$1" 4 --bs=4k --size=256k
  count=$(connections) kib=$(resident_kib)
  add_hosts "$1" 5 24
  load_every_host "$1" 24 --bs=4k --size=256k
  count=$(($(connections) - count)) kib=$(($(resident_kib) - kib))
  note "$((kib / count)) KiB for each of $count more connections"
  ((kib / count <= $2)) || fail "a connection costs more than $2 KiB"
  detach
  stop_target
}

an_nvme_queue_costs_little() { measure_connections nvme+rdma 128; }

an_iser_connection_costs_little() { measure_connections iser 256; }

an_srp_channel_costs_little() { measure_connections srp 256; }

run_scenarios an_nvme_queue_costs_little --full an_iser_connection_costs_little an_srp_channel_costs_little
