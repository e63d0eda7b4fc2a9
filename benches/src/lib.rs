//! `tiderace bench`: a load generator for any iSCSI or NVMe/TCP target.

mod connection;
mod iscsi;
mod nvme;
mod pattern;
mod report;
mod run;
mod url;
mod wire;

use std::time::Duration;

use clap::Args;
use tiderace_config::{format_size, parse_duration, parse_size};

pub use self::report::Report;
pub use self::run::{Load, measure};
pub use self::url::Url;
pub use self::wire::{Attached, Disk, Event, Io, Wire};

type Error = Box<dyn std::error::Error + Send + Sync>;
type Result<T> = std::result::Result<T, Error>;

/// For any answer that a target owes us.
const PATIENCE: Duration = Duration::from_secs(30);
const LARGEST_BYTES: u32 = 8 << 20;

#[derive(Clone, Debug, Args)]
pub struct BenchArgs {
    /// iscsi://HOST[:PORT][/IQN[/LUN]] or nvme+tcp://HOST[:PORT][/NQN[/NSID]]; a sole target is found by discovery
    #[arg(value_parser = Url::parse)]
    url: Url,
    /// Commands in flight on each connection, if the target takes that many
    #[arg(long, default_value_t = 32, value_parser = clap::value_parser!(u16).range(1..=1024))]
    depth: u16,
    /// Of each read or write, up to 8 MiB. Sizes are binary: 4k is 4096 bytes
    #[arg(long, default_value = "4KiB", value_parser = transfer_size)]
    size: u32,
    /// The share of writes among the random commands; the rest are reads
    #[arg(long, value_name = "PERCENT", default_value_t = 0, value_parser = clap::value_parser!(u8).range(..=100))]
    writes: u8,
    /// Connections that carry the load, on a thread for each CPU
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..=4096))]
    connections: u16,
    /// Further connections that only stay attached
    #[arg(long, value_name = "CONNECTIONS", default_value_t = 0, value_parser = clap::value_parser!(u16).range(..=16384))]
    idle: u16,
    /// How long to measure, after a warm-up of a tenth as long
    #[arg(long, default_value = "10s", value_parser = run_time)]
    time: Duration,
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
    /// Print JSON, for programs
    #[arg(long)]
    pub json: bool,
}

fn transfer_size(text: &str) -> std::result::Result<u32, &'static str> {
    let bytes = u32::try_from(parse_size(text)?).ok().filter(|bytes| (512..=LARGEST_BYTES).contains(bytes));
    bytes.ok_or("is out of range; write 512 to 8MiB")
}

fn run_time(text: &str) -> std::result::Result<Duration, &'static str> {
    let range = Duration::from_millis(10)..=Duration::from_secs(7 * 24 * 3600);
    let time = parse_duration(text)?;
    if range.contains(&time) { Ok(time) } else { Err("is out of range; write 10ms to 168h") }
}

pub fn run(args: &BenchArgs) -> Result<Report> {
    if (args.writes > 0 || args.verify) && !args.destroy_data {
        return Err("--writes and --verify overwrite the disk; add --destroy-data if its data may be lost".into());
    }
    let BenchArgs { depth, size, writes: write_percent, idle, time, span, verify, .. } = *args;
    let load = Load { depth, size, write_percent, idle, time, span, verify, shows_progress: !args.json };
    let url = args.url.discovered(args.host_name.as_deref())?;
    let count = args.connections + args.idle;
    measure(&load, count, |number| url.attach(args.host_name.as_deref(), number, depth))
}

fn check_size(load: &Load, disk: &Disk) -> Result<()> {
    let size = format_size(load.size.into());
    let block = disk.block_size;
    let largest = disk.largest_bytes;
    if !load.size.is_multiple_of(block) {
        return Err(format!("{size} is not a number of {block}-byte blocks; change --size").into());
    }
    if load.size > largest {
        return Err(format!("the target moves at most {} at once; lower --size", format_size(largest.into())).into());
    }
    Ok(())
}
