//! Child processes: limits for the target, and other people's clients.

use std::fs::File;
use std::io::{self, Read, Seek};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use rustix::process::{Resource, Rlimit, Signal};
use rustix::thread::CpuSet;

pub struct Finished {
    /// `None` after a signal.
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Finished {
    #[track_caller]
    pub fn success(self) -> String {
        assert_eq!(self.code, Some(0), "stdout:\n{}\nstderr:\n{}", self.stdout, self.stderr);
        self.stdout
    }

    /// The one line of a program that gave up.
    #[track_caller]
    pub fn error_line(self) -> String {
        assert_eq!(self.code, Some(1), "{}", self.stderr);
        assert!(!self.stdout.lines().any(|line| line.starts_with("ready")), "ready before an error");
        // Log lines may come before it, but nothing after.
        let error: Vec<_> = self.stderr.lines().skip_while(|line| !line.starts_with("tiderace: ")).collect();
        assert_eq!(error.len(), 1, "not one error line:\n{}", self.stderr);
        error[0].to_owned()
    }
}

/// Runs a command to its end.
#[track_caller]
pub fn finish(command: &mut Command) -> Finished {
    const HANG: Duration = Duration::from_secs(180);
    let [stdout, stderr] = [(); 2].map(|()| tempfile::tempfile().unwrap());
    command.stdin(Stdio::null()).stdout(stdout.try_clone().unwrap()).stderr(stderr.try_clone().unwrap());
    let mut child = command.spawn().unwrap_or_else(|error| panic!("{command:?}: {error}; run `tools/test setup`"));
    let text = |mut file: File| {
        let mut bytes = Vec::new();
        file.rewind().and_then(|()| file.read_to_end(&mut bytes)).unwrap();
        String::from_utf8_lossy(&bytes).into_owned()
    };
    let deadline = Instant::now() + HANG;
    while Instant::now() < deadline {
        if let Some(status) = child.try_wait().unwrap() {
            return Finished { code: status.code(), stdout: text(stdout), stderr: text(stderr) };
        }
        std::thread::sleep(Duration::from_millis(5));
    }
    child.kill().and_then(|()| child.wait()).unwrap();
    panic!("{command:?} hangs\nstdout:\n{}\nstderr:\n{}", text(stdout), text(stderr));
}

/// A file of a package that `tools/test` has unpacked into its cache.
pub fn unpacked(path: &str) -> PathBuf {
    let cache = std::env::var_os("XDG_CACHE_HOME").filter(|path| !path.is_empty()).map(PathBuf::from);
    cache.unwrap_or_else(|| std::env::home_dir().unwrap_or_default().join(".cache")).join("tiderace").join(path)
}

/// A program from that cache, else the installed one.
pub fn tool(name: &str) -> Command {
    let unpacked = Some(unpacked("bin").join(name)).filter(|path| path.exists());
    Command::new(unpacked.unwrap_or_else(|| name.into()))
}

/// For this thread and all that it starts. It takes root.
#[allow(unsafe_code)]
pub fn enter_network_of_its_own() {
    // SAFETY: only the network namespace is unshared, so every descriptor stays valid on every thread.
    unsafe { rustix::thread::unshare_unsafe(rustix::thread::UnshareFlags::NEWNET) }.unwrap();
}

/// `step` must do nothing but make system calls.
#[allow(unsafe_code)]
fn before_exec(command: &mut Command, step: impl FnMut() -> io::Result<()> + Send + Sync + 'static) {
    // SAFETY: the steps in this file neither allocate nor lock, so they cannot meet a lock held at the fork.
    unsafe { command.pre_exec(step) };
}

/// Leaves no target behind when the test run is killed.
pub fn end_with_this_thread(command: &mut Command) {
    before_exec(command, || Ok(rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?));
}

pub fn limit(command: &mut Command, resource: Resource, value: u64) {
    let limit = Rlimit { current: Some(value), maximum: Some(value) };
    before_exec(command, move || Ok(rustix::process::setrlimit(resource, limit)?));
}

/// Keeps it to so few CPUs that it has one data core by default, however large this machine is.
pub fn on_a_small_machine(command: &mut Command) {
    let mut cpus = CpuSet::new();
    for cpu in tiderace_config::allowed_cpus().unwrap().into_iter().take(7) {
        cpus.set(cpu);
    }
    before_exec(command, move || Ok(rustix::thread::sched_setaffinity(None, &cpus)?));
}

/// Fails `io_uring_setup` with EPERM, as a container's seccomp profile does.
pub fn forbid_io_uring(command: &mut Command) {
    fail_calls(command, libc::SYS_io_uring_setup, 0, 0, libc::EPERM);
}

/// Whatever this machine has reserved.
pub fn without_hugepages(command: &mut Command) {
    fail_calls(command, libc::SYS_mmap, 3, libc::MAP_HUGETLB.unsigned_abs(), libc::ENOMEM);
    fail_calls(command, libc::SYS_memfd_create, 1, libc::MFD_HUGETLB, libc::ENOMEM);
}

/// Fails those calls of this number that have all of `flags` in this argument, of which the first is 0.
#[allow(unsafe_code)]
fn fail_calls(command: &mut Command, number: libc::c_long, argument: u32, flags: u32, errno: i32) {
    const FIRST_ARGUMENT: u32 = if cfg!(target_endian = "little") { 16 } else { 20 };
    let step =
        |code: u32, skip_if_false, k| libc::sock_filter { code: code.try_into().unwrap(), jt: 0, jf: skip_if_false, k };
    let mut filter = [
        step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0),
        step(libc::BPF_JMP | libc::BPF_JEQ | libc::BPF_K, 4, number.try_into().unwrap()),
        step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, FIRST_ARGUMENT + 8 * argument),
        step(libc::BPF_ALU | libc::BPF_AND | libc::BPF_K, 0, flags),
        step(libc::BPF_JMP | libc::BPF_JEQ | libc::BPF_K, 1, flags),
        step(libc::BPF_RET | libc::BPF_K, 0, libc::SECCOMP_RET_ERRNO | errno.unsigned_abs()),
        step(libc::BPF_RET | libc::BPF_K, 0, libc::SECCOMP_RET_ALLOW),
    ];
    let len = filter.len().try_into().unwrap();
    before_exec(command, move || {
        rustix::thread::set_no_new_privs(true)?;
        let program = libc::sock_fprog { len, filter: filter.as_mut_ptr() };
        let mode = libc::c_ulong::from(libc::SECCOMP_MODE_FILTER);
        // SAFETY: `program` points to `len` steps that this closure owns, and the kernel copies them.
        match unsafe { libc::prctl(libc::PR_SET_SECCOMP, mode, &raw const program) } {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        }
    });
}
