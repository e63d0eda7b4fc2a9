//! Starts Tiderace or tgt with one disk, and every thread on one CPU.

use std::fs::File;
use std::io::Write;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::NamedTempFile;

use crate::process::{Process, free_address, output};
use crate::rows::Protocol;
use crate::{Bench, Result, VOLUME_BYTES};

pub const IQN: &str = "iqn.2026-12.local.tiderace:disk0";
pub const NQN: &str = "nqn.2026-12.local.tiderace:disk0";
/// Both clients attach under this name with TLS.
pub const HOST_NQN: &str = "nqn.2026-12.local.tiderace:bench";
pub const TLS_KEY: &str = "NVMeTLSkey-1:01:AQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQHMnzFi:";

/// SPDK takes no key that others can read.
pub fn key_file() -> Result<NamedTempFile> {
    let mut file = NamedTempFile::new()?;
    file.write_all(TLS_KEY.as_bytes())?;
    Ok(file)
}

pub enum Disk {
    Ram,
    File(PathBuf),
}

pub struct Target {
    pub process: Process,
    pub address: SocketAddr,
    pub url: String,
    /// With TLS.
    pub key: Option<NamedTempFile>,
}

impl Target {
    pub fn new(process: Process, address: SocketAddr, protocol: Protocol) -> Result<Self> {
        let url = match protocol {
            Protocol::Iscsi => format!("iscsi://{address}/{IQN}"),
            Protocol::Nvme => format!("nvme+tcp://{address}/{NQN}"),
            Protocol::NvmeTls => format!("nvme+tls://{address}/{NQN}"),
        };
        let key = (protocol == Protocol::NvmeTls).then(key_file).transpose()?;
        Ok(Self { process, address, url, key })
    }

    /// Returns at the `ready` line.
    pub fn tiderace(bench: &Bench, program: &Path, protocol: Protocol, disk: &Disk) -> Result<Self> {
        let (folder, address, mut command) = (tempfile::tempdir()?, free_address()?, Command::new(program));
        let (scheme, more) = match protocol {
            Protocol::Iscsi => ("iscsi", String::new()),
            Protocol::Nvme => ("nvme+tcp", String::new()),
            // No stalled handshake is to end within a run.
            Protocol::NvmeTls => (
                "nvme+tls",
                format!("hosts.h.tls_key = '{TLS_KEY}'\nruntime = {{ login_timeout = '10m', peer_timeout = '1h' }}"),
            ),
        };
        let disk = match disk {
            Disk::Ram => format!("ram = {VOLUME_BYTES}"),
            Disk::File(path) => format!("file = {}", serde_json::json!(path)),
        };
        let path = |name| folder.path().join(name);
        std::fs::write(
            path("config"),
            format!("listen = '{scheme}://{address}'\nvolumes.v.{disk}\ntargets.disk0.luns.0 = 'v'\n{more}"),
        )?;
        command.arg("serve").arg("--config").arg(path("config")).args(["--cores", &bench.target_cpu.to_string()]);
        command.arg("--socket").arg(path("socket")).arg("--state-dir").arg(path("state"));
        let mut process = Process::spawn(bench.target_cpu, folder, &mut command)?;
        process.wait_until(|process| process.log().lines().any(|line| line.starts_with("ready")))?;
        Self::new(process, address, protocol)
    }

    /// The backing file is in /dev/shm. A control socket of its own keeps it apart from any other tgtd.
    pub fn tgt(bench: &Bench) -> Result<Self> {
        let (folder, address) = (tempfile::tempdir_in("/dev/shm")?, free_address()?);
        let (control, image) = (folder.path().join("control"), folder.path().join("disk.img"));
        File::create(&image)?.set_len(VOLUME_BYTES.into())?;
        let control_port = (1 + address.port() % 32_000).to_string();
        let program = |name: &str| {
            let mut command = Command::new(name);
            command.env("TGT_IPC_SOCKET", &control).args(["--control-port", &control_port]);
            command
        };
        let portal = format!("portal={address}");
        let mut process =
            Process::spawn(bench.target_cpu, folder, program("tgtd").args(["--foreground", "--iscsi", &portal]))?;
        let admin = |arguments: &str| output(program("tgtadm").args(["--lld", "iscsi"]).args(arguments.split(' ')));
        process.wait_until(|_| admin("--mode sys --op show").is_ok())?;
        admin(&format!("--mode target --op new --tid 1 --targetname {IQN}"))?;
        admin(&format!("--mode logicalunit --op new --tid 1 --lun 1 --backing-store {}", image.display()))?;
        admin("--mode target --op bind --tid 1 --initiator-address 127.0.0.1")?;
        Ok(Self { process, address, url: format!("iscsi://{address}/{IQN}/1"), key: None })
    }
}
