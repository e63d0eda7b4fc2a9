//! Pinned child processes, and what they use.

use std::fs::File;
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::process::{Pid, Signal, kill_process};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use tempfile::TempDir;

use crate::Result;

const PATIENCE: Duration = Duration::from_secs(60);

fn only(cpu: usize) -> CpuSet {
    let mut set = CpuSet::new();
    set.set(cpu);
    set
}

pub fn pin_this_thread(cpu: usize) -> Result<()> {
    Ok(sched_setaffinity(None, &only(cpu))?)
}

pub fn free_address() -> Result<SocketAddr> {
    Ok(TcpListener::bind("127.0.0.1:0")?.local_addr()?)
}

fn not_started(command: &Command, error: &std::io::Error) -> String {
    format!("{}: {error}; run this through tools/bench", command.get_program().display())
}

/// Runs a command on this thread's CPU, and gives what it has printed.
pub fn output(command: &mut Command) -> Result<String> {
    let output = command.output().map_err(|error| not_started(command, &error))?;
    if !output.status.success() {
        return Err(format!("{command:?}: {}", String::from_utf8_lossy(&output.stderr)).into());
    }
    Ok(String::from_utf8(output.stdout)?)
}

/// It is killed when dropped.
pub struct Process {
    child: Child,
    status: Option<ExitStatus>,
    pub folder: TempDir,
}

impl Process {
    /// A child inherits the CPUs of the thread that starts it.
    pub fn spawn(cpu: usize, folder: TempDir, command: &mut Command) -> Result<Self> {
        let (own, log) = (sched_getaffinity(None)?, File::create(folder.path().join("log"))?);
        pin_this_thread(cpu)?;
        let child = command.stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log).spawn();
        sched_setaffinity(None, &own)?;
        Ok(Self { child: child.map_err(|error| not_started(command, &error))?, status: None, folder })
    }

    pub fn log(&self) -> String {
        std::fs::read_to_string(self.folder.path().join("log")).unwrap_or_default()
    }

    pub fn wait_until(&mut self, is_ready: impl Fn(&Self) -> bool) -> Result<()> {
        let deadline = Instant::now() + PATIENCE;
        while !is_ready(self) {
            if self.has_ended() || Instant::now() > deadline {
                return Err(format!("it did not start: {}", self.log()).into());
            }
            std::thread::sleep(Duration::from_millis(1));
        }
        Ok(())
    }

    pub fn wait_for_listener(&mut self, address: SocketAddr) -> Result<()> {
        self.wait_until(|_| TcpStream::connect(address).is_ok())
    }

    pub fn has_ended(&mut self) -> bool {
        self.status = self.child.try_wait().ok().flatten();
        self.status.is_some()
    }

    /// What it has printed, once it has ended well.
    pub fn report(&mut self) -> Result<String> {
        let status = self.child.wait()?;
        if status.success() { Ok(self.log()) } else { Err(format!("it ended with {status}: {}", self.log()).into()) }
    }

    /// The number of one that has ended may be another process's by now.
    fn signal(&self, signal: Signal) -> Result<()> {
        if self.status.is_none() {
            kill_process(Pid::from_child(&self.child), signal)?;
        }
        Ok(())
    }

    pub fn pause(&self) -> Result<()> {
        self.signal(Signal::STOP)
    }

    pub fn resume(&self) -> Result<()> {
        self.signal(Signal::CONT)
    }

    /// Moves each thread that may run elsewhere to `cpu`, and counts those.
    pub fn confine(&self, cpu: usize) -> Result<usize> {
        let wanted = only(cpu);
        let mut moved = 0;
        for entry in std::fs::read_dir(format!("/proc/{}/task", self.child.id()))? {
            let thread = Pid::from_raw(entry?.file_name().to_string_lossy().parse()?);
            if sched_getaffinity(thread).is_ok_and(|allowed| allowed != wanted) {
                match sched_setaffinity(thread, &wanted) {
                    Ok(()) => moved += 1,
                    // It has ended since the listing.
                    Err(Errno::SRCH) => {}
                    Err(error) => return Err(format!("cannot pin a thread: {error}; use a newer kernel").into()),
                }
            }
        }
        Ok(moved)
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
}

impl Drop for Process {
    fn drop(&mut self) {
        // tgtd ignores SIGTERM while it has a target.
        _ = self.child.kill().and_then(|()| self.child.wait());
    }
}
