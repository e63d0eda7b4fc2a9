//! Kills the target, or fills or hangs its file system, at a chosen one of the system calls by which it changes files.

use std::collections::{HashMap, HashSet};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use rustix::process::{Pid, Signal, kill_process};

use super::seccomp::{Call, Listener, intercept};

/// Their number varies with the host's writes, so only the first few count.
const COUNTED_COPIES: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    Kill,
    /// The call fails. If it needs room, so does each later one in that file system.
    Full,
    /// The call fails, and so does each later one.
    Broken,
    /// The call waits until the fault is disarmed, and so does each later one.
    Hang,
    /// One of the flushes that come by the clock fails. No other fault hits those, as their number varies.
    FailedFlush,
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Copies,
    NeedsRoom,
    Other,
}

/// Each call, with the argument that names its file: a path if `true`, and else a descriptor.
const CALLS: &[(libc::c_long, &str, Kind, usize, bool)] = &[
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_mkdir, "mkdir", Kind::NeedsRoom, 0, true),
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_rename, "rename", Kind::Other, 0, true),
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_unlink, "unlink", Kind::Other, 0, true),
    (libc::SYS_mkdirat, "mkdir", Kind::NeedsRoom, 1, true),
    (libc::SYS_renameat, "rename", Kind::Other, 1, true),
    (libc::SYS_renameat2, "exchange", Kind::Other, 1, true),
    (libc::SYS_unlinkat, "unlink", Kind::Other, 1, true),
    (libc::SYS_openat, "create", Kind::NeedsRoom, 1, true),
    (libc::SYS_write, "write", Kind::NeedsRoom, 0, false),
    (libc::SYS_ftruncate, "truncate", Kind::NeedsRoom, 0, false),
    (libc::SYS_fsync, "sync", Kind::Other, 0, false),
    (libc::SYS_pwrite64, "copy", Kind::Copies, 0, false),
    (libc::SYS_ioctl, "share", Kind::Copies, 0, false),
];

struct Armed {
    target: u32,
    fault: Fault,
    /// How often each call has come.
    counts: HashMap<String, usize>,
    hit: Option<String>,
    full: Option<PathBuf>,
}

pub struct Steps {
    /// Each counts as a file system. The first that a path starts with is its own.
    file_systems: Vec<PathBuf>,
    armed: Mutex<Option<Armed>>,
    /// Each call that has been hit, and its count at the time. Threads come in no fixed order, so no one
    /// number names a step.
    hit: Mutex<HashSet<(String, usize)>>,
}

impl Steps {
    /// Runs `test` on a thread whose children's calls can be hit.
    pub fn watch(file_systems: Vec<PathBuf>, test: impl FnOnce(&Self) + Send) {
        let steps = &Self { file_systems, armed: Mutex::new(None), hit: Mutex::default() };
        let mut hung = Vec::new();
        let attend = |listener: &Listener, call: Option<Call>| {
            hung.extend(call.and_then(|call| steps.answer(listener, &call)));
            if steps.armed.lock().unwrap().is_none() {
                hung.drain(..).for_each(|id| listener.reply(id, false));
            }
        };
        intercept(&Vec::from_iter(CALLS.iter().map(|call| call.0)), attend, || test(steps));
    }

    /// For the first step that has not been hit before.
    pub fn arm(&self, target: u32, fault: Fault) {
        let armed = Armed { target, fault, counts: HashMap::new(), hit: None, full: None };
        *self.armed.lock().unwrap() = Some(armed);
    }

    /// Gives the call that was hit, unless none was left.
    pub fn disarm(&self) -> Option<String> {
        self.armed.lock().unwrap().take()?.hit
    }

    pub fn has_hit(&self) -> bool {
        self.armed.lock().unwrap().as_ref().is_some_and(|armed| armed.hit.is_some())
    }

