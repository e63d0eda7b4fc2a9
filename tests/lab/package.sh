#!/bin/bash
# Installs the .deb that LAB_PACKAGE names, and runs its unit under systemd.
source "${0%/*}/lib/harness.sh"

config=/etc/tiderace/tiderace.toml

# The guest has no init, so systemd gets a process namespace in which to be the first.
start_systemd() {
  mountpoint -q /sys/fs/cgroup || mount -t cgroup2 cgroup2 /sys/fs/cgroup
  rm -rf /run/systemd /{run,var}/log/journal
  mkdir -p /run/systemd/system
  printf '[Unit]\nDefaultDependencies=no\nWants=systemd-journald.service\n' >/run/systemd/system/lab.target
  # A real boot would take over the lab's devices and console.
  rm -rf /{etc,lib}/systemd/system/*.wants
  container=lab unshare --pid --kill-child --mount-proc /lib/systemd/systemd --unit=lab.target --log-target=kmsg --show-status=no &
  echo $! >"$work/pid"
  wait_for systemd test -S /run/systemd/private
  init=$(pgrep -P $!)
}

inside() { nsenter --target "$init" --pid --mount "$@"; }

unit() { inside systemctl show --value -p "$1" tiderace; }

ask() { inside /usr/bin/tiderace "$@"; }

# Leaves what dpkg has said in $work/dpkg. Indexing every man page takes minutes here.
install_package() { inside dpkg --no-triggers --install "${LAB_PACKAGE:?}" 2>&1 | tee "$work/dpkg"; }

# Sets $main to systemd's main process, which must be the one that answers.
assert_supervised() {
  local state
  main=$(from_status .pid)
  state=$(inside systemctl show -p MainPID,NRestarts,ActiveState tiderace | sort | paste -sd' ')
  [[ $state == "ActiveState=active MainPID=$main NRestarts=0" ]] || fail "process $main serves, and systemd has $state"
}

# is_replaced_by COMMAND...
is_replaced_by() {
  local old=$main
  "$@"
  assert_supervised
  ((main != old)) || fail "process $old still serves after $*"
  wait_for "the old process to end" inside test ! -e "/proc/$old"
  inside test "/proc/$main/exe" -ef /usr/bin/tiderace || fail "process $main is not the installed program"
}

# is_not_replaced_by COMMAND...
is_not_replaced_by() {
  local old=$main
  "$@"
  assert_supervised
  ((main == old)) || fail "process $old was replaced by $*"
}

stall_data_core() {
  local group thread
  group=/sys/fs/cgroup$(unit ControlGroup)
  thread=$(grep -lx data-0 /proc/"$(<"$group/cgroup.procs")"/task/*/comm | cut -d/ -f5)
  mkdir "$group/stalled"
  echo threaded >"$group/stalled/cgroup.type"
  echo "$thread" >"$group/stalled/cgroup.threads"
  echo 1 >"$group/stalled/cgroup.freeze"
}

has_restarted() { [[ $(unit NRestarts) == 1 && $(unit ActiveState) == active ]]; }

installed_package_serves_under_systemd() {
  start_systemd
  install_package
  inside systemd-analyze verify --man=no tiderace.service
  inside systemctl enable --now tiderace
  inside journalctl --follow --lines=all -u tiderace -o cat >"$work/stdout" &
  wait_for "the ready line" grep -q '^ready' "$work/stdout"
  if grep -E 'memlock|page cache|not permitted' "$work/stdout"; then fail "the unit withholds something"; fi
  attach nvme-tcp
  write_pattern 8
  detach

  add_rdma_device
  sed -i 's/^# \(listen\|allow\)/\1/; /^listen.*127.0.0.1/d' "$config"
  inside systemctl reload tiderace
  ask volume add extra --ram 8MiB
  grep -q extra "$config" || fail "the unit could not save its config"
  expect_status '[.listeners[].state] == ["listening", "listening"]'
  iscsiadm -m node -T iqn.2026-12.local.tiderace:disk0 -p "$address:3260" -I iser -o new
  iscsiadm -m node -l
  logged_in iser 1

  # The watchdog must guard a process that has taken over, too.
  assert_supervised
  is_replaced_by ask upgrade
  holds_pattern "$disk" 8
  stall_data_core
  wait_for "the watchdog" has_restarted
  wait_for "the stalled core's name in the log" grep -q 'data core 0 does not answer' "$work/stdout"
  holds_pattern "$disk" 8
  forgive_drops
  detach

  inside dpkg --no-triggers --purge tiderace
  if pgrep -x tiderace; then fail "the target outlived its package"; fi
  [[ -s /var/lib/tiderace/disk0.img ]] || fail "the purge took the volume"
}

# The host's own policy would show through the overlay.
start_without_policy() {
  rm -f /usr/sbin/policy-rc.d
  start_systemd
  install_package
}

has_outlived_the_watchdog() { (($(now) > $1 + 1000 * (watchdog_seconds + 2))); }

