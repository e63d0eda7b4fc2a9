# shellcheck shell=bash
# shellcheck disable=SC2154 # the other files set the variables
# Attaches disks with the kernel's NVMe initiators.

load_nvme() {
  [[ ! -e /sys/module/nvme_rdma ]] || return 0
  modprobe -a nvme_tcp nvme_rdma
  mkdir -p /etc/nvme
  echo nqn.2026-12.local.test:guest >/etc/nvme/hostnqn
  echo 6f1f4b1c-2a10-4c57-9d41-0e2f0f6e8a3b >/etc/nvme/hostid
}

# connect_nvme tcp|rdma [OPTIONS]: runs the first such command that the target printed.
connect_nvme() {
  load_nvme
  bash -c "$(grep -m1 "^nvme connect -t $1 " "$work/stdout") ${2:-}"
}

# controller_over tcp|rdma
controller_over() { basename "$(dirname "$(grep -lx "$1" /sys/class/nvme/*/transport)")"; }

has_controllers() { compgen -G '/sys/class/nvme/*' >/dev/null; }

remove_controllers() { if has_controllers; then nvme disconnect-all; fi; }

# The driver logs a reset that it was asked for as a warning, and so a keep-alive that its own disconnect cancels.
nvme_warnings() {
  dmesg --decode | awk '
    {match($0, /nvme[0-9]+:/); controller = substr($0, RSTART, RLENGTH)}
    /Removing ctrl/ {is_leaving[controller] = 1}
    /new ctrl/ {is_leaving[controller] = 0}
    is_leaving[controller] && /long keepalive RTT|nvme_keep_alive_end_io error=4$/ {next}
    /^[a-z ]+:(warn|err|crit) *:.*nvme/ && !/resetting controller$/'
}

check_nvme_warnings() { if nvme_warnings | grep nvme; then fail "the NVMe driver warned"; fi; }
