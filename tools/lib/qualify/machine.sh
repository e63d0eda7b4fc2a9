# shellcheck shell=bash
# Describes the machine that it runs on, which is either of the two.

# need PROGRAM PACKAGE
need() { command -v "$1" >/dev/null || die "$HOSTNAME has no $1; install $2 there"; }

# show LABEL FILE: a file that cannot be read is one that this kind of card lacks.
show() {
  local value
  if { read -r value <"$2"; } 2>/dev/null; then echo "$1: $value"; fi
}

describe_card() {
  local file port link
  echo "RDMA device ${1##*/}"
  if [[ -e $1/device/driver ]]; then echo "  driver: $(basename "$(realpath "$1/device/driver")")"; fi
  for file in node_type hca_type board_id fw_ver device/{vendor,device,numa_node,current_link_speed,current_link_width}; do
    show "  ${file#*/}" "$1/$file"
  done
  for port in "$1"/ports/*; do
    for file in state link_layer rate; do show "  port ${port##*/} $file" "$port/$file"; done
  done
  for link in "$1"/device/net/*; do show "  ${link##*/} mtu" "$link/mtu"; done
}

describe_machine() {
  local path
  uname -srvm
  sed -n 's/^PRETTY_NAME="\?\([^"]*\).*/\1/p' /etc/os-release
  echo "$(nproc) CPUs:$(sed -n '/^model name/{s/.*://p;q}' /proc/cpuinfo)"
  grep -E '^(MemTotal|HugePages_Total)' /proc/meminfo
  for path in /sys/devices/system/node/node[0-9]*; do show "CPUs of NUMA ${path##*/}" "$path/cpulist"; done
  if compgen -G '/sys/class/iommu/*' >/dev/null; then echo "IOMMU: present"; else echo "IOMMU: none"; fi
  rdma link show
  for path in /sys/class/infiniband/*; do describe_card "$path"; done
}

# The kernel's own time of its last message.
kernel_log_mark() { dmesg | awk -F'[][]' '/^\[/ {last = $2} END {printf "%.6f\n", last}'; }

# kernel_log_since MARK
kernel_log_since() { dmesg | awk -F'[][]' -v mark="$1" '/^\[/ {is_new = $2 + 0 > mark + 0} is_new'; }