service_is_upgraded_live_by_hand_and_by_its_package() {
  local ids upgraded_at watchdog_seconds
  start_without_policy
  [[ $(unit ActiveState) == inactive ]] || fail "the package has started the service"
  # The kernel's log drops lines when systemd has many.
  inside systemctl log-target journal
  sed -i 's/^file = .*/ram = "8MiB"/; /^size = /d' "$config"
  inside systemctl start tiderace
  inside journalctl --follow --lines=all -u tiderace -o cat >"$work/stdout" &
  wait_for "the ready line" grep -q '^ready' "$work/stdout"
  attach nvme-tcp
  write_pattern 8
  ids=$(connection_ids)
  assert_supervised

  is_replaced_by ask upgrade
  is_not_replaced_by fail_an_upgrade /bin/false answer
  printf '[volumes.extra]\nram = "8MiB"\n' >>"$config"
  is_replaced_by install_package
  upgraded_at=$(now)
  grep '^Upgraded from' "$work/dpkg"
  assert_status '.upgrades == 2 and (.volumes | length) == 1'
  is_not_replaced_by inside systemctl reload tiderace
  assert_status '[.volumes[].state] == ["online", "online"]'
  watchdog_seconds=$(unit WatchdogUSec | tr -d s)
  is_not_replaced_by wait_for "the watchdog's period" has_outlived_the_watchdog "$upgraded_at"
  holds_pattern "$disk" 8
  # The target would say nothing if the sandbox refused MADV_COLLAPSE.
  inside grep -E '^ShmemPmdMapped: +[1-9]' "/proc/$main/smaps_rollup" || fail "the RAM volumes have no huge page"
  assert_connections "$ids"
  detach

  inside systemctl stop tiderace
  [[ $(unit Result) == success && $(unit ExecMainCode) == 1 && $(unit ExecMainStatus) == 0 ]] || fail "the stop was not graceful"
  wait_for "the target to log its stop" grep -q 'stopping$' "$work/stdout"
  wait_for "systemd to log the stop" grep -q '^Stopped ' "$work/stdout"
  if grep -iE 'not our child|notification message|main PID|main process|left-over|remains running|watchdog|killing|not permitted' "$work/stdout"; then
    fail "systemd or the target has complained"
  fi
  inside dpkg --no-triggers --purge tiderace
}

# dpkg_has_said PATTERN...
dpkg_has_said() {
  local pattern
  for pattern in 'the old one goes on serving' "$@"; do grep -q "$pattern" "$work/dpkg" || fail "dpkg did not say '$pattern'"; done
}

package_that_cannot_upgrade_the_service_leaves_it_running() {
  local postinst=/var/lib/dpkg/info/tiderace.postinst
  start_without_policy
  inside systemctl start tiderace
  assert_supervised
  is_not_replaced_by inside env DPKG_ROOT=/elsewhere "$postinst" configure 0.1.0
  # What systemctl assumes in a chroot.
  is_not_replaced_by inside env SYSTEMD_OFFLINE=1 "$postinst" configure 0.1.0
  is_replaced_by inside "$postinst" configure 0.1.0

  printf '#!/bin/sh\nexit 101\n' | install /dev/fd/0 /usr/sbin/policy-rc.d
  is_not_replaced_by install_package
  dpkg_has_said 'policy-rc.d forbids'
  rm /usr/sbin/policy-rc.d

  inside nsenter --target "$main" --mount mount -o remount,bind,ro,noexec /usr
  is_not_replaced_by install_package
  dpkg_has_said 'cannot run /usr/bin/tiderace' "run 'tiderace upgrade'"

  inside systemctl stop tiderace
  install_package
  [[ $(unit ActiveState) == inactive ]] || fail "the package has started the service"
  if grep '^tiderace: ' "$work/dpkg"; then fail "the package has tried to upgrade a stopped service"; fi

  mkdir /run/systemd/system/tiderace.service.d
  printf '[Service]\nWatchdogSec=0\nExecStart=\nExecStart=/usr/bin/perl /run/first-release\n' \
    >/run/systemd/system/tiderace.service.d/first-release.conf
  # Answers as the first release does.
  cat >/run/first-release <<'PERL'
use IO::Socket::UNIX;
my $listener = IO::Socket::UNIX->new(Local => '/run/tiderace/tiderace.sock', Listen => 1) or die $!;
IO::Socket::UNIX->new(Peer => $ENV{NOTIFY_SOCKET}, Type => SOCK_DGRAM)->send('READY=1');
while (my $client = $listener->accept) {
  my ($method) = <$client> =~ /"method":"(\w+)"/;
  print $client qq({"jsonrpc":"2.0","id":1,"error":{"code":-32601,"message":"there is no method \\"$method\\""}}\n);
}
PERL
  inside systemctl daemon-reload
  inside systemctl start tiderace
  main=$(unit MainPID)
  install_package
  dpkg_has_said "This once, run 'systemctl restart tiderace', which pauses hosts and loses the data of RAM volumes"
  [[ $(unit MainPID) == "$main" ]] || fail "the package has restarted the service"
  inside dpkg --no-triggers --purge tiderace
}

