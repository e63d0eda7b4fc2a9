//! The flags of `serve`.

use std::path::PathBuf;

use clap::Args;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use tiderace_bdev::backends::drivers;
use tiderace_config::{Flags, Overrides, allowed_cpus};
use tiderace_engine::Setup;
use tiderace_handover::ConfigInForce;

use crate::serve::{Error, Hangups, Places};

#[derive(Debug, Args)]
pub struct ServeArgs {
    #[command(flatten)]
    flags: Flags,
    /// Take the disks and targets from a TOML file instead of the flags above
    #[arg(long, value_name = "FILE", conflicts_with = "Flags", help_heading = "The process")]
    config: Option<PathBuf>,
    /// Which of its group's gateways this is [default: this machine's name]
    #[arg(long, value_name = "NAME", requires = "config", help_heading = "The process")]
    gateway: Option<String>,
    /// The CPU of each data core, such as 2 or 2-5,8 [default: the last CPU, or some of each NUMA node on a large machine]
    #[arg(long, value_name = "LIST", help_heading = "The process")]
    cores: Option<String>,
    /// Sleep when idle, or spin all the time [default: adaptive]
    #[arg(long, value_name = "adaptive|always", help_heading = "The process")]
    poll: Option<String>,
    /// The control socket [default: /run/tiderace/tiderace.sock, or under $XDG_RUNTIME_DIR]
    #[arg(long, value_name = "PATH", help_heading = "The process")]
    pub socket: Option<PathBuf>,
    /// Where disks' identities are kept [default: /var/lib/tiderace, or ~/.local/state/tiderace]
    #[arg(long, value_name = "DIR", help_heading = "The process")]
    pub state_dir: Option<PathBuf>,
    /// How much to log on standard error
    #[arg(long, value_name = "LEVEL", default_value = "info", ignore_case = true, help_heading = "The process")]
    #[arg(value_parser = log_levels())]
    pub log_level: tracing::Level,
    /// Log lines of text, or a JSON object to a line
    #[arg(long, value_name = "FORMAT", default_value = "text", value_parser = ["text", "json"], help_heading = "The process")]
    pub log_format: String,
    /// What a running target passes to the new program in an upgrade
    #[arg(long, hide = true)]
    pub take_over: bool,
}

pub(super) fn log_levels() -> impl TypedValueParser<Value = tracing::Level> {
    PossibleValuesParser::new(["error", "warn", "info", "debug"]).try_map(|level| level.parse::<tracing::Level>())
}

impl ServeArgs {
    pub fn places(&self) -> Places {
        Places { socket: self.socket.clone(), state_dir: self.state_dir.clone() }
    }

    /// Call this before pinning the thread, since its affinity tells which CPUs may be used.
    ///
    /// In an upgrade, the old process says which those are, and which config is `in_force`.
    pub fn setup(&self, in_force: Option<&ConfigInForce>) -> Result<Setup, Error> {
        let overrides = Overrides {
            cores: self.cores.clone(),
            poll: self.poll.clone(),
            gateway: self.gateway.clone(),
            ..Overrides::default()
        };
        match (&self.config, in_force) {
            (Some(path), None) => Setup::from_file(path, overrides, drivers()),
            (Some(path), Some(in_force)) => Setup::in_force(path, in_force, overrides, drivers()),
            (None, None) => Setup::from_flags(&self.flags, allowed_cpus()?, overrides, drivers()),
            (None, Some(in_force)) => Setup::from_flags(&self.flags, in_force.cpus.clone(), overrides, drivers()),
        }
    }

    /// A target that has no config file to read again is ended by SIGHUP, like any program.
    pub fn catch_hangups(&self) -> std::io::Result<Option<Hangups>> {
        if self.config.is_some() { Hangups::catch().map(Some) } else { Ok(None) }
    }
}

#[cfg(test)]
mod tests {
    use std::ffi::OsStr;
    use std::os::unix::ffi::OsStrExt;

    use clap::Parser;
    use tiderace_config::{self as config, Config};

