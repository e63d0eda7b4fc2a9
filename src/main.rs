//! The `tiderace` command.

use std::io::Write;
use std::process::ExitCode;

use clap::Parser;
use tiderace::cli::{Cli, Command, ServeArgs};
use tiderace::logging::Log;
use tiderace::serve::{self, Error};
use tiderace::{bench, config, paths, rpc, status};

#[global_allocator]
static HEAP: tiderace_reactor::Spaced = tiderace_reactor::Spaced;

fn main() -> ExitCode {
    tiderace_rdma::kernel::prepare_environment();
    let result = match Cli::parse().command {
        Command::Serve(args) => return run_server(&args),
        Command::Check { file } => check(&file),
        Command::Status { json, socket } => show_status(json, socket),
        Command::Bench(args) => run_bench(&args),
    };
    finish(result, std::io::stderr())
}

fn finish(result: Result<(), Error>, mut errors: impl Write) -> ExitCode {
    let Err(error) = result else { return ExitCode::SUCCESS };
    let _ = errors.write_all(format!("tiderace: {error}\n").as_bytes());
    ExitCode::FAILURE
}

fn run_server(args: &ServeArgs) -> ExitCode {
    let prepare = || -> Result<_, Error> {
        let config = args.config()?;
        serve::keep_off_data_cpus(&config)?;
        Ok((config, Log::start(args.log_level)?))
    };
    match prepare() {
        Ok((config, log)) => {
            let code = finish(serve::serve(args, config, &log), log.clone());
            log.settle();
            code
        }
        Err(error) => finish(Err(error), std::io::stderr()),
    }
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
    let config = config::load(file, &config::Overrides::default())?;
    let report = config::check_report(&config).map_err(|error| error.in_file(file))?;
    for warning in &config.warnings {
        let _ = writeln!(std::io::stderr(), "warning: {warning}");
    }
    print(&report)
}

fn run_bench(args: &bench::BenchArgs) -> Result<(), Error> {
    let report = bench::run(args)?;
    print(&if args.json { serde_json::to_string_pretty(&report)? + "\n" } else { report.to_string() })
}

fn show_status(json: bool, socket: Option<std::path::PathBuf>) -> Result<(), Error> {
    let status = rpc::call(paths::socket(socket), "status", None)?;
    print(&if json { format!("{status:#}\n") } else { status::render(&status) })
}

#[test]
fn no_two_allocations_share_a_cache_line() {
    let mut blocks: Vec<Vec<u8>> = (1..500).map(|len| vec![u8::from(len % 2 == 0); len % 70 + 1]).collect();
    blocks.iter_mut().step_by(3).for_each(|block| block.extend([1; 40]));
    blocks.sort_by_key(|block| block.as_ptr());
    let line = |block: &Vec<u8>, offset| (block.as_ptr().addr() + offset) / tiderace_reactor::Spaced::LINE_BYTES;
    assert!(blocks.windows(2).all(|pair| line(&pair[0], pair[0].capacity() - 1) < line(&pair[1], 0)));
}
