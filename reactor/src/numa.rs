//! Puts memory on another thread's NUMA node.

#![allow(unsafe_code)]

use std::ffi::{c_int, c_ulong};

use crate::wide;

/// As many as Linux can have.
const NODES: usize = 1024;
const BITS: usize = c_ulong::BITS as usize;

struct Policy {
    mode: c_int,
    nodes: [c_ulong; NODES / BITS],
}

impl Policy {
    fn of_this_thread() -> Option<Self> {
        let mut policy = Self { mode: 0, nodes: [0; NODES / BITS] };
        // SAFETY: the kernel writes the mode, and at most the stated number of bits.
        let status = unsafe {
            libc::syscall(
                libc::SYS_get_mempolicy,
                &raw mut policy.mode,
                policy.nodes.as_mut_ptr(),
                NODES,
                0_usize,
                0_usize,
            )
        };
        (status == 0).then_some(policy)
    }

    fn preferring(node: u32) -> Option<Self> {
        let mut nodes = [0; NODES / BITS];
        *nodes.get_mut(wide(node) / BITS)? = 1 << (wide(node) % BITS);
        Some(Self { mode: libc::MPOL_PREFERRED, nodes })
    }

    /// A node without memory, or a sandbox, may refuse it. Memory then lies where it would have anyway.
    fn apply(&self) {
        // SAFETY: the kernel reads one bit less than it is told of, and a policy changes no byte.
        unsafe { libc::syscall(libc::SYS_set_mempolicy, self.mode, self.nodes.as_ptr(), NODES + 1) };
    }
}

/// The pages that `work` faults in come from `node`, as far as that has any.
pub fn on_numa_node<T>(node: Option<u32>, work: impl FnOnce() -> T) -> T {
    let (Some(preferred), Some(before)) = (node.and_then(Policy::preferring), Policy::of_this_thread()) else {
        return work();
    };
    preferred.apply();
    let result = work();
    before.apply();
    result
}
