#!/bin/bash
# Two gateways serve two volumes from Ceph, outside the guest. The guest attaches both volumes over iSCSI with multipathd,
# and over NVMe/TCP with native multipath. Each gateway owns one volume, so every fault hits both protocols.
# Guest: GUEST_OUTSIDE=1
# A full run may take 900 s.
# shellcheck disable=SC2016 # scripts are expanded outside
source "${0%/*}/lib/harness.sh"

declare -A address_of=([a]=${outside_addresses[0]} [b]=${outside_addresses[1]}) other=([a]=b [b]=a)
# By LUN.
volumes=(db log)
# By job, such as iscsi-db.
declare -A device
jobs=({iscsi,nvme}-{db,log})

start_gateway() { start_outside "$1" --config "$outside_work/$1.toml" --gateway "$1"; }

# owners GATEWAY: as that gateway sees them, in the order of $volumes.
owners() {
  outside bash -c '"$0" volume list --json --socket "$1.target/socket" | jq -j "sort_by(.name)[].owner"' "$tiderace" "$1"
}

owns_all() { [[ $(owners "$1") == "$1$1" ]]; }

is_shared() { [[ $(owners a)$(owners b) =~ ^(abab|baba)$ ]]; }

# start_group [LINE OF THE TABLE group]
start_group() {
  local name
  plug_outside
  ceph_outside up
  for name in a b; do
    write_outside "$name.toml" <<TOML
node = "east"
pools.ceph = { rbd = "rbd", conf = "$outside_work/ceph/ceph.conf", user = "tiderace" }
volumes.db = { pool = "ceph", size = "16MiB" }
volumes.log = { pool = "ceph", size = "16MiB" }
targets.disk0 = { luns = { 0 = "db", 1 = "log" }, allow = ["203.0.113.0/24"] }
ports.a0.listen = ["iscsi://${address_of[a]}", "nvme+tcp://${address_of[a]}"]
ports.b0.listen = ["iscsi://${address_of[b]}", "nvme+tcp://${address_of[b]}"]
gateways.a.ports = ["a0"]
gateways.b.ports = ["b0"]

[group]
name = "east"
pool = "ceph"
${1:-}
TOML
    start_gateway "$name"
  done
}

# With the settings of docs/guides/ceph-gateways.md. Each protocol discovers through one gateway.
attach_as_in_the_guide() {
  start_multipathd 'defaults {
  find_multipaths yes
  user_friendly_names yes
  polling_interval 2
  max_polling_interval 2
}
devices {
  device {
    vendor "TIDERACE"
    product ".*"
    path_grouping_policy group_by_prio
    failback immediate
    no_path_retry queue
    fast_io_fail_tmo 2
  }
}'
  iscsiadm -m discovery -t st -p "${address_of[a]}:3260" -o new
  set_node 'node.conn[0].timeo.noop_out_interval' 2 'node.conn[0].timeo.noop_out_timeout' 3
  iscsiadm -m node -l
  load_nvme
  nvme connect-all -t tcp -a "${address_of[b]}" -s 4420 --reconnect-delay 2 --ctrl-loss-tmo -1
  find_devices
}

# With the timers that distributions ship. Without queueing, the host would see an error while no gateway is the owner.
attach_with_default_timers() {
  start_multipathd 'defaults {
  find_multipaths yes
  path_grouping_policy group_by_prio
  failback immediate
  no_path_retry queue
}'
  iscsiadm -m discovery -t st -p "${address_of[a]}:3260" -o new
  set_node node.session.timeo.replacement_timeout 120
  iscsiadm -m node -l
  load_nvme
  nvme connect-all -t tcp -a "${address_of[b]}" -s 4420
  find_devices
}

# path_to GATEWAY LUN
path_to() { disk_of "$(session_at "${address_of[$1]}")" "$2"; }