    /// Gives the id of a call that is to hang.
    fn answer(&self, listener: &Listener, call: &Call) -> Option<u64> {
        let fault =
            self.armed.lock().unwrap().as_mut().and_then(|armed| self.fails(armed, call).then_some(armed.fault));
        if fault == Some(Fault::Hang) {
            return Some(call.id);
        }
        listener.reply(call.id, fault.is_some());
        None
    }

    fn fails(&self, armed: &mut Armed, call: &Call) -> bool {
        let thread_name = std::fs::read_to_string(format!("/proc/{}/task/{}/comm", armed.target, call.pid));
        if thread_name.is_ok_and(|name| name == "flusher\n") != (armed.fault == Fault::FailedFlush) {
            return false;
        }
        let Some((name, kind, path)) = describe(armed.target, call) else { return false };
        let is_log =
            path.ends_with("stderr") || path.ends_with("stdout") || path.to_string_lossy().contains("numbers.json");
        let Some(file_system) = self.file_systems.iter().find(|it| path.starts_with(it) && !is_log) else {
            return false;
        };
        if armed.hit.is_some() {
            return matches!(armed.fault, Fault::Broken | Fault::Hang)
                || (kind != Kind::Other && armed.full.as_ref() == Some(file_system));
        }
        let step = format!("{name} {}", without_uuids(&path));
        let count = *armed.counts.entry(step.clone()).and_modify(|count| *count += 1).or_insert(1);
        if (kind == Kind::Copies && count > COUNTED_COPIES) || !self.hit.lock().unwrap().insert((step, count)) {
            return false;
        }
        armed.hit = Some(format!("{name} {}", path.display()));
        match armed.fault {
            Fault::Kill => kill_process(Pid::from_raw(armed.target.cast_signed()).unwrap(), Signal::KILL).unwrap(),
            Fault::Broken | Fault::Hang | Fault::FailedFlush => {}
            Fault::Full => armed.full = (kind != Kind::Other).then(|| file_system.clone()),
        }
        true
    }
}

/// Drafts and reservation files have a new one each time.
fn without_uuids(path: &Path) -> String {
    const UUID_CHARS: usize = 36;
    let mut path = path.to_string_lossy().into_owned();
    let is_uuid = |text: &str| uuid::Uuid::try_parse(text).is_ok();
    while let Some(at) = (0..path.len()).find(|&at| path.get(at..at + UUID_CHARS).is_some_and(is_uuid)) {
        path.replace_range(at..at + UUID_CHARS, "");
    }
    path
}

/// `None` for another process's call, and for one that changes no file.
fn describe(target: u32, call: &Call) -> Option<(&'static str, Kind, PathBuf)> {
    let task = PathBuf::from(format!("/proc/{target}/task/{}", call.pid));
    if !task.exists() {
        return None;
    }
    let arguments = call.data.args;
    let &(number, name, kind, argument, is_path) = CALLS.iter().find(|it| it.0 == libc::c_long::from(call.data.nr))?;
    let creates = arguments[2] & u64::from(libc::O_CREAT.unsigned_abs()) != 0;
    if (number == libc::SYS_openat && !creates) || (number == libc::SYS_ioctl && arguments[1] != libc::FICLONERANGE) {
        return None;
    }
    let open_file = |descriptor: u64| std::fs::read_link(task.join(format!("fd/{}", descriptor & 0xffff_ffff))).ok();
    if !is_path {
        return Some((name, kind, open_file(arguments[argument])?));
    }
    let mut bytes = [0; 256];
    let read = std::fs::File::open(task.join("mem")).ok()?.read_at(&mut bytes, arguments[argument]).ok()?;
    let path = Path::new(std::ffi::CStr::from_bytes_until_nul(&bytes[..read]).ok()?.to_str().ok()?);
    let folder =
        open_file(arguments[0]).filter(|_| argument == 1).or_else(|| std::fs::read_link(task.join("cwd")).ok())?;
    Some((name, kind, folder.join(path)))
}
