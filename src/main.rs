//! The `tiderace` command.

use std::io::Write;
use std::process::ExitCode;

use clap::{CommandFactory, Parser};
use tiderace::cli::{self, Cli, Command, ServeArgs};
use tiderace::logging::Log;
use tiderace::serve::{self, Error, OldProcess, Places};
use tiderace::{doctor, paths, top, udev};
use tiderace_bench as bench;
use tiderace_config::{self as config, import};
use tiderace_engine::process;

#[global_allocator]
static HEAP: process::CachePaddedAllocator = process::CachePaddedAllocator;

fn main() -> ExitCode {
    process::prepare_environment();
    let result = match Cli::parse().command {
        Command::Serve(args) => return run_server(&args).unwrap_or_else(|error| finish(Err(error))),
        Command::Check { file } => check(&file),
        Command::Ask(question) => cli::ask(&question).and_then(|text| print(&text)),
        Command::Top { once, socket } => top::run(&paths::socket(socket.socket), once).and_then(|text| print(&text)),
        Command::Doctor { file, json, socket, state } => {
            let outcome = run_doctor(file, Places { socket: socket.socket, state_dir: state.state_dir }, json);
            process::exit((finish(outcome) != ExitCode::SUCCESS).into())
        }
        Command::UdevRules { once_unlike, state } => {
            udev::run(&paths::state_dir(state.state_dir).0, once_unlike.as_deref()).and_then(|text| print(&text))
        }
        Command::Import { files } => run_import(&files),
        Command::Openrpc => print(&format!("{:#}\n", serve::openrpc_document())),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "tiderace", &mut script);
            print(&String::from_utf8_lossy(&script))
        }
        Command::Manual { folder } => clap_mangen::generate_to(Cli::command(), folder).map_err(Error::from),
        Command::Bench(args) => run_bench(&args),
    };
    finish(result)
}

fn finish(result: Result<(), Error>) -> ExitCode {
    let Err(error) = result else { return ExitCode::SUCCESS };
    let _ = std::io::stderr().write_all(format!("tiderace: {error}\n").as_bytes());
    ExitCode::FAILURE
}

fn run_server(args: &ServeArgs) -> Result<ExitCode, Error> {
    let start_log = || Log::start(args.log_level, args.log_format == "json");
    let old_process = args.take_over.then(OldProcess::greet).transpose()?;
    let hangups = args.catch_hangups()?;
    let (outcome, mut log) = if let Some(old_process) = old_process {
        let log = start_log()?;
        (old_process.take_over(args.places(), |in_force| args.setup(Some(in_force)), hangups, &log), log)
    } else {
        let setup = args.setup(None)?;
        process::keep_off_data_cpus(&setup.config)?;
        let log = start_log()?;
        (serve::serve(args.places(), setup, hangups, &log), log)
    };
    let outcome = outcome.inspect_err(|error| log.last_words(error));
    log.settle();
    process::exit(outcome.is_err().into())
}

/// A reader that has seen enough, like `head`, is no error.
fn print(text: &str) -> Result<(), Error> {
    match std::io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() != std::io::ErrorKind::BrokenPipe => {
            Err(format!("cannot write the output: {error}").into())
        }
        _ => Ok(()),
    }
}

fn check(file: &std::path::Path) -> Result<(), Error> {
    let config = doctor::load_config(file)?;
    let report = config::check_report(&config).map_err(|error| error.in_file(file))?;
    for warning in &config.warnings {
        let _ = writeln!(std::io::stderr(), "warning: {warning}");
    }
    print(&report)
}

fn run_bench(args: &bench::BenchArgs) -> Result<(), Error> {
    fn show(result: &(impl serde::Serialize + ToString), json: bool) -> Result<(), Error> {
        print(&if json { serde_json::to_string_pretty(result)? + "\n" } else { result.to_string() })
    }
    if let [before, after] = &args.compare[..] {
        return show(&bench::compare(before, after)?, args.json);
    }
    process::raise_limits();
    show(&bench::run(args)?, args.json)
}

fn run_doctor(file: Option<std::path::PathBuf>, places: Places, json: bool) -> Result<(), Error> {
    let findings = doctor::examine(file, places)?;
    print(&if json {
        serde_json::to_string_pretty(&findings)? + "\n"
    } else {
        findings.iter().map(ToString::to_string).collect()
    })?;
    if findings.iter().any(|finding| finding.verdict == doctor::Verdict::Fail) {
        return Err("this machine cannot serve that as it is; run the commands under each `fail`".into());
    }
    Ok(())
}

fn run_import(files: &[std::path::PathBuf]) -> Result<(), Error> {
    let (text, notes) = import::import(files)?;
    for note in &notes {
        _ = writeln!(std::io::stderr(), "warning: {note}");
    }
    cli::prepare_to_print(&text)?;
    print(&text)
}

#[test]
fn no_two_allocations_share_a_cache_line() {
    let mut blocks: Vec<Vec<u8>> = (1..500).map(|len| vec![u8::from(len % 2 == 0); len % 70 + 1]).collect();
    blocks.iter_mut().step_by(3).for_each(|block| block.extend([1; 40]));
    blocks.sort_by_key(|block| block.as_ptr());
    let line = |block: &Vec<u8>, offset| (block.as_ptr().addr() + offset) / process::CachePaddedAllocator::LINE_BYTES;
    assert!(blocks.windows(2).all(|pair| line(&pair[0], pair[0].capacity() - 1) < line(&pair[1], 0)));
}
