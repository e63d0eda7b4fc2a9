#!/bin/bash
# Faults that pass, which the kernel's hosts must wait out.
source "${0%/*}/lib/harness.sh"

# Copies files and syncs them until it is told to stop. Each round leaves its number.
churn() {
  local round=0
  until [[ -e $work/churn.stop ]]; do
    dd if="$work/pattern" of="$work/mnt/file$((round % 4))" bs=64k conv=fsync status=none
    read_direct "$work/mnt/file$((round % 4))" | cmp - "$work/pattern"
    echo $((++round)) >"$work/round.new"
    mv "$work/round.new" "$work/round"
  done
}

has_churned_past() {
  if has_ended "$churn_pid"; then fail "the load has failed"; fi
  (($(<"$work/round") > $1 + 1))
}

# ext4_waits_for_a_late_file SCHEME DRIVER
ext4_waits_for_a_late_file() {
  local image=$work/store/disk.img late_until
  mount_store
  cat >"$work/config.toml" <<CONFIG
listen = "$1://$address"
volumes.disk0 = { file = "$image", size = "32MiB" }
targets.disk0 = { luns.0 = "disk0", allow = "any" }
CONFIG
  start_target --config "$work/config.toml"
  attach "$2"
  mke2fs -qF -t ext4 "$disk"
  mount -o errors=remount-ro "$disk" "$work/mnt"
  head -c 256k /dev/urandom >"$work/pattern"
  echo 0 >"$work/round"
  churn &
  churn_pid=$!
  wait_for "the load" has_churned_past 0

  stop_target
  mv "$image" "$image.away"
  start_target --config "$work/config.toml"
  # Counted from when the host is back, so that it meets all of the wait.
  expect_status '.volumes[0].state == "offline" and any(.connections[]; .state == "active")'
  late_until=$(($(now) + 15000))
  while (($(now) < late_until)); do sleep 0.5; done
  mv "$image.away" "$image"
  wait_for "the load to go on" has_churned_past "$(<"$work/round")"

  touch "$work/churn.stop"
  wait "$churn_pid" || fail "the load has failed"
  umount "$work/mnt"
  if dmesg | grep -E 'I/O error|EXT4-fs (error|warning)|JBD2|Aborting journal'; then fail "the host has seen errors"; fi
  note "$(<"$work/round") rounds"
  forgive_drops
  detach
  stop_target
  e2fsck -fn "$image"
}

ext4_waits_for_a_late_file_over_iscsi() { ext4_waits_for_a_late_file iscsi tcp; }

ext4_waits_for_a_late_file_over_nvme_tcp() {
  attach_options='--reconnect-delay 1' ext4_waits_for_a_late_file nvme+tcp nvme-tcp
}

ext4_waits_for_a_late_file_over_iser() {
  add_rdma_device
  ext4_waits_for_a_late_file iser iser
}

ext4_waits_for_a_late_file_over_srp() {
  add_rdma_device
  ext4_waits_for_a_late_file srp srp
}

ext4_waits_for_a_late_file_over_nvme_rdma() {
  add_rdma_device
  attach_options='--reconnect-delay 1' ext4_waits_for_a_late_file nvme+rdma nvme-rdma
}

# The kernel's hosts must take the probes that their cards answer.
idle_rdma_hosts_stay_connected() {
  local driver
  add_rdma_device
  for driver in iser srp nvme-rdma; do
    serve "${driver/-/+}" --ram 32MiB
    attach "$driver"
    sleep 20
    write_pattern 1
    detach
    assert_status '.closed_connections | keys - ["logged_out", "peer_closed", "session_ended"] == []'
    stop_target
  done
}

listener_waits_in_one_line_while_an_srp_host_holds_a_removal_up() {
  add_rdma_device
  serve srp --ram 32MiB
  attach srp
  keep_writing
  : >"$work/stderr"
  remove_rdma_device 0
  expect_status '.devices == [] and .listeners[0].state == "waiting"'
  [[ $(grep -ac 'RDMA listener' "$work/stderr") == 1 ]] || fail "not one line about the listener"
  if grep -a ibverbs-providers "$work/stderr"; then fail "it blames the providers"; fi
  note "removal $elapsed ms"
  stop_target
}

run_scenarios \
  ext4_waits_for_a_late_file_over_iscsi \
  --full \
  ext4_waits_for_a_late_file_over_nvme_tcp \
  ext4_waits_for_a_late_file_over_iser \
  ext4_waits_for_a_late_file_over_srp \
  ext4_waits_for_a_late_file_over_nvme_rdma \
  idle_rdma_hosts_stay_connected \
  listener_waits_in_one_line_while_an_srp_host_holds_a_removal_up
