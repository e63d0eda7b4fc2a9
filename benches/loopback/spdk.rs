//! SPDK's targets with one disk on one reactor, and its NVMe client. They need hugepages.

use std::process::Command;
use std::time::Duration;

use serde_json::{Value, json};

use crate::clients::Sample;
use crate::process::{Process, free_address};
use crate::rows::{Client, Protocol, Row};
use crate::targets::{Disk, HOST_NQN, IQN, NQN, Target, key_file};
use crate::{Bench, Result, VOLUME_BYTES};

fn program(bench: &Bench, name: &str) -> Result<Command> {
    Ok(Command::new(bench.spdk.as_ref().ok_or("SPDK_BIN is not set")?.join(name)))
}

fn subsystem(name: &str, calls: &[(&str, Value)]) -> Value {
    let calls: Vec<_> = calls.iter().map(|(method, params)| json!({ "method": method, "params": params })).collect();
    json!({ "subsystem": name, "config": calls })
}

/// Its defaults, except that queues are deep enough for the rows.
fn transport(protocol: Protocol, port: &str) -> Value {
    let listener = json!({ "trtype": "TCP", "adrfam": "IPv4", "traddr": "127.0.0.1", "trsvcid": port });
    let maps = json!([{ "pg_tag": 1, "ig_tag": 1 }]);
    let luns = json!([{ "bdev_name": "disk", "lun_id": 0 }]);
    match protocol {
        Protocol::Iscsi => subsystem(
            "iscsi",
            &[
                ("iscsi_set_options", json!({ "max_queue_depth": 128 })),
                ("iscsi_create_portal_group", json!({ "tag": 1, "portals": [{ "host": "127.0.0.1", "port": port }] })),
                (
                    "iscsi_create_initiator_group",
                    json!({ "tag": 1, "initiators": ["ANY"], "netmasks": ["127.0.0.1/32"] }),
                ),
                (
                    "iscsi_create_target_node",
                    json!({
                        "name": IQN, "alias_name": "disk0", "pg_ig_maps": maps, "luns": luns, "queue_depth": 128, "disable_chap": true,
                    }),
                ),
            ],
        ),
        Protocol::NvmeTls => subsystem(
            "nvmf",
            &[
                ("nvmf_create_transport", json!({ "trtype": "TCP", "max_queue_depth": 129 })),
                ("nvmf_create_subsystem", json!({ "nqn": NQN })),
                ("nvmf_subsystem_add_ns", json!({ "nqn": NQN, "namespace": { "bdev_name": "disk" } })),
                ("nvmf_subsystem_add_host", json!({ "nqn": NQN, "host": HOST_NQN, "psk": "key" })),
                (
                    "nvmf_subsystem_add_listener",
                    json!({ "nqn": NQN, "listen_address": listener, "secure_channel": true }),
                ),
            ],
        ),
        Protocol::Nvme => subsystem(
            "nvmf",
            &[
                ("nvmf_create_transport", json!({ "trtype": "TCP", "max_queue_depth": 129 })),
                ("nvmf_create_subsystem", json!({ "nqn": NQN, "allow_any_host": true })),
                ("nvmf_subsystem_add_ns", json!({ "nqn": NQN, "namespace": { "bdev_name": "disk" } })),
                ("nvmf_subsystem_add_listener", json!({ "nqn": NQN, "listen_address": listener })),
            ],
        ),
    }
}

pub fn start(bench: &Bench, protocol: Protocol, disk: &Disk) -> Result<Target> {
    let (folder, address) = (tempfile::tempdir()?, free_address()?);
    let disk = match disk {
        Disk::Ram => {
            ("bdev_malloc_create", json!({ "name": "disk", "num_blocks": VOLUME_BYTES / 512, "block_size": 512 }))
        }
        Disk::File(path) => ("bdev_uring_create", json!({ "name": "disk", "filename": path, "block_size": 512 })),
    };
    let key = folder.path().join("key");
    key_file()?.persist(&key)?;
    let keyring = subsystem("keyring", &[("keyring_file_add_key", json!({ "name": "key", "path": key }))]);
    // For TLS its default is 4 KiB, with which long commands wait for delayed acknowledgements. This is its default without TLS.
    let buffers = json!({ "impl_name": "ssl", "recv_buf_size": 2 << 20, "send_buf_size": 2 << 20 });
    let sockets = subsystem("sock", &[("sock_impl_set_options", buffers)]);
    let config = json!({ "subsystems": [keyring, sockets, subsystem("bdev", &[disk]), transport(protocol, &address.port().to_string())] });
    std::fs::write(folder.path().join("config"), config.to_string())?;
    let mut command = program(bench, if protocol == Protocol::Iscsi { "iscsi_tgt" } else { "nvmf_tgt" })?;
    command.args(["--no-pci", "--huge-unlink", "--cpumask", &format!("[{}]", bench.target_cpu)]);
    command.arg("--json").arg(folder.path().join("config")).arg("--rpc-socket").arg(folder.path().join("socket"));
    let mut process = Process::spawn(bench.target_cpu, folder, &mut command)?;
    process.wait_for_listener(address)?;
    // It listens a moment before its target exists.
    std::thread::sleep(Duration::from_millis(200));
    Target::new(process, address, protocol)
}

pub fn perf(bench: &Bench, row: &Row, target: &Target, time: Duration) -> Result<Command> {
    let mut command = program(bench, "spdk_nvme_perf")?;
    let (cpu, seconds, port) = (bench.client_cpu, time.as_secs(), target.address.port());
    let reads = 100 - row.write_percent;
    command.args(format!("-c [{cpu}] -q {} -o {} -w randrw -M {reads} -t {seconds}", row.depth, row.size).split(' '));
    let address = format!("trtype:TCP adrfam:IPv4 traddr:127.0.0.1 trsvcid:{port}");
    command.args(["-r", &format!("{address} subnqn:{NQN} hostnqn:{HOST_NQN}")]);
    if let Some(key) = &target.key {
        command.args(["--default-sock-impl", "ssl", "--psk-path"]).arg(key.path());
    }
    if row.setup.client == Client::PerfWithDigests {
        command.args(["--enable-tcp-hdgst", "--enable-tcp-ddgst"]);
    }
    if row.depth == 1 {
        command.arg("--enable-sw-latency-tracking");
    }
    Ok(command)
}

pub fn perf_sample(report: &str) -> Result<Sample> {
    // The lines are like `Total : 1000.00 3.91` and `99.00000% : 21.000us`.
    let figure = |label: &str| {
        let rest = report.lines().find_map(|line| line.trim_start().strip_prefix(label))?;
        rest.split_whitespace().nth(1)?.trim_end_matches("us").parse().ok()
    };
    let iops = figure("Total").ok_or(format!("no total in: {report}"))?;
    Ok(Sample { iops, p99_us: figure("99.00000%"), ..Sample::default() })
}
