#!/bin/bash
# The kernel's iscsi_tcp.
source "${0%/*}/lib/harness.sh"

tcp_ram_volume_verifies() { verify_ram_volume iscsi tcp; }

tcp_file_volume_verifies() { verify_file_volume iscsi tcp; }

assert_iscsi_digests() {
  local digest
  for digest in header_digest data_digest; do
    [[ $(cat /sys/class/iscsi_connection/connection*/"$digest") == 1 ]] || fail "no $digest was negotiated"
  done
}

tcp_digests_verify() {
  serve iscsi --ram 32MiB
  discover -I default
  set_node 'node.conn[0].iscsi.HeaderDigest' CRC32C
  set_node 'node.conn[0].iscsi.DataDigest' CRC32C
  iscsiadm -m node -l
  logged_in tcp 1
  assert_iscsi_digests
  verify_sizes
  detach
  stop_target
}

tcp_survives_resets_under_load() { survive_resets iscsi tcp; }

tcp_target_stops_with_a_host_attached() {
  serve iscsi --ram 32MiB
  attach tcp
  write_pattern 2
  stop_target
}

# As tools/run starts it: on loopback, with no `allow`.
the_defaults_admit_both_of_the_kernels_initiators() {
  local driver
  start_target
  for driver in tcp nvme-tcp; do
    attach "$driver"
    run_fio --name=verify --size=1m
    detach
  done
  stop_target
}

hosts_with_digests_and_secrets_notice_no_upgrade() {
  local key auth=node.session.auth
  mount_store
  load_nvme
  key=$(nvme gen-dhchap-key --hmac=0)
  cat >"$work/tiderace.toml" <<TOML
listen = ["iscsi://$address", "nvme+tcp://$address"]
volumes.scsi = { file = "store/scsi.img", size = "32MiB" }
volumes.nvme.ram = "32MiB"
hosts.scsi = { chap_user = "me", chap_secret = "from-the-host" }
hosts.nvme.dhchap_key = "$key"
targets.scsi = { luns.0 = "scsi", allow = "scsi" }
targets.nvme = { luns.0 = "nvme", allow = "nvme" }
TOML
  start_target --config "$work/tiderace.toml"
  iscsiadm -m node -T iqn.2026-12.local.tiderace:scsi -p "$address:3260" -o new
  set_node $auth.authmethod CHAP $auth.username me $auth.password from-the-host \
    'node.conn[0].iscsi.HeaderDigest' CRC32C 'node.conn[0].iscsi.DataDigest' CRC32C
  iscsiadm -m node -l
  assert_iscsi_digests
  nvme connect -t tcp -a "$address" -s 4420 -n nqn.2026-12.local.tiderace:nvme \
    --hdr-digest --data-digest --dhchap-secret="$key"
  upgrade_under_tcp_hosts 2
}

run_scenarios \
  the_defaults_admit_both_of_the_kernels_initiators \
  tcp_digests_verify \
  tcp_target_stops_with_a_host_attached \
  hosts_with_digests_and_secrets_notice_no_upgrade \
  --full \
  tcp_file_volume_verifies \
  tcp_ram_volume_verifies \
  tcp_survives_resets_under_load
