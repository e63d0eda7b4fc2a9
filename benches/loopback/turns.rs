//! Gives the sides of each row their turns on the two CPUs.
//!
//! A shared machine's speed changes from one second to the next. So a row's targets and clients all run at once, and each
//! pair is stopped outside its own short slices of the time.

use std::time::{Duration, Instant};

use crate::clients::{self, Sample};
use crate::process::Process;
use crate::results::Measured;
use crate::rows::{Backing, Client, Protocol, Row, Side};
use crate::targets::{Disk, Target};
use crate::{Bench, Result, limit, spdk};

/// A run is whole seconds, and so has as many slices wherever in one it begins.
const SLICE: Duration = Duration::from_millis(100);
/// io_uring's workers come and go, and not every kernel keeps them to the CPUs of the thread that they serve.
const LOOKS_AT_THREADS_IN_A_SLICE: u32 = 5;
/// For a client's start and end.
const PATIENCE: Duration = Duration::from_secs(60);

/// A target outside its slices. Its process is stopped, since SPDK polls even when it is idle.
struct Paused {
    side: Side,
    protocol: Protocol,
    target: Target,
    stalled: Vec<std::net::TcpStream>,
}

/// A target with its client.
struct Pair {
    paused: Paused,
    client: Process,
    /// The sum of its slices.
    time: Duration,
    moved_threads: usize,
}

impl Pair {
    fn run_slice(&mut self, bench: &Bench, due: Instant) -> Result<()> {
        let target = &self.paused.target.process;
        target.resume()?;
        let began = Instant::now();
        self.client.resume()?;
        for look in 1..=LOOKS_AT_THREADS_IN_A_SLICE {
            self.moved_threads += target.confine(bench.target_cpu)?;
            let next = due + SLICE * look / LOOKS_AT_THREADS_IN_A_SLICE;
            std::thread::sleep(next.saturating_duration_since(Instant::now()));
        }
        self.client.pause()?;
        target.pause()?;
        self.time += began.elapsed();
        Ok(())
    }

    /// `whole` is the time of all pairs, by which the client has divided.
    fn sample(&mut self, row: &Row, whole: Duration) -> Result<Sample> {
        let report = self.client.report()?;
        let sample = match row.setup.client {
            Client::Perf | Client::PerfWithDigests => spdk::perf_sample(&report)?,
            Client::Ours | Client::Crowd | Client::BesideStalled => clients::bench_sample(row, &report)?,
        };
        let iops = sample.iops * whole.div_duration_f64(self.time);
        Ok(Sample { iops, moved_threads: self.moved_threads, ..sample })
    }
}

fn start_target(bench: &Bench, row: &Row, side: Side, place: usize) -> Result<Paused> {
    let protocol = row.setup.protocol;
    let disk = match row.setup.backing {
        Backing::Ram => Disk::Ram,
        Backing::Holes => Disk::File(clients::file_of_holes(bench, place)?),
        Backing::Disk => Disk::File(clients::written_file(bench, place)?),
    };
    let target = match (side, &bench.before) {
        (Side::Spdk, _) => spdk::start(bench, protocol, &disk)?,
        (Side::Tgt, _) => Target::tgt(bench)?,
        (Side::Before, Some(program)) => Target::tiderace(bench, program, protocol, &disk)?,
        _ => Target::tiderace(bench, &bench.tiderace, protocol, &disk)?,
    };
    // Pages that were never written would all be one page, or be faulted in during the run.
    if row.setup.backing == Backing::Ram {
        clients::fill(&target)?;
    }
    let is_stalled = row.setup.client == Client::BesideStalled && side != Side::Unstalled;
    let stalled = if is_stalled { clients::stall_handshakes(&target)? } else { Vec::new() };
    target.process.pause()?;
    Ok(Paused { side, protocol, target, stalled })
}

