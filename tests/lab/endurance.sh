#!/bin/bash
# Every protocol under verifying fio, round after round of upgrades, dropped connections, changes of the config, snapshots,
# moves, and removals of a disk and of the RDMA device. It runs three rounds, or for LAB_MINUTES.
# A full run may take 900 s.
source "${0%/*}/lib/harness.sh"
source "${0%/*}/lib/in_turn.sh"
source "${0%/*}/lib/rounds.sh"

minutes=${LAB_MINUTES:-0}
memory_margin_kib=1024
tls_key=NVMeTLSkey-1:01:AQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQHMnzFi:

hosts=() rdma_hosts=0
# These hosts' volumes are snapshotted and moved, and that one's disk is pulled.
pooled=(iser tcp) pulled=iscsi
declare -A pool_of=([iser]=xfs [tcp]=ext4)

# host NAME URL VOLUME_KEYS [TARGET_KEYS]: a port, a volume and a target of that name, to which attach_NAME_host connects.
host() {
  hosts+=("$1")
  if [[ $2 =~ ^(iser|srp|nvme\+rdma): ]]; then rdma_hosts=$((rdma_hosts + 1)); fi
  echo "ports.$1.listen = '$2'"
  echo "volumes.$1 = { $3 }"
  echo "targets.$1 = { ports = ['$1'], luns = { 0 = '$1' }, ${4:-allow = 'any'} }"
}

print_config() {
  echo "pools.xfs.dir = 'store/xfs/pool'"
  echo "pools.ext4.dir = 'store/ext4/pool'"
  host iscsi "iscsi://$address" "file = '$work/pulled'"
  host iser "iser://$address:3261" "pool = '${pool_of[iser]}', size = '8MiB'"
  host srp "srp://$address" "file = 'store/srp.img', size = '8MiB'"
  host tcp "nvme+tcp://$address" "pool = '${pool_of[tcp]}', size = '8MiB'"
  echo "hosts.guest.tls_key = '$tls_key'"
  host tls "nvme+tls://$address:4422" "ram = '8MiB'" "allow = 'guest'"
  host rdma "nvme+rdma://$address:$nvme_rdma_port" "ram = '8MiB'"
}

# One I/O queue, so that each host writes on one connection.
nvme_options='--reconnect-delay 1 --ctrl-loss-tmo 300 --nr-io-queues 1'

attach_iscsi_host() { bash -c "$(grep -m1 '^iscsiadm .*[0-9] -l$' "$work/stdout")"; }
attach_iser_host() { bash -c "$(grep -m1 '^iscsiadm .*iser -l$' "$work/stdout")"; }
attach_srp_host() { add_srp_target host0 "$(grep -m1 '^id_ext=' "$work/stdout"),ch_count=1"; }
attach_tcp_host() { connect_nvme tcp "$nvme_options"; }
attach_tls_host() {
  start_tlshd
  bash -c "$(grep -m1 '^nvme connect .*--tls$' "$work/stdout" | sed 's/^nvme/nvme-13/') --tls-key $tls_key $nvme_options"
}
attach_rdma_host() { connect_nvme rdma "$nvme_options"; }

make_stores() {
  mount_store
  modprobe -a loop xfs
  mkdir -p "$work"/store/{xfs,ext4/pool}
  truncate -s 400M "$work/xfs.img"
  mkfs.xfs -q "$work/xfs.img"
  mount -o loop "$work/xfs.img" "$work/store/xfs"
  mkdir "$work/store/xfs/pool"
  modprobe scsi_debug dev_size_mb=8
  wait_for "scsi_debug's disk" debug_disk 0
  link_pulled_disk
}

