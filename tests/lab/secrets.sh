#!/bin/bash
# CHAP with open-iscsi, and DH-HMAC-CHAP with the kernel's NVMe host.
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

# is_refused REASON COMMAND...: the target's log must give the reason.
is_refused() {
  local lines
  lines=$(wc -l <"$work/stderr")
  if "${@:2}"; then fail "${*:2} got in"; fi
  wait_for "the log to say '$1'" has_logged "$lines" "$1"
}

has_logged() { tail -n "+$(($1 + 1))" "$work/stderr" | grep -q "$2"; }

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

run_scenarios open_iscsi_gets_in_only_with_the_right_secret the_kernels_nvme_host_gets_in_only_with_the_right_key
