//! 4 KiB random reads at depth 128 from a RAM disk over loopback iSCSI: Tiderace against tgt, each on one CPU
//! with the client on another. Also Tiderace's time to ready, idle CPU and memory. Run it through `tools/bench`.

mod client;
mod targets;

use std::process::ExitCode;
use std::time::{Duration, Instant};

use clap::Parser;
use rustix::thread::{CpuSet, sched_getaffinity};
use tiderace_test_initiator::Error;

use crate::client::Client;
use crate::targets::Target;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const VOLUME_BYTES: u32 = 256 << 20;
const READ_BYTES: u32 = 4096;
const DEPTH: u32 = 128;
const WARM_UP: Duration = Duration::from_millis(500);

#[derive(Parser)]
struct Options {
    /// Runs of each target. The two take turns, so that drift in the machine's speed hits both.
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u16).range(1..))]
    pairs: u16,
    /// The length of each run. Idle CPU is measured for twice as long.
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u64).range(1..=600))]
    seconds: u64,
    /// Passed by `cargo bench`, and not by `cargo test --benches`.
    #[arg(long, hide = true)]
    bench: bool,
}

/// The median, then the range.
fn summary(mut values: Vec<f64>, decimals: usize) -> String {
    values.sort_by(f64::total_cmp);
    let last = values.len() - 1;
    let median = values[last / 2].midpoint(values[values.len() / 2]);
    format!("{median:.decimals$} (from {:.decimals$} to {:.decimals$})", values[0], values[last])
}

/// Returns reads per second, and the share of its CPU that the target used. Well below 1, the client was the limit.
fn measure_reads(target: &Target, duration: Duration) -> Result<(f64, f64)> {
    let mut session = target.attach()?;
    client::fill(&mut session, target.lun)?;
    let mut client = Client::new(session, target.lun)?;
    client.run(WARM_UP)?;
    let before = target.cpu_time()?;
    let rate = client.run(duration)?;
    Ok((rate, target.cpu_time()?.saturating_sub(before).div_duration_f64(duration)))
}

fn compare(cpu: usize, pairs: u16, duration: Duration) -> Result<()> {
    let (mut ours, mut theirs, mut ratios) = (Vec::new(), Vec::new(), Vec::new());
    for pair in 1..=pairs {
        let run = |start: fn(usize) -> Result<Target>| measure_reads(&start(cpu)?, duration);
        let (tiderace, tgt) = if pair % 2 == 1 {
            (run(Target::tiderace)?, run(Target::tgt)?)
        } else {
            let tgt = run(Target::tgt)?;
            (run(Target::tiderace)?, tgt)
        };
        let show = |(rate, busy): (f64, f64)| format!("{rate:.0} IOPS at {:.0}% of its CPU", busy * 100.0);
        println!("pair {pair}: Tiderace {}, tgt {}", show(tiderace), show(tgt));
        ours.push(tiderace.0);
        theirs.push(tgt.0);
        ratios.push(tiderace.0 / tgt.0);
    }
    println!("Tiderace IOPS: {}", summary(ours, 0));
    println!("tgt IOPS: {}", summary(theirs, 0));
    println!("ratio: {}", summary(ratios, 1));
    Ok(())
}

fn measure_start(cpu: usize) -> Result<()> {
    let start_once = |_| {
        let start = Instant::now();
        Target::tiderace(cpu).map(|_running| start.elapsed().as_secs_f64() * 1000.0)
    };
    println!("ms to ready: {}", summary((0..5).map(start_once).collect::<Result<_>>()?, 0));
    Ok(())
}

/// After a load, so that whatever the target allocates lazily is there.
fn measure_idle(cpu: usize, duration: Duration) -> Result<()> {
    let target = Target::tiderace(cpu)?;
    measure_reads(&target, WARM_UP)?;
    let mut session = target.attach()?;
    let before = target.cpu_time()?;
    let deadline = Instant::now() + duration;
    // Answers the target's pings.
    loop {
        match session.serve_one(deadline) {
            Err(Error::TimedOut) => break,
            other => other?,
        }
    }
    let busy = target.cpu_time()?.saturating_sub(before).div_duration_f64(duration);
    println!("idle with a host attached: {:.3}% of a CPU", busy * 100.0);

    let mib = |bytes: u64| u32::try_from(bytes >> 10).map(|kib| f64::from(kib) / 1024.0);
    let (resident, pool, volume) = (mib(target.resident_bytes()?)?, mib(target.pool_bytes()?)?, VOLUME_BYTES >> 20);
    let beyond = resident - pool - f64::from(volume);
    println!("resident: {resident:.1} MiB, which is {beyond:.1} beyond a volume of {volume} and a pool of {pool:.0}");
    Ok(())
}

fn run(options: &Options) -> Result<()> {
    let allowed = sched_getaffinity(None)?;
    let cpus: Vec<_> = (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu)).collect();
    let [client_cpu, target_cpu, ..] = cpus[..] else { return Err("this needs two CPUs".into()) };
    targets::pin_this_thread(client_cpu)?;
    println!("4 KiB random reads at depth {DEPTH}; client on CPU {client_cpu}, target on CPU {target_cpu}");
    let duration = Duration::from_secs(options.seconds);
    compare(target_cpu, options.pairs, duration)?;
    measure_start(target_cpu)?;
    measure_idle(target_cpu, 2 * duration)
}

fn main() -> ExitCode {
    let options = Options::parse();
    let outcome = if options.bench { run(&options) } else { Ok(()) };
    outcome.inspect_err(|error| eprintln!("loopback: {error}")).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