# Two SCSI disks with a PV and a RAID member in their partitions, and an NVMe disk that is one PV.
make_disks() {
  local name disk
  modprobe -a nvme raid1
  modprobe scsi_debug add_host=2 per_host_store=1 dev_size_mb=32 num_parts=2
  wait_for "the disks" test -b /dev/sdb2 -a -b /dev/nvme0n1
  for name in hosts:/dev/sda1 own:/dev/sdb1 whole:/dev/nvme0n1; do
    vgcreate -q "${name%:*}" "${name#*:}"
    lvcreate -q --activate n --zero n --size 4m --name data "${name%:*}"
  done
  for disk in /dev/sd{a,b}2; do
    MDADM_NO_UDEV=1 mdadm --create /dev/md9 --run --level=1 --raid-devices=1 --force --name="${disk##*/}" "$disk"
    MDADM_NO_UDEV=1 mdadm --stop /dev/md9
  done
}

is_held() { compgen -G "/sys/class/block/$1/holders/*" >/dev/null; }

has_no_activation() { [[ -z $(inside systemctl list-units --plain --no-legend --state=active,activating 'lvm-activate-*') ]]; }

# send_events ACTION: what udev gets at boot is `add`.
send_events() {
  inside udevadm trigger --settle --action="$1" /sys/class/block/{sd,nvme}*
  wait_for "LVM's activations" has_no_activation
}

# expect_held DEVICE...: and no other.
expect_held() {
  local device held=()
  for device in nvme0n1 sd{a,b}{1,2}; do if is_held "$device"; then held+=("$device"); fi; done
  [[ ${held[*]} == "$*" ]] || fail "'${held[*]}' are held instead of '$*'"
}

lacks_rule() { ! grep -q "Volume $1" /run/initramfs.rules; }

# As a restart of the machine would.
release_all() {
  inside vgchange -q -an
  inside mdadm --stop --scan
  inside udevadm settle
  rm -f /run/lvm/{pvs,vgs}_online/*
  expect_held
}

lvm_and_mdadm_leave_served_disks_alone() {
  local rules=/etc/udev/rules.d/63-tiderace.rules fix
  tar -C "${LAB_STORAGE_STACK:?}" -c --exclude=./usr/share . | tar -C / -x --keep-directory-symlink
  # The guest has no initramfs of its own to rebuild, so this keeps what one would be given.
  printf '#!/bin/sh\ncp %s /run/initramfs.rules\n' "$rules" >/usr/sbin/update-initramfs
  chmod +x /usr/sbin/update-initramfs
  make_disks
  start_systemd
  inside systemctl start systemd-udevd
  install_package
  inside systemd-analyze verify --man=no tiderace-udev.service

  # Nothing is served yet, so the machine takes everything. The doctor's commands free what the config names.
  send_events add
  expect_held nvme0n1 sda1 sda2 sdb1 sdb2
  printf '[volumes.scsi]\nfile = "/dev/sda"\n[volumes.home]\nfile = "/home/a.img"\nsize = "1MiB"\n' >>"$config"
  if ask doctor --json >"$work/findings"; then fail "the doctor found nothing"; fi
  grep -q 'ProtectHome=no' "$work/findings" || fail "the doctor overlooked the unit's sandbox"
  jq -r '.[] | select(.found | contains("is held by")) | .fix' "$work/findings" >"$work/fixes"
  while read -r fix; do inside sh -c "$fix" </dev/null; done <"$work/fixes"
  expect_held nvme0n1 sdb1 sdb2
  inside vgchange -q -an whole

  sed -i '/^.volumes.home/,$d' "$config"
  inside systemctl start tiderace
  wait_for "the first rule" grep -qs 'Volume scsi' /run/initramfs.rules
  ask volume add nvme --file /dev/nvme0n1
  wait_for "the second rule" grep -q 'Volume nvme' /run/initramfs.rules
  ask doctor | grep '^ok  *udev'

  inside systemctl stop tiderace
  release_all
  send_events add
  expect_held sdb1 sdb2
  send_events change
  expect_held sdb1 sdb2
  inside systemctl start tiderace
  expect_status '[.volumes[] | select(.kind == "device") | .state] == ["online", "online"]'

  ask volume remove nvme
  wait_for "a rule to go" lacks_rule nvme
  send_events add
  expect_held nvme0n1 sdb1 sdb2

  inside dpkg --no-triggers --purge tiderace
  [[ ! -e $rules ]] || fail "the rules outlived a purge"
  release_all
}

run_scenarios \
  service_is_upgraded_live_by_hand_and_by_its_package \
  --full \
  package_that_cannot_upgrade_the_service_leaves_it_running \
  installed_package_serves_under_systemd \
  lvm_and_mdadm_leave_served_disks_alone
