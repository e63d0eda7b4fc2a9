//! Starts the data cores. Each sets up its own memory and ring, on its own CPU.

use std::io;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;
use std::time::Duration;

use tiderace_bdev::{LateWrites, Volume};
use tiderace_config::{Config, Hugepages, Poll, format_size};
use tiderace_rdma::Verbs;
use tiderace_reactor::{
    Doorbell, Errno, KernelWorkers, MonotonicClock, Pages, PolledRingSender, Polling, Pool, Region, Span, Uring, cpu,
    narrow,
};

use super::error::Error;
use super::polled_rings::PolledRings;
use super::{limits, pool_pages};
use crate::control::CoreSetup;
use crate::data::{self, DataCore};

const MAILBOX_MESSAGES: usize = 256;
/// Faulting in the largest pool takes seconds.
const START_WITHIN: Duration = Duration::from_secs(120);

struct Started {
    pool: Span,
    pages: Pages,
    ring_sender: PolledRingSender,
    unregistered: Option<io::Error>,
    without_submitters: Option<io::Error>,
}

pub(crate) fn explain_no_memory(what: &str, bytes: u64, error: &io::Error, config: &Config) -> String {
    let fix = match config.runtime.hugepages {
        Hugepages::Require => "add 2 MiB hugepages (sysctl vm.nr_hugepages), or set hugepages = \"try\"",
        Hugepages::Try => "make it smaller",
    };
    format!("cannot reserve {} for {what}: {error}; {fix}", format_size(bytes))
}

pub(super) fn explain_no_ring(error: &io::Error) -> String {
    let fix = match Errno::from_io_error(error) {
        Some(Errno::PERM | Errno::ACCESS | Errno::NOSYS) => {
            "allow it in the container's or service's seccomp profile, and set the sysctl kernel.io_uring_disabled to 0"
                .into()
        }
        Some(Errno::NOMEM) => format!("raise the memlock limit of {} (ulimit -l, LimitMEMLOCK=)", limits::memlock()),
        Some(Errno::INVAL) => "Linux 6.1 or later is needed".into(),
        _ => "check the limit on open files (ulimit -n)".to_string(),
    };
    format!("cannot use io_uring: {error}; {fix}")
}

fn prepare(
    index: usize,
    best_pages: Pages,
    config: &Config,
    volumes: &[Arc<Volume>],
    bell: &Arc<Doorbell>,
) -> Result<(Uring, Pool, Started), String> {
    let runtime = &config.runtime;
    let cpu = runtime.cores[index];
    cpu::pin(&[cpu]).map_err(|error| format!("cannot run a data core on CPU {cpu}: {error}; choose other cores"))?;
    let region = Region::reserve(runtime.pool_bytes, best_pages, limits::worst_pages(config))
        .map_err(|error| explain_no_memory("a buffer pool", runtime.pool_bytes as u64, &error, config))?;
    let pages = region.pages();
    let pool = data::new_pool(region);
    let operations = data::ring_operations(&pool);
    let mut ring = Uring::new(operations).map_err(|error| explain_no_ring(&error))?;
    // A thread for every request that can be in a disk, so that stuck ones never hold up others. They come on demand.
    let workers = KernelWorkers { count: narrow(operations), cpus: runtime.control_cores.clone() };
    ring.size_kernel_workers(&workers).map_err(|error| explain_no_ring(&error))?;
    let without_submitters = ring.start_submitters(bell, workers).err();
    let has_disks = volumes.iter().any(|volume| volume.info.has_write_cache());
    let unregistered = if has_disks { ring.register_pool(pool.span()).err() } else { None };
    let started =
        Started { pool: pool.span(), pages, ring_sender: ring.polled_ring_sender(), unregistered, without_submitters };
    Ok((ring, pool, started))
}

pub(super) struct SharedByCores<'a> {
    pub clock: MonotonicClock,
    pub control_bell: &'a Arc<Doorbell>,
    pub polled_rings: &'a PolledRings,
    pub late_writes: &'a Arc<LateWrites>,
}

/// Dropping this ends the threads, and waits for those that have started.
#[derive(Default)]
pub(super) struct CoreThreads {
    pub stopper: CoreStopper,
    started: Vec<JoinHandle<()>>,
}

#[derive(Clone, Default)]
pub(super) struct CoreStopper {
    must_end: Arc<AtomicBool>,
    bells: Vec<Arc<Doorbell>>,
}

