//! A running target. Dropping it checks that it is still alive and stops cleanly.

use std::fs::File;
use std::net::SocketAddr;
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, ExitStatus, Stdio};

use rustix::process::{Pid, Signal, WaitOptions, waitpid};
use serde_json::Value;
use tiderace_test_initiator::{Login, Session};

use super::process::{Finished, finish};
use super::{HOST, Home, LUN, RAM, TARGET, eventually, one_disk};

pub struct Server {
    pub home: Home,
    /// Of the first listener.
    pub address: SocketAddr,
    /// The process that serves.
    pid: Pid,
    ended: Option<ExitStatus>,
    /// The test knows that it has ended.
    stopped: bool,
}

impl Server {
    pub fn ram() -> Self {
        Self::start(&one_disk(RAM))
    }

    pub fn start(config: &str) -> Self {
        let home = Home::new();
        Self::spawn(&home, home.serve_config(config))
    }

    pub fn start_on_cores(config: &str, count: usize) -> Self {
        let home = Home::new();
        Self::spawn_on_cores(&home, home.serve_config(config), count)
    }

    /// From a copy of the program, `tiderace` in its folder, so that it can be upgraded.
    pub fn installed(home: &Home, config: &str) -> Self {
        Self::spawn(home, home.shell("exec \"$@\"", &home.serve_config(config)))
    }

