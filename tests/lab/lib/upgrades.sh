# shellcheck shell=bash
# shellcheck disable=SC2034,SC2154 # variables are shared with the other files
# Upgrades under hosts that each have a busy ext4 on a volume of their own.

# The old process must end, and with status 0 if that can be seen.
upgrade_target() {
  local old=$target_pid count
  count=$(from_status .upgrades)
  ask upgrade --json | tee "$work/upgraded"
  target_pid=$(jq -e .pid "$work/upgraded")
  echo "$target_pid" >"$work/pid"
  wait_for "the old process to end" has_ended "$old"
  ((count > 0)) || wait "$old" || fail "the old process ended with status $?"
  assert_status ".pid == $target_pid and .upgrades == $count + 1"
  jq .pause_ms "$work/upgraded" >>"$work/pauses"
}

# fail_an_upgrade PROGRAM STEP
fail_an_upgrade() {
  if ask upgrade --program "$1" 2>"$work/refusal"; then fail "$1 has taken over"; fi
  grep "the old process serves on.* did not $2" "$work/refusal" || fail "it failed otherwise: $(<"$work/refusal")"
}

# One before hosts are paused, and one while they are.
fail_two_upgrades() {
  install /dev/fd/0 "$work/quitter" <<'PERL'
#!/usr/bin/perl
open my $link, '+<&=', 0 or die $!;
for my $message (qq({"version":"0","pid":$$,"formats":[1]}), '{"prepared":{"notes":[]}}') {
  syswrite $link, pack('VV', length $message, 0) . $message;
  read $link, my $header, 8;
  my ($bytes, $descriptors) = unpack 'VV', $header;
  read $link, my $rest, $bytes + int(($descriptors + 252) / 253);
}
PERL
  fail_an_upgrade /bin/false answer
  fail_an_upgrade "$work/quitter" 'take the connections'
  assert_status ".pid == $target_pid"
}

# It is not this shell's child, so its status cannot be seen.
stop_upgraded_target() {
  kill -TERM "$target_pid"
  wait_for "the target to stop on SIGTERM" has_ended "$target_pid"
  rm "$work/pid"
  grep -q ' stopping$' "$work/stderr" || fail "the target did not log its stop"
  [[ ! -e $work/socket ]] || fail "the target left its socket behind"
}

connection_ids() { from_status '[.connections[] | select(.state == "active").id] | sort'; }

assert_connections() { assert_status "[.connections[].id] | sort == $1 and length > 0"; }

# Since `forgive_drops`, but for what the kernel says of a slow emulator.
assert_silent_kernel() {
  dmesg | tail -n "+$((kernel_log_at_login + 1))" >"$work/news"
  if grep -Ev '\] (hrtimer: interrupt took|clocksource: |workqueue: .* hogged CPU|sched: .* throttling)' "$work/news"; then
    fail "the host has noticed something"
  fi
}

# start_ext4_loads NAME...: one name for each of $disks.
start_ext4_loads() {
  local index folder jobs=()
  hosts=("$@")
  head -c 1M /dev/urandom >"$work/pattern"
  mount -t tmpfs mounts "$work/mnt"
  for index in "${!hosts[@]}"; do
    folder=$work/mnt/${hosts[index]}
    mke2fs -qF -t ext4 -b 4096 -E lazy_itable_init=0 "${disks[index]}"
    mount --mkdir -o errors=remount-ro "${disks[index]}" "$folder"
    dd if="$work/pattern" of="$folder/pattern" bs=1M conv=fsync status=none
    truncate -s 16M "$folder/load"
    jobs+=(--name="${hosts[index]}" --filename="$folder/load")
  done
  # Without --nice, each command of the scenario takes seconds.
  start_loads --nice=10 --fsync=32 "${jobs[@]}"
  expect_loads
}

expect_loads() {
  local each
  for each in "${disks[@]}"; do expect_load_on "$each"; done
}

stop_ext4_loads() {
  stop_load
  jq -e 'all(.jobs[]; .error == 0 and .read.total_ios > 0)' "$work/load.result" >/dev/null ||
    fail "a job of fio's verified nothing, or failed"
  note "the target paused for $(paste -sd/ "$work/pauses") ms"
  note "longest I/O: $(jq -r '[.jobs[] | "\(.jobname) \([.read, .write, .sync | .lat_ns.max] | max / 1e6 | round) ms"] | join(", ")' "$work/load.result")"
}

check_file_systems() {
  local each
  for each in "${hosts[@]}"; do holds_pattern "$work/mnt/$each/pattern" 1; done
  umount --recursive "$work/mnt"
  for each in "${disks[@]}"; do
    blockdev --flushbufs "$each"
    e2fsck -fn "$each"
  done
  if dmesg | grep -E 'I/O error|EXT4-fs (error|warning)|JBD2|Aborting journal'; then fail "the host has seen errors"; fi
}

has_bytes() { [[ $(blockdev --getsize64 "$1") == "$2" ]]; }

# Linux learns of the size only through an Asynchronous Event Request, which it sent when it connected.
expect_nvme_host_to_notice_growth() {
  ask volume resize nvme 40MiB
  wait_for "the namespace to grow" has_bytes "${disks[-1]}" $((40 << 20))
}

# upgrade_under_tcp_hosts COUNT: those of the volumes `scsi` and `nvme`, which have logged in.
upgrade_under_tcp_hosts() {
  local ids round
  wait_for "both disks" find_disks 2
  start_ext4_loads iscsi nvme-tcp
  ids=$(connection_ids)
  forgive_drops
  fail_two_upgrades
  for ((round = 0; round < $1; round++)); do
    upgrade_target
    expect_loads
  done
  stop_ext4_loads
  assert_connections "$ids"
  assert_silent_kernel
  expect_nvme_host_to_notice_growth
  check_file_systems
  assert_connections "$ids"
  detach
  stop_upgraded_target
}
