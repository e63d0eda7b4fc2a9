#!/bin/bash
# Snapshots and moves under Linux's own initiators and file system.
source "${0%/*}/lib/harness.sh"
source "${0%/*}/lib/in_turn.sh"

# serve_pool KIND SCHEME: the volumes a and b, in a pool on that kind of file system.
serve_pool() {
  modprobe -a loop "$1"
  truncate -s 400M "$work/pool.img"
  if [[ $1 == xfs ]]; then mkfs.xfs -q "$work/pool.img"; else mke2fs -qt "$1" "$work/pool.img"; fi
  mount -o loop "$work/pool.img" "$work/store"
  cat >"$work/tiderace.toml" <<TOML
listen = ["$2://$address"]
pools.fast.dir = "store"
volumes.a = { pool = "fast", size = "24MiB" }
volumes.b = { pool = "fast", size = "2MiB" }
targets.t = { luns = { 0 = "a" }, allow = "any" }
TOML
  start_target --config "$work/tiderace.toml"
}

# Makes, renames and deletes files until it is told to stop, and counts its rounds.
churn() {
  local round=0
  until [[ -e $work/stop ]]; do
    cp -r "$work/tree" "$work/mnt/new"
    rm -rf "${work:?}/mnt/$((round % 4))"
    mv "$work/mnt/new" "$work/mnt/$((round % 4))"
    sync "$work/mnt"
    echo $((++round)) >>"$work/rounds"
  done
}

has_churned() { (($(wc -l <"$work/rounds") >= $1)); }

# passes_fsck IMAGE
passes_fsck() {
  cp --sparse=always "$1" "$work/copy.img"
  e2fsck -p -E journal_only "$work/copy.img" | tee "$work/replay"
  grep -q 'recovering journal' "$work/replay" || fail "the file system was not busy"
  e2fsck -fn "$work/copy.img"
}

# snapshots_pass_fsck KIND SCHEME ATTACH_AS
snapshots_pass_fsck() {
  local churner number
  serve_pool "$1" "$2"
  attach "$3"
  mke2fs -qt ext4 "$disk"
  mount -o commit=1 "$disk" "$work/mnt"
  mkdir -p "$work/tree"/{a,b}
  for number in {1..12}; do head -c $((number * 9000)) /dev/urandom | tee "$work/tree/a/$number" >"$work/tree/b/$number"; done
  : >"$work/rounds"
  churn &
  churner=$!
  for number in 1 2; do
    wait_for "a busy file system" has_churned $((number * 2))
    # Slowly, so that most of the host's writes meet slices that are not yet copied.
    ask snapshot add "a@$number" --rate 2MiB/s
  done
  ask pool add other --dir "$work/other"
  ask volume move a --pool other
  touch "$work/stop"
  wait "$churner"
  umount "$work/mnt"
  e2fsck -fn "$disk"
  for number in 1 2; do passes_fsck "$work/store/a@$number/disk.raw"; done
  echo "$(wc -l <"$work/rounds") rounds" >>"$work/notes"
  stop_target
}

snapshots_of_a_busy_ext4_pass_fsck_on_xfs() { snapshots_pass_fsck xfs iscsi tcp; }

snapshots_of_a_busy_ext4_pass_fsck_on_ext4() { snapshots_pass_fsck ext4 nvme+tcp nvme-tcp; }

a_snapshot_of_two_volumes_holds_a_prefix_of_the_writes() {
  local writer number counts=()
  serve_pool xfs iscsi
  ask lun add t b
  bash -c "$(grep -m1 '^iscsiadm .*[0-9] -l$' "$work/stdout")"
  logged_in tcp 2
  python3 -c "$in_turn" write "${disks[@]}" "$work/stop" &
  writer=$!
  expect_status '.volumes | all(.writes > 100)'
  for number in 1 2 3; do ask snapshot add "a@$number" "b@$number" --rate 1MiB/s; done
  touch "$work/stop"
  wait "$writer"
  for number in 1 2 3; do counts+=("$(python3 -c "$in_turn" check "$work"/store/{a,b}"@$number/disk.raw")"); done
  ((counts[0] < counts[1] && counts[1] < counts[2])) || fail "the host has not written meanwhile: ${counts[*]}"
  echo "after writes ${counts[*]}" >>"$work/notes"
  stop_target
}

run_scenarios snapshots_of_a_busy_ext4_pass_fsck_on_xfs \
  --full a_snapshot_of_two_volumes_holds_a_prefix_of_the_writes snapshots_of_a_busy_ext4_pass_fsck_on_ext4
