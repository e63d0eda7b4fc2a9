#!/bin/bash
# All five protocols under verifying fio, round after round of dropped connections, changes of the config and removals of
# the RDMA device. It runs one round, or for LAB_MINUTES.
source "${0%/*}/lib/harness.sh"

minutes=${LAB_MINUTES:-0}
# From the end of the first third, by when the allocator's heaps have grown to the most that they need.
memory_margin_kib=1024

# serve_each NAME=URL...: a port, a target and a volume for each, in a file or in RAM by turns.
serve_each() {
  local each name backing=("file = 'store/NAME.img', size" ram) count=0
  for each; do
    name=${each%%=*}
    echo "ports.$name.listen = '${each#*=}'"
    echo "volumes.$name = { ${backing[count++ % 2]/NAME/$name} = '8MiB' }"
    echo "targets.$name = { ports = ['$name'], luns = { 0 = '$name' }, allow = 'any' }"
  done >"$work/tiderace.toml"
  start_target --config "$work/tiderace.toml"
}

attach_all() {
  local line
  # A host that is only waiting for its path to return must not fail its I/O.
  sed -i 's/replacement_timeout = .*/replacement_timeout = 300/' /etc/iscsi/iscsid.conf
  echo 'node.session.iscsi.DefaultTime2Wait = 0' >>/etc/iscsi/iscsid.conf
  while read -r line; do bash -c "$line"; done < <(grep '^iscsiadm ' "$work/stdout")
  connect_nvme tcp '--reconnect-delay 1 --ctrl-loss-tmo 300 --nr-io-queues 1'
  connect_nvme rdma '--reconnect-delay 1 --ctrl-loss-tmo 300 --nr-io-queues 1'
  host_device=host0 attach_srp 5 ch_count=1
}

# Every volume takes writes, on connections that are not older than $1.
all_carry_load() {
  if has_ended "$load_pid"; then fail "fio ended early: $(head -n 20 "$work/load.json")"; fi
  status_is "(.connections | length) == 7 and ([.connections[] | select(.id >= $1 and .writes > 0 and .reads > 0)] | length) == $2"
}

next_connection() { from_status '[.connections[].id] | max + 1'; }

drop_all_connections() {
  local id first
  first=$(next_connection)
  for id in $(from_status '.connections[] | select(.writes > 0).id'); do ask connection drop "$id"; done
  patience=180 wait_for "five hosts to return" all_carry_load "$first" 5
}

# change_config ROUND
change_config() {
  local targets=(iser rdma srp tcp iscsi) kinds=("--file $work/store/extra.img --size" --ram)
  # shellcheck disable=SC2086 # a kind is several words
  ask volume add extra ${kinds[$1 % 2]} 2MiB --target "${targets[$1 % 5]}"
  ask volume resize extra 4MiB
  ask config show | sed 's/^volumes.srp = { /&max_iops = 1000, /' >"$work/limited.toml"
  grep -q max_iops "$work/limited.toml"
  ask config show >"$work/unlimited.toml"
  ask apply "$work/limited.toml"
  ask apply "$work/unlimited.toml"
  ask volume remove extra --force
  rm -f "$work/store/extra.img"
}

replace_device() {
  local first
  first=$(next_connection)
  remove_rdma_device 0
  ((elapsed <= slowest_removal)) || slowest_removal=$elapsed
  add_rdma_device 0
  patience=180 wait_for "three hosts to return" all_carry_load "$first" 3
}

five_protocols_verify_through_drops_changes_and_removals() {
  local round=0 slowest_removal=0 each jobs=() before began memory growth
  count_memory_by_the_page
  lay_cable 0
  add_rdma_device 0
  mount_store
  serve_each "iscsi=iscsi://$address" "iser=iser://$address:3261" "srp=srp://$address" "tcp=nvme+tcp://$address" \
    "rdma=nvme+rdma://$address:$nvme_rdma_port"
  attach_all
  for each in "${disks[@]}"; do jobs+=(--name="${each##*/}" --filename="$each"); done
  expect_status '(.connections | length) == 7'
  before=$(resources)
  # The pauses leave the emulated CPUs some time for the logins.
  start_loads --size=8m --bs=16k --iodepth=4 --verify_backlog=8 --thinktime=500ms --thinktime_blocks=16 --thread \
    --group_reporting "${jobs[@]}"
  wait_for "five hosts" all_carry_load 0 5
  began=$SECONDS
  while ((round == 0 || SECONDS - began < 60 * minutes)); do
    drop_all_connections
    change_config "$round"
    replace_device
    if ((round++ == 0 || SECONDS - began < 20 * minutes)); then memory=$(resident_kib); fi
    progress "round $round, at $((SECONDS - began)) s: $(descriptors) descriptors, $(resident_kib) KiB"
  done
  stop_load

  expect_resources "$before"
  growth=$(($(resident_kib) - memory))
  ((growth <= memory_margin_kib)) || fail "resident memory grew by $growth KiB from $memory"
  note "$round rounds in $((SECONDS - began)) s; as at the start: $before; resident memory grew by $growth KiB"
  within 5000 "slowest removal" "$slowest_removal"
  forgive_drops
  detach
  stop_target
}

run_scenarios --full five_protocols_verify_through_drops_changes_and_removals
