//! A throw-away Ceph cluster for tests, run by `tools/ceph`.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

/// The Ceph user, without `client.`, that has the `rbd` profile.
pub const USER: &str = "tiderace";

const SCRIPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tools/ceph");
const DAEMONS: [&str; 2] = ["mon.a", "osd.0"];
/// Only catches a hang.
const PATIENCE: Duration = Duration::from_secs(120);

/// One monitor and one OSD on loopback, with the pool `rbd`. They end when this is dropped or the process dies.
pub struct Cluster {
    /// `tools/ceph serve`, which takes the cluster down when its standard input closes.
    server: Child,
    folder: TempDir,
    namespaces: AtomicU32,
}

impl Cluster {
    /// Starts a cluster for one test, which may break it.
    pub fn start() -> Cluster {
        let folder = tempfile::Builder::new().prefix("tiderace-ceph-").tempdir().expect("a folder for Ceph");
        // Not the test's own standard error: cargo would wait for a script that outlives the test.
        let errors = tempfile::NamedTempFile::new().expect("a file for the errors of tools/ceph");
        let mut server = Command::new(SCRIPT)
            .arg("serve")
            .arg(folder.path())
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(File::create(errors.path()).expect("the file for errors opens"))
            // A signal to the test's whole group then leaves the script to clean up.
            .process_group(0)
            .spawn()
            .unwrap_or_else(|error| panic!("cannot run {SCRIPT}: {error}"));
        let output = server.stdout.take().expect("the output is piped");
        let cluster = Cluster { server, folder, namespaces: AtomicU32::new(0) };

        // Each of the script's steps has a deadline.
        let is_ready = BufReader::new(output).lines().map_while(Result::ok).any(|line| line == "ready");
        assert!(is_ready, "Ceph did not start:\n{}", fs::read_to_string(errors.path()).unwrap_or_default());
        cluster
    }

    /// The one cluster of this process. Work in a [namespace](Self::new_namespace), and neither freeze nor fill it.
    pub fn shared() -> &'static Cluster {
        static SHARED: OnceLock<Cluster> = OnceLock::new();
        SHARED.get_or_init(Cluster::start)
    }

    /// The `ceph.conf`, which names the keyring of [`USER`]. Every user can read both.
    pub fn conf(&self) -> PathBuf {
        self.folder.path().join("ceph.conf")
    }

    /// The keyring of [`USER`].
    pub fn keyring(&self) -> PathBuf {
        self.folder.path().join("tiderace.keyring")
    }

    /// Makes a fresh RBD namespace, and gives `rbd/NAME`.
    pub fn new_namespace(&self) -> String {
        let namespace = format!("rbd/test{}", self.namespaces.fetch_add(1, Ordering::Relaxed));
        self.rbd(&format!("namespace create {namespace}"));
        namespace
    }

    /// Runs `rbd` as the admin, with `words` split at spaces. Gives its output, and panics if it fails.
    #[track_caller]
    pub fn rbd(&self, words: &str) -> String {
        or_panic(self.try_rbd(words))
    }

    /// As [`rbd`](Self::rbd), for `ceph`.
    #[track_caller]
    pub fn ceph(&self, words: &str) -> String {
        or_panic(self.script("run", &format!("ceph {words}")))
    }

    /// As [`rbd`](Self::rbd), for `rados`.
    #[track_caller]
    pub fn rados(&self, words: &str) -> String {
        or_panic(self.script("run", &format!("rados {words}")))
    }

    /// As [`rbd`](Self::rbd), but a failure gives the command, its status and its standard error.
    pub fn try_rbd(&self, words: &str) -> Result<String, String> {
        self.script("run", &format!("rbd {words}"))
    }

    /// Stops the monitor and the OSD, whose connections stay open. Returns once neither can answer.
    pub fn freeze(&self) {
        let deadline = Instant::now() + PATIENCE;
        for daemon in DAEMONS {
            let pid = self.signal(daemon, Signal::STOP);
            while !is_stopped(pid) {
                assert!(Instant::now() < deadline, "{daemon} does not stop");
                std::thread::sleep(Duration::from_millis(1));
            }
        }
    }

    /// Undoes [`freeze`](Self::freeze).
    pub fn thaw(&self) {
        for daemon in DAEMONS {
            self.signal(daemon, Signal::CONT);
        }
    }

    /// Gives the pool the flag `full`, under which writes block, or takes it away. Returns once that is in force.
    #[track_caller]
    pub fn set_full(&self, is_full: bool) {
        or_panic(self.script("full", if is_full { "yes" } else { "no" }));
    }

    fn signal(&self, daemon: &str, signal: Signal) -> Pid {
        let text = fs::read_to_string(self.folder.path().join(format!("{daemon}.pid"))).expect("a pid file");
        let pid = text.trim().parse().ok().and_then(Pid::from_raw).expect("a process id");
        kill_process(pid, signal).unwrap_or_else(|error| panic!("cannot signal {daemon}: {error}"));
        pid
    }

    fn script(&self, verb: &str, words: &str) -> Result<String, String> {
        let output = Command::new("timeout")
            .args(["--verbose", "--signal=KILL", &PATIENCE.as_secs().to_string(), SCRIPT, verb])
            .arg(self.folder.path())
            .args(words.split_whitespace())
            .output()
            .unwrap_or_else(|error| panic!("cannot run timeout: {error}"));
        if !output.status.success() {
            let errors = String::from_utf8_lossy(&output.stderr);
            return Err(format!("tools/ceph {verb} {words}: {}\n{errors}", output.status));
        }
        Ok(String::from_utf8_lossy(&output.stdout).into_owned())
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        // This closes the script's standard input first.
        let _ = self.server.wait();
    }
}

#[track_caller]
fn or_panic(result: Result<String, String>) -> String {
    match result {
        Ok(output) => output,
        Err(error) => panic!("{error}"),
    }
}

/// A signal stops a process's threads one by one.
fn is_stopped(pid: Pid) -> bool {
    let threads = fs::read_dir(format!("/proc/{}/task", pid.as_raw_nonzero())).expect("the daemon is running");
    threads
        .flatten()
        .filter_map(|thread| fs::read_to_string(thread.path().join("status")).ok())
        .all(|status| status.contains("State:\tT"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cluster_serves_fills_and_leaves_nothing_even_if_frozen() {
        let cluster = Cluster::start();
        let namespace = cluster.new_namespace();
        cluster.rbd(&format!("--id {USER} create --size 4M {namespace}/a"));
        assert_eq!(cluster.rbd(&format!("ls {namespace}")), "a\n");
        assert!(cluster.try_rbd("info missing").unwrap_err().contains("No such file"));

        for is_full in [true, false] {
            cluster.set_full(is_full);
            assert_eq!(cluster.ceph("osd pool ls detail").contains(",full"), is_full);
        }
        cluster.freeze();
        cluster.thaw();
        cluster.rados("--pool rbd create object");

        cluster.freeze();
        let conf = cluster.conf();
        let programs =
            DAEMONS.map(|daemon| format!("/proc/{}/exe", cluster.signal(daemon, Signal::STOP).as_raw_nonzero()));
        drop(cluster);
        assert!(!conf.exists());
        assert!(programs.iter().all(|program| fs::read_link(program).is_err()));
    }
}
