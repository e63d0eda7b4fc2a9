//! One measurement: attaching, filling, warming up, and counting.

use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};
use std::thread::ScopedJoinHandle;
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressStyle};
use rustix::event::{PollFd, PollFlags, Timespec};

use super::connection::Connection;
use super::report::Tally;
use super::work::Work;
use super::{Attached, Report, Result, Sizes, check_sizes};

/// A thread that has nothing to do spins for this long, so that its own waking up is no part of a short latency.
const SPIN: Duration = Duration::from_micros(100);
/// Between looks at idle connections, and at the progress.
const BEAT: Duration = Duration::from_millis(100);
/// Each takes five bytes of memory.
const MOST_VERIFIED_PIECES: u64 = 1 << 28;
/// On one connection. `--depth` has the same limit.
const MOST_COMMANDS: u16 = 1024;

#[derive(Clone, Debug)]
pub struct Load {
    /// Requests in flight on each connection.
    pub depth: u16,
    pub sizes: Sizes,
    pub write_percent: u8,
    pub sequential: bool,
    /// This many of the connections carry no load.
    pub idle: u16,
    pub warm_up: Duration,
    pub time: Duration,
    pub span: Option<u64>,
    pub verify: bool,
    pub shows_progress: bool,
}

impl Load {
    /// Random reads of the whole disk.
    pub fn new(sizes: Sizes, depth: u16, time: Duration) -> Self {
        Self {
            depth,
            sizes,
            write_percent: 0,
            sequential: false,
            idle: 0,
            warm_up: time / 10,
            time,
            span: None,
            verify: false,
            shows_progress: false,
        }
    }

    /// The commands that a connection can have in flight, if none may be longer than `largest_bytes`.
    pub(super) fn commands(&self, largest_bytes: u32) -> u16 {
        let each = self.sizes.largest().div_ceil(largest_bytes.max(1));
        u16::try_from(u32::from(self.depth).saturating_mul(each)).unwrap_or(u16::MAX).min(MOST_COMMANDS)
    }
}

#[derive(Default)]
struct Shared {
    requests: AtomicU64,
    failed: AtomicBool,
    /// Threads that are done. One that wakes the main thread has not yet finished.
    ended: AtomicUsize,
}

/// Runs connections until `is_over`, and then until their requests have ended. Of those, only the latency counts.
fn drive(connections: &mut [Connection], shared: &Shared, is_over: impl Fn(&Connection) -> bool) -> Result<Tally> {
    let mut tally = Tally::default();
    let mut late = Tally::default();
    let mut moved_at = Instant::now();
    while !shared.failed.load(Ordering::Relaxed) && connections.iter().any(|it| !is_over(it) || it.is_busy()) {
        let before = tally.requests();
        let mut moved = false;
        for connection in connections.iter_mut() {
            let goes_on = !is_over(connection);
            moved |= connection.turn(goes_on, if goes_on { &mut tally } else { &mut late })?;
        }
        if moved {
            shared.requests.fetch_add(tally.requests() - before, Ordering::Relaxed);
            moved_at = Instant::now();
        } else if moved_at.elapsed() > SPIN {
            let wanted = |it: &Connection| if it.has_unsent() { PollFlags::IN | PollFlags::OUT } else { PollFlags::IN };
            let mut sockets: Vec<_> = connections.iter().map(|it| PollFd::new(&it.stream, wanted(it))).collect();
            // An interrupted wait is only a short one.
            let _ = rustix::event::poll(&mut sockets, Timespec::try_from(BEAT).ok().as_ref());
        } else {
            // The target may be waiting for this CPU.
            std::thread::yield_now();
        }
    }
    Ok(tally.with_stragglers(late))
}

struct Run {
    busy: Vec<Connection>,
    idle: Vec<Connection>,
    bar: ProgressBar,
}

impl Run {
    fn answer_pings(&mut self) -> Result<()> {
        let mut sockets: Vec<_> =
            self.busy.iter().chain(&self.idle).map(|it| PollFd::new(&it.stream, PollFlags::IN)).collect();
        rustix::event::poll(&mut sockets, Some(&Timespec::default()))?;
        let readable: Vec<bool> = sockets.iter().map(|socket| !socket.revents().is_empty()).collect();
        let mut uncounted = Tally::default();
        for (connection, _) in
            self.busy.iter_mut().chain(&mut self.idle).zip(readable).filter(|(_, readable)| *readable)
        {
            // The second turn sends what the first has called for.
            for _ in 0..2 {
                connection.turn(false, &mut uncounted)?;
            }
        }
        Ok(())
    }

