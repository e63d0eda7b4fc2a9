//! Starts Tiderace or tgt with one RAM disk, every thread on one CPU, and reads what it uses.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::net::{SocketAddr, TcpListener};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use tempfile::TempDir;
use tiderace_test_initiator::{Login, PATIENCE, Session};

use crate::{Result, VOLUME_BYTES};

const TARGET: &str = "iqn.2026-12.local.tiderace:disk0";

pub struct Target {
    child: Child,
    address: SocketAddr,
    pub lun: u16,
    folder: TempDir,
}

pub fn pin_this_thread(cpu: usize) -> Result<()> {
    let mut set = CpuSet::new();
    set.set(cpu);
    Ok(sched_setaffinity(None, &set)?)
}

/// A child inherits the CPUs of the thread that starts it.
fn spawn_on(cpu: usize, command: &mut Command) -> Result<Child> {
    let own = sched_getaffinity(None)?;
    pin_this_thread(cpu)?;
    let child = command.stdin(Stdio::null()).spawn();
    sched_setaffinity(None, &own)?;
    child.map_err(|error| format!("{}: {error}; run this through tools/bench", command.get_program().display()).into())
}

fn free_address() -> Result<SocketAddr> {
    Ok(TcpListener::bind("127.0.0.1:0")?.local_addr()?)
}

impl Target {
    /// Returns at the `ready` line.
    pub fn tiderace(cpu: usize) -> Result<Self> {
        let (folder, address) = (tempfile::tempdir()?, free_address()?);
        let mut command = Command::new(env!("CARGO_BIN_EXE_tiderace"));
        command.args(["serve", "--ram", &format!("{}MiB", VOLUME_BYTES >> 20), "--cores", &cpu.to_string()]);
        command.args(["--listen", &format!("iscsi://{address}")]);
        command.arg("--socket").arg(folder.path().join("socket")).arg("--state-dir").arg(folder.path().join("state"));
        command.stdout(Stdio::piped()).stderr(File::create(folder.path().join("log"))?);
        let mut target = Self { child: spawn_on(cpu, &mut command)?, address, lun: 0, folder };
        let stdout = BufReader::new(target.child.stdout.as_mut().ok_or("no standard output")?);
        if !stdout.lines().map_while(std::io::Result::ok).any(|line| line.starts_with("ready")) {
            return Err(target.failure("tiderace"));
        }
        Ok(target)
    }

    /// The backing file is in /dev/shm. A control socket of its own keeps it apart from any other tgtd.
    pub fn tgt(cpu: usize) -> Result<Self> {
        let (folder, address) = (tempfile::tempdir_in("/dev/shm")?, free_address()?);
        let (control, image) = (folder.path().join("control"), folder.path().join("disk.img"));
        File::create(&image)?.set_len(VOLUME_BYTES.into())?;
        let control_port = (1 + address.port() % 32_000).to_string();
        let program = |name: &str| {
            let mut command = Command::new(name);
            command.env("TGT_IPC_SOCKET", &control).args(["--control-port", &control_port]);
            command
        };
        let mut daemon = program("tgtd");
        daemon.args(["--foreground", "--iscsi", &format!("portal={address}")]);
        daemon.stdout(Stdio::null()).stderr(File::create(folder.path().join("log"))?);
        let mut target = Self { child: spawn_on(cpu, &mut daemon)?, address, lun: 1, folder };

        let admin = |arguments: &str| program("tgtadm").args(["--lld", "iscsi"]).args(arguments.split(' ')).output();
        let deadline = Instant::now() + PATIENCE;
        while !admin("--mode sys --op show")?.status.success() {
            if target.child.try_wait()?.is_some() || Instant::now() > deadline {
                return Err(target.failure("tgtd"));
            }
            std::thread::sleep(Duration::from_millis(20));
        }
        for arguments in [
            &format!("--mode target --op new --tid 1 --targetname {TARGET}"),
            &format!("--mode logicalunit --op new --tid 1 --lun 1 --backing-store {}", image.display()),
            "--mode target --op bind --tid 1 --initiator-address 127.0.0.1",
        ] {
            let output = admin(arguments)?;
            if !output.status.success() {
                return Err(format!("tgtadm {arguments}: {}", String::from_utf8_lossy(&output.stderr)).into());
            }
        }
        Ok(target)
    }

    fn failure(&self, name: &str) -> Box<dyn std::error::Error> {
        let log = std::fs::read_to_string(self.folder.path().join("log")).unwrap_or_default();
        format!("{name} did not start: {log}").into()
    }

    pub fn attach(&self) -> Result<Session> {
        let mut session = Login::normal("iqn.2026-12.local.test:bench", TARGET).connect(self.address)?;
        session.clear_attention(self.lun)?;
        Ok(session)
    }

    /// Of all threads, from the scheduler: /proc/PID/stat counts in ticks, which is too coarse for an idle process.
    pub fn cpu_time(&self) -> Result<Duration> {
        let mut total = Duration::ZERO;
        for thread in std::fs::read_dir(format!("/proc/{}/task", self.child.id()))? {
            // A thread may have ended since the listing.
            let Ok(numbers) = std::fs::read_to_string(thread?.path().join("schedstat")) else { continue };
            total += Duration::from_nanos(numbers.split(' ').next().unwrap_or_default().parse()?);
        }
        if total.is_zero() { Err("this kernel has no /proc/PID/schedstat".into()) } else { Ok(total) }
    }

    /// With hugetlb pages, which VmRSS leaves out.
    pub fn resident_bytes(&self) -> Result<u64> {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.child.id()))?;
        let values =
            status.lines().filter_map(|line| line.strip_prefix("VmRSS:").or(line.strip_prefix("HugetlbPages:")));
        values.map(|value| Ok(value.trim_end_matches("kB").trim().parse::<u64>()? << 10)).sum()
    }

    /// Tiderace only.
    pub fn pool_bytes(&self) -> Result<u64> {
        let mut command = Command::new(env!("CARGO_BIN_EXE_tiderace"));
        let output = command.args(["status", "--json", "--socket"]).arg(self.folder.path().join("socket")).output()?;
        let status: serde_json::Value = serde_json::from_slice(&output.stdout)?;
        Ok(status["cores"][0]["pool"]["bytes"].as_u64().ok_or("the status has no pool size")?)
    }
}

impl Drop for Target {
    fn drop(&mut self) {
        // tgtd ignores SIGTERM while it has a target.
        _ = self.child.kill().and_then(|()| self.child.wait());
    }
}
