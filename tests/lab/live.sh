#!/bin/bash
# Changes of the config under attached hosts, and moving in from other targets.
source "${0%/*}/lib/harness.sh"

has_mebibytes() { [[ $(blockdev --getsize64 "$1") == $(($2 << 20)) ]]; }

path_states_are() { [[ $(cat /sys/block/sd*/device/access_state /sys/class/nvme/*/nvme*c*n1/ana_state | sort -u | paste -sd' ') == "$1" ]]; }

has_heard() { grep -q "$1" <(dmesg); }

# Linux passes a SCSI target's news to udev, and leaves the rescan to the operator.
rescan() { echo '- - -' | tee /sys/class/scsi_host/*/scan; }

hosts_see_every_change_without_logging_in_again_and_ride_out_a_kill() {
  local first loads=() added each
  add_rdma_device
  modprobe scsi_dh_alua
  mount_store
  cat >"$work/tiderace.toml" <<TOML
[ports.a]
listen = ["iser://$address"]
[volumes.a]
file = "store/a.img"
size = "16MiB"
[targets.t]
luns = { 0 = "a" }
allow = "any"
TOML
  start_target --config "$work/tiderace.toml"
  attach iser
  set_node node.session.timeo.replacement_timeout 120
  ask port add b --listen "nvme+rdma://$address"
  load_nvme
  expect_status '.listeners | all(.state == "listening")'
  nvme connect -t rdma -a "$address" -n nqn.2026-12.local.tiderace:t --reconnect-delay=1 --nr-io-queues=1
  wait_for "both disks" find_disks 2
  first=("${disks[@]}")
  for each in 0 1; do
    disk=${first[each]} run_fio --name=load --offset=$((each * 4))m --size=4m --iodepth=4 --rate_iops=50 \
      --verify_backlog=32 --time_based --runtime=600 --output="$work/fio$each" &
    loads+=($!)
  done
  expect_status '[.connections[] | select(.writes > 0)] | length == 2'

  ask volume add b --file "$work/store/b.img" --size 4MiB --target t
  wait_for "the new list of LUNs" has_heard 'LUN assignments on this target have changed'
  rescan
  wait_for "the new disks" find_disks 4
  mapfile -t added < <(printf '%s\n' "${disks[@]}" | grep -vxF -e "${first[0]}" -e "${first[1]}")
  disk=${added[0]} write_pattern 1
  holds_pattern "${added[1]}" 1

  ask volume resize a 24MiB
  wait_for "the new capacity" has_heard 'Capacity data has changed'
  echo 1 >"/sys/block/${first[0]##*/}/device/rescan"
  for each in "${first[@]}"; do wait_for "$each to grow" has_mebibytes "$each" 24; done
  disk=${first[1]} run_fio --name=grown --offset=23m --size=1m --bs=64k

  ask volume remove b --force
  expect_sense 'Illegal Request' 'Logical unit not supported' "${added[0]}" 0 0 0 0 0 0
  echo 1 >"/sys/block/${added[0]##*/}/device/delete"
  wait_for "the namespace to go" find_disks 2

  ask config show | sed '/^size = "24MiB"/a paths = { a = "non-optimized", b = "non-optimized" }' >"$work/next.toml"
  ask apply "$work/next.toml"
  wait_for "the new path states" path_states_are 'active/non-optimized non-optimized'
  assert_status '.closed_connections | del(.peer_closed, .logged_out) == {}'
  [[ $(grep -c 'logged in' "$work/stderr") == 3 ]] || fail "a host logged in again"

  kill -KILL "$target_pid"
  wait_for "the target's end" has_ended "$target_pid"
  start_target --config "$work/tiderace.toml"
  expect_status '[.connections[] | select(.writes > 64 and .reads > 0)] | length == 2'
  for each in 0 1; do
    pkill -TERM -P "${loads[each]}" fio
    wait "${loads[each]}" || true
    grep -q 'err= 0' "$work/fio$each" || fail "fio failed: $(<"$work/fio$each")"
  done
  forgive_drops
  detach
  stop_target
}

# Who the attached $disk says that it is, and what it holds.
describe_disk() {
  local block=/sys/block/${disk##*/}
  (cd "$block" && cat "$@" size queue/logical_block_size | tr -d '\0')
  read_direct "$disk" | cksum
}

# move_in FILE: serves what it describes.
move_in() {
  "$tiderace" import "$1" >"$work/tiderace.toml"
  start_target --config "$work/tiderace.toml"
}

describe_luns() {
  local lun
  discover -I default
  iscsiadm -m node -l >&2
  logged_in tcp 2
  for lun in 1 5; do
    disk=$(disk_of "$(session_at "$address")" "$lun")
    describe_disk device/{wwid,vendor,model,vpd_pg80}
  done
  iscsiadm -m node -u >&2
}

a_host_finds_the_disks_that_tgt_served() {
  local tgtd
  head -c 2M /dev/urandom | split -b 1M -d - "$work/disk"
  cat >"$work/targets.conf" <<CONF
<target iqn.2008-09.com.example:old>
  <backing-store $work/disk00>
    lun 5
    scsi_id made-up-42
    scsi_sn 1234
    block-size 4096
  </backing-store>
  <backing-store $work/disk01>
    vendor_id Someone
  </backing-store>
  initiator-address 192.0.2.0/24
</target>
CONF
  mkdir -p /var/run/tgtd
  tgtd -f &
  tgtd=$!
  wait_for tgtd tgtadm --op show --mode sys
  perl "$(find "$(dirname "$(command -v tgtd)")/../tgt" -name tgt-admin -type f -path '*bin*')" -f -e -c "$work/targets.conf"
  describe_luns >"$work/before"
  kill -KILL "$tgtd"
  wait "$tgtd" || true
  move_in "$work/targets.conf"
  describe_luns | diff -a "$work/before" -
  stop_target
}

describe_namespace() {
  nvme connect -t tcp -a "$address" -s 4420 -n nqn.2014-08.org.example:old >&2
  wait_for "the disk" find_disks 1
  describe_disk wwid uuid nsid device/{serial,model}
  nvme ns-descs "$disk" | sed 1d | grep -v ^csi | sort
  remove_controllers >&2
}

a_host_finds_the_namespace_that_the_kernel_served() {
  local nqn=nqn.2014-08.org.example:old subsystem port=/sys/kernel/config/nvmet/ports/1
  subsystem=/sys/kernel/config/nvmet/subsystems/$nqn
  load_nvme
  modprobe nvmet_tcp
  mount -t configfs configfs /sys/kernel/config
  mount_store
  head -c 1M /dev/urandom >"$work/store/disk"
  mkdir "$subsystem" "$subsystem/namespaces/3" "$port"
  echo 1 >"$subsystem/attr_allow_any_host"
  printf %s "$work/store/disk" >"$subsystem/namespaces/3/device_path"
  echo 1 >"$subsystem/namespaces/3/enable"
  (cd "$port" && echo tcp >addr_trtype && echo ipv4 >addr_adrfam && echo "$address" >addr_traddr && echo 4420 >addr_trsvcid)
  ln -s "$subsystem" "$port/subsystems"
  describe_namespace >"$work/before"
  # As nvmetcli saves it.
  cat >"$work/config.json" <<JSON
{"hosts": [],
 "ports": [{"portid": 1, "addr": {"trtype": "tcp", "traddr": "$address", "trsvcid": "4420"}, "subsystems": ["$nqn"]}],
 "subsystems": [{"nqn": "$nqn", "allowed_hosts": [],
   "attr": {"allow_any_host": "1", "serial": "$(<"$subsystem/attr_serial")", "model": "$(<"$subsystem/attr_model")"},
   "namespaces": [{"nsid": 3, "enable": 1, "device": {"path": "$work/store/disk",
     "uuid": "$(<"$subsystem/namespaces/3/device_uuid")", "nguid": "$(<"$subsystem/namespaces/3/device_nguid")"}}]}]}
JSON
  rm "$port/subsystems/$nqn"
  rmdir "$subsystem/namespaces/3"
  move_in "$work/config.json"
  describe_namespace | diff -a "$work/before" -
  stop_target
}

run_scenarios \
  hosts_see_every_change_without_logging_in_again_and_ride_out_a_kill \
  --full \
  a_host_finds_the_disks_that_tgt_served \
  a_host_finds_the_namespace_that_the_kernel_served
