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

# pause_target LOAD: for a second, once that load has begun. Waits for its end.
pause_target() {
  expect_status ".volumes[0] | .reads + .writes > $(from_status '.volumes[0] | .reads + .writes')"
  kill -STOP "$target_pid"
  sleep 1
  kill -CONT "$target_pid"
  wait "$1"
}

connections() { from_status '.connections | length'; }

# measure_connections PROTOCOL LIMIT_KIB IWARP_LIMIT_KIB: the cost of those that 20 hosts add to 4, after each host has been busy.
measure_connections() {
  local count kib limit=$2
  if is_iwarp; then limit=$3; fi
  add_rdma_device
  count_memory_by_the_page
  serve "$1" --ram 32MiB
  attach "${1/+/-}"
  add_hosts "$1" 2 4
  load_every_host "$1" 4 --bs=4k --size=256k
  count=$(connections) kib=$(resident_kib)
  add_hosts "$1" 5 24
  load_every_host "$1" 24 --bs=4k --size=256k
  count=$(($(connections) - count)) kib=$(($(resident_kib) - kib))
  note "$((kib / count)) KiB for each of $count more connections"
  ((kib / count <= limit)) || fail "a connection costs more than $limit KiB"
  if [[ $1 == nvme+rdma ]]; then
    # Each host fills its queues, and the target stops meanwhile.
    load_every_host "$1" 24 --bs=4k --size=1m --iodepth=254 --rw=randread --verify=0 --time_based --runtime=4 &
    pause_target $!
  fi
  detach
  stop_target
}

an_nvme_queue_costs_little_and_24_hosts_burst() { measure_connections nvme+rdma 128 700; }

an_iser_connection_costs_little() { measure_connections iser 256 2600; }

an_srp_channel_costs_little() { measure_connections srp 256 2600; }

# serve_with_receives SETTING: over all three protocols.
serve_with_receives() {
  add_rdma_device
  cat >"$work/config.toml" <<CONFIG
listen = ["nvme+rdma://$address", "iser://$address", "srp://$address"]
runtime.shared_receives = $1
volumes.disk0.ram = "32MiB"
targets.disk0 = { luns = { 0 = "disk0" }, allow = ["any"] }
CONFIG
  start_target --config "$work/config.toml"
}

# How often the card has told a host that it has no receive.
not_ready_count() { cat /sys/class/infiniband/rxe0/ports/1/hw_counters/send_rnr_err; }

# burst PROTOCOL: four hosts with far more commands than there are receives, at a target that stops for a second.
# Over iWARP, where finding none would end a connection, a queue holds whole windows: here one, of iSER or SRP.
#
# The writes travel in their commands, and are read back one at a time. A Soft-RoCE host fails a queue pair when it must
# send again while a memory registration is queued there.
burst() {
  local before job=(--bs=4k --size=1m --rw=write --verify_pattern=%o --verify=pattern)
  if is_iwarp; then serve_with_receives 160; else serve_with_receives 16; fi
  attach "${1/+/-}"
  add_hosts "$1" 2 4
  load_every_host "$1" 4 "${job[@]}" --iodepth=1 --rw=read --verify=0
  tee /sys/block/{sd?,nvme*}/queue/nomerges <<<2 &>/dev/null || true
  is_iwarp || before=$(not_ready_count)
  load_every_host "$1" 4 "${job[@]}" --iodepth=48 --do_verify=0 --time_based --runtime=5 &
  pause_target $!
  if ! is_iwarp; then
    (($(not_ready_count) > before)) || fail "the receives never ran out"
    note "no receive $(($(not_ready_count) - before)) times"
  fi
  load_every_host "$1" 4 "${job[@]}" --iodepth=1 --verify_only
  assert_status '.devices[0].shared_receive_queues > 0'
  detach
  expect_status '.devices[0].shared_receive_queues == 0'
  stop_target
}

an_nvme_burst_ends_no_connection() { burst nvme+rdma; }

an_iser_burst_ends_no_connection() { burst iser; }

an_srp_burst_ends_no_connection() { burst srp; }

connections_with_receives_of_their_own_verify() {
  local protocol
  serve_with_receives false
  for protocol in nvme-rdma iser srp; do
    attach "$protocol"
    assert_status '.devices[0] | .completion_queues > 0 and .shared_receive_queues == 0'
    run_fio --name=mixed --bsrange=512-256k --size=6m
    detach
  done
  stop_target
}

run_scenarios \
  connections_with_receives_of_their_own_verify \
  --full \
  an_nvme_queue_costs_little_and_24_hosts_burst \
  an_nvme_burst_ends_no_connection \
  an_iser_burst_ends_no_connection \
  an_srp_burst_ends_no_connection \
  an_iser_connection_costs_little \
  an_srp_channel_costs_little
