# shellcheck shell=bash
# shellcheck disable=SC2154 # the other files set the variables
# Times, deadlines and the target's resources.

# In milliseconds, by the clock of the target's log. Nothing sets that clock in the guest.
now() { echo $((${EPOCHREALTIME/./} / 1000)); }

# logged_at PATTERN: the time of the target's last such line. Polling adds up to a second under emulation; this does not.
logged_at() {
  local line
  line=$(grep -E "$1" "$work/stderr" | tail -1) || fail "the target never logged '$1'"
  date -d "${line%% *}" +%s%3N
}

# Adds a figure to the scenario's `ok` line.
note() { echo "$*" | tee -a "$work/notes"; }

# within LIMIT_MS WHAT ELAPSED_MS
within() {
  (($3 <= $1)) || fail "$2 took $3 ms, and the limit is $1"
  note "$2 $3 ms"
}

# The least of three counts, since the target's periodic checks each open a file for a moment.
descriptors() {
  local all pause
  for pause in 0 0.05 0.15; do
    sleep "$pause"
    all=("/proc/$target_pid/fd"/*)
    echo "${#all[@]}"
  done | sort -n | sed -n 1p
}

# rdma_objects qp|cq|mr|pd|cm_id: the target's own. The kernel's have a module's name in brackets, and no other process has any.
rdma_objects() { rdma resource show "$1" | awk '!/ comm \[/ {n++} END {print n + 0}'; }

# Call before the target starts. The kernel would otherwise fill its sparsely used tables up to hugepages, 2 MiB at a time.
count_memory_by_the_page() { echo madvise >/sys/kernel/mm/transparent_hugepage/enabled; }

resident_kib() { awk '/^VmRSS:/ {print $2}' "/proc/$target_pid/status"; }

# One line, to compare with an earlier one.
resources() {
  local kind line
  line=$(from_status '"connections \(.connections | length), buffers \([.cores[].pool.in_use] | add), quarantined \(.quarantined_buffers)"')
  for kind in qp cq mr pd cm_id; do line+=", $kind $(rdma_objects "$kind")"; done
  echo "$line, descriptors $(descriptors)"
}

resources_are() { resources >"$work/resources" && [[ $(<"$work/resources") == "$1" ]]; }

# expect_resources LINE: true now or soon.
expect_resources() { (wait_for "the resources" resources_are "$1") || fail "had $1; now has $(<"$work/resources")"; }
