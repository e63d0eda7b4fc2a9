//! The process's limits, and whether the memory that it will reserve is there.

use rustix::process::{Resource, getrlimit};
use tiderace_config::{Config, Hugepages, format_size};
use tiderace_reactor::Pages;

use crate::room;

/// The worst pages that the config accepts.
pub(crate) fn worst_pages(config: &Config) -> Pages {
    if config.runtime.hugepages == Hugepages::Require { Pages::Hugetlb } else { Pages::Plain }
}

pub fn memlock() -> String {
    getrlimit(Resource::Memlock).current.map_or("unlimited".into(), format_size)
}

/// What a RAM volume of this size takes, or growing one by this much.
pub fn ram_needed(bytes: u64, config: &Config) -> u64 {
    tiderace_bdev::ram_footprint(bytes, worst_pages(config))
}

fn pools_needed(config: &Config) -> u64 {
    config.runtime.pool_bytes.next_multiple_of(Pages::HUGE_BYTES) as u64 * config.runtime.cores.len() as u64
}

/// For its pools and RAM volumes.
pub fn memory_needed(config: &Config) -> u64 {
    let volumes = config.volumes.iter().filter(|it| it.is_ram()).filter_map(|it| it.bytes());
    volumes.map(|bytes| ram_needed(bytes, config)).fold(pools_needed(config), u64::saturating_add)
}

/// Faulting in more than there is would end in the out-of-memory killer, which may choose another process.
///
/// `reserve` must be left over.
pub fn check_memory(needed: u64, reserve: u64) -> Result<(), String> {
    let available = room::available_bytes().map(|available| available.saturating_sub(reserve));
    match available.filter(|&available| available < needed) {
        Some(available) => Err(format!(
            "RAM volumes and buffer pools need {}, but only {} is available; make them smaller, or use a file",
            format_size(needed.div_ceil(1 << 20).saturating_mul(1 << 20)),
            format_size(available >> 20 << 20)
        )),
        None => Ok(()),
    }
}

/// Each data core has a pool, and the config may not say how many cores there are.
pub fn check_memory_to_start(config: &Config) -> Result<(), String> {
    check_memory(memory_needed(config), 0).map_err(|error| match config.runtime.cores.len() {
        1 => error,
        count => format!("{error}, or name fewer than {count} data cores (cores under [runtime], --cores)"),
    })
}

/// The RAM volumes are shared with the old process, which keeps its pools until it ends.
pub fn check_memory_to_take_over(config: &Config) -> Result<(), String> {
    let needed = pools_needed(config);
    check_memory(needed, 0).map_err(|_| {
        format!(
            "there is no room for {} of new buffer pools beside the old ones; free some memory, or make `pool` smaller",
            format_size(needed)
        )
    })
}
