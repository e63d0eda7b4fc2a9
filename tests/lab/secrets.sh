#!/bin/bash
# CHAP with open-iscsi, and DH-HMAC-CHAP and TLS with the kernel's NVMe host.
source "${0%/*}/lib/harness.sh"

nqn=nqn.2026-12.local.tiderace:t

# serve_guarded LISTENERS: the rest of the config comes on standard input.
serve_guarded() {
  add_rdma_device
  {
    echo "listen = [$(printf "'%s'," "$@")]"
    printf '%s\n' 'volumes.a.ram = "4MiB"' 'targets.t = { luns.0 = "a", allow = "h" }'
    cat
  } >"$work/tiderace.toml"
  start_target --config "$work/tiderace.toml"
}

discover_as() {
  local record=(iscsiadm -m discoverydb -t st -p "$address:3260" -I "$1") key=discovery.sendtargets.auth
  "${record[@]}" -o new
  "${record[@]}" -o update -n $key.authmethod -v CHAP -n $key.username -v seeker -n $key.password -v "$2"
  "${record[@]}" --discover
}

open_iscsi_gets_in_only_with_the_right_secret() {
  local key=node.session.auth algorithm
  serve_guarded "iscsi://$address" "iser://$address:$iser_port" <<TOML
discovery = { chap_user = "seeker", chap_secret = "for-discovery" }
hosts.h = { chap_user = "me", chap_secret = "from-the-host", chap_target_user = "box", chap_target_secret = "from-the-target" }
TOML
  is_refused 'must authenticate' discover -I default
  is_refused 'secret is wrong' discover_as default wrong-secret
  discover_as default for-discovery
  if is_iwarp; then iscsiadm -m node -p "$address:$iser_port" -o delete; fi
  is_refused 'must authenticate' iscsiadm -m node -l
  set_node $key.authmethod CHAP $key.username me $key.password wrong-secret
  is_refused 'secret is wrong' iscsiadm -m node -l
  set_node $key.password from-the-host $key.username_in box $key.password_in from-the-target
  for algorithm in MD5 SHA1 SHA256 SHA3-256; do
    set_node $key.chap_algs "$algorithm"
    iscsiadm -m node -l
    iscsiadm -m node -u
  done
  set_node $key.password_in wrong-secret
  if iscsiadm -m node -l; then fail "the host took a target that has another secret"; fi
  iscsiadm -m node -o delete
  iscsiadm -m node -T iqn.2026-12.local.tiderace:t -p "$address:$iser_port" -I iser -o new
  set_node $key.authmethod CHAP $key.username me $key.password from-the-host $key.username_in box $key.password_in from-the-target
  iscsiadm -m node -l
  logged_in iser 1
  write_pattern 1
  holds_pattern "$disk" 1
  detach
  stop_target
}

connect() {
  local port=4420
  [[ $1 == tcp ]] || port=$nvme_rdma_port
  nvme connect -t "$1" -a "$address" -s "$port" -n "$nqn" --nr-io-queues=2 "${@:2}"
}

has_authenticated_after() { (($(dmesg | grep -c 'qid 0: controller authenticated') > $1)); }

