#!/bin/bash
# Reads and writes of 512 bytes to 16 MiB on a file, in commands as large as each initiator can make.
source "${0%/*}/lib/harness.sh"

# Three jobs at once, each on its own part of the disk. The mixed one verifies while it writes.
run_mixed_sizes() {
  # Buffers in hugepages keep the block layer from splitting a request for its number of segments.
  run_fio --iomem=shmhuge --hugepage-size=2m --write_lat_log="$work/requests" \
    --name=largest --bs=16m --size=16m --iodepth=1 \
    --name=odd --bs=$(((4 << 20) + 512)) --offset=16m --size=$(((4 << 20) + 512)) --iodepth=1 \
    --name=mixed --bssplit=512/20:4k/15:8704/15:65024/15:131584/15:523776/10:1049088/10 --offset=21m --size=6m \
    --iodepth=8 --verify_backlog=16
}

# sizes_of 0|1: of each read, or each write, that fio has ended, in bytes and in order of size.
sizes_of() { awk -F', *' -v direction="$1" '$3 == direction {print $4}' "$work"/requests_lat.*.log | sort -n; }

# verify_mixed_sizes SCHEME DRIVER KIB: the initiator must not split a write into commands that are smaller than KIB.
verify_mixed_sizes() {
  local direction range before commands most
  # For the target's pool, and for fio.
  echo 64 >/proc/sys/vm/nr_hugepages
  mount_store
  serve "$1" "$work/store/disk.img" --size 32MiB
  expect_status '.volumes[0] | .kind == "file" and .direct'
  attach "$2"
  allow_largest_requests
  before=$(writes_done)
  run_mixed_sizes
  commands=$(($(writes_done) - before))
  for direction in 0 1; do
    range=$(sizes_of "$direction" | sed -n '1p; $p' | paste -sd-)
    [[ $range == "512-$((16 << 20))" ]] || fail "fio's requests in direction $direction had $range bytes"
  done
  most=$(sizes_of 1 | awk -v bytes=$(($3 << 10)) '{sum += int(($1 + bytes - 1) / bytes)} END {print sum}')
  note "$(sizes_of 1 | wc -l) writes in $commands commands, with max_sectors_kb $(<"/sys/block/${disk##*/}/queue/max_sectors_kb")"
  ((commands <= most)) || fail "the writes became $commands commands, where $most of up to $3 KiB would do"
  detach
  stop_target
}

# A request has at most 2,048 segments, and Linux's iSCSI makes one of each page.
tcp_verifies_up_to_16_mib() { verify_mixed_sizes iscsi tcp 8000; }

# Over Soft-RoCE, Linux splits requests well below its own max_sectors_kb.
iser_verifies_up_to_16_mib() {
  add_rdma_device
  modprobe -r ib_iser
  modprobe ib_iser max_sectors=32768
  verify_mixed_sizes iser iser 200
}

srp_verifies_up_to_16_mib() {
  add_rdma_device
  attach_options=max_sect=32768 verify_mixed_sizes srp srp 8000
}

# The target's own limit is 8 MiB.
nvme_tcp_verifies_up_to_16_mib() {
  verify_mixed_sizes nvme+tcp nvme-tcp 8000
  check_nvme_warnings
}

# Linux registers at most 256 pages for a command.
nvme_rdma_verifies_up_to_16_mib() {
  add_rdma_device
  verify_mixed_sizes nvme+rdma nvme-rdma 1000
  check_nvme_warnings
}

run_scenarios \
  tcp_verifies_up_to_16_mib \
  iser_verifies_up_to_16_mib \
  srp_verifies_up_to_16_mib \
  nvme_tcp_verifies_up_to_16_mib \
  nvme_rdma_verifies_up_to_16_mib