    /// With this many data cores, all on CPUs that the tests may use.
    pub fn spawn_on_cores(home: &Home, mut command: Command, count: usize) -> Self {
        let allowed = rustix::thread::sched_getaffinity(None).unwrap();
        let cpus = (0..rustix::thread::CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu));
        let cores: Vec<_> = cpus.cycle().take(count).map(|cpu| cpu.to_string()).collect();
        command.args(["--cores", &cores.join(",")]);
        Self::spawn(home, command)
    }

    /// Does not wait for it to be ready.
    pub fn launch(home: &Home, mut command: Command) -> Self {
        let log = |name| File::create(home.path(name)).unwrap();
        // The process of an upgrade then becomes our child when the old one ends.
        rustix::process::set_child_subreaper(Some(rustix::process::getpid())).unwrap();
        let pid = Pid::from_child(&command.stdout(log("stdout")).stderr(log("stderr")).spawn().unwrap());
        Self { home: home.clone(), address: ([127, 0, 0, 1], 0).into(), pid, ended: None, stopped: false }
    }

    pub fn spawn(home: &Home, mut command: Command) -> Self {
        command.stdin(Stdio::null());
        let mut server = Self::launch(home, command);
        eventually("the ready line", || {
            assert_eq!(server.try_wait(), None, "the target ended before it was ready");
            server.stdout().lines().any(|line| line.starts_with("ready")).then_some(())
        });
        server.address = address_of(&server.status()["listeners"][0]);
        server
    }

    pub fn pid(&self) -> u32 {
        self.pid.as_raw_pid().cast_unsigned()
    }

    /// A figure of the process's status, such as `VmRSS`, in bytes.
    pub fn memory(&self, name: &str) -> usize {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.pid())).unwrap();
        let line = status.lines().find_map(|line| line.strip_prefix(name)).unwrap();
        line.split_whitespace().nth(1).unwrap().parse::<usize>().unwrap() * super::KIB
    }

    pub fn stdout(&self) -> String {
        String::from_utf8_lossy(&self.home.read("stdout")).into_owned()
    }

    pub fn stderr(&self) -> String {
        String::from_utf8_lossy(&self.home.read("stderr")).into_owned()
    }

    pub fn status(&self) -> Value {
        serde_json::from_str(&finish(&mut self.home.status(&["--json"])).success()).unwrap()
    }

    /// Runs a command that talks to it, such as `volume list`.
    pub fn ask(&self, words: &str) -> Finished {
        finish(self.home.tiderace(&Vec::from_iter(words.split(' '))).arg("--socket").arg(self.home.path("socket")))
    }

    pub fn ask_json(&self, words: &str) -> Value {
        serde_json::from_str(&self.ask(&format!("{words} --json")).success()).unwrap()
    }

    /// `flags` has a space before each.
    pub fn apply(&self, config: &str, flags: &str) -> Finished {
        self.home.write("next.toml", config);
        self.ask(&format!("apply next.toml{flags}"))
    }

    pub fn saved_config(&self) -> String {
        String::from_utf8(self.home.read("tiderace.toml")).unwrap()
    }

    pub fn signal(&self, signal: Signal) {
        rustix::process::kill_process(self.pid, signal).unwrap();
    }

    /// One of the lists in the status.
    pub fn list(&self, name: &str) -> Vec<Value> {
        self.status()[name].as_array().unwrap_or_else(|| panic!("the status has no list {name}")).clone()
    }

    /// The sum over the data cores of the counter at a JSON pointer.
    pub fn total(&self, pointer: &str) -> u64 {
        self.list("cores").iter().map(|core| core.pointer(pointer).and_then(Value::as_u64).expect(pointer)).sum()
    }

    pub fn address_of_port(&self, port: &str) -> SocketAddr {
        address_of(self.list("listeners").iter().find(|listener| listener["port"] == port).expect(port))
    }

    pub fn metrics_address(&self) -> SocketAddr {
        let stdout = self.stdout();
        let address = stdout.lines().find_map(|line| line.strip_prefix("metrics: http://")?.strip_suffix("/metrics"));
        address.unwrap().parse().unwrap()
    }

    pub fn wait_for_connections(&self, count: usize) {
        eventually(&format!("{count} connections"), || (self.list("connections").len() == count).then_some(()));
    }

    /// With no host attached, nothing may hold a buffer.
    pub fn wait_until_drained(&self) {
        self.wait_for_connections(0);
        eventually("all buffers to return", || (self.total("/pool/in_use") == 0).then_some(()));
    }

    /// As libiscsi and QEMU write it.
    pub fn disk_url(&self) -> String {
        format!("iscsi://{}/{TARGET}/{LUN}", self.address)
    }

    pub fn attach(&self) -> Session {
        self.attach_with(&Login::normal(HOST, TARGET))
    }

    /// Logs in, and takes the power-on unit attention.
    pub fn attach_with(&self, login: &Login) -> Session {
        let mut session = login.connect(self.address).unwrap();
        session.clear_attention(LUN).unwrap();
        session
    }

    pub fn stop_by(&mut self, signal: Signal) -> ExitStatus {
        assert_eq!(self.try_wait(), None, "the target ended by itself:\n{}", self.stderr());
        self.signal(signal);
        self.wait()
    }

    pub fn try_wait(&mut self) -> Option<ExitStatus> {
        if self.ended.is_none() {
            let ended = waitpid(Some(self.pid), WaitOptions::NOHANG).unwrap();
            self.ended = ended.map(|(_, status)| ExitStatus::from_raw(status.as_raw()));
        }
        self.ended
    }

    /// Demands that it succeeds, and that the old process ends well. `flags` has a space before each.
    #[track_caller]
    pub fn upgrade(&mut self, flags: &str) -> Value {
        let upgraded = self.ask_json(&format!("upgrade{flags}"));
        let status = self.follow(upgraded["pid"].as_i64().unwrap().try_into().unwrap());
        assert!(status.success(), "the old process ended with {status}");
        upgraded
    }

    /// Waits for the old process to end, and goes on with the new one.
    pub fn follow(&mut self, pid: i32) -> ExitStatus {
        let status = self.wait();
        (self.pid, self.ended, self.stopped) = (Pid::from_raw(pid).unwrap(), None, false);
        status
    }

    pub fn wait(&mut self) -> ExitStatus {
        let status = eventually("the target to stop", || self.try_wait());
        self.stopped = true;
        status
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let ended = self.try_wait();
            eprintln!("the target's exit status: {ended:?}; its log:\n{}", self.stderr());
            if ended.is_none() {
                self.signal(Signal::KILL);
                _ = waitpid(Some(self.pid), WaitOptions::empty());
            }
        } else if !self.stopped {
            let status = self.stop_by(Signal::TERM);
            assert!(status.success(), "the target ended with {status} on SIGTERM:\n{}", self.stderr());
        }
    }
}

fn address_of(listener: &Value) -> SocketAddr {
    let url = listener["url"].as_str().expect("a listener has a url");
    url.split_once("://").expect(url).1.parse().expect(url)
}
