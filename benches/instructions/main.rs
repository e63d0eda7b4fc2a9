//! Counts a data core's instructions for one 4 KiB read or write of RAM, with callgrind, on the simulated back ends.
//!
//! Their own work is left out, and so is the kernel's. Run it through `tools/test instructions`.

use std::process::{Command, ExitCode};
use std::time::Duration;

use tiderace_sim::{CardSpec, HostSpec, Io, Options, Protocol, Timing, World};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const RECORDED: &str = include_str!("counts.txt");
const ALLOWED_RISE_PERCENT: u64 = 5;
/// The difference between two runs leaves out the logins.
const COMMANDS: [u64; 2] = [320, 3520];
const DEPTH: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Work {
    Read,
    Write,
    /// With 4 cores, 64 volumes and 100 idle hosts.
    CrowdedRead,
}

fn cases() -> Vec<(Protocol, Work)> {
    Protocol::ALL
        .into_iter()
        .flat_map(|it| [Work::Read, Work::Write, Work::CrowdedRead].map(|work| (it, work)))
        .collect()
}

fn simulate((protocol, work): (Protocol, Work), commands: u64) {
    let (cores, volumes, idle) = if work == Work::CrowdedRead { (4, 64, 100) } else { (1, 1, 0) };
    let listen = tiderace_sim::listeners(&[CardSpec::USUAL_ADDRESS]);
    let mut config = format!("listen = {listen}\nruntime = {{ cores = '1-{cores}' }}\n");
    config.extend((0..volumes).map(|number| format!("volumes.v{number}.ram = '1MiB'\n")));
    config.extend((0..volumes).map(|number| format!("targets.t.luns.{number} = 'v{number}'\n")));
    config += "targets.t.allow = 'any'";
    // A busy core is the slowest side, and finds many commands in each turn.
    let quick = Duration::from_nanos(10);
    let timing =
        Timing { core: Duration::from_micros(20), control: quick, job: quick, host: quick, wire: quick, disk: quick };
    let mut world = World::with_options(0, &config, Options { timing: Some(timing), ..Options::default() });
    let spec = HostSpec { scatters: false, ..HostSpec::new(protocol, "t").depth(DEPTH) };
    let hosts: Vec<_> = (0..=idle).map(|_| world.log_in(spec.clone())).collect();
    let io = if work == Work::Write { Io::write } else { Io::read };
    world.submit(hosts[0], (0..commands).map(|number| io(volumes - 1, number % 256 * 4096, 4096)));
    world.finish_all();
}

fn count(case: usize, commands: u64) -> Result<u64> {
    let mut command = Command::new("valgrind");
    command.args(["--tool=callgrind", "--callgrind-out-file=/dev/null", "--toggle-collect=*::meter::switch_*"]);
    let output = command.arg(std::env::current_exe()?).args([case.to_string(), commands.to_string()]).output()?;
    let log = String::from_utf8_lossy(&output.stderr);
    let total = log.lines().find_map(|line| line.split_once("Collected : ")?.1.parse().ok());
    Ok(total
        .filter(|&total| output.status.success() && total > 0)
        .ok_or(format!("callgrind counted nothing: {log}"))?)
}

fn compare() -> Result<()> {
    let (mut risen, mut uncrowded) = (Vec::new(), 0);
    let cases = cases();
    let count_both = |index| COMMANDS.map(|commands| count(index, commands).map_err(|it| it.to_string()));
    let counts = std::thread::scope(|scope| {
        let halves = [0..cases.len() / 2, cases.len() / 2..cases.len()];
        let runs = halves.map(|half| scope.spawn(move || Vec::from_iter(half.map(count_both))));
        runs.map(|run| run.join().expect("counting does not panic"))
    });
    for ((protocol, work), [fewer, more]) in cases.into_iter().zip(counts.into_iter().flatten()) {
        let each = (more? - fewer?) / (COMMANDS[1] - COMMANDS[0]);
        let name = format!("{protocol:?} {work:?}");
        println!("{name} {each}");
        let recorded = RECORDED.lines().find_map(|line| line.strip_prefix(&name)?.trim().parse().ok());
        let allowed = if work == Work::CrowdedRead { Some(uncrowded) } else { recorded };
        if allowed.is_none_or(|allowed: u64| each * 100 > allowed * (100 + ALLOWED_RISE_PERCENT)) {
            risen.push(name);
        }
        uncrowded = if work == Work::Read { each } else { uncrowded };
    }
    let fix = "find the cause, or record the new counts in benches/instructions/counts.txt";
    if risen.is_empty() {
        Ok(())
    } else {
        Err(format!("more than {ALLOWED_RISE_PERCENT}% up: {}; {fix}", risen.join(", ")).into())
    }
}

fn main() -> ExitCode {
    let numbers: Vec<u16> = std::env::args().skip(1).filter_map(|argument| argument.parse().ok()).collect();
    if let [case, commands] = numbers[..] {
        simulate(cases()[usize::from(case)], commands.into());
        return ExitCode::SUCCESS;
    }
    compare().inspect_err(|error| eprintln!("instructions: {error}")).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
