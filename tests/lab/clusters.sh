#!/bin/bash
# Reservations, offload and path states, by the tools that clusters use.
source "${0%/*}/lib/harness.sh"

# attach_both DRIVER NVME_TRANSPORT: sets $scsi and $nvme, which are the same volume.
attach_both() {
  attach "$1"
  scsi=$disk
  connect_nvme "$2" '--reconnect-delay 1'
  wait_for "the second disk" find_disks 2
  nvme=${disks[1]}
}

writes() { dd if=/dev/zero of="$1" bs=4k count=1 oflag=direct conv=nocreat status=none; }

# says PATTERN COMMAND...: the command may fail.
says() {
  local said
  said=$("${@:2}" 2>&1) || true
  [[ ${said//$'\n'/ } =~ $1 ]] || fail "${*:2} said: $said"
}

reserve_out() { sg_persist -n --out "$@" "$scsi"; }

reservations_fence_across_protocols_and_outlive_a_kill() {
  local arguments=("$work/store/disk.img" --size 32MiB --listen "nvme+rdma://$address" --cores '0,1')
  add_rdma_device
  mount_store
  serve iscsi "${arguments[@]}"
  attach_both tcp rdma
  says 'PTPL_C\): 1.*Exclusive Access, all registrants: 1' sg_persist -n -c "$scsi"
  reserve_out --register --param-sark=a1
  reserve_out --reserve --param-rk=a1 --prout-type=5
  writes "$scsi"
  says 'Invalid exchange' writes "$nvme"
  says 'rtype *: 3.*rcsts *: 1.*rkey *: a1' nvme resv-report -e "$nvme"

  kill -KILL "$target_pid"
  wait_for "the target's end" has_ended "$target_pid"
  serve iscsi "${arguments[@]}"
  writes "$scsi"
  says 'Invalid exchange' writes "$nvme"

  nvme resv-register "$nvme" -n 1 --nrkey=0xb2 --cptpl=3
  writes "$nvme"
  says 'Key=0xa1.*holder.*iqn.2026-12.local.test:guest,i,0x.*Key=0xb2' sg_persist -n -s "$scsi"
  nvme resv-acquire "$nvme" -n 1 --crkey=0xb2 --prkey=0xa1 --rtype=1 --racqa=2
  says 'Registrations preempted' sg_raw "$scsi" 00 00 00 00 00 00
  says 'Invalid exchange' writes "$scsi"
  says 'Key=0xb2.*type: Write Exclusive' sg_persist -n -r "$scsi"
  nvme resv-release "$nvme" -n 1 --crkey=0xb2 --rtype=1
  writes "$scsi"

  reserve_out --register-ignore --param-sark=a3 --param-aptpl
  reserve_out --preempt-abort --param-rk=a3 --param-sark=b2 --prout-type=1
  says 'Page Type.: 1 ' nvme resv-notif-log "${nvme%n*}"
  reserve_out --clear --param-rk=a3
  assert_status '.volumes[0].reservation | .kind == null and .registrations == []'
  forgive_drops
  detach
  stop_target
}

locks_copies_and_discards_do_what_they_should() {
  local driver
  add_rdma_device
  mount_store
  for driver in iser srp; do
    serve "$driver" "$work/store/$driver.img" --size 32MiB --listen "nvme+tcp://$address"
    attach_both "$driver" tcp
    disk=$scsi
    write_pattern 2
    { head -c 512 "$work/pattern" && head -c 512 /dev/urandom; } >"$work/pair"
    sg_compare_and_write --in="$work/pair" --lba=0 "$scsi"
    says Miscompare sg_compare_and_write --in="$work/pair" --lba=0 "$scsi"
    dd if="$work/pair" of="$work/pattern" bs=512 skip=1 conv=notrunc status=none

    # sg_xcopy opens a disk by the link that udev would have made.
    mkdir -p /dev/block
    ln -sf "$scsi" "/dev/block/$(<"/sys/block/${scsi##*/}/dev")"
    sg_xcopy if="$scsi" of="$scsi" bs=512 seek=8192 count=4096 list_id=7 id_usage=hold
    says 'completed without errors' sg_copy_results --status --list_id=7 "$scsi"
    nvme copy "$nvme" --sdlba=16384 --slbs=8192,10240 --blocks=2047,2047
    read_direct "$scsi" skip=8 count=2 | cmp - "$work/pattern"

    blkdiscard --force --offset 8MiB --length 1MiB "$scsi"
    says '0x0*4000 +blocks: +2048 +deallocated' sg_get_lba_status --lba=16384 "$scsi"
    read_direct "$nvme" skip=8 count=1 | cmp -n 1M - /dev/zero
    check_nvme_warnings
    detach
    stop_target
  done
}

# serve_two_ports SCHEME: the second port, which a host finds last, is the optimized one.
serve_two_ports() {
  add_link 1
  cat >"$work/config.toml" <<TOML
ports.far = { listen = "$1://${addresses[0]}", cores = "0" }
ports.near = { listen = "$1://${addresses[1]}", cores = "1" }
runtime.cores = "0,1"
volumes.a = { ram = "32MiB", paths = { near = "optimized" } }
targets.disk0 = { luns = { 0 = "a" }, allow = "any" }
TOML
  start_target --config "$work/config.toml"
}

# Each port has a core of its own, whose counters therefore say which path was used.
expect_writes_only_on_the_optimized_path() {
  dd if=/dev/zero of="$disk" bs=4k count=50 oflag=direct conv=nocreat status=none
  assert_status '[.cores[].writes] == [0, 50]'
}

# multipath finds its plug-ins by a fixed path, and only disks that udev has recorded.
run_multipath() {
  local path plugins
  plugins=$(find "$(dirname "$(command -v multipath)")/../guest-programs" -name libprioalua.so -printf '%h')
  [[ -e /lib/multipath ]] || ln -s "$plugins" /lib/multipath
  mkdir -p /run/udev/data
  for path in "${disks[@]}"; do
    printf 'I:1\nE:ID_WWN=1\nE:ID_SERIAL=%s\n' "$(<"/sys/block/${path##*/}/device/wwid")" >"/run/udev/data/b$(<"/sys/block/${path##*/}/dev")"
  done
  printf '%s\n' 'defaults {' 'find_multipaths off' 'path_grouping_policy group_by_prio' '}' >/etc/multipath.conf
  multipath
  dmsetup mknodes
  disk=/dev/$(dmsetup info -c --noheadings -o blkdevname)
}

dm_multipath_prefers_the_optimized_path() {
  modprobe -a scsi_dh_alua dm_multipath dm_service_time
  serve_two_ports iscsi
  discover -I default
  iscsiadm -m node -l
  logged_in tcp 2
  says 'id : 0x1 .*state : 0x01 \(active/non optimized.*id : 0x2 .*state : 0x00 \(active/optimized' sg_rtpg -d "$disk"
  run_multipath
  expect_writes_only_on_the_optimized_path
  iscsiadm -m node -p "${addresses[1]}:3260" -u
  writes "$disk"
  dmsetup remove_all
  forgive_drops
  detach
  stop_target
}

has_optimized_path() { grep -qx optimized /sys/class/nvme/*/nvme*c*n*/ana_state; }

nvme_multipath_prefers_the_optimized_path() {
  serve_two_ports nvme+tcp
  load_nvme
  nvme connect-all -t tcp -a "$address"
  wait_for "the disk" find_disks 1
  wait_for "the second path" has_optimized_path
  says 'non-optimized.* optimized' cat /sys/class/nvme/*/nvme*c*n*/ana_state
  echo round-robin | tee /sys/class/nvme-subsystem/*/iopolicy
  expect_writes_only_on_the_optimized_path
  nvme disconnect -d "$(basename "$(dirname "$(grep -l "traddr=${addresses[1]}," /sys/class/nvme/*/address)")")"
  writes "$disk"
  check_nvme_warnings
  forgive_drops
  detach
  stop_target
}

run_scenarios \
  reservations_fence_across_protocols_and_outlive_a_kill \
  locks_copies_and_discards_do_what_they_should \
  --full \
  nvme_multipath_prefers_the_optimized_path \
  dm_multipath_prefers_the_optimized_path
