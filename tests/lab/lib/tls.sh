# shellcheck shell=bash
# shellcheck disable=SC2154 # the other files set the variables
# What the kernel's NVMe/TCP initiator needs for TLS: tlshd for its handshakes, and keys, which `nvme-13` inserts.

# The kernel fails a handshake at once unless a netlink socket of tlshd's has joined its group.
# libnl keeps the pid in the low 22 bits of its port.
tlshd_listens() {
  if has_ended "$1"; then fail "tlshd has ended: $(<"$work/tlshd.log")"; fi
  awk -v pid="$1" '$2 == 16 && $3 % 4194304 == pid && $4 !~ /^0+$/ {found = 1} END {exit !found}' /proc/net/netlink
}

# It runs until `stop_tlshd`, or the scenario's end.
start_tlshd() {
  load_nvme
  modprobe tls
  cat >"$work/tlshd.conf" <<CONF
[debug]
loglevel=1
[authenticate]
keyrings=.nvme
CONF
  tlshd -s -c "$work/tlshd.conf" &>>"$work/tlshd.log" &
  echo $! >"$work/tlshd.pid"
  wait_for tlshd tlshd_listens $!
}

stop_tlshd() {
  local pid
  [[ -e $work/tlshd.pid ]] || return 0
  pid=$(<"$work/tlshd.pid")
  rm "$work/tlshd.pid"
  kill "$pid"
  wait_for "tlshd to end" has_ended "$pid"
}

# The keyring comes with the NVMe modules.
forget_tls_keys() { if [[ -e /sys/module/nvme_keyring ]]; then keyctl clear %:.nvme; fi; }
