//! Gives the sides of each row their turns on the target's CPU.

use crate::clients::{self, Sample};
use crate::results::Measured;
use crate::rows::{Backing, Client, Protocol, Row, Side};
use crate::targets::Target;
use crate::{Bench, Result, limit, spdk};

/// A target with a RAM disk, between its turns. Its process is stopped, since SPDK polls even when it is idle.
struct Paused {
    side: Side,
    protocol: Protocol,
    target: Target,
}

fn start(bench: &Bench, row: &Row, side: Side) -> Result<Target> {
    let protocol = row.setup.protocol;
    let backing = row.setup.backing;
    let target = match (side, &bench.before) {
        (Side::Spdk, _) => spdk::start(bench, protocol, backing)?,
        (Side::Tgt, _) => Target::tgt(bench)?,
        (Side::Before, Some(program)) => Target::tiderace(bench, program, protocol, backing)?,
        _ => Target::tiderace(bench, &bench.tiderace, protocol, backing)?,
    };
    // Pages that were never written would all be one page, or be faulted in during the run.
    if backing == Backing::Ram {
        clients::fill(&target)?;
    }
    Ok(target)
}

fn load(bench: &Bench, row: &Row, side: Side, target: &Target) -> Result<Sample> {
    let client = || match (row.setup.client, side) {
        (Client::Perf | Client::PerfWithDigests, _) => spdk::perf(bench, row, target),
        (Client::Crowd, Side::Uncrowded) => clients::bench(bench, row, target, "--connections 32"),
        (Client::Crowd, _) => clients::bench(bench, row, target, "--connections 32 --idle 968"),
        (Client::Ours, _) => clients::bench(bench, row, target, ""),
    };
    let (sample, moved_threads) = target.process.confined_to(bench.target_cpu, client)?;
    Ok(Sample { moved_threads, ..sample })
}

fn take_turn(bench: &Bench, row: &Row, side: Side, paused: &mut Vec<Paused>) -> Result<Sample> {
    let protocol = row.setup.protocol;
    paused.retain(|it| it.protocol == protocol && row.setup.backing == Backing::Ram);
    match side {
        Side::Limit => return limit::run(bench, row),
        Side::Fio => return clients::fio(bench, row),
        _ => {}
    }
    let target = match paused.iter().position(|it| it.side == side) {
        Some(index) => paused.swap_remove(index).target,
        None => start(bench, row, side)?,
    };
    target.process.resume()?;
    let sample = load(bench, row, side, &target)?;
    // All sides serve the same file, which only one may have open.
    if row.setup.backing == Backing::Ram {
        target.process.pause()?;
        paused.push(Paused { side, protocol, target });
    }
    Ok(sample)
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
        let mut paused = Vec::new();
        for Measured { row, sides } in &mut measured {
            let count = sides.len();
            for turn in 0..count {
                let (side, samples) = &mut sides[(round + turn) % count];
                let name = format!("{}, {}", row.name, side.name());
                let sample = take_turn(bench, row, *side, &mut paused).map_err(|error| format!("{name}: {error}"))?;
                eprintln!("{name}: {sample}");
                samples.push(sample);
            }
        }
    }
    Ok(measured)
}