# matches COUNT FILE...: for a glob.
matches() { [[ -e $2 ]] && (($# - 1 == $1)); }

has_all_paths() { matches 4 /sys/block/dm-*/slaves/* && matches 4 /sys/block/nvme*c*n*; }

find_devices() {
  local lun map namespace
  wait_for "two paths to each disk" has_all_paths
  matches 2 /sys/block/dm-* || fail "multipathd has not made one map for each volume"
  matches 2 /sys/class/nvme-subsystem/*/nvme*n* || fail "NVMe does not have one disk for each volume"
  for lun in 0 1; do
    map=$(path_to a "$lun")
    map=("/sys/block/${map##*/}"/holders/*)
    device[iscsi-${volumes[lun]}]=/dev/${map[0]##*/}
  done
  for namespace in /sys/class/nvme-subsystem/*/nvme*n*; do
    device[nvme-${volumes[$(<"$namespace/nsid") - 1]}]=/dev/${namespace##*/}
  done
  expect_shares
}

# Each disk has a live path to its owner and another that stands by, as the host sees them.
host_has_settled() {
  local state=''
  state+=$(multipathd show paths raw format '%t %T' | sort | xargs)
  state+=" $(cat /sys/class/nvme/*/state /sys/block/nvme*c*n*/ana_state | sort | xargs)"
  echo "$state"
  [[ $state == 'active ghost active ghost active ready active ready inaccessible inaccessible live live optimized optimized' ]]
}

expect_shares() {
  patience=90 wait_for "each gateway to own a volume" is_shared
  wait_for "the host's paths" host_has_settled
}

# Of a volume's MiB, fio has 0 to 3 over iSCSI and 4 to 7 over NVMe. Single blocks follow.
protocol_number() { if [[ $1 == iscsi-* ]]; then echo 0; else echo 1; fi; }

fio_jobs() {
  local job
  for job in "${jobs[@]}"; do
    printf '%s\n' --name="$job" --filename="${device[$job]}" --offset=$(($(protocol_number "$job") * 4))m "${@/JOB/$job}"
  done
}

# The logs have the longest I/O of each tenth of a second. Without pauses, fio would starve the host's own recovery.
start_verifying() {
  local arguments
  mapfile -t arguments < <(fio_jobs --write_lat_log="$work/JOB")
  disk=${device[iscsi-db]}
  start_loads --nice=10 --size=4m --iodepth=8 --thinktime=100ms --thinktime_blocks=8 \
    --log_avg_msec=100 --log_max_value=1 --log_unix_epoch=1 "${arguments[@]}"
  expect_all_loads
  : >"$work/steps"
}

expect_all_loads() {
  local disk
  local -A before
  for disk in "${device[@]}"; do before[$disk]=$(writes_done); done
  for disk in "${device[@]}"; do wait_for "writes to $disk" load_has_written "${before[$disk]}"; done
}

# step NAME COMMAND...: the I/O that ends from now until the next step counts for this one.
step() {
  echo "$(now) $1" | tee -a "$work/steps"
  "${@:2}"
  expect_all_loads
}

# longest_io PROTOCOL: prints a line for each step.
longest_io() {
  awk -F '[ ,]+' '
    NR == FNR {start[++steps] = $1; name[steps] = $2; next}
    {for (i = steps; i && $1 < start[i]; i--); if ($2 > longest[i]) longest[i] = $2}
    END {for (i = 1; i <= steps; i++) printf "%s %.1f s\n", name[i], longest[i] / 1e9}' "$work/steps" "$work/$1"-*_lat.*.log
}

stop_verifying() {
  local arguments protocol
  stop_load
  jq -e 'all(.jobs[]; .error == 0 and .read.total_ios > 0)' "$work/load.result" >/dev/null ||
    fail "a job of fio's verified nothing, or failed"
  for protocol in iscsi nvme; do note "longest I/O over $protocol: $(longest_io "$protocol" | paste -sd, | sed 's/,/, /g')"; done
  mapfile -t arguments < <(fio_jobs)
  run_fio --rw=read --bs=32k --size=4m "${arguments[@]}"
}

block_of() { echo $((2048 + $(protocol_number "$1"))); }

# write_block JOB FILE
write_block() { dd if="$2" of="${device[$1]}" bs=4k count=1 seek="$(block_of "$1")" oflag=direct conv=nocreat status=none; }

# holds_block JOB FILE
holds_block() { read_direct "${device[$1]}" bs=4k count=1 skip="$(block_of "$1")" | cmp -n 4096 - "$2"; }

kill_gateway() {
  kill_outside "$1"
  wait_for "${other[$1]} to take over" owns_all "${other[$1]}"
}

restart_gateway() {
  start_gateway "$1"
  expect_shares
}

# Leaves writes of zeroes in the frozen gateway's sockets. The host repeats them on the other path, and then overwrites them.
freeze_gateway() {
  local job writer writers=()
  head -c 4096 /dev/urandom >"$work/newer"
  signal_outside "$1" STOP
  for job in "${jobs[@]}"; do
    (write_block "$job" /dev/zero && write_block "$job" "$work/newer") &
    writers+=($!)
  done
  wait_for "${other[$1]} to take over" owns_all "${other[$1]}"
  for writer in "${writers[@]}"; do
    wait_for "a write to end" has_ended "$writer"
    wait "$writer"
  done
}

thaw_gateway() {
  local job
  signal_outside "$1" CONT
  expect_shares
  for job in "${jobs[@]}"; do holds_block "$job" "$work/newer" || fail "$1 wrote to $job after it had been fenced"; done
}

drain_gateway() {
  ask_outside "${other[$1]}" gateway drain "$1"
  wait_for "${other[$1]} to take over" owns_all "${other[$1]}"
}

undrain_gateway() {
  ask_outside "$1" gateway drain "$1" --undo
  expect_shares
}

survive_each_fault() {
  start_verifying
  step kill kill_gateway a
  step restart restart_gateway a
  step freeze freeze_gateway b
  step thaw thaw_gateway b
  step drain drain_gateway a
  step undo undrain_gateway a
  stop_verifying
}

# says PATTERN COMMAND...: the command may fail.
says() {
  local said
  said=$("${@:2}" 2>&1) || true
  [[ ${said//$'\n'/ } =~ $1 ]] || fail "${*:2} said: $said"
}

# reserve_out PATH [sg_persist's arguments]: first takes the unit attentions that a change of state has left.
reserve_out() {
  sg_turs -n 4 "$1" &>/dev/null || true
  sg_persist -n --out "${@:2}" "$1"
}

# To the target, the guest's two initiators are two hosts. Both register for both volumes. Then the iSCSI host preempts
# the other on db, through the path that stands by, and the NVMe host does so on log.
fence_each_host_from_one_volume() {
  local lun gateway owners job
  for lun in 0 1; do
    for gateway in a b; do reserve_out "$(path_to "$gateway" "$lun")" --register --param-sark=a1; done
    nvme resv-register "${device[nvme-${volumes[lun]}]}" -n $((lun + 1)) --nrkey=0xb2
  done
  owners=$(owners a)
  nvme resv-acquire "${device[nvme-db]}" -n 1 --crkey=0xb2 --rtype=3
  reserve_out "$(path_to "${other[${owners:1:1}]}" 1)" --reserve --param-rk=a1 --prout-type=5
  for job in "${jobs[@]}"; do write_block "$job" /dev/zero; done
  reserve_out "$(path_to "${other[${owners:0:1}]}" 0)" --preempt-abort --param-rk=a1 --param-sark=b2 --prout-type=5
  nvme resv-acquire "${device[nvme-log]}" -n 2 --crkey=0xb2 --prkey=0xa1 --rtype=3 --racqa=2
}

expect_fences() {
  local job
  head -c 4096 /dev/urandom >"$work/newer"
  for job in nvme-db iscsi-log; do
    says 'Invalid exchange' write_block "$job" "$work/newer"
    holds_block "$job" /dev/zero
  done
  for job in iscsi-db nvme-log; do
    write_block "$job" "$work/newer"
    holds_block "$job" "$work/newer"
  done
}

# A controller's shutdown flushes its namespaces, also those of which its gateway is not the owner.
disconnect_nvme() {
  nvme disconnect-all
  if dmesg | grep 'aborting shutdown'; then fail "a controller did not shut down"; fi
}

hosts_ride_out_each_fault_and_stay_fenced() {
  start_group 'failback_delay = "3s"'
  attach_as_in_the_guide
  survive_each_fault
  fence_each_host_from_one_volume
  expect_fences
  kill_gateway a
  expect_fences
  restart_gateway a
  expect_fences
  disconnect_nvme
}

fences_outlast_a_freeze() {
  start_group 'failback_delay = "3s"'
  attach_as_in_the_guide
  fence_each_host_from_one_volume
  expect_fences
  signal_outside b STOP
  wait_for "a to take over" owns_all a
  expect_fences
  signal_outside b CONT
  expect_shares
  expect_fences
}

hosts_ride_out_each_fault_with_default_timers() {
  start_group
  attach_with_default_timers
  survive_each_fault
}

run_scenarios \
  hosts_ride_out_each_fault_and_stay_fenced \
  --full \
  fences_outlast_a_freeze \
  hosts_ride_out_each_fault_with_default_timers
