#!/bin/bash
# Runs tools/fio inside the lab's guest, on Soft-RoCE. Its arguments: the program, then those for tools/fio.
# shellcheck source=tests/lab/lib/harness.sh
source "${0%/*}/../../tests/lab/lib/harness.sh"
set -e

prepare_guest
add_rdma_device
load_nvme
if [[ -n ${LAB_SPDK_BIN:-} ]]; then
  echo 600 >/proc/sys/vm/nr_hugepages
  mkdir /run/hugepages
  mount -t hugetlbfs none /run/hugepages
fi
TIDERACE=$tiderace SPDK_BIN=${LAB_SPDK_BIN:-} "${0%/*}/../../tools/fio" "${@:2}" --address "$address" --size 64M --out "$OUT/fio.json"
