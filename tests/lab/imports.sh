#!/bin/bash
# Moves hosts in from tgt, LIO and the kernel's NVMe target. The old target says what is right.
source "${0%/*}/lib/harness.sh"
source "${0%/*}/lib/old_targets.sh"

iqn=iqn.2008-09.com.example

# make_disks NAME...: files in $work/store, each with its own contents.
make_disks() {
  local name
  mount_store
  for name; do head -c 1M /dev/urandom >"$work/store/$name"; done
}

see_the_plain_target() {
  iscsi_view "$iqn:any" 127.0.0.1 classroom
  iscsi_view "$iqn:laptop" "$address" classroom
  iscsi_view "$iqn:any" "$address" classroom
}

tgt_and_its_import_admit_the_same_hosts_to_the_same_disks() {
  make_disks a b
  cat >"$work/targets.conf" <<CONF
<target classroom>
  backing-store $work/store/b
  backing-store $work/store/a
  vendor_id Example Storage
  product_id A-long-product-label
  write-cache off
  initiator-address 127.0.0.1
  initiator-name $iqn:laptop
</target>
CONF
  compare_with tgt "$work/targets.conf" see_the_plain_target
  assert_seen 4 'write through'
  assert_seen 1 refused
}

see_tgts_stores() {
  iscsi_portals "$address"
  iscsi_view "$iqn:any" "$address" "$iqn:blocks"
  iscsi_view "$iqn:any" "$address" "$iqn:chap" user first-secret us target-secret
  iscsi_view "$iqn:any" "$address" "$iqn:chap"
  iscsi_view "$iqn:any" 127.0.0.1 "$iqn:chap" user first-secret
  iscsi_view "$iqn:any" "[::1]" "$iqn:direct" user first-secret
  iscsi_view "$iqn:any" "[::1]" "$iqn:direct" user second-secret
}

