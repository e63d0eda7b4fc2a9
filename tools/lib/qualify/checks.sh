# shellcheck shell=bash
# shellcheck disable=SC2154 # the other files set the variables
# The checks. Each starts a target of its own, and fails through `die` or `set -e`.

prepare_machines() {
  on_target prepare_target >"$logs/target.txt"
  kernel_log_mark >"$logs/host.mark"
  {
    echo "tools/qualify $(git -C "$repo" rev-parse --short HEAD 2>/dev/null || echo "of an unknown commit")"
    fio --version
    if is_among nvme+rdma "${protocols[@]}"; then nvme version; fi
    if is_among iser "${protocols[@]}"; then iscsiadm --version; fi
    describe_machine
    show "$interface mtu" "/sys/class/net/$interface/mtu"
  } >"$logs/host.txt"
}

check_kernel_logs() {
  kernel_log_since "$(<"$logs/host.mark")" >"$logs/host.kernel.log"
  on_target target_kernel_log >"$logs/target.kernel.log"
  if grep -E 'WARNING:|BUG:|Oops|Call Trace|blocked for more than|segfault|DMAR:.*fault|IO_PAGE_FAULT' "$logs"/*.kernel.log; then
    die "a kernel complained during the run; see logs/host.kernel.log and logs/target.kernel.log"
  fi
}

# begin ram|file [QUEUES]
begin() {
  serve "$1"
  connect "${2:-1}"
  first_ids=$(connection_ids)
  [[ -n $first_ids ]] || die "the host has a disk, but the target shows no connection"
}

end() {
  on_target ask status --json >"$step.status.json"
  jq -e '.quarantined_buffers == 0 and all(.volumes[]; .disk_errors == 0)' "$step.status.json" >/dev/null ||
    die "the target has quarantined buffers or disk errors; see its status"
  disconnect
  on_target stop
}

# An initiator reconnects and retries by itself, which would hide a dropped connection.
end_undisturbed() {
  [[ $(connection_ids) == "$first_ids" ]] || die "a connection dropped without a fault: $(from_status .closed_connections)"
  end
}

end_reconnected() {
  [[ $(connection_ids) != "$first_ids" ]] || die "the fault had no effect, since the host has kept its connections"
  end
}

check_doctor() {
  begin file
  on_target doctor >"$step.txt" || die "tiderace doctor found a failure; the report has its fix"
  end_undisturbed
}

check_ram() {
  begin ram
  verify_sizes
  end_undisturbed
}

check_file() {
  local seen stored
  begin file
  verify_sizes
  seen=$(dd if="$disk" bs=1M count=$((size >> 20)) iflag=direct status=none | cksum)
  end_undisturbed
  stored=$(on_target image_checksum)
  [[ $seen == "$stored" ]] || die "the target's machine stores other bytes than the host has read"
}

# under_load COMMAND...
under_load() {
  begin file
  start_load
  "$@"
  stop_load
}

check_kill() {
  under_load on_target kill_and_start
  end
}

check_stop() {
  under_load on_target pause
  end
}

check_link() {
  under_load on_target flap_link
  end
}

drop_all() {
  # shellcheck disable=SC2086 # a list of ids
  on_target drop_connections $first_ids
}

check_drop() {
  under_load drop_all
  end_reconnected
}

reset_controller() { nvme reset "/dev/$(basename "$(nvme_controllers)")"; }

reset_unit() { sg_reset --no-esc --device "$disk"; }

check_reset() {
  if [[ $protocol == nvme+rdma ]]; then
    under_load reset_controller
    end_reconnected
  else
    under_load reset_unit
    end
  fi
}

holdings() {
  on_target holdings | {
    read -r counts
    jq -r --arg counts "$counts" \
      '"\($counts), connections \(.connections | length), buffers \([.cores[].pool.in_use] | add), quarantined \(.quarantined_buffers)"'
  }
}

holds() {
  held=$(holdings) || die "cannot count what the target holds"
  [[ $held != "$1" ]] || return 0
  ((SECONDS < $2)) || die "the target held $1; now it holds $held"
  return 1
}

check_churn() {
  local before cycle
  on_target note_other_contexts
  serve ram
  on_target note_own_contexts
  before=$(holdings)
  for ((cycle = 0; cycle < cycles; cycle++)); do
    connect 1
    dd if="$disk" of=/dev/null bs=64k count=4 iflag=direct status=none
    if ((cycle == 0)); then
      held=$(holdings)
      echo "while connected: $held"
      [[ ${held%%,*} != "${before%%,*}" ]] || die "'rdma resource' does not show the target's queue pairs, so they cannot be counted"
    fi
    disconnect
  done
  await "the target to free its resources" holds "$before" $((SECONDS + 30))
  on_target ask status --json >"$step.status.json"
  on_target stop
  note "before and after $cycles connections: $before"
}

check_burst() {
  local queue jobs=() share=$(((size >> 20) / queues)) connections
  begin file "$queues"
  connections=$(wc -w <<<"$first_ids")
  # NVMe has an admin queue besides.
  [[ $protocol != nvme+rdma ]] || connections=$((connections - 1))
  ((connections >= queues)) || die "the host made only $connections of $queues queues; lower --queues"
  # A job's CPU selects its queue.
  for ((queue = 0; queue < queues; queue++)); do
    jobs+=(--name="queue-$queue" --filename="${disks[queue % ${#disks[@]}]}" --offset="$((queue * share))m"
      --cpus_allowed=$((queue % $(nproc))))
  done
  run_fio --size="${share}m" --bsrange=4k-128k --iodepth=128 --iodepth_batch_submit=128 --iodepth_low=1 --loops=4 \
    --group_reporting "${jobs[@]}" || die "fio met an error or wrong data; see its output in the log"
  end_undisturbed
  note "$queues queues of depth 128"
}

check_speed() {
  local job count figures title
  begin ram "$queues"
  # Blocks that were never written might be read faster.
  run_fio --filename="$disk" --name=fill --rw=write --bs=1m --verify=0
  for job in read write mixed single large sequential; do
    count=$queues
    [[ $job != single ]] || count=1
    (IFS=: && DISKS=${disks[*]:0:count} JOBS=$count RUNTIME=$seconds \
      fio --thread --output-format=json --output="$step.$job.json" "$repo/benches/fio/jobs/$job.fio")
    figures=$(fio_result "$step.$job.json" '.jobs[0].mixed | select(.iops > 0) |
      [.iops, .bw / 1024, .lat_ns.mean / 1000, .clat_ns.percentile["99.900000"] / 1000] | map(. * 10 | round / 10) | join(" | ")') ||
      die "fio measured nothing in the job $job; raise --seconds"
    title=$(sed -n '1s/^# \(.*\)\.$/\1/p' "$repo/benches/fio/jobs/$job.fio")
    echo "| $protocol | $title | $count | $figures |" >>"$logs/speed.txt"
  done
  end_undisturbed
}
