//! How three drivers differ.
//!
//! | Fact | Read in |
//! |---|---|
//! | rxe's limits | Linux, `drivers/infiniband/sw/rxe/rxe_param.h` |
//! | siw's limits | Linux, `drivers/infiniband/sw/siw/siw.h` |
//! | Destroying a queue pair takes its completions out of the queue on mlx5 | rdma-core, `providers/mlx5/verbs.c` |
//! | The rxe and siw providers leave them there | rdma-core, `providers/rxe/rxe.c` and `providers/siw/siw.c` |
//! | siw ends a Send or RDMA WRITE ahead of earlier RDMA READs | Linux, `drivers/infiniband/sw/siw/siw_qp_tx.c` |
//! | siw fails a Send with Invalidate that is inline | Linux, `drivers/infiniband/sw/siw/siw_qp.c` |
//! | rxe and mlx5 round a read depth up to a power of two | Linux, `sw/rxe/rxe_qp.c` and `hw/mlx5/qp.c` |
//! | rxe never completes a shared receive that a stopped queue pair had begun to fill | Linux, `sw/rxe/rxe_resp.c` |
//! | siw flushes that receive, and no request that is posted after an error | Linux, `sw/siw/siw_qp.c` and `siw_verbs.c` |
//! | Of the three, only mlx5 has thread domains, whose objects have no locks | rdma-core, `providers/mlx5/verbs.c` |
//! | mlx5 can pull a context away | Patches to Linux's `drivers/infiniband/hw/mlx5/main.c` |
//! | Destroying then counts EIO as success, if the program has asked for that | rdma-core, `libibverbs/cmd_write.h` |
//!
//! The rest is assumed: that removing rxe or siw waits for every context to close, what rxe does with requests that
//! are posted after an error, that siw never reports status 12 or 13, that mlx5 flushes a shared receive, the inline
//! sizes, and mlx5's limits, which its firmware states.

use std::net::{IpAddr, Ipv4Addr};

use tiderace_rdma::DeviceInfo;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Profile {
    Rxe,
    Mlx5,
    /// siw, with the remote write access that hardware demands for an RDMA READ.
    Iwarp,
}

impl Profile {
    pub const ALL: [Self; 3] = [Self::Rxe, Self::Mlx5, Self::Iwarp];

    /// Otherwise a removal waits until the target has closed the device.
    pub(super) fn pulls_context(self) -> bool {
        self == Self::Mlx5
    }

    pub(super) fn purges_completions(self) -> bool {
        self == Self::Mlx5
    }

    /// Otherwise every request is signalled.
    pub(super) fn completes_in_order(self) -> bool {
        self != Self::Iwarp
    }

    pub(super) fn flushes_late_sends(self) -> bool {
        self != Self::Iwarp
    }

    pub(super) fn flushes_late_receives(self) -> bool {
        self == Self::Mlx5
    }

    /// One that a message had begun to fill.
    pub(super) fn flushes_shared_receives(self) -> bool {
        self != Self::Rxe
    }

    /// Whether a Send with Invalidate may be inline.
    pub(super) fn invalidates_inline(self) -> bool {
        self != Self::Iwarp
    }

    pub(super) fn has_thread_domains(self) -> bool {
        self == Self::Mlx5
    }

    /// Otherwise a lost peer shows only as flushed requests.
    pub(super) fn reports_retries(self) -> bool {
        self != Self::Iwarp
    }

    /// Whether it tells of data that has come before the end of the handshake.
    pub(super) fn reports_early_data(self) -> bool {
        self == Self::Mlx5
    }
}

/// A card with one port. It enforces the limits that it states.
#[derive(Clone, Debug)]
pub struct CardSpec {
    pub address: IpAddr,
    pub info: DeviceInfo,
    pub profile: Profile,
    /// Whether it is there at the start.
    pub present: bool,
    /// It refuses a queue pair that asks for more.
    pub max_inline_bytes: u32,
    /// Its kernel driver states shared receive queues, which its provider is too old to make.
    pub refuses_srqs: bool,
}

impl CardSpec {
    pub const USUAL_ADDRESS: IpAddr = IpAddr::V4(Ipv4Addr::new(192, 0, 2, 1));

    /// Card 0 has the usual address, and the others those that follow it.
    pub fn new(number: u8, profile: Profile) -> Self {
        let (max_work_requests, max_completions, max_reads) = match profile {
            Profile::Rxe => (16384, 32767, 128),
            Profile::Mlx5 => (32768, 4_194_303, 16),
            Profile::Iwarp => (32768, 3_276_800, 128),
        };
        let max_inline_bytes = if profile == Profile::Iwarp { 64 } else { 256 };
        let info = DeviceInfo {
            name: format!("sim{number}"),
            iwarp: profile == Profile::Iwarp,
            can_invalidate: true,
            // Simulated hosts can, whatever their card.
            resending_fails: false,
            numa_node: None,
            max_work_requests,
            max_completions,
            max_reads,
            max_queue_pairs: 131_072,
            max_shared_receives: max_work_requests - 1,
            max_message_bytes: Some(1 << 23),
            ports_down: Vec::new(),
        };
        Self {
            address: Ipv4Addr::new(192, 0, 2, 1 + number).into(),
            info,
            profile,
            present: true,
            max_inline_bytes,
            refuses_srqs: false,
        }
    }
}

impl Default for CardSpec {
    fn default() -> Self {
        Self::new(0, Profile::Rxe)
    }
}