impl CoreStopper {
    pub fn stop(&self) {
        self.must_end.store(true, Ordering::SeqCst);
        for bell in &self.bells {
            // It may be about to sleep, and looks for no more than messages before it does.
            bell.set_asleep(true);
            bell.ring();
        }
    }
}

impl CoreThreads {
    /// `notes` gets a line for each thing that was fallen back from.
    pub fn start<V: Verbs>(
        &mut self,
        config: &Arc<Config>,
        volumes: &[Arc<Volume>],
        SharedByCores { clock, control_bell, polled_rings, late_writes }: SharedByCores,
        notes: &mut Vec<String>,
    ) -> Result<Vec<CoreSetup<V>>, Error> {
        let polling = if config.runtime.poll == Poll::Always { Polling::Always } else { Polling::Adaptive };

        let mut starting = Vec::new();
        for (index, best_pages) in pool_pages::choose(Path::new("/"), &config.runtime, notes).into_iter().enumerate() {
            let (handle, mail) = data::connect::<V>(MAILBOX_MESSAGES, control_bell.clone())?;
            self.stopper.bells.push(mail.bell().clone());
            let (report, outcome) = mpsc::sync_channel(1);
            let config = config.clone();
            let volumes = volumes.to_vec();
            let late_writes = late_writes.clone();
            let must_end = self.stopper.must_end.clone();
            let thread = std::thread::Builder::new().name(format!("data-{index}")).spawn(move || {
                match prepare(index, best_pages, &config, &volumes, mail.bell()) {
                    Ok((ring, pool, started)) => {
                        let mut core = DataCore::new(index, &config, ring, pool, &volumes, mail, late_writes);
                        drop(config);
                        drop(volumes);
                        _ = report.send(Ok(started));
                        tiderace_reactor::run(&mut core, &clock, polling, &must_end);
                    }
                    Err(error) => _ = report.send(Err(error)),
                }
            })?;
            starting.push((thread, handle, outcome));
        }
        let mut pages = volumes.iter().filter_map(|volume| volume.pages()).max();
        let mut unregistered = None;
        let mut without_submitters = None;
        let mut cores = Vec::new();
        for ((thread, handle, outcome), &cpu) in starting.into_iter().zip(&config.runtime.cores) {
            let started = outcome
                .recv_timeout(START_WITHIN)
                .map_err(|_| format!("the data core on CPU {cpu} did not start; check what else runs there"))??;
            self.started.push(thread);
            pages = pages.max(Some(started.pages));
            unregistered = unregistered.or(started.unregistered);
            without_submitters = without_submitters.or(started.without_submitters);
            polled_rings.add_core(started.ring_sender, started.pool);
            cores.push(CoreSetup { handle, numa_node: cpu::numa_node(cpu), pool: started.pool });
        }
        notes.extend(pages.and_then(explain_pages));
        notes.extend(without_submitters.map(|error| explain_no_submitter(&error)));
        notes.extend(unregistered.map(|error| explain_unregistered(config, &error)));
        for (volume, settings) in volumes.iter().zip(&config.volumes) {
            notes.extend(polled_rings.provide_for(volume).map(|note| format!("volume {}: {note}", settings.name)));
        }
        Ok(cores)
    }
}

impl Drop for CoreThreads {
    fn drop(&mut self) {
        self.stopper.stop();
        for thread in self.started.drain(..) {
            // A core that has panicked has said so itself.
            _ = thread.join();
        }
    }
}

fn explain_pages(pages: Pages) -> Option<String> {
    let pages = match pages {
        Pages::Transparent => "transparent hugepages",
        Pages::Plain => "plain pages",
        Pages::Hugetlb => return None,
    };
    Some(format!("too few hugepages are reserved (sysctl vm.nr_hugepages), so memory is on {pages}"))
}

fn explain_no_submitter(error: &io::Error) -> String {
    format!(
        "a data core lacks some of its submitter threads, so I/O on files is slower: {error}; raise the limits on threads \
         (TasksMax=, ulimit -u), open files (ulimit -n) and locked memory (ulimit -l)"
    )
}

fn explain_unregistered(config: &Config, error: &io::Error) -> String {
    let pools = format_size((config.runtime.pool_bytes * config.runtime.cores.len()) as u64);
    format!(
        "disk I/O uses unregistered buffers, which is slower: {error}; raise the memlock limit from {} to above {pools} \
         (ulimit -l, LimitMEMLOCK=)",
        limits::memlock()
    )
}
