#!/bin/bash
# The target's disk and state folder lose power, LAB_CUTS times, under a host that goes on writing.
source "${0%/*}/lib/harness.sh"

cuts=${LAB_CUTS:-3}
medium="0 131072 linear /dev/ram0 0"

# A loop device keeps writes in the page cache until it is flushed, and that cache is lost with the map beneath it.
power_on() {
  loop=$(losetup --find --show /dev/mapper/medium)
  mount "$loop" "$work/store"
  serve iscsi "$work/store/disk.img" --size 16MiB
}

switch_medium() {
  dmsetup load medium --table "$1"
  dmsetup resume --nolockfs --noflush medium
}

cut_power() {
  echo >>"$work/cuts"
  switch_medium "0 131072 error"
  kill -KILL "$target_pid"
  wait_for "the target's end" has_ended "$target_pid"
  wait_for "the store" umount "$work/store"
  losetup --detach "$loop"
  switch_medium "$medium"
  echo >>"$work/cuts"
  power_on
}

block() { printf '%4095d\n' "$1"; }

# put NUMBER [dd's arguments]
put() { block "$1" | dd of="$disk" bs=4k seek="$1" iflag=fullblock conv=nocreat status=none "${@:2}"; }

holds() { dd if="$disk" bs=4k skip="$1" count=1 iflag=direct status=none | cmp -s - <(block "$1"); }

# A write with FUA, a write and a flush, and a new key, over and over. Notes what was promised.
keep_promises() {
  local number=0 before
  until [[ -e $work/enough ]]; do
    number=$((number + 2)) before=$(<"$work/cuts" wc -l)
    if put "$number" oflag=direct,dsync; then echo "$number" >>"$work/promised"; fi
    # After a cut, a flush says nothing of the writes before it.
    if put $((number + 1)) oflag=direct conv=fsync && ((before % 2 == 0 && before == $(<"$work/cuts" wc -l))); then
      echo $((number + 1)) >>"$work/promised"
    fi
    # The key is the last that was answered, or one that was sent since.
    # For a command that a cut has swallowed, sg_persist succeeds, and shows its own empty buffer.
    if keys=$(sg_persist -n -r "$disk" 2>&1) && [[ $keys != *Host_status* ]]; then
      [[ $keys =~ Key=0x([0-9a-f]+) ]] || fail "the reservation was lost: $keys"
      ((16#${BASH_REMATCH[1]} >= key)) || fail "key $key was lost: $keys"
    fi
    if keys=$(sg_persist -n --out --register-ignore --param-sark="$(printf %x "$number")" --param-aptpl "$disk" 2>&1); then
      [[ $keys == *Host_status* ]] || key=$number
    fi
    echo >>"$work/rounds"
  done
}

has_gone_on() {
  if has_ended "$writer"; then fail "the host has stopped"; fi
  (($(<"$work/rounds" wc -l) > $1 + 1))
}

power_cuts_lose_no_flushed_or_fua_write_and_no_reservation() {
  local cut number key=1 keys
  modprobe loop
  dmsetup create medium --table "$medium"
  dmsetup mknodes
  mke2fs -qF -t ext4 -b 4096 /dev/mapper/medium
  ln -s store/state "$work/state"
  : | tee "$work"/{cuts,rounds,promised}
  mount /dev/mapper/medium "$work/store"
  mkdir "$work/store/state"
  umount "$work/store"
  power_on
  discover -I default
  set_node node.session.iscsi.DefaultTime2Wait 0 node.session.timeo.replacement_timeout 120
  iscsiadm -m node -l
  logged_in tcp 1
  sg_persist -n --out --register --param-sark=1 --param-aptpl "$disk"
  sg_persist -n --out --reserve --param-rk=1 --prout-type=1 "$disk"

  put 1 oflag=direct
  cut_power
  if holds 1; then fail "the disk kept a write that was never flushed, so this proves nothing"; fi

  keep_promises &
  writer=$!
  for ((cut = 0; cut < cuts; cut++)); do
    wait_for "the host's writes" has_gone_on "$(<"$work/rounds" wc -l)"
    sleep "0.$((RANDOM % 10))"
    cut_power
  done
  wait_for "the host's writes" has_gone_on "$(<"$work/rounds" wc -l)"
  touch "$work/enough"
  wait "$writer"
  while read -r number; do holds "$number" || fail "block $number was lost"; done <"$work/promised"
  note "$cuts cuts; $(<"$work/promised" wc -l) promised writes are there"
  forgive_drops
  detach
  stop_target
}

run_scenarios power_cuts_lose_no_flushed_or_fua_write_and_no_reservation
