//! Has the kernel pass chosen system calls to a thread of the test (seccomp's user notification).
//!
//! So a test can act at any step of the program that users run.

#![allow(unsafe_code)]

use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::sync::mpsc;

use rustix::event::{PollFd, PollFlags, poll};

pub type Call = libc::seccomp_notif;

pub struct Listener(OwnedFd);

/// Runs `test` on a thread whose calls of these numbers, and its children's, wait for a reply.
///
/// `attend` gets each call, and `None` now and then.
pub fn intercept<T: Send>(
    numbers: &[libc::c_long],
    mut attend: impl FnMut(&Listener, Option<Call>),
    test: impl FnOnce() -> T + Send,
) -> T {
    let (send, receive) = mpsc::channel();
    std::thread::scope(|scope| {
        let tester = scope.spawn(move || {
            send.send(Listener::new(numbers)).unwrap();
            test()
        });
        let listener = receive.recv().unwrap();
        while !tester.is_finished() {
            attend(&listener, listener.next());
        }
        tester.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}

impl Listener {
    /// For this thread, and all that it starts.
    fn new(numbers: &[libc::c_long]) -> Self {
        let step = |code: u32, skip_if_true, k| libc::sock_filter {
            code: code.try_into().unwrap(),
            jt: skip_if_true,
            jf: 0,
            k,
        };
        let mut filter = vec![step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0)];
        for (index, &number) in numbers.iter().enumerate() {
            let to_the_end = (numbers.len() - index).try_into().unwrap();
            filter.push(step(libc::BPF_JMP | libc::BPF_JEQ | libc::BPF_K, to_the_end, number.try_into().unwrap()));
        }
        filter.extend(
            [libc::SECCOMP_RET_ALLOW, libc::SECCOMP_RET_USER_NOTIF].map(|it| step(libc::BPF_RET | libc::BPF_K, 0, it)),
        );
        let program = libc::sock_fprog { len: filter.len().try_into().unwrap(), filter: filter.as_mut_ptr() };
        // SAFETY: `program` points to `len` steps, which the kernel copies.
        let listener = unsafe {
            libc::syscall(
                libc::SYS_seccomp,
                libc::SECCOMP_SET_MODE_FILTER,
                libc::SECCOMP_FILTER_FLAG_NEW_LISTENER,
                &raw const program,
            )
        };
        assert!(listener >= 0, "{}", std::io::Error::last_os_error());
        // SAFETY: the call has just made this descriptor, and nothing else has it.
        Self(unsafe { OwnedFd::from_raw_fd(listener.try_into().unwrap()) })
    }

    fn next(&self) -> Option<Call> {
        let mut entry = [PollFd::new(&self.0, PollFlags::IN)];
        _ = poll(&mut entry, Some(&rustix::time::Timespec { tv_sec: 0, tv_nsec: 20_000_000 }));
        if !entry[0].revents().contains(PollFlags::IN) {
            return None;
        }
        // SAFETY: it has only integers, and the kernel wants it zeroed.
        let mut call: Call = unsafe { std::mem::zeroed() };
        // SAFETY: this request writes one `seccomp_notif`.
        (unsafe { libc::ioctl(self.0.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_RECV, &raw mut call) } == 0).then_some(call)
    }

    /// The call goes on, or fails with ENOSPC.
    pub fn reply(&self, id: u64, fails: bool) {
        let (error, flags) = if fails { (-libc::ENOSPC, 0) } else { (0, libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE) };
        let answer = libc::seccomp_notif_resp { id, val: 0, error, flags: flags.try_into().unwrap() };
        // SAFETY: this request reads one `seccomp_notif_resp`.
        unsafe { libc::ioctl(self.0.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_SEND, &raw const answer) };
    }
}
