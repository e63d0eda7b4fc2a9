# shellcheck shell=bash
# shellcheck disable=SC2154 # on_target sends the variables
# What tools/qualify does on the target's machine, after benches/fio/targets.sh and machine.sh.

PATH=$PATH:/usr/sbin:/sbin
image=${given_disk:-$folder/disk.img}

check_given_disk() {
  local found bytes
  need wipefs util-linux
  [[ -f $image || -b $image ]] || die "$image is no file or block device on $HOSTNAME; correct --disk"
  # The host's LVM or mdadm would also act on such a signature.
  found=$(wipefs --no-act --noheadings --output TYPE "$image" | sort -u | paste -sd' ')
  [[ -z $found ]] || die "$image holds $found; if that may be lost, run 'wipefs --all $image' on $HOSTNAME first"
  if [[ -b $image ]]; then bytes=$(blockdev --getsize64 "$image"); else bytes=$(stat -Lc %s "$image"); fi
  ((bytes >= size)) || die "$image has only $bytes bytes; lower --size"
}

check_interface() {
  [[ $(ip -o -4 address show dev "$flap") == *" $address/"* ]] ||
    die "$flap on $HOSTNAME does not have $address; give --flap the interface that has"
  [[ -z $(ip route show table all dev "$flap" | sed '/proto kernel/d') ]] ||
    die "setting $flap down would delete routes that were added to it; leave --flap out"
}

prepare_target() {
  ((EUID == 0)) || die "--remote must lead to root, as 'ssh root@box' or 'ssh box sudo' does"
  command -v "$tiderace" >/dev/null || die "$HOSTNAME has no $tiderace; install it there, or give its path with --program"
  need rdma iproute2
  compgen -G '/sys/class/infiniband/*' >/dev/null || die "$HOSTNAME has no RDMA device; load its card's driver"
  [[ $(ip -o -4 address show) == *" $address/"* ]] || die "$HOSTNAME does not have $address; correct --address"
  [[ -z $given_disk ]] || check_given_disk
  [[ -z $flap ]] || check_interface
  mkdir -m 700 "$folder" || die "cannot make $folder on $HOSTNAME; choose another place with --folder"
  kernel_log_mark >"$folder/mark"
  "$tiderace" --version
  describe_machine
}

# Replaces that of targets.sh: the id of a target that has crashed may have gone to another process.
is_down() { [[ ! -e $folder/pid ]] || ! grep -qsaF "$folder/socket" "/proc/$(<"$folder/pid")/cmdline"; }

# The command line is empty from the fork to the exec, and from the first thread's end to the last one's.
is_up() {
  [[ -e /proc/$(<"$folder/pid") ]] || die "the target did not start: $(tail -n 3 "$folder/log" | paste -sd' ')"
  "$1"
}

