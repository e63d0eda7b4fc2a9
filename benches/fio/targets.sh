# shellcheck shell=bash
# shellcheck disable=SC2154 # tools/fio and tools/qualify set the variables
# Starts and stops each target, on the target's machine. All serve the same file in RAM.
#
# Each start_* prints the line that SRP attaches with, if it has one.

make_image() {
  mkdir "$folder"
  head -c "$size" /dev/zero >"$folder/disk.img"
}

remove_image() { rm -rf "$folder"; }

# launch READY_COMMAND PROGRAM [ARG...]
launch() {
  "${@:2}" </dev/null &>"$folder/log" &
  echo $! >"$folder/pid"
  await "$2 to start" is_up "$1"
}

is_down() { ! grep -qs '^State:[^Z]*$' "/proc/$(<"$folder/pid")/status"; }

is_up() {
  if is_down; then die "the target has ended: $(tail -n 5 "$folder/log")"; fi
  "$1"
}

stop_process() {
  kill "$(<"$folder/pid")"
  await "the target to end" is_down
}

tiderace_is_ready() { grep -q '^ready' "$folder/log"; }

start_tiderace() {
  launch tiderace_is_ready "$tiderace" serve "$folder/disk.img" --name "$name" --listen "$protocol://$address:$port" \
    --allow any --cores "$cpus" --socket "$folder/socket" --state-dir "$folder/state"
  grep -m1 '^id_ext=' "$folder/log" || true
}

stop_tiderace() { stop_process; }

spdk_is_ready() { grep -q 'Listening on' "$folder/log"; }

start_spdk() {
  local transport=${protocol#nvme+}
  cat >"$folder/spdk.json" <<JSON
{"subsystems": [
  {"subsystem": "iobuf", "config": [
    {"method": "iobuf_set_options", "params": {"small_pool_count": 2048, "large_pool_count": 256}}]},
  {"subsystem": "bdev", "config": [
    {"method": "bdev_aio_create", "params": {"name": "file", "filename": "$folder/disk.img", "block_size": 512}}]},
  {"subsystem": "nvmf", "config": [
    {"method": "nvmf_create_transport", "params": {"trtype": "$transport"}},
    {"method": "nvmf_create_subsystem", "params": {"nqn": "$nqn", "allow_any_host": true}},
    {"method": "nvmf_subsystem_add_ns", "params": {"nqn": "$nqn", "namespace": {"bdev_name": "file"}}},
    {"method": "nvmf_subsystem_add_listener", "params": {"nqn": "$nqn",
      "listen_address": {"trtype": "$transport", "adrfam": "IPv4", "traddr": "$address", "trsvcid": "$port"}}}]}]}
JSON
  launch spdk_is_ready "$SPDK_BIN/nvmf_tgt" --no-pci --huge-unlink --cpumask "[$cpus]" \
    --json "$folder/spdk.json" --rpc-socket "$folder/socket"
}

stop_spdk() { stop_process; }

# The kernel's targets are folders and links in configfs. These two note what they make, for stop_kernel.
make_folder() {
  local path
  for path; do
    [[ ! -d $path ]] || continue
    mkdir "$path"
    echo "rmdir $path" >>"$folder/undo"
  done
}

make_link() {
  ln -s "$1" "$2"
  echo "rm $2" >>"$folder/undo"
}

start_nvmet() {
  local subsystem=nvmet/subsystems/$nqn listener=nvmet/ports/$port
  modprobe "nvmet_${protocol#nvme+}"
  make_folder "$subsystem" "$subsystem/namespaces/1" "$listener"
  echo 1 >"$subsystem/attr_allow_any_host"
  printf %s "$folder/disk.img" >"$subsystem/namespaces/1/device_path"
  echo 1 >"$subsystem/namespaces/1/buffered_io"
  echo 1 >"$subsystem/namespaces/1/enable"
  echo "${protocol#nvme+}" >"$listener/addr_trtype"
  echo ipv4 >"$listener/addr_adrfam"
  echo "$address" >"$listener/addr_traddr"
  echo "$port" >"$listener/addr_trsvcid"
  make_link "$PWD/$subsystem" "$listener/subsystems/$name"
}

start_lio_iscsi() {
  local group=target/iscsi/$iqn/tpgt_1
  modprobe -a iscsi_target_mod ib_isert
  make_folder target/iscsi "${group%/*}" "$group" "$group/lun/lun_0" "$group/np/$address:$port"
  make_link "$1" "$group/lun/lun_0/disk"
  echo 1 | tee "$group"/attrib/{generate_node_acls,cache_dynamic_acls} >/dev/null
  echo 0 | tee "$group"/attrib/{authentication,demo_mode_write_protect} >/dev/null
  [[ $protocol == iscsi ]] || echo 1 >"$group/np/$address:$port/iser"
  echo 1 >"$group/enable"
}

start_lio_srp() {
  local gids=(/sys/class/infiniband/*/ports/1/gids/0) group guid
  modprobe ib_srpt
  # All of its targets share one id, so another's disk would be taken for ours.
  [[ ! -e target/srpt ]] || die "the kernel's SRP target is in use here; remove its config, or leave out --against kernel"
  group=$(cut -d: -f5- "${gids[0]}")
  group=target/srpt/$group/$group
  make_folder target/srpt "${group%/*}" "$group" "$group/lun/lun_0" "$group/acls/$host" "$group/acls/$host/lun_0"
  echo "$port" >target/srpt/discovery_auth/rdma_cm_port
  echo "echo 0 >target/srpt/discovery_auth/rdma_cm_port" >>"$folder/undo"
  make_link "$1" "$group/lun/lun_0/disk"
  make_link "$PWD/$group/lun/lun_0" "$group/acls/$host/lun_0/disk"
  echo 1 >"$group/enable"
  guid=$(sed 's/^0x//' /sys/module/ib_srpt/parameters/srpt_service_guid)
  echo "id_ext=$guid,ioc_guid=$guid,dest=$address:$port"
}

start_kernel() {
  local store=/sys/kernel/config/target/core/fileio_$port/$name
  modprobe -a configfs target_core_file
  mountpoint -q /sys/kernel/config || mount -t configfs configfs /sys/kernel/config
  cd /sys/kernel/config || return
  : >"$folder/undo"
  if [[ $protocol == nvme+* ]]; then
    start_nvmet
    return
  fi
  make_folder "${store%/*}" "$store"
  echo "fd_dev_name=$folder/disk.img,fd_dev_size=$size,fd_buffered_io=1" >"$store/control"
  echo 1 >"$store/enable"
  if [[ $protocol == srp ]]; then start_lio_srp "$store"; else start_lio_iscsi "$store"; fi
}

stop_kernel() { cd /sys/kernel/config && tac "$folder/undo" | bash -e; }
