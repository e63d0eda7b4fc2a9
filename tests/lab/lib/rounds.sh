# shellcheck shell=bash
# shellcheck disable=SC2034,SC2154 # variables are shared with endurance.sh
# The load of endurance.sh, and the steps of its rounds.
#
# Each disk has 8 MiB. The first two are for $in_turn, the next four are fio's, the seventh is written only once, and the
# last is a hole.

declare -A disk_at=() pool_of=()
fio_blocks=256

start_verifying() {
  local name jobs=()
  for name in "${hosts[@]}"; do
    head -c 1M /dev/urandom >"$work/$name.cold"
    dd if="$work/$name.cold" of="${disk_at[$name]}" bs=1M seek=6 oflag=direct conv=nocreat,fsync status=none
    jobs+=(--name="$name" --filename="${disk_at[$name]}")
  done
  # Without a backlog, fio writes all its blocks before it reads any, so that some lie unread through each step.
  # The pauses leave the emulated CPUs some time for the logins.
  start_loads --offset=2m --size=$((16 * fio_blocks))k --bs=16k --iodepth=4 --verify_backlog=0 --exitall_on_error \
    --thinktime=500ms --thinktime_blocks=16 --thread "${jobs[@]}"
  wait_for "all hosts" all_carry_load 0 ${#hosts[@]}
}

# fio does not read the pass in which it is stopped, so each job first ends the one that it is in.
stop_verifying() {
  local name disk
  local -A written
  for name in "${hosts[@]}"; do written[$name]=$(disk=${disk_at[$name]} writes_done); done
  for name in "${hosts[@]}"; do
    disk=${disk_at[$name]}
    patience=180 wait_for "$name's last pass" load_has_written $((written[$name] + fio_blocks))
  done
  stop_load
  jq -e 'all(.jobs[]; .error == 0 and .read.total_ios > 0)' "$work/load.result" >/dev/null ||
    fail "a job of fio's verified nothing, or failed"
  note "$(jq -r '"all hosts verified \([.jobs[].read.total_ios] | add)"' "$work/load.result")"
}

# holds_cold_data HOST FILE
holds_cold_data() {
  read_direct "$2" skip=6 count=2 | cmp - <(cat "$work/$1.cold" && head -c 1M /dev/zero) || fail "$2 has lost data of $1's"
}

check_cold_data() {
  local name
  for name in "${hosts[@]}"; do holds_cold_data "$name" "${disk_at[$name]}"; done
}

assert_fio_lives() { if has_ended "$load_pid"; then fail "fio ended early: $(head -n 20 "$work/load.json")"; fi; }

# all_carry_load FIRST COUNT: all hosts are there, and so many write on connections that are not older than FIRST.
all_carry_load() {
  assert_fio_lives
  status_is "(.connections | length) == $connections and ([.connections[] | select(.id >= $1 and .writes > 0)] | length) == $2"
}

next_connection() { from_status '[.connections[].id] | max + 1'; }

drop_all_connections() {
  local id first
  first=$(next_connection)
  for id in $(from_status '.connections[] | select(.writes > 0).id'); do ask connection drop "$id"; done
  patience=180 wait_for "all hosts to return" all_carry_load "$first" ${#hosts[@]}
}

change_config() {
  local kinds=("--file $work/store/extra.img --size" --ram)
  # shellcheck disable=SC2086 # a kind is several words
  ask volume add extra ${kinds[round % 2]} 2MiB --target "${hosts[round % ${#hosts[@]}]}"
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
  patience=180 wait_for "the RDMA hosts to return" all_carry_load "$first" "$rdma_hosts"
}

# The count also shows that the TCP hosts have kept their connections.
upgrade_live() {
  local first
  first=$(next_connection)
  upgrade_target
  patience=180 wait_for "the RDMA hosts to return" all_carry_load "$first" "$rdma_hosts"
}

# Sets $turn to the newest of $in_turn's writes that a host reads.
has_turn_after() {
  turn=$(read_direct "${disk_at[${pooled[0]}]}" count=2 | od -An -tu8 -w8 | awk '$1 + 0 > most {most = $1 + 0} END {print most + 0}')
  ((turn > $1))
}

# Both snapshots must hold the same prefix of a host's writes: all from before the command, and none from after it.
take_snapshots() {
  local name writer before after held files=() pair=()
  for name in "${pooled[@]}"; do
    pair+=("${disk_at[$name]}")
    files+=("$work/store/${pool_of[$name]}/pool/$name@$round/disk.raw")
    dd if=/dev/zero of="${disk_at[$name]}" bs=1M count=2 oflag=direct conv=nocreat status=none
  done
  rm -f "$work/stop"
  python3 -c "$in_turn" write "${pair[@]}" "$work/stop" &
  writer=$!
  wait_for "writes in turn" has_turn_after 64
  before=$turn
  # Slowly, so that writes meet parts that are not yet copied.
  ask snapshot add "${pooled[@]/%/@$round}" --rate 4MiB/s
  has_turn_after "$before" || fail "nothing was written during the snapshot"
  after=$turn
  wait_for "writes after the snapshot" has_turn_after $((after + 2))
  touch "$work/stop"
  wait "$writer"

  held=$(python3 -c "$in_turn" check "${files[@]}")
  # The host's count is of one disk, and a write may be under way.
  ((before <= held && held <= after + 2)) || fail "the snapshots end at write $held, and not from $before to $after"
  holds_cold_data "${pooled[0]}" "${files[0]}"
  holds_cold_data "${pooled[1]}" "${files[1]}"
  jq -e .snapshot.shares_blocks "$work"/store/xfs/pool/*"@$round/volume.json" || fail "the snapshot on XFS is a copy"
}

# The volumes change places. Each leaves its snapshot behind.
move_volumes() {
  local name old
  local -A other=([xfs]=ext4 [ext4]=xfs)
  for name in "${pooled[@]}"; do
    old=${pool_of[$name]}
    pool_of[$name]=${other[$old]}
    ask volume move "$name" --pool "${pool_of[$name]}" --rate 4MiB/s
    [[ ! -e $work/store/$old/pool/$name ]] || fail "$name is still in the pool $old"
    holds_cold_data "$name" "$work/store/${pool_of[$name]}/pool/$name/disk.raw"
  done
}

remove_snapshots() {
  local name left
  for name in "${pooled[@]}"; do ask snapshot remove "$name@$round"; done
  left=$(find "$work"/store/{xfs,ext4}/pool -name disk.raw)
  (($(wc -l <<<"$left") == 2)) || fail "the pools hold more than their volumes: $left"
}

# As udev does in /dev/disk/by-id, since the disk may return under another name.
link_pulled_disk() { ln -s "$(debug_disk 0)" "$work/pulled"; }

# in_flight DISK
in_flight() { awk '{print $1 + $2}' "/sys/block/${1##*/}/inflight"; }

is_idle() { (($(in_flight "$1") == 0)); }

is_busy() { (($(in_flight "$1") > 0)); }

# Hosts wait only for a disk that was flushed after its last write, so fio is held from the flush until the pull is seen.
pull_disk() {
  local disk=${disk_at[$pulled]} volume=".volumes[] | select(.name == \"$pulled\")" written
  pkill -STOP -P "$load_pid"
  wait_for "fio's open commands" is_idle "$disk"
  sync "$disk"
  pull 0
  rm "$work/pulled"
  expect_status "$volume | .state == \"offline\""
  written=$(writes_done)
  pkill -CONT -P "$load_pid"
  wait_for "a command for the missing disk" is_busy "$disk"
  # The target holds a command for 5 s, and then has the host send it again.
  sleep 6
  (($(writes_done) == written)) || fail "writes have ended without a disk"
  plug 0
  link_pulled_disk
  expect_status "$volume | .state == \"online\""
  expect_load_on "$disk"
}
