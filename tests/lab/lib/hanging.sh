# shellcheck shell=bash
# shellcheck disable=SC2034,SC2154 # variables are shared with the other files
# A disk that can be made to hang, served beside healthy ones.

hanging=/dev/mapper/hanging

# A loop device has a write cache, so flushes reach it. Those of /dev/ram0 would end before they met the suspended map.
new_loop_device() {
  modprobe loop
  truncate -s 64M "$work/$1.img"
  losetup --find --show "$work/$1.img"
}

create_hanging_disk() {
  under=$(new_loop_device under)
  dmsetup create hanging --table "0 131072 linear $under 0"
  dmsetup mknodes
}

# /dev/md0, a RAID1 of the hanging disk and another. Without a bitmap, it marks itself clean soon after each write.
create_hanging_mirror() {
  local other
  create_hanging_disk
  other=$(new_loop_device other)
  modprobe raid1
  MDADM_NO_UDEV=1 mdadm --create /dev/md0 --run --level=1 --raid-devices=2 --metadata=1.2 --bitmap=none --assume-clean \
    "$hanging" "$other"
}

mirror_is() { [[ $(</sys/block/md0/md/array_state) == "$1" ]]; }

hang() { dmsetup suspend --nolockfs hanging; }

resume() { dmsetup resume hanging; }

# The GUID is the low half of the port's first GID.
srp_name() { echo "srp:0000:0000:0000:0000:$(cut -d: -f5- /sys/class/infiniband/rxe0/ports/1/gids/0)"; }

# configure FILE URL...: the first host gets FILE as LUN 0 and a healthy disk as LUN 1. Another host has its own target.
# LUN 1 is a loop device, unless $healthy_keys says otherwise.
configure() {
  local keys=${healthy_keys:-}
  [[ -n $keys ]] || keys="file = \"$(new_loop_device healthy)\""
  cat >"$work/config.toml" <<TOML
listen = [$(printf '"%s",' "${@:2}")]
runtime.offline_timeout = "0s"
[volumes.hanging]
file = "$1"
[volumes.healthy]
$keys
[volumes.spare]
ram = "8MiB"
[targets.first]
luns = { 0 = "hanging", 1 = "healthy" }
allow = ["iqn.2026-12.local.test:guest", "nqn.2026-12.local.test:guest", "$(srp_name)"]
[targets.second]
luns = { 0 = "spare" }
allow = ["iqn.2026-12.local.test:other"]
TOML
}

# Each of scsi_debug's LUNs has its own, fixed WWID.
debug_disk() {
  local found=(/sys/bus/pseudo/drivers/scsi_debug/adapter0/host*/target*/*:"$1"/block/*)
  [[ -b /dev/${found[0]##*/} ]] && echo "/dev/${found[0]##*/}"
}

plug() {
  echo "0 0 $1" | tee /sys/bus/pseudo/drivers/scsi_debug/adapter0/host*/scsi_host/host*/scan
  wait_for "the disk of LUN $1" debug_disk "$1"
}

pull() {
  local name
  name=$(debug_disk "$1")
  echo 1 >"/sys/block/${name##*/}/device/delete"
  [[ ! -e $name ]] || fail "$name is still there"
}