tgts_stores_and_accounts_come_over() {
  local device
  make_disks a b c d
  modprobe scsi_debug sector_size=4096
  wait_for "the SCSI disk" has_a_disk '/sys/bus/pseudo/drivers/scsi_debug/adapter0/host*/target*/*'
  device=/dev/$(basename /sys/bus/pseudo/drivers/scsi_debug/adapter0/host*/target*/*/block/*)
  cat >"$work/targets.conf" <<CONF
<target $iqn:blocks>
  <backing-store $work/store/a>
    lun 5
    scsi_id made-up-42
    scsi_sn 1234
    block-size 4096
    readonly 1
  </backing-store>
  <backing-store $work/store/b>
    vendor_id Someone
    lbppbe 1
    readonly yes
    mode_page 8:0:18:0x10:0:0xff:0xff:0:0:0xff:0xff:0xff:0xff:0x80:0x14:0:0:0:0:0:0
  </backing-store>
  initiator-name $iqn:other
</target>
/*
<target $iqn:absent>
</target>
*/
<target $iqn:chap>
  backing-store $work/store/c
  controller_tid 17
  incominguser user first-secret
  outgoinguser us target-secret
  initiator-address 192.0.2.0/24
  initiator-address 127.0.0.7/24
  initiator-address 127.0.0.1/32
  initiator-address 0.0.0.0/0
</target>
<target $iqn:direct>
  direct-store $device
  backing-store $work/store/d
  backing-store /dev/ram1
  incominguser user second-secret
</target>
CONF
  compare_with tgt "$work/targets.conf" see_tgts_stores
  assert_seen 6 ^LUN
  assert_seen 1 model:scsi_debug
  assert_seen 3 refused
  wait_for "the SCSI disk to go" rmmod scsi_debug
}

a_store_that_this_machine_has_mounted_is_left_out() {
  mount_store
  printf '<target t>\nbacking-store /dev/ram0\nbacking-store /dev/ram1\n</target>\n' >"$work/targets.conf"
  "$tiderace" import "$work/targets.conf" >"$work/tiderace.toml"
  grep -q '^# not carried over: /dev/ram0 as LUN 1: it is in use' "$work/tiderace.toml" || fail "no note names it"
  [[ $(grep ^file "$work/tiderace.toml") == 'file = "/dev/ram1"' ]] || fail "not just the other store is served"
}

see_lios_targets() {
  # LIO also lists a wildcard portal here, under the wrong TCP port.
  iscsi_portals "$address:3261" | grep demo
  iscsi_view "$iqn:one" "$address" "$iqn:acls"
  iscsi_view "$iqn:one" "[::1]" "$iqn:acls"
  iscsi_view "$iqn:two" "$address" "$iqn:acls" two second-secret us target-secret
  iscsi_view "$iqn:two" "$address" "$iqn:acls"
  iscsi_view "$iqn:other" "$address" "$iqn:acls"
  iscsi_view "$iqn:other" "$address:3262" "$iqn:demo"
  iscsi_view "$iqn:one" "$address:3261" "$iqn:demo"
}

lio_and_its_import_admit_the_same_hosts_to_the_same_disks() {
  local fixed cached
  make_disks a b c d
  modprobe loop
  fixed=$(losetup --find --show --read-only "$work/store/c")
  cached=$(losetup --find --show --sector-size 4096 "$work/store/d")
  cat >"$work/saveconfig.json" <<JSON
{"storage_objects": [
  {"name": "a-name-of-over-sixteen", "plugin": "fileio", "dev": "$work/store/a", "size": 1048576, "write_back": true,
   "wwn": "0f1e2d3c-4b5a-6978-8796-a5b4c3d2e1f0", "attributes": {"emulate_model_alias": 1}},
  {"name": "b", "plugin": "fileio", "dev": "$work/store/b", "size": 1048576, "write_back": false, "wwn": "serial-77",
   "attributes": {"block_size": 4096}},
  {"name": "c", "plugin": "block", "dev": "$fixed", "readonly": true, "wwn": "c0c0"},
  {"name": "d", "plugin": "block", "dev": "$cached", "write_back": false, "wwn": "d0d0"},
  {"name": "e", "plugin": "block", "dev": "/dev/ram1", "wwn": "e0e0"}],
 "targets": [
  {"fabric": "iscsi", "wwn": "$iqn:acls", "tpgs": [
   {"tag": 2, "enable": true},
   {"tag": 1, "enable": true, "attributes": {"authentication": 0},
    "portals": [{"ip_address": "[::0]", "port": 3260}],
    "luns": [{"index": 0, "storage_object": "/backstores/fileio/a-name-of-over-sixteen"},
             {"index": 1, "storage_object": "/backstores/fileio/b"},
             {"index": 2, "storage_object": "/backstores/block/c"}],
    "node_acls": [
     {"node_wwn": "$iqn:one", "chap_userid": "old", "chap_password": "unused-secret", "mapped_luns": [
      {"index": 0, "tpg_lun": 0, "write_protect": false}, {"index": 7, "tpg_lun": 2, "write_protect": false}]},
     {"node_wwn": "$iqn:two", "attributes": {"authentication": 1}, "chap_userid": "two", "chap_password": "second-secret",
      "chap_mutual_userid": "us", "chap_mutual_password": "target-secret", "mapped_luns": [
      {"index": 0, "tpg_lun": 1, "write_protect": false}, {"index": 1, "tpg_lun": 0, "write_protect": true}]}]}]},
  {"fabric": "iscsi", "wwn": "$iqn:demo", "tpgs": [
   {"tag": 1, "enable": true, "attributes": {"authentication": 0, "generate_node_acls": 1},
    "portals": [{"ip_address": "$address", "port": 3261}, {"ip_address": "$address", "port": 3262}],
    "luns": [{"index": 0, "storage_object": "/backstores/block/d"}, {"index": 1, "storage_object": "/backstores/block/e"}],
    "node_acls": [{"node_wwn": "$iqn:one", "mapped_luns": [{"index": 3, "tpg_lun": 1, "write_protect": false}]}]}]}]}
JSON
  compare_with lio "$work/saveconfig.json" see_lios_targets
  assert_seen 9 ^LUN
  assert_seen 2 refused
  assert_seen 2 ",1 $iqn:demo"
}

see_the_kernels_subsystems() {
  nvme_view nqn.2014-08.org.example:any tcp "$address" 4420 shopdisk
  nvme_view hostnqn tcp "$address" 4421 nqn.2014-08.org.example:guarded
  nvme_view nqn.2014-08.org.example:any tcp "$address" 4421 nqn.2014-08.org.example:guarded
  nvme_view hostnqn tcp "$address" 4420 nqn.2014-08.org.example:guarded
}

the_kernels_nvme_target_and_its_import_admit_the_same_hosts_to_the_same_disks() {
  make_disks a b
  cat >"$work/config.json" <<JSON
{"hosts": [{"nqn": "hostnqn"}],
 "ports": [
  {"portid": 1, "addr": {"trtype": "tcp", "adrfam": "ipv6", "traddr": "::", "trsvcid": "4420"}, "subsystems": ["shopdisk"]},
  {"portid": 2, "addr": {"trtype": "tcp", "adrfam": "ipv4", "traddr": "$address", "trsvcid": "4421"},
   "ana_groups": [{"grpid": 2, "ana": {"state": "non-optimized"}}], "subsystems": ["nqn.2014-08.org.example:guarded"]}],
 "subsystems": [
  {"nqn": "shopdisk", "attr": {"allow_any_host": "1", "serial": "0123abcd"}, "namespaces": [
   {"nsid": 3, "enable": 1, "device": {"path": "$work/store/a", "uuid": "11111111-1111-4111-8111-111111111111"}},
   {"nsid": 4, "enable": 0, "device": {"path": "$work/store/b"}},
   {"nsid": 9, "enable": 1, "device": {"path": "/dev/ram1", "uuid": "22222222-2222-4222-8222-222222222222",
    "nguid": "33333333-3333-4333-8333-333333333333"}}]},
  {"nqn": "nqn.2014-08.org.example:guarded", "allowed_hosts": ["hostnqn"],
   "attr": {"allow_any_host": "0", "serial": "77", "model": "Old model"}, "namespaces": [
   {"nsid": 1, "enable": 1, "ana_grpid": 2,
    "device": {"path": "$work/store/b", "uuid": "44444444-4444-4444-8444-444444444444"}}]}]}
JSON
  compare_with nvmet "$work/config.json" see_the_kernels_subsystems
  assert_seen 3 ^nsid
  assert_seen 2 refused
  assert_seen 1 non-optimized
}

run_scenarios --full \
  tgt_and_its_import_admit_the_same_hosts_to_the_same_disks \
  a_store_that_this_machine_has_mounted_is_left_out \
  tgts_stores_and_accounts_come_over \
  lio_and_its_import_admit_the_same_hosts_to_the_same_disks \
  the_kernels_nvme_target_and_its_import_admit_the_same_hosts_to_the_same_disks
