//! The command line.

mod client;
mod objects;
mod pools;
mod progress;
mod secrets;
mod serve;

use std::path::PathBuf;

use clap::{Args, Parser, Subcommand};
use tiderace_bench::BenchArgs;

pub use self::client::{ask, prepare_to_print};
use self::objects::GatewayCommand;
use self::objects::{ChangeArgs, ConnectionCommand, HostCommand, PortCommand, TargetCommand, VolumeCommand};
use self::pools::{JobCommand, LunCommand, PoolCommand, SnapshotCommand};
pub use self::serve::ServeArgs;

const SERVE_EXAMPLES: &str = "\
Examples:
  tiderace serve                        a 256 MiB RAM disk on 127.0.0.1, over iSCSI and NVMe/TCP
  tiderace serve disk.img --size 10GiB  a sparse file, created if it is missing
  tiderace serve /dev/nvme0n1 --node box1 --listen iser://192.0.2.1 --allow 192.0.2.0/24
  tiderace serve --config tiderace.toml";

/// A polled-mode block storage target: serves RAM, files and block devices over iSER, SRP, NVMe-oF and iSCSI
#[derive(Debug, Parser)]
#[command(name = "tiderace", version)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Debug, Subcommand)]
pub enum Command {
    /// Serve one disk, or all that a config file describes
    #[command(after_help = SERVE_EXAMPLES)]
    Serve(Box<ServeArgs>),
    /// Check a config file and sum up what it would serve, changing nothing
    Check {
        /// The TOML file to check
        file: PathBuf,
    },
    #[command(flatten)]
    Ask(Question),
    /// Watch a running target's volumes, connections and cores; q ends it
    Top {
        /// Print one screen, as text
        #[arg(long)]
        once: bool,
        #[command(flatten)]
        socket: Socket,
    },
    /// Check this machine and a config's volumes, changing nothing, and say how to mend each finding
    Doctor {
        /// The config [default: the running target's, else /etc/tiderace/tiderace.toml, else that of a bare `serve`]
        file: Option<PathBuf>,
        /// Print JSON, for programs
        #[arg(long)]
        json: bool,
        #[command(flatten)]
        socket: Socket,
        #[command(flatten)]
        state: StateDir,
    },
    /// Print udev rules that keep this machine's LVM and mdadm off the served block devices
    UdevRules {
        /// First wait until they differ from those in this file
        #[arg(long, value_name = "FILE")]
        once_unlike: Option<PathBuf>,
        #[command(flatten)]
        state: StateDir,
    },
    /// Print a config made from those of tgt, targetcli, SCST, nvmetcli or SPDK, and list what was not carried over
    Import {
        /// targets.conf, saveconfig.json, scst.conf, nvmetcli's config.json or SPDK's JSON; several are merged
        #[arg(required = true, value_name = "FILE")]
        files: Vec<PathBuf>,
    },
    /// Measure any iSCSI or NVMe/TCP target with reads and writes, or compare two saved runs
    Bench(BenchArgs),
    /// Print the OpenRPC document that describes the control socket's methods
    Openrpc,
    /// Print completions for a shell
    Completions { shell: clap_complete::Shell },
    /// Write the man pages into a folder
    #[command(hide = true)]
    Manual { folder: PathBuf },
}

#[derive(Debug, Args)]
pub struct Socket {
    /// The target's control socket, if it was started with --socket
    #[arg(long, value_name = "PATH", global = true)]
    pub socket: Option<PathBuf>,
}

#[derive(Debug, Args)]
pub struct StateDir {
    /// The target's state folder, if it is started with --state-dir
    #[arg(long, value_name = "DIR")]
    pub state_dir: Option<PathBuf>,
}

#[derive(Debug, Args)]
pub struct Talk {
    /// Print JSON, for programs
    #[arg(long, global = true)]
    json: bool,
    #[command(flatten)]
    socket: Socket,
}

#[derive(Debug, Args)]
pub struct About<C: Subcommand> {
    #[command(subcommand)]
    command: C,
    #[command(flatten)]
    talk: Talk,
}

/// The commands that are one call to a running target.
#[derive(Debug, Subcommand)]
pub enum Question {
    /// Sum up what a running target is doing
    Status {
        /// List every listener, volume, target, LUN and connection, as --json does
        #[arg(long)]
        all: bool,
        #[command(flatten)]
        talk: Talk,
    },
    /// Change a running target to what a config file says, and save that as its config
    Apply {
        /// The TOML file
        file: PathBuf,
        #[command(flatten)]
        change: ChangeArgs,
        #[command(flatten)]
        talk: Talk,
    },
    /// Hand a running target to a new process, which keeps its volumes and its TCP connections
    Upgrade {
        /// The new program [default: the file that the running one was started from]
        #[arg(long, value_name = "PATH")]
        program: Option<PathBuf>,
        /// Go ahead even if the config's file has edits that are not in force
        #[arg(long)]
        force: bool,
        #[command(flatten)]
        talk: Talk,
    },
    /// Show the config in force
    Config(About<ConfigCommand>),
    /// List, add and remove pools
    Pool(About<PoolCommand>),
    /// List, add, clone, resize, move, drain and remove volumes
    Volume(About<VolumeCommand>),
    /// List, take, compare, restore and remove snapshots
    Snapshot(About<SnapshotCommand>),
    /// List, wait for and cancel snapshots, clones, restores, moves and diffs that take long
    Job(About<JobCommand>),
    /// Add volumes and snapshots to a target, and take them out
    Lun(About<LunCommand>),
    /// List, add, drain and remove targets
    Target(About<TargetCommand>),
    /// List, add, drain and remove ports
    Port(About<PortCommand>),
    /// List, add, drain and remove hosts
    Host(About<HostCommand>),
    /// List, drain and remove the gateways of a group. `port add --gateway` adds one
    Gateway(About<GatewayCommand>),
    /// List, show and drop connections
    Connection(About<ConnectionCommand>),
    /// Show how much is logged, or change that until the next start
    LogLevel {
        #[arg(value_parser = serve::log_levels(), ignore_case = true)]
        level: Option<tracing::Level>,
        #[command(flatten)]
        talk: Talk,
    },
}

#[derive(Debug, Subcommand)]
pub enum ConfigCommand {
    /// Print the config in force, with its generation
    Show,
}