    /// `done` gives the share of the phase that is over, in hundredths, from the requests that have ended.
    fn phase(
        &mut self,
        name: &'static str,
        is_over: impl Fn(&Connection) -> bool + Sync,
        done: impl Fn(u64) -> u64,
    ) -> Result<Tally> {
        let shared = Shared::default();
        let began = Instant::now();
        let mut busy = std::mem::take(&mut self.busy);
        let share = busy.len().div_ceil(std::thread::available_parallelism()?.get());
        self.bar.set_prefix(name);
        let outcome = std::thread::scope(|scope| {
            let fail = |_: &_| shared.failed.store(true, Ordering::Relaxed);
            let main = std::thread::current();
            let shared = &shared;
            let is_over = &is_over;
            let spawn = |part| {
                let main = main.clone();
                scope.spawn(move || {
                    let tally = drive(part, shared, is_over).inspect_err(fail);
                    shared.ended.fetch_add(1, Ordering::Relaxed);
                    main.unpark();
                    tally
                })
            };
            let threads: Vec<_> = busy.chunks_mut(share).map(spawn).collect();
            let mut pinged = Ok(());
            let is_running = || {
                shared.ended.load(Ordering::Relaxed) < threads.len()
                    && !threads.iter().all(ScopedJoinHandle::is_finished)
            };
            while pinged.is_ok() && is_running() {
                std::thread::park_timeout(BEAT);
                let requests = shared.requests.load(Ordering::Relaxed);
                self.bar.set_position(done(requests));
                self.bar.set_message(format!("{:.0} IOPS", requests as f64 / began.elapsed().as_secs_f64()));
                pinged = self.answer_pings().inspect_err(fail);
            }
            let tallies = threads.into_iter().map(|thread| thread.join().map_err(|_| "a thread failed")?);
            pinged.and(tallies.collect::<Result<Vec<_>>>())
        });
        self.busy = busy;
        Ok(outcome?.into_iter().fold(Tally::default(), Tally::merged))
    }

    fn timed_phase(&mut self, name: &'static str, time: Duration) -> Result<Tally> {
        let began = Instant::now();
        let done = |_| u64::try_from(began.elapsed().as_micros() * 100 / time.as_micros().max(1)).unwrap_or(100);
        self.phase(name, |_| began.elapsed() >= time, done)
    }
}

/// `attach` is given each connection's number, of `count`.
pub fn measure(load: &Load, count: u16, attach: impl Fn(u16) -> Result<Attached>) -> Result<Report> {
    let bar = if load.shows_progress { ProgressBar::new(100) } else { ProgressBar::hidden() };
    bar.set_style(ProgressStyle::with_template("{prefix:10} {wide_bar} {msg:>14}")?);
    let mut run = Run { busy: Vec::new(), idle: Vec::new(), bar: bar.with_finish(indicatif::ProgressFinish::AndClear) };
    let busy = count - load.idle;
    let piece_bytes = u64::from(load.sizes.piece_bytes());
    let largest = u64::from(load.sizes.largest());
    let mut span = 0;
    let mut depth = load.depth;
    let mut pinged_at = Instant::now();
    for number in 0..count {
        let attached = attach(number)?;
        check_sizes(load, &attached.disk)?;
        // The connections' parts must not overlap, even if the disk grows meanwhile.
        if number == 0 {
            span = attached.disk.bytes.min(load.span.unwrap_or(u64::MAX)) / piece_bytes * piece_bytes;
        }
        let own = span / piece_bytes / u64::from(busy) * piece_bytes;
        if own < largest {
            let bytes = attached.disk.bytes.min(load.span.unwrap_or(u64::MAX)) / u64::from(busy);
            let cause = format!("the disk or --span is too small, with {bytes} bytes for each connection");
            return Err(format!("{cause}; lower --size or --connections").into());
        } else if load.verify && span / piece_bytes > MOST_VERIFIED_PIECES {
            return Err("the disk is too large to verify in pieces of this size; add --span".into());
        } else if number < busy {
            let start = own * u64::from(number);
            let part = if load.verify || load.sequential { start..start + own } else { 0..span };
            depth = depth.min(attached.commands);
            run.busy.push(Connection::new(attached, load.depth, Work::new(load, part))?);
        } else {
            run.idle.push(Connection::new(attached, 0, Work::new(load, 0..0))?);
        }
        if pinged_at.elapsed() > BEAT {
            run.answer_pings()?;
            pinged_at = Instant::now();
        }
    }
    run.phase("filling", |connection| !connection.is_filling(), |requests| requests * 100 / (span / largest))?;
    run.timed_phase("warming up", load.warm_up)?;
    let tally = run.timed_phase("measuring", load.time)?;
    if tally.requests() == 0 {
        return Err("no request ended within --time; raise it, or lower --depth or --size".into());
    }
    Ok(Report::new(&Load { depth, ..load.clone() }, busy, span, &tally))
}
