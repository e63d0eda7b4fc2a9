# shellcheck shell=bash
# shellcheck disable=SC2034,SC2119,SC2120,SC2154 # variables are shared with the other files; arguments are optional
# Paths to the target. Path N is the link dN, with the RDMA device rxeN and the address ${addresses[N]}.

addresses=("$address" 198.51.100.1)

is_iwarp() { [[ ${LAB_RDMA:-rxe} == siw ]]; }

# Of RDMA listeners that lie beside TCP ones. Soft-iWARP takes real TCP ports, so there they cannot have the same.
if is_iwarp; then iser_port=3261 nvme_rdma_port=4421; else iser_port=3260 nvme_rdma_port=4420; fi

add_link() {
  [[ ! -e /sys/class/net/d$1 ]] || return 0
  ip link add "d$1" type dummy
  ip addr add "${addresses[$1]}/24" dev "d$1"
  ip link set "d$1" up
}

load_rdma_driver() {
  case ${LAB_RDMA:-rxe} in
    rxe) modprobe rdma_rxe ;;
    siw)
      if [[ -z ${LAB_SIW_MODULE:-} ]]; then
        modprobe siw || fail "the guest's kernel has no siw; set LAB_SIW_MODULE to a siw.ko that was built for it"
      else
        modinfo -F depends "$LAB_SIW_MODULE" | tr , ' ' | xargs -r modprobe -a
        insmod "$LAB_SIW_MODULE"
      fi
      ;;
    *) fail "LAB_RDMA is rxe or siw, not '$LAB_RDMA'" ;;
  esac
}

# new_rdma_device NAME LINK: the scenarios use the same names under either driver.
new_rdma_device() { rdma link add "$1" type "${LAB_RDMA:-rxe}" netdev "$2"; }

has_rdma_device() { [[ -e /sys/class/infiniband/rxe$1 ]]; }

# add_rdma_device [PATH]
add_rdma_device() {
  local path=${1:-0}
  add_link "$path"
  has_rdma_device "$path" || new_rdma_device "rxe$path" "d$path"
}

# remove_rdma_device PATH: the kernel waits here for whoever holds the device. Sets $elapsed.
remove_rdma_device() {
  local start
  start=$(now)
  (rdma link delete "rxe$1" && now >"$work/removed") &
  wait_for "the removal of rxe$1" has_ended $!
  wait $!
  elapsed=$(($(<"$work/removed") - start))
  if has_rdma_device "$1"; then fail "rxe$1 is still there"; fi
}

# serve_two_paths [serve's arguments]
serve_two_paths() {
  add_rdma_device 0
  add_rdma_device 1
  serve iser "$@" --listen "iser://${addresses[1]}:3260"
}

# log_in_twice DISKS: after `discover`. Sets $sessions, by path.
log_in_twice() {
  iscsiadm -m node -l
  logged_in iser "$1"
  sessions=("$(session_at "${addresses[0]}")" "$(session_at "${addresses[1]}")")
}

# connection_on PATH: prints the id, which a reconnect changes.
connection_on() { ask_status | jq -e ".connections[] | select(.device == \"rxe$1\" and .state == \"active\").id"; }

# Over ${legs[0]} and ${legs[1]}. Sets $disk.
# Without queue_if_no_path, so that fio sees an error if the healthy path fails too.
create_multipath() {
  modprobe -a dm_multipath dm_round_robin
  dmsetup create paths --table \
    "0 $(blockdev --getsz "${legs[0]}") multipath 0 0 1 1 round-robin 0 2 1 ${legs[0]} 1 ${legs[1]} 1"
  dmsetup mknodes
  disk=/dev/$(dmsetup info -c --noheadings -o blkdevname paths)
}

# Of the two guests of a pair.
target_guest=203.0.113.1
peer_guest=203.0.113.2

# plug_cable ADDRESS: the link to the other guest, with an RDMA device.
plug_cable() {
  modprobe virtio_net
  ip addr add "$1/24" dev eth0
  ip link set eth0 up
  new_rdma_device rxe0 eth0
}

target_answers() { timeout 2 bash -c ": </dev/tcp/$target_guest/3260"; }