    use super::*;
    use crate::cli::{Cli, Command};

    fn serve_with<'a>(arguments: impl IntoIterator<Item = &'a OsStr>) -> Result<ServeArgs, clap::Error> {
        match Cli::try_parse_from(["tiderace", "serve"].map(OsStr::new).into_iter().chain(arguments))?.command {
            Command::Serve(arguments) => Ok(*arguments),
            other => panic!("{other:?} is not serve"),
        }
    }

    fn serve(arguments: &str) -> Result<ServeArgs, clap::Error> {
        serve_with(arguments.split_whitespace().map(OsStr::new))
    }

    fn assert_stands_for(arguments: &str, document: &str) {
        let cpus = config::allowed_cpus().unwrap();
        let overrides = tiderace_engine::for_this_process(Overrides::default(), &[]);
        let expected = config::parse(document, &std::env::current_dir().unwrap(), &overrides, &cpus);
        assert_eq!(
            *serve(arguments).unwrap().setup(None).unwrap().config,
            Config { from_flags: true, ..expected.unwrap() }
        );
    }

    #[test]
    fn no_arguments_serve_a_ram_disk_on_loopback() {
        assert_stands_for(
            "",
            "listen = ['iscsi://127.0.0.1:3260', 'nvme+tcp://127.0.0.1:4420']\nvolumes.disk0.ram = '256M'\ntargets.disk0.luns.0 = 'disk0'",
        );
    }

    #[test]
    fn flags_stand_for_a_document() {
        assert_stands_for(
            "a.img --size 1g --block-size 4k --read-only --name db --node box1 --poll always \
             --listen iser://192.0.2.1 --listen iscsi://[::]:99 --allow 192.0.2.0/24 --allow iqn.2026-12.x:a",
            "node = 'box1'
             listen = ['iser://192.0.2.1', 'iscsi://[::]:99']
             runtime.poll = 'always'
             volumes.db = { file = 'a.img', size = '1GiB', block_size = 4096, read_only = true }
             targets.db = { luns = { 0 = 'db' }, allow = ['192.0.2.0/24', 'iqn.2026-12.x:a'] }",
        );
    }

    #[test]
    fn errors_name_the_flag_and_no_line() {
        for (arguments, start, fix) in [
            ("--ram 1000", "--ram: ", "1 KiB"),
            ("a.img --null 1g", "--null: ", "FILE, --ram and --null"),
            ("--size 1g", "--size: ", "--ram SIZE"),
            ("--block-size 1k", "--block-size: ", "512 or 4096"),
            ("--listen iscsi://0.0.0.0", "--listen: ", "--allow any"),
            ("--allow all", "--allow: ", "\"any\""),
            ("--name my_disk", "--name: ", "letters, digits"),
            ("--node a/b", "--node: ", "letters, digits"),
            ("--cores 60000", "--cores: ", "choose from"),
            ("--poll often", "--poll: ", "\"adaptive\" or \"always\""),
        ] {
            let error = serve(arguments).unwrap().setup(None).err().unwrap().to_string();
            assert!(error.starts_with(start) && error.contains(fix), "{arguments}: {error}");
        }
    }

    #[test]
    fn a_config_takes_only_the_flags_of_the_process() {
        for shorthand in ["a.img", "--ram 1g", "--read-only", "--allow any", "--node a"] {
            let error = serve(&format!("--config a.toml {shorthand}")).unwrap_err();
            assert_eq!(error.kind(), clap::error::ErrorKind::ArgumentConflict);
        }
        let arguments = serve("--config a.toml --cores 0 --poll always --socket s --state-dir d --log-level DEBUG");
        assert_eq!(arguments.unwrap().log_level, tracing::Level::DEBUG);
    }

    #[test]
    fn a_path_need_not_be_utf8() {
        let path = OsStr::from_bytes(b"/srv/\xff.img");
        assert_eq!(serve_with([path]).unwrap().setup(None).unwrap().config.volumes[0].path(), Some(path.as_ref()));
    }
}
