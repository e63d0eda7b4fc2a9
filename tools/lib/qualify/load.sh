# shellcheck shell=bash
# shellcheck disable=SC2154 # the other files set the variables
# Verifying fio on $disk.

# fio would make a plain file where the device is missing. Its jobs are threads, so that none outlives it.
run_fio() {
  fio --thread --allow_file_create=0 --direct=1 --ioengine=libaio --iodepth=16 --rw=randwrite --randrepeat=0 \
    --verify=crc32c --verify_fatal=1 --verify_state_save=0 "$@"
}

# The odd sizes straddle the usual segment and burst limits. Each size takes 1/16 of the volume, and the last all of it.
verify_sizes() {
  local block bytes jobs=() blocks
  block=$(blockdev --getss "$disk")
  for bytes in "$block" 4096 $((8192 + block)) 65536 $((131072 + block)) $((262144 - block)); do
    blocks=$((size / 16 / bytes))
    jobs+=(--name="$bytes-bytes" --bs="$bytes" --size=$((blocks * bytes)) --stonewall)
  done
  run_fio --filename="$disk" "${jobs[@]}" --name=mixed --bsrange="$block-1m" --size=$((size / 2)) --stonewall \
    --name=4MiB --bs=4m --size="$size" --stonewall || die "fio met an error or wrong data; see its output in the log"
}

# on_resting_half FIO_ARGUMENT...: the half of the volume that the load leaves alone.
on_resting_half() {
  run_fio --filename="$disk" --name=resting --bs=256k --offset=$((size / 2)) --size=$((size / 2)) \
    --verify=pattern --verify_pattern="0x${disk_id:0:16}%o" "$@"
}

# Linux 6.1 counts an NVMe disk's writes only on its paths.
writes_done() {
  local counters=("/sys/block/${disk##*/}/stat") paths
  if [[ $disk =~ (nvme[0-9]+)(n[0-9]+)$ ]]; then
    paths=("/sys/block/${BASH_REMATCH[1]}"c*"${BASH_REMATCH[2]}/stat")
    [[ ! -e ${paths[0]} ]] || counters=("${paths[@]}")
  fi
  awk '{writes += $5} END {printf "%.0f\n", writes}' "${counters[@]}"
}

load_has_written() {
  kill -0 "$load_pid" 2>/dev/null || die "the load met an error or wrong data; see fio's output in the log"
  (($(writes_done) >= $1))
}

# Over twice the backlog, so that every write before this call has been read back.
await_load() { await "the load to go on" load_has_written $(($(writes_done) + 160)); }

start_load() {
  on_resting_half --rw=write --do_verify=0 --end_fsync=1 || die "fio could not write; see its output in the log"
  # A write that a fault delays must not be overtaken by fio's next one to the same block.
  # With --time_based, fio would not check a block's sequence number, and so miss a lost write.
  run_fio --filename="$disk" --name=load --bs=32k --size=$((size / 2)) --verify_backlog=64 --serialize_overlap=1 \
    --loops=1000000 --trigger-file="$step.stop" --aux-path="$logs" --output-format=json --output="$step.fio.json" &
  load_pid=$!
  await_load
}

# fio_result FILE JQ_FILTER: fio may put remarks before its JSON.
fio_result() { sed -n '/^{/,$p' "$1" | jq -er "$2"; }

stop_load() {
  local verified
  await_load
  : >"$step.stop"
  wait "$load_pid" || die "the load met an error or wrong data; see fio's output in the log"
  verified=$(fio_result "$step.fio.json" '.jobs[0] | select(.error == 0 and .read.total_ios > 0) |
    "fio verified \(.read.total_ios) blocks, and its slowest took \([.read, .write | .lat_ns.max] | max / 1e6 | round) ms"') ||
    die "the load failed, or verified nothing"
  on_resting_half --rw=read || die "data that was written before the fault has changed, or cannot be read"
  note "$verified"
}