fn start_client(bench: &Bench, row: &Row, paused: Paused, time: Duration) -> Result<Pair> {
    let target = &paused.target;
    let mut command = match (row.setup.client, paused.side) {
        (Client::Perf | Client::PerfWithDigests, _) => spdk::perf(bench, row, target, time)?,
        (Client::Crowd, Side::Uncrowded) => clients::bench(row, target, time, "--connections 32"),
        (Client::Crowd, _) => clients::bench(row, target, time, "--connections 32 --idle 968"),
        (Client::Ours | Client::BesideStalled, _) => clients::bench(row, target, time, ""),
    };
    let client = Process::spawn(bench.client_cpu, tempfile::tempdir()?, &mut command)?;
    client.pause()?;
    Ok(Pair { paused, client, time: Duration::ZERO, moved_threads: 0 })
}

/// Gives the time that has passed.
fn alternate(bench: &Bench, pairs: &mut [Pair], client_time: Duration) -> Result<Duration> {
    let began = Instant::now();
    let mut due = began;
    while !pairs.iter_mut().all(|pair| pair.client.has_ended()) {
        if began.elapsed() > 2 * client_time + PATIENCE {
            return Err("a client has not ended".into());
        }
        // A pair that has ended keeps its slices, or the others' shares would change.
        for pair in &mut *pairs {
            pair.run_slice(bench, due)?;
            due += SLICE;
        }
    }
    Ok(began.elapsed())
}

/// `kept` holds targets with a RAM disk, for the next row.
fn run_row(bench: &Bench, row: &Row, sides: &[Side], kept: &mut Vec<Paused>) -> Result<Vec<(Side, Sample)>> {
    let is_ram = row.setup.backing == Backing::Ram;
    let may_share = is_ram && row.setup.client != Client::BesideStalled;
    kept.retain(|it| may_share && it.protocol == row.setup.protocol && it.stalled.is_empty());
    let (mut samples, mut targets) = (Vec::new(), Vec::new());
    for (place, &side) in sides.iter().enumerate() {
        match (side, kept.iter().position(|it| it.side == side)) {
            (Side::Limit, _) => samples.push((side, limit::run(bench, row)?)),
            (Side::Fio, _) => samples.push((side, clients::fio(bench, row, place)?)),
            (_, Some(index)) => targets.push(kept.swap_remove(index)),
            (_, None) => targets.push(start_target(bench, row, side, place)?),
        }
    }
    let client_time = bench.time * u32::try_from(targets.len())?;
    let pairs = targets.into_iter().map(|target| start_client(bench, row, target, client_time));
    let mut pairs: Vec<_> = pairs.collect::<Result<_>>()?;
    let whole = alternate(bench, &mut pairs, client_time)?;
    for mut pair in pairs {
        samples.push((pair.paused.side, pair.sample(row, whole)?));
        if is_ram {
            kept.push(pair.paused);
        }
    }
    Ok(samples)
}

/// Each round runs every row on new processes, so that the spread includes a process's luck with its memory.
pub fn measure(bench: &Bench, rows: &[&'static Row], rounds: u16) -> Result<Vec<Measured>> {
    let unmeasured = |&row: &&'static Row| Measured {
        row,
        sides: row.sides(bench).into_iter().map(|side| (side, Vec::new())).collect(),
    };
    let mut measured: Vec<_> = rows.iter().map(unmeasured).collect();
    for round in 0..usize::from(rounds) {
        eprintln!("Round {} of {rounds}", round + 1);
        let mut kept = Vec::new();
        for Measured { row, sides } in &mut measured {
            // A side's place also chooses its file, which may lie on a better or worse part of the disk.
            let mut order = row.sides(bench);
            order.rotate_left(round % sides.len());
            let taken = run_row(bench, row, &order, &mut kept).map_err(|error| format!("{}: {error}", row.name))?;
            for (side, samples) in sides {
                let (_, sample) = taken.iter().find(|(of, _)| of == side).ok_or("a side has not run")?;
                eprintln!("{}, {}: {sample}", row.name, side.name());
                samples.push(*sample);
            }
        }
    }
    Ok(measured)
}
