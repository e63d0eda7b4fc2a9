#!/bin/bash
# A volume that a limit holds, beside another in the same session.
source "${0%/*}/lib/harness.sh"

# serve_limited SCHEME
serve_limited() {
  add_rdma_device
  cat >"$work/config.toml" <<TOML
listen = ["$1://$address"]
volumes.limited = { ram = "8MiB", max_iops = 100 }
volumes.free = { ram = "8MiB" }
targets.disk0 = { luns = { 0 = "limited", 1 = "free" }, allow = ["any"] }
TOML
  start_target --config "$work/config.toml"
}

# The host starts out with nearly a whole window for the limited LUN.
load_both() {
  local limited=/sys/block/${disks[0]##*/} before refusals
  echo 2 >"$limited/queue/nomerges"
  # This counts each status but GOOD, also where the kernel sends the command again.
  before=$(<"$limited/device/ioerr_cnt")
  run_fio --output-format=json --output="$work/fio.json" \
    --name=limited --filename="${disks[0]}" --size=4m --iodepth=120 \
    --name=free --filename="${disks[1]}" --iodepth=1 --time_based --runtime=15 --do_verify=0
  progress "$(jq -c '[.jobs[] | {jobname, iops: .write.iops, longest_ms: (.write.clat_ns.max / 1e6)}]' "$work/fio.json")"
  refusals=$(($(<"$limited/device/ioerr_cnt") - before))
  progress "$refusals commands were refused, and the queue depth is now $(<"$limited/device/queue_depth")"
  ((refusals > 0)) || fail "the limited LUN was allowed to fill the window"
  detach
  stop_target
}

# over_iscsi SCHEME INTERFACE DRIVER
over_iscsi() {
  serve_limited "$1"
  discover -I "$2"
  set_node node.session.queue_depth 112
  iscsiadm -m node -l
  logged_in "$3" 2
  load_both
}

tcp_host_backs_off_a_limited_lun_without_errors() { over_iscsi iscsi default tcp; }

iser_host_backs_off_a_limited_lun_without_errors() { over_iscsi iser iser iser; }

srp_host_backs_off_a_limited_lun_without_errors() {
  serve_limited srp
  attach_srp 2 ch_count=1,queue_size=126,max_cmd_per_lun=112
  load_both
}

run_scenarios --full \
  tcp_host_backs_off_a_limited_lun_without_errors \
  iser_host_backs_off_a_limited_lun_without_errors \
  srp_host_backs_off_a_limited_lun_without_errors
