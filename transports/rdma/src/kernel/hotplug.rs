//! The kernel's announcements of RDMA devices that come and go.

use std::os::fd::OwnedFd;

use rustix::io::Errno;
use rustix::net::netlink::{KOBJECT_UEVENT, SocketAddrNetlink};
use rustix::net::{AddressFamily, RecvFlags, SocketFlags, SocketType};

/// Keeps one call short while other devices are noisy.
const MESSAGES_PER_CALL: usize = 64;
const KERNEL_GROUP: u32 = 1;

pub fn subscribe() -> Result<OwnedFd, Errno> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket = rustix::net::socket_with(AddressFamily::NETLINK, SocketType::DGRAM, flags, Some(KOBJECT_UEVENT))?;
    rustix::net::bind(&socket, &SocketAddrNetlink::new(0, KERNEL_GROUP))?;
    Ok(socket)
}

/// An event is only a hint to look at the device list, so a lost or forged one does no harm.
pub fn take_event(socket: &OwnedFd) -> bool {
    let mut message = [0; 4096];
    let mut found = false;
    for _ in 0..MESSAGES_PER_CALL {
        match rustix::net::recv(socket, &mut message[..], RecvFlags::empty()) {
            Ok((len, _)) => {
                found |= message[..len].split(|&byte| byte == 0).any(|line| line.starts_with(b"SUBSYSTEM=infiniband"))
            }
            Err(Errno::NOBUFS) => found = true,
            Err(_) => break,
        }
    }
    found
}
