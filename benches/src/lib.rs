//! `tiderace bench`: a load generator for any iSCSI or NVMe/TCP target.

mod compare;
mod connection;
mod failure;
mod iscsi;
mod nvme;
mod pattern;
mod report;
mod run;
mod sizes;
mod socket;
mod url;
mod wire;
mod work;

use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use tiderace_config::{format_size, parse_duration, parse_size};

pub use self::compare::{Comparison, compare};
pub use self::report::Report;
pub use self::run::{Load, measure};
pub use self::sizes::Sizes;
pub use self::socket::Socket;
pub use self::url::Url;
pub use self::wire::{Attached, DataPdu, Disk, Event, Io, Wire};

type Error = Box<dyn std::error::Error + Send + Sync>;
type Result<T> = std::result::Result<T, Error>;

/// For any answer that a target owes us.
const PATIENCE: Duration = Duration::from_secs(30);
const LONGEST_TIME: Duration = Duration::from_secs(7 * 24 * 3600);
const LARGEST_BYTES: u32 = 16 << 20;

#[derive(Clone, Debug, Args)]
pub struct BenchArgs {
    /// iscsi://HOST[:PORT][/IQN[/LUN]] or nvme+tcp://HOST[:PORT][/NQN[/NSID]], or that with nvme+tls; a sole target is found by discovery
    #[arg(value_parser = Url::parse, required_unless_present = "compare")]
    url: Option<Url>,
    /// Requests in flight on each connection, if the target takes that many
    #[arg(long, default_value_t = 32, value_parser = clap::value_parser!(u16).range(1..=1024))]
    depth: u16,
    /// Of each request, up to 16 MiB; or a mix with weights, such as 4k:90,1m:10. Sizes are binary: 4k is 4096 bytes
    #[arg(long, default_value = "4KiB", value_parser = Sizes::parse)]
    size: Sizes,
    /// Go through the disk in order, each connection in a part of its own [default: at random]
    #[arg(long)]
    sequential: bool,
    /// The share of writes among the requests; the rest are reads
    #[arg(long, value_name = "PERCENT", default_value_t = 0, value_parser = percent)]
    writes: u8,
    /// Connections that carry the load, on a thread for each CPU
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..=4096))]
    connections: u16,
    /// Further connections that only stay attached
    #[arg(long, value_name = "CONNECTIONS", default_value_t = 0, value_parser = clap::value_parser!(u16).range(..=16384))]
    idle: u16,
    /// How long to measure
    #[arg(long, default_value = "10s", value_parser = run_time)]
    time: Duration,
    /// How long to run the load before measuring it [default: a tenth of --time]
    #[arg(long, value_name = "TIME", value_parser = warm_up_time)]
    warm_up: Option<Duration>,
    /// Use only this much of the start of the disk [default: all]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    span: Option<u64>,
    /// Fill the span first, and check every byte that is read
    #[arg(long)]
    verify: bool,
    /// Allow writes: the disk's data is lost
    #[arg(long)]
    destroy_data: bool,
    /// The IQN or NQN to attach as [default: iqn.2026-12.local.tiderace:bench, or the same with nqn.]
    #[arg(long, value_name = "NAME")]
    host_name: Option<String>,
    /// The file with that host's key, for nvme+tls://
    #[arg(long, value_name = "FILE")]
    tls_key_file: Option<PathBuf>,
    /// Measure nothing, but compare two files that hold the output of --json
    #[arg(long, num_args = 2, value_names = ["BEFORE", "AFTER"], action = clap::ArgAction::Set, conflicts_with_all = [
        "url", "depth", "size", "sequential", "writes", "connections", "idle", "time", "warm_up", "span", "verify",
        "destroy_data", "host_name", "tls_key_file",
    ])]
    pub compare: Vec<PathBuf>,
    /// Print JSON, for programs
    #[arg(long)]
    pub json: bool,
}

fn percent(text: &str) -> std::result::Result<u8, &'static str> {
    text.trim_end_matches('%').parse().ok().filter(|&percent| percent <= 100).ok_or("is no share; write 0 to 100")
}

fn warm_up_time(text: &str) -> std::result::Result<Duration, &'static str> {
    let time = if text == "0" { Duration::ZERO } else { parse_duration(text)? };
    if time <= LONGEST_TIME { Ok(time) } else { Err("is out of range; write 0 to 168h") }
}

fn run_time(text: &str) -> std::result::Result<Duration, &'static str> {
    let range = Duration::from_millis(10)..=LONGEST_TIME;
    let time = parse_duration(text)?;
    if range.contains(&time) { Ok(time) } else { Err("is out of range; write 10ms to 168h") }
}

pub fn run(args: &BenchArgs) -> Result<Report> {
    if (args.writes > 0 || args.verify) && !args.destroy_data {
        return Err("--writes and --verify overwrite the disk; add --destroy-data if its data may be lost".into());
    }
    let load = Load {
        depth: args.depth,
        sizes: args.size.clone(),
        write_percent: args.writes,
        sequential: args.sequential,
        idle: args.idle,
        warm_up: args.warm_up.unwrap_or(args.time / 10),
        time: args.time,
        span: args.span,
        verify: args.verify,
        shows_progress: !args.json,
    };
    let host = args.host_name.as_deref();
    let url = args.url.as_ref().ok_or("there is nothing to measure; give a target's URL")?;
    let url = url.with_tls_key(args.tls_key_file.as_deref())?.discovered(host)?;
    let report = measure(&load, args.connections + args.idle, |number| url.attach(host, number, &load))?;
    Ok(Report { protocol: url.protocol(), ..report })
}

fn check_sizes(load: &Load, disk: &Disk) -> Result<()> {
    let block = disk.block_size;
    if disk.largest_bytes == 0 || !disk.largest_bytes.is_multiple_of(block) {
        return Err(format!("the target's largest transfer is no number of its {block}-byte blocks; check it").into());
    }
    if let Some(size) = load.sizes.each().find(|size| !size.is_multiple_of(block)) {
        let size = format_size(size.into());
        return Err(format!("{size} is not a number of {block}-byte blocks; change --size").into());
    }
    Ok(())
}