# Sets $disk_at, by host, and the number of $connections.
attach_all() {
  local name each
  # A host that is only waiting for its path to return must not fail its I/O.
  sed -i 's/replacement_timeout = .*/replacement_timeout = 300/' /etc/iscsi/iscsid.conf
  echo 'node.session.iscsi.DefaultTime2Wait = 0' >>/etc/iscsi/iscsid.conf
  for name in "${hosts[@]}"; do
    "attach_${name}_host"
    wait_for "$name's disk" find_disks $((${#disk_at[@]} + 1))
    for each in "${disks[@]}"; do [[ " ${disk_at[*]} " == *" $each "* ]] || disk_at[$name]=$each; done
  done
  # An NVMe host also has an admin queue.
  connections=$((${#hosts[@]} + $(find /sys/class/nvme/ -mindepth 1 -maxdepth 1 | wc -l)))
  expect_status "(.connections | length) == $connections"
}

rings() { find "/proc/$target_pid/fd" -ignore_readdir_race -lname '*io_uring*' | wc -l; }

# The one data core makes a write ring when it first needs one, for all but one of XFS, ext4 and the pulled disk.
has_first_descriptors() {
  write_rings=$(($(rings) - first_rings))
  ((write_rings <= 2 && $(descriptors) == first_descriptors + write_rings))
}

# run_round [STEP]: sets $memory.
run_round() {
  local step
  round=$((round + 1))
  for step in "$@" drop_all_connections change_config take_snapshots move_volumes remove_snapshots pull_disk replace_device \
    check_cold_data; do
    echo "round $round, at $((SECONDS - began)) s: $step"
    "$step"
    assert_fio_lives
  done
  memory=$(resident_kib)
  progress "round $round, at $((SECONDS - began)) s: process $target_pid, $(descriptors) descriptors, $memory KiB"
  (wait_for "the descriptors" has_first_descriptors) ||
    fail "had $first_descriptors descriptors, of which $first_rings rings; now has $(ls -l "/proc/$target_pid/fd")"
}

# assert_memory_near KIB MARGIN WHEN
assert_memory_near() { ((memory - $1 <= $2)) || fail "resident memory grew by $((memory - $1)) KiB from $1 $3"; }

# Each process is measured at the age of one round, so only what is handed over can add up.
run_rounds_with_upgrades() {
  local first
  run_round upgrade_live
  first=$memory
  while ((round < 2 || SECONDS - began < 30 * minutes)); do
    run_round upgrade_live
    assert_memory_near "$first" "$memory_margin_kib" "across the upgrades"
  done
  note "$round upgrades, across which resident memory grew by $((memory - first)) KiB"
}

# An upgrade hides the leaks of the process that it ends, so the last one lives through half of the run.
run_rounds_in_one_process() {
  local young=$memory settled=$memory first=$round
  while ((round == first || SECONDS - began < 60 * minutes)); do
    run_round
    assert_memory_near "$young" $((2 * memory_margin_kib)) "since the last upgrade"
    # In the first third, the allocator's heaps grow to the most that they need.
    if ((SECONDS - began < 40 * minutes)); then settled=$memory; fi
    assert_memory_near "$settled" "$memory_margin_kib" "in one process"
  done
  note "$((round - first)) more rounds in one process, which grew by $((memory - young)) KiB, and by $((memory - settled)) once settled"
}

all_protocols_verify_through_faults_changes_and_upgrades() {
  local round=0 slowest_removal=0 before began memory first_descriptors first_rings write_rings
  count_memory_by_the_page
  lay_cable 0
  add_rdma_device 0
  make_stores
  print_config >"$work/tiderace.toml"
  start_target --config "$work/tiderace.toml"
  attach_all
  before=$(resources)
  first_descriptors=${before##* } first_rings=$(rings)
  start_verifying
  began=$SECONDS
  run_rounds_with_upgrades
  run_rounds_in_one_process
  stop_verifying

  wait_for "the descriptors" has_first_descriptors
  expect_resources "${before% *} $((first_descriptors + write_rings))"
  note "$round rounds in $((SECONDS - began)) s; as at the start, but for $write_rings write rings: $before"
  within 5000 "slowest removal" "$slowest_removal"
  forgive_drops
  detach
  stop_upgraded_target
}

run_scenarios --full all_protocols_verify_through_faults_changes_and_upgrades
