//! The programs that make the load.

use std::fmt;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde::Serialize;
use serde_json::Value;
use tiderace_settings::TlsKey;
use tiderace_tls::{Handshake, Identity};

use crate::process::{output, pin_this_thread};
use crate::rows::Row;
use crate::targets::{HOST_NQN, NQN, TLS_KEY, Target};
use crate::{Bench, Result, VOLUME_BYTES};

/// The program of this source tree. It is the client of every side, whichever program is under test.
pub const OURS: &str = env!("CARGO_BIN_EXE_tiderace");

/// One run.
#[derive(Clone, Copy, Default, Serialize)]
pub struct Sample {
    pub iops: f64,
    /// Where the client gives it.
    pub p99_us: Option<f64>,
    /// Threads of the target that had to be moved to its CPU.
    pub moved_threads: usize,
}

impl fmt::Display for Sample {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:.0} IOPS", self.iops)?;
        self.p99_us.map_or(Ok(()), |p99| write!(f, ", p99 {p99:.0} µs"))?;
        if self.moved_threads > 0 {
            write!(f, ", threads moved to its CPU: {}", self.moved_threads)?;
        }
        Ok(())
    }
}

fn bench_command(target: &Target, arguments: &str) -> Command {
    let mut command = Command::new(OURS);
    command.args(["bench", &target.url, "--json", "--destroy-data"]).args(arguments.split_whitespace());
    if let Some(key) = &target.key {
        command.arg("--tls-key-file").arg(key.path());
    }
    command
}

/// A third have sent nothing, a third part of a ClientHello, and a third all of one that was overheard. They stay until
/// they are dropped.
pub fn stall_handshakes(target: &Target) -> Result<Vec<TcpStream>> {
    let most = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most })?;
    let key = TlsKey::parse(TLS_KEY).ok_or("no key")?;
    let identity = Identity::new(&key, HOST_NQN, NQN).ok_or("no identity")?;
    let hello = Handshake::client(identity, key).map_err(|failure| format!("{failure:?}"))?.take_output();
    let stall = |len: usize| {
        let mut stream = TcpStream::connect(target.address)?;
        stream.write_all(&hello[..len])?;
        if len == hello.len() {
            stream.read_exact(&mut [0])?;
        }
        Ok(stream)
    };
    [0, hello.len() / 2, hello.len()].into_iter().cycle().take(1000).map(stall).collect()
}

/// Writes all of the disk, and checks a little of it.
pub fn fill(target: &Target) -> Result<()> {
    output(&mut bench_command(target, "--verify --size 64k --depth 8 --time 100ms")).map(drop)
}

pub fn bench(row: &Row, target: &Target, time: Duration, more: &str) -> Command {
    let (size, depth, writes, seconds) = (row.size, row.depth, row.write_percent, time.as_secs());
    bench_command(target, &format!("--size {size} --depth {depth} --writes {writes} --time {seconds}s {more}"))
}

pub fn bench_sample(row: &Row, report: &str) -> Result<Sample> {
    let report: Value = serde_json::from_str(report).map_err(|error| format!("{error} in: {report}"))?;
    if report["depth"] != row.depth {
        return Err(format!("the target takes only {} commands at once", report["depth"]).into());
    }
    let iops = report["iops"].as_f64().ok_or("no IOPS")?;
    Ok(Sample { iops, p99_us: report["latency_us"]["p99"].as_f64(), ..Sample::default() })
}

/// Sides that run together have different `place`s, since only one may have a file open.
pub fn file_of_holes(bench: &Bench, place: usize) -> Result<PathBuf> {
    let path = bench.folder.join(format!("holes{place}.img"));
    let file = std::fs::File::create(&path)?;
    file.set_len(VOLUME_BYTES.into())?;
    file.sync_all()?;
    Ok(path)
}

/// Like [`file_of_holes`], but made only once.
pub fn written_file(bench: &Bench, place: usize) -> Result<PathBuf> {
    let path = bench.folder.join(format!("disk{place}.img"));
    if !path.metadata().is_ok_and(|found| found.len() == u64::from(VOLUME_BYTES)) {
        let mut file = std::fs::File::create(&path)?;
        (0..VOLUME_BYTES >> 20).try_for_each(|_| file.write_all(&vec![0xa5; 1 << 20]))?;
        file.sync_all()?;
    }
    Ok(path)
}

/// On the target's CPU.
pub fn fio(bench: &Bench, row: &Row, place: usize) -> Result<Sample> {
    let mut command = Command::new("fio");
    command
        .args("--name=local --ioengine=io_uring --direct=1 --rw=randread --time_based --output-format=json".split(' '));
    command.args([
        format!("--bs={}", row.size),
        format!("--iodepth={}", row.depth),
        format!("--runtime={}", bench.time.as_secs()),
    ]);
    command.arg("--filename").arg(written_file(bench, place)?);
    pin_this_thread(bench.target_cpu)?;
    let report = output(&mut command);
    pin_this_thread(bench.client_cpu)?;
    let iops = serde_json::from_str::<Value>(&report?)?["jobs"][0]["read"]["iops"].as_f64().ok_or("no IOPS")?;
    Ok(Sample { iops, ..Sample::default() })
}
