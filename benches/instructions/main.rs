//! Counts a data core's instructions for one read or write, with callgrind, on the simulated cards, sockets and disks.
//!
//! Their own work is left out, and so is the kernel's. Run it through `tools/test instructions`, or `tools/test record`.

mod cases;
mod repeats;

use std::process::{Command, ExitCode};
use std::sync::atomic::{AtomicUsize, Ordering};

use cases::{Case, Gate};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

const RECORD: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../benches/instructions/counts.txt");
const ALLOWED_RISE_PERCENT: u64 = 5;

/// How the C library copies 4 KiB, which it would otherwise choose by callgrind's made-up CPU.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Copies {
    /// In a loop, so that a needless copy shows in the count.
    Vector,
    /// With one `rep movsb`, as on a CPU that has FSRM.
    String,
}

impl Copies {
    fn tunables(self) -> String {
        const NEVER: u32 = 0x1000_0000;
        const WITH_FSRM: u32 = 2112;
        let from_bytes = if self == Self::String { WITH_FSRM } else { NEVER };
        format!("glibc.cpu.x86_rep_movsb_threshold={from_bytes}:glibc.cpu.x86_rep_stosb_threshold={NEVER}")
    }
}

fn count_run(case: usize, commands: u16, copies: Copies) -> Result<u64> {
    let mut command = Command::new("valgrind");
    command.env("GLIBC_TUNABLES", copies.tunables());
    command.args(["--tool=callgrind", "--toggle-collect=*::meter::switch_*"]);
    command.args(if copies == Copies::String { repeats::OPTIONS } else { &["--callgrind-out-file=/dev/null"] });
    let output = command.arg(std::env::current_exe()?).args([case.to_string(), commands.to_string()]).output()?;
    let log = String::from_utf8_lossy(&output.stderr);
    let all = log.lines().find_map(|line| line.split_once("Collected : ")?.1.parse().ok());
    let all: u64 =
        all.filter(|&all| output.status.success() && all > 0).ok_or(format!("callgrind counted nothing: {log}"))?;
    Ok(all - repeats::in_copies(&String::from_utf8_lossy(&output.stdout)))
}

/// The instructions for one command.
fn count_command(index: usize, case: Case, copies: Copies) -> Result<u64> {
    let [fewer, more] = case.commands();
    Ok((count_run(index, more, copies)? - count_run(index, fewer, copies)?) / u64::from(more - fewer))
}

/// Each case with its instructions for one command, in their order.
fn count_all() -> Result<Vec<(Case, u64)>> {
    let cases = cases::all();
    let next = AtomicUsize::new(0);
    let work = || -> Result<Vec<(usize, u64)>> {
        let mut counts = Vec::new();
        loop {
            let index = next.fetch_add(1, Ordering::Relaxed);
            let Some(&case) = cases.get(index) else { return Ok(counts) };
            counts.push((index, count_command(index, case, Copies::Vector)?));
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
            String::from_iter(recorded.map(|(case, count)| format!("{} {}\n", case.name(), count))),
        )?;
    }
    let record = std::fs::read_to_string(RECORD)?;
    let mut faults = Vec::new();
    for (index, &(case, count)) in counts.iter().enumerate() {
        let name = case.name();
        println!("{name} {count}");
        if let Some(limit) = case.limit() {
            let count = count_command(index, case, Copies::String)?;
            println!("{name} {count}, where `rep movsb` copies it");
            if count >= limit {
                faults.push(format!("{name} is not under {limit}, where `rep movsb` copies it"));
            }
        }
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
