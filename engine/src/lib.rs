//! A storage target as a library: the data cores and the control core, with no signals and no terminal.
//!
//! Make a [`Setup`] from a config, start an [`Engine`] on it, and call [`Engine::run`]. Other threads ask it things and
//! stop it through a [`Handle`], and change its config through a [`manage::Manager`]. It logs through `tracing`.
//! `examples/embed` does all that with a back end of its own.
//!
//! [`control::Control`] and [`data::DataCore`] reach the outside only through traits, and each has a `turn` that the
//! simulator calls instead.

mod ceph;
pub mod control;
pub mod data;
pub mod fan_out;
pub mod numbers;
pub mod pools;
pub mod room;
mod runtime;
pub mod state;
pub mod status;

pub use self::ceph::check_ceph_pool;
pub use self::runtime::*;

pub use tiderace_rdma::DEFAULT_SHARED_RECEIVES;

/// A panic ends the process, so no lock is left poisoned for long.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
