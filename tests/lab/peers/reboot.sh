#!/bin/bash
# One boot of the host of ../reboot.sh. Its queue pairs get the same numbers each time.
source "${0%/*}/../lib/harness.sh"

# The id follows from the target's name. Hosts keep it, so this also shows that its rule has not changed.
target=id_ext=13fdaf1a48d350ad,ioc_guid=a939186c8c097f1f,dest=$target_guest:5555,ch_count=2

host_attaches_and_is_under_load() {
  local boots
  echo >>"$OUT/boots"
  boots=$(wc -l <"$OUT/boots")
  prepare_guest
  # Otherwise it says nothing of a reject, and iscsid tries again.
  echo 2 >/sys/module/ib_iser/parameters/debug_level
  plug_cable "$peer_guest"
  wait_for "the target" target_answers
  add_srp_target rxe0 "$target"
  node=(iscsiadm -m node -T iqn.2026-12.local.tiderace:disk0 -p "$target_guest:$iser_port" -I iser)
  "${node[@]}" -o new
  "${node[@]}" -l
  wait_for "2 disks" find_disks 2
  (($(srp_host ch_count) == 2)) || fail "boot $boots got only one channel"
  if dmesg | grep -Ei 'stale|reject|REJ '; then fail "boot $boots met a reject"; fi
  if ((boots > ${LAB_REBOOTS:-2})); then
    iscsiadm -m node -u
    remove_srp_hosts
    return
  fi
  for disk in "${disks[@]}"; do keep_writing; done
  touch "$OUT/.boot-again"
}

in_strict_shell host_attaches_and_is_under_load
