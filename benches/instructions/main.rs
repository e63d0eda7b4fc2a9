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

fn count_run(case: usize, commands: u16) -> Result<u64> {
    let mut command = Command::new("valgrind");
    command.env("GLIBC_TUNABLES", VECTOR_COPIES);
    command.args(["--tool=callgrind", "--callgrind-out-file=/dev/null", "--toggle-collect=*::meter::switch_*"]);
    let output = command.arg(std::env::current_exe()?).args([case.to_string(), commands.to_string()]).output()?;
    let log = String::from_utf8_lossy(&output.stderr);
    let total = log.lines().find_map(|line| line.split_once("Collected : ")?.1.parse().ok());
    Ok(total
        .filter(|&total| output.status.success() && total > 0)
        .ok_or(format!("callgrind counted nothing: {log}"))?)
}

/// Each case with its instructions for one command, in their order.
fn count_all() -> Result<Vec<(Case, u64)>> {
    let cases = cases::all();
    let next = AtomicUsize::new(0);
    let work = || -> Result<Vec<(usize, u64)>> {
        let mut counts = Vec::new();
        loop {
            let index = next.fetch_add(1, Ordering::Relaxed);
            let Some([fewer, more]) = cases.get(index).map(|case| case.commands()) else { return Ok(counts) };
            let added = count_run(index, more)? - count_run(index, fewer)?;
            counts.push((index, added / u64::from(more - fewer)));
        }
    };
    let threads = std::thread::available_parallelism()?.get();
    let shares: Result<Vec<_>> = std::thread::scope(|scope| {
        let runs = Vec::from_iter((0..threads).map(|_| scope.spawn(work)));
        runs.into_iter().map(|run| run.join().expect("counting does not panic")).collect()
    });
    let mut counts = shares?.concat();
    counts.sort_unstable();
    Ok(counts.into_iter().map(|(index, count)| (cases[index], count)).collect())
}

fn check(records: bool) -> Result<()> {
    let counts = count_all()?;
    if records {
        let recorded = counts.iter().filter(|(case, _)| matches!(case.gate(), Gate::Recorded));
        std::fs::write(RECORD, String::from_iter(recorded.map(|(case, count)| format!("{} {count}\n", case.name()))))?;
    }
    let record = std::fs::read_to_string(RECORD)?;
    let mut faults = Vec::new();
    for &(case, count) in &counts {
        let name = case.name();
        println!("{name} {count}");
        let (base, percent, what) = match case.gate() {
            Gate::Recorded => {
                let recorded = record.lines().find_map(|line| line.strip_prefix(&name)?.trim().parse().ok());
                (recorded, ALLOWED_RISE_PERCENT, "its record; if that is meant, run `tools/test record`".into())
            }
            Gate::Over(other, percent) => {
                (counts.iter().find(|(case, _)| *case == other).map(|&(_, count)| count), percent, other.name())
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