the_kernels_nvme_host_gets_in_only_with_the_right_key() {
  local key ours wrong transport before
  load_nvme
  key=$(nvme gen-dhchap-key --hmac=0) wrong=$(nvme gen-dhchap-key --hmac=0)
  # The same kind of secret, but bound to its owner's name by SHA-256.
  ours=$(nvme gen-dhchap-key --hmac=0 | sed 's/:00:/:01:/')
  serve_guarded "nvme+tcp://$address" "nvme+rdma://$address:$nvme_rdma_port" \
    <<<"hosts.h = { dhchap_key = '$key', dhchap_target_key = '$ours' }"
  if connect tcp; then fail "a host without a key got in"; fi
  is_refused 'secret is wrong' connect tcp --dhchap-secret="$wrong"
  is_refused 'gave DH-HMAC-CHAP up' connect tcp --dhchap-secret="$key" --dhchap-ctrl-secret="$wrong"
  connect tcp --dhchap-secret="$key"
  remove_controllers
  for transport in tcp rdma; do
    connect "$transport" --dhchap-secret="$key" --dhchap-ctrl-secret="$ours"
    wait_for "the disk" find_disks 1
    forgive_drops
    write_pattern 1
    # Writing a key makes the host authenticate its open queues again.
    before=$(dmesg | grep -c 'qid 0: controller authenticated')
    printf %s "$key" | tee /sys/class/nvme/*/dhchap_secret >/dev/null
    wait_for "a second authentication" has_authenticated_after "$before"
    holds_pattern "$disk" 1
    detach
  done
  if grep -F "${key:10:20}" "$work/stderr"; then fail "the key is in the log"; fi
  stop_target
}

# use_tls_key KEY [IDENTITY_VERSION [SUBSYSTEM]]: it becomes the host's only one.
use_tls_key() {
  forget_tls_keys
  nvme-13 check-tls-key --keydata="$1" --subsysnqn="${3:-$nqn}" --identity="${2:-1}" --insert
}

# connect_tls PORT [nvme connect's arguments]
connect_tls() { nvme-13 connect -t tcp -a "$address" -s "$1" -n "$nqn" --nr-io-queues=2 "${@:2}"; }

# The kernel makes the records on port 4420, and the target on 4421. Sets $key, and $others_key for another host.
serve_tls() {
  start_tlshd
  key=$(nvme-13 gen-tls-key) others_key=$(nvme-13 gen-tls-key)
  echo "$key" >"$work/guest.psk"
  cat >"$work/tiderace.toml" <<TOML
ports.kernel.listen = "nvme+tls://$address:4420"
ports.user = { listen = "nvme+tls://$address:4421", kernel_tls = false }
volumes.a.ram = "32MiB"
targets.t = { luns.0 = "a", allow = ["guest", "other"] }
hosts.guest = { names = "$(</etc/nvme/hostnqn)", tls_key_file = "guest.psk" }
hosts.other = { names = "nqn.2026-12.local.test:other", tls_key = "$others_key" }
TOML
  start_target --config "$work/tiderace.toml"
}

# attach_tls PORT: checks who makes the records.
attach_tls() {
  connect_tls "$1" --tls
  wait_for "the disk" find_disks 1
  forgive_drops
  ask connection show "$(from_status '.connections[-1].id')" --json |
    jq -e ".negotiated.kernel_tls == \"$( (($1 == 4420)) && echo true || echo false)\""
}

tlshd_gets_in_only_with_the_right_key_and_stays_through_upgrades() {
  local key others_key port version=0 ids
  serve_tls
  is_refused 'takes only TLS' connect_tls 4420
  use_tls_key "$(nvme-13 gen-tls-key)"
  is_refused 'TLS key is wrong' connect_tls 4420 --tls
  use_tls_key "$others_key"
  is_refused 'TLS key is wrong' connect_tls 4420 --tls
  for port in 4420 4421; do
    use_tls_key "$key" $((version++))
    attach_tls "$port"
    ids=$(connection_ids)
    start_load --bsrange=512-160k --verify_backlog=16 --iodepth=4
    upgrade_target
    expect_load_on "$disk"
    stop_load
    assert_connections "$ids"
    detach
  done
  if grep -F "${key:16:20}" "$work/stderr" "$work/stdout"; then fail "the key is in the log"; fi
  stop_upgraded_target
}

tls_verifies_every_size_and_follows_discovery_and_a_new_key() {
  local key others_key port
  serve_tls
  use_tls_key "$key" 1 nqn.2014-08.org.nvmexpress.discovery
  nvme-13 discover -t tcp -a "$address" --tls | tee "$work/log"
  (($(grep -Ec '^(treq: +required|sectype: +tls13)' "$work/log") == 4)) || fail "discovery does not demand TLS"
  for port in 4420 4421; do
    use_tls_key "$key"
    attach_tls "$port"
    allow_largest_requests
    verify_sizes
    key=$(nvme-13 gen-tls-key | tee "$work/guest.psk")
    ask apply "$work/tiderace.toml"
    write_pattern 8
    holds_pattern "$disk" 8
    detach
    is_refused 'TLS key is wrong' connect_tls "$port" --tls
  done
  stop_target
}

# A key of ones, as libnvme derives it for the names below.
kernel_tls_tells_a_key_update_from_a_goodbye() {
  local client=(openssl s_client -brief -connect "$address:4420"
    -psk 3e387d9ccbc2c5b02089b418fbedeead54180db3e9e6e16fce3ddf7016e3ddc7
    -psk_identity 'NVMe0R01 nqn.2026-12.local.test:host1 nqn.2026-12.local.tiderace:disk0')
  modprobe tls
  serve_guarded "nvme+tls://$address" <<<'hosts.h.tls_key = "NVMeTLSkey-1:01:AQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQHMnzFi:"'
  "${client[@]}" </dev/null
  expect_status '.closed_connections == {"peer_closed": 1}'
  { echo K && wait_for "the log" grep -q 'set kernel_tls = false' "$work/stderr"; } | { "${client[@]}" || true; }
  stop_target
}

run_scenarios open_iscsi_gets_in_only_with_the_right_secret the_kernels_nvme_host_gets_in_only_with_the_right_key \
  tlshd_gets_in_only_with_the_right_key_and_stays_through_upgrades \
  --full tls_verifies_every_size_and_follows_discovery_and_a_new_key kernel_tls_tells_a_key_update_from_a_goodbye