has_ended() { ! grep -qs '^State:[^Z]*$' "/proc/$(<"$folder/pid")"/task/*/status; }

signal() {
  if is_down; then die "the target has ended by itself; see its log"; fi
  kill "-$1" "$(<"$folder/pid")"
}

ask() { "$tiderace" "$@" --socket "$folder/socket"; }

doctor() { ask doctor --state-dir "$folder/state"; }

target_kernel_log() { kernel_log_since "$(<"$folder/mark")"; }

is_listening() { [[ $(ask status --json) =~ \"state\":\ ?\"listening\" ]]; }

# A start goes on here after Ctrl-C on the host, and the clean-up must wait for it.
lock_folder() {
  exec {lock}<"$folder"
  flock --wait 130 "$lock" || true
  # The target inherits the descriptor, so closing it would not do.
  trap 'flock --unlock "$lock"' EXIT
}

start() {
  touch "$folder/log"
  cat "$folder/log" >>"$folder/earlier.log"
  : >"$folder/log"
  launch tiderace_is_ready "$tiderace" serve --config "$folder/config.toml" ${cpus:+--cores "$cpus"} \
    --socket "$folder/socket" --state-dir "$folder/state"
}

# serve ram|file ID: the id is 32 digits, by which the host knows the disk. Prints the status.
serve() {
  local keys="ram = \"$size\"" tries=0
  lock_folder
  if [[ $1 == file ]]; then
    keys="file = \"$image\""
    [[ -n $given_disk ]] || keys+=$'\n'"size = \"$size\""
  fi
  cat >"$folder/config.toml" <<TOML
node = "qualify"
listen = "$protocol://$address:$port"
[volumes.$1]
$keys
uuid = "${2:0:8}-${2:8:4}-${2:12:4}-${2:16:4}-${2:20}"
naa = "$2"
product = "Qualify"
[targets.$name]
luns = { 0 = "$1" }
allow = "$host"
TOML
  start
  until is_listening || ((++tries == 50)); do sleep 0.2; done
  ask status --json
}

kill_and_start() {
  lock_folder
  signal KILL
  await "the killed target to end" has_ended
  start
}

pause() {
  signal STOP
  sleep "$outage"
  signal CONT
}

# In a session of its own, so that the link comes up even if the remote shell ends meanwhile.
flap_link() {
  # shellcheck disable=SC2016 # the inner shell expands them
  setsid --fork --wait bash -c 'ip link set "$1" down || exit; sleep "$2"; ip link set "$1" up' - "$flap" "$outage" </dev/null
}

drop_connections() {
  local id dropped=0
  # The other queues of a controller or session may end with the first.
  for id; do if ask connection drop "$id"; then dropped=1; fi; done
  ((dropped)) || die "the target dropped none of its connections"
}

# rdma_objects KIND FIELD: prints each object's device and that field, as in mlx5_0:3.
rdma_objects() {
  rdma resource show "$1" | awk -v field="$2" '{sub("/.*", "", $2); for (i = 3; i < NF; i++) if ($i == field) print $2 ":" $(i + 1)}'
}

# The kernel names no process for an object whose thread has ended. So the target's contexts are those that come with it.
note_other_contexts() { rdma_objects ctx ctxn >"$folder/other.contexts"; }

note_own_contexts() { rdma_objects ctx ctxn | grep -vxFf "$folder/other.contexts" >"$folder/own.contexts" || true; }

# count_among LIST KIND FIELD
count_among() { rdma_objects "$2" "$3" | grep -cxF "$1" || true; }

rdma_counts() {
  local contexts domains
  contexts=$(<"$folder/own.contexts")
  domains=$(rdma resource show pd | awk -v own=" ${contexts//$'\n'/ } " \
    '{for (i = 3; i < NF; i++) if ($i == "ctxn" && index(own, " " $2 ":" $(i + 1) " ")) print $2 ":" $4}')
  echo "qp $(count_among "$domains" qp pdn), cq $(count_among "$contexts" cq ctxn), mr $(count_among "$domains" mr pdn)," \
    "pd $(wc -w <<<"$domains"), cm_id $(rdma resource show cm_id | grep -cw "src-addr $address:$port")"
}

# The least of three counts, since the target's periodic checks each open a file for a moment.
descriptors() {
  local all wait
  for wait in 0 0.05 0.15; do
    sleep "$wait"
    all=("/proc/$(<"$folder/pid")/fd"/*)
    echo "${#all[@]}"
  done | sort -n | sed -n 1p
}

# Prints one line of counts, and then the status.
holdings() {
  echo "$(rdma_counts), descriptors $(descriptors)"
  ask status --json
}

image_checksum() { head -c "$size" "$image" | cksum; }

stop() {
  signal TERM
  await "the target to end on SIGTERM" has_ended
  [[ ! -e $folder/socket ]] || die "the target did not stop cleanly on SIGTERM; see its log"
}

# Ends what a check has left, and prints the target's log.
clear_target() {
  lock_folder
  if ! is_down; then
    signal CONT
    ask status --json || true
    signal KILL
    await "the target to end" has_ended
  fi
  cat "$folder"/{earlier.log,log} 2>/dev/null || true
  rm -rf "$folder"/{earlier.log,log,pid,socket,state,disk.img}
}
