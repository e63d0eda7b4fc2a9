//! Tiderace against its peers over loopback, each on one CPU with the client on another. Run it through `tools/bench`.

mod clients;
mod footprint;
mod limit;
mod process;
mod results;
mod rows;
mod spdk;
mod targets;

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use clap::Parser;
use rustix::thread::{CpuSet, sched_getaffinity};

use crate::results::Measured;
use crate::rows::{ROWS, Row};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

const VOLUME_BYTES: u32 = 256 << 20;

#[derive(Parser)]
struct Options {
    /// Runs of each target. They take turns, so that drift in the machine's speed hits all.
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u16).range(1..))]
    pairs: u16,
    /// The length of each run.
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u64).range(1..=600))]
    seconds: u64,
    /// Only the rows whose names hold one of these.
    #[arg(long, value_name = "TEXT")]
    only: Vec<String>,
    /// For results.json and results.svg, and for the file volume, which needs direct I/O.
    #[arg(long, value_name = "DIR", default_value = "target/bench")]
    out: PathBuf,
    /// Passed by `cargo bench`, and not by `cargo test --benches`.
    #[arg(long, hide = true)]
    bench: bool,
}

/// What every run shares.
pub struct Bench {
    target_cpu: usize,
    client_cpu: usize,
    time: Duration,
    folder: PathBuf,
    /// The folder of SPDK's programs.
    spdk: Option<PathBuf>,
}

fn measure(bench: &Bench, row: &'static Row, pairs: u16) -> Result<Measured> {
    let sides = row.sides(bench);
    let mut runs = vec![Vec::new(); sides.len()];
    for pair in 0..usize::from(pairs) {
        for turn in 0..sides.len() {
            let side = (pair + turn) % sides.len();
            let sample = sides[side]
                .run(bench, row)
                .map_err(|error| format!("{}, {}: {error}", row.name, sides[side].name()))?;
            eprintln!("{}, {}: {sample}", row.name, sides[side].name());
            runs[side].push(sample);
        }
    }
    Ok(Measured { row, sides: sides.iter().map(|side| side.name()).zip(runs).collect() })
}

fn run(options: &Options) -> Result<()> {
    let allowed = sched_getaffinity(None)?;
    let cpus: Vec<_> = (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu)).collect();
    let [client_cpu, target_cpu, ..] = cpus[..] else { return Err("this needs two CPUs".into()) };
    process::pin_this_thread(client_cpu)?;
    std::fs::create_dir_all(&options.out)?;
    let (time, folder) = (Duration::from_secs(options.seconds), options.out.canonicalize()?);
    let bench = Bench { target_cpu, client_cpu, time, folder, spdk: std::env::var_os("SPDK_BIN").map(PathBuf::from) };
    if bench.spdk.is_none() {
        eprintln!("SPDK is left out: set SPDK_BIN to the folder of its programs");
    }
    let is_wanted = |name: &str| options.only.is_empty() || options.only.iter().any(|text| name.contains(text));
    let rows = ROWS.iter().filter(|row| is_wanted(row.name) && !row.sides(&bench).is_empty());
    let measured: Vec<_> = rows.map(|row| measure(&bench, row, options.pairs)).collect::<Result<_>>()?;
    results::publish(&measured, &bench.folder)?;
    if is_wanted("footprint") { footprint::measure(&bench) } else { Ok(()) }
}

fn main() -> ExitCode {
    let options = Options::parse();
    let outcome = if options.bench { run(&options) } else { Ok(()) };
    outcome.inspect_err(|error| eprintln!("loopback: {error}")).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
