//! Counts a data core's instructions for one read or write, with callgrind, on the simulated cards, sockets and disks.
//!
//! Their own work is left out, and so is the kernel's. Run it through `tools/test instructions`, or `tools/test record`.

mod cases;

use std::process::{Command, ExitCode};
use std::sync::atomic::{AtomicUsize, Ordering};

use cases::{Case, Gate};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

const RECORD: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../benches/instructions/counts.txt");
const ALLOWED_RISE_PERCENT: u64 = 5;
/// Callgrind counts a `rep movsb` once for each byte, which would hide all else in a long transfer.
const VECTOR_COPIES: &str = "glibc.cpu.x86_rep_movsb_threshold=0x10000000:glibc.cpu.x86_rep_stosb_threshold=0x10000000";

/// Of one run, or for one command.
#[derive(Clone, Copy)]
struct Count {
    all: u64,
    /// Those that are not in the C library's copying.
    beside_copies: u64,
}

/// From a profile in callgrind's format, whose lines of cost each belong to the function that was last named.
fn instructions_in_copies(profile: &str) -> u64 {
    let mut is_copy = false;
    let mut total = 0;
    for line in profile.lines() {
        if let Some(function) = line.strip_prefix("fn=") {
            is_copy = function.contains("memcpy") || function.contains("memmove");
        } else if is_copy && line.starts_with(|first: char| first.is_ascii_digit()) {
            total += line.split(' ').nth(1).and_then(|cost| cost.parse().ok()).unwrap_or(0);
        }
    }
    total
}

fn count_run(case: usize, commands: u16) -> Result<Count> {
    let mut command = Command::new("valgrind");
    command.env("GLIBC_TUNABLES", VECTOR_COPIES);
    command.args(["--tool=callgrind", "--toggle-collect=*::meter::switch_*"]);
    command.args(["--callgrind-out-file=/dev/stdout", "--compress-strings=no", "--compress-pos=no"]);
    let output = command.arg(std::env::current_exe()?).args([case.to_string(), commands.to_string()]).output()?;
    let log = String::from_utf8_lossy(&output.stderr);
    let all = log.lines().find_map(|line| line.split_once("Collected : ")?.1.parse().ok());
    let all: u64 =
        all.filter(|&all| output.status.success() && all > 0).ok_or(format!("callgrind counted nothing: {log}"))?;
    Ok(Count { all, beside_copies: all - instructions_in_copies(&String::from_utf8_lossy(&output.stdout)) })
}

/// Each case with its instructions for one command, in their order.
fn count_all() -> Result<Vec<(Case, Count)>> {
    let cases = cases::all();
    let next = AtomicUsize::new(0);
    let work = || -> Result<Vec<(usize, Count)>> {
        let mut counts = Vec::new();
        loop {
            let index = next.fetch_add(1, Ordering::Relaxed);
            let Some([fewer, more]) = cases.get(index).map(|case| case.commands()) else { return Ok(counts) };
            let (short, long) = (count_run(index, fewer)?, count_run(index, more)?);
            let each = |of: fn(Count) -> u64| (of(long) - of(short)) / u64::from(more - fewer);
            counts.push((index, Count { all: each(|run| run.all), beside_copies: each(|run| run.beside_copies) }));
        }
    };
    let threads = std::thread::available_parallelism()?.get();
    let shares: Result<Vec<_>> = std::thread::scope(|scope| {
        let runs = Vec::from_iter((0..threads).map(|_| scope.spawn(work)));
        runs.into_iter().map(|run| run.join().expect("counting does not panic")).collect()
    });
    let mut counts = shares?.concat();
    counts.sort_unstable_by_key(|&(index, _)| index);
    Ok(counts.into_iter().map(|(index, count)| (cases[index], count)).collect())
}

fn check(records: bool) -> Result<()> {
    let counts = count_all()?;
    if records {
        let recorded = counts.iter().filter(|(case, _)| matches!(case.gate(), Gate::Recorded));
        std::fs::write(
            RECORD,
            String::from_iter(recorded.map(|(case, count)| format!("{} {}\n", case.name(), count.all))),
        )?;
    }
    let record = std::fs::read_to_string(RECORD)?;
    let mut faults = Vec::new();
    for &(case, Count { all: count, beside_copies }) in &counts {
        let name = case.name();
        println!("{name} {count}, {beside_copies} beside copies");
        if let Some(limit) = case.limit_beside_copies().filter(|&limit| beside_copies >= limit) {
            faults.push(format!("{name} is not under {limit}, beside its copies"));
        }
        let (base, percent, what) = match case.gate() {
            Gate::Recorded => {
                let recorded = record.lines().find_map(|line| line.strip_prefix(&name)?.trim().parse().ok());
                (recorded, ALLOWED_RISE_PERCENT, "its record; if that is meant, run `tools/test record`".into())
            }
            Gate::Over(other, percent) => {
                (counts.iter().find(|(case, _)| *case == other).map(|&(_, count)| count.all), percent, other.name())
            }
            Gate::None => continue,
        };
        if base.is_none_or(|base: u64| count * 100 > base * (100 + percent)) {
            faults.push(format!("{name} is more than {percent}% over {what}"));
        }
    }
    if faults.is_empty() { Ok(()) } else { Err(faults.join("\n").into()) }
}

fn main() -> ExitCode {
    let arguments = Vec::from_iter(std::env::args().skip(1));
    let numbers: Vec<u16> = arguments.iter().filter_map(|argument| argument.parse().ok()).collect();
    if let [case, commands] = numbers[..] {
        cases::all()[usize::from(case)].simulate(commands);
        return ExitCode::SUCCESS;
    }
    let result = check(arguments == ["--record"]);
    result.inspect_err(|error| eprintln!("instructions: {error}")).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
