//! A host's secrets, from files or from prompts, so that none is in a command line or in a shell's history.

use std::io::{BufRead, IsTerminal, Read, Write, stderr, stdin};
use std::path::{Path, PathBuf};

use clap::Args;
use rustix::termios::{self, LocalModes, OptionalActions, Termios};
use serde_json::Value;
use signal_hook::consts::{SIGINT, SIGQUIT, SIGTERM};
use signal_hook::iterator::Signals;
use signal_hook::low_level::emulate_default_handler;
use tiderace_config::text::printable_path;

use crate::serve::Error;

/// Far more than a secret has. A disk image that is named by mistake is not read whole.
const MAX_READ_BYTES: u64 = 4096;

#[derive(Debug, Args)]
#[command(next_help_heading = "Secrets, which are saved in the config")]
pub struct SecretArgs {
    /// The host's CHAP user. Its secret is asked for, unless a file has it
    #[arg(long, value_name = "USER")]
    chap_user: Option<String>,
    /// Read the host's CHAP secret from this file
    #[arg(long, value_name = "FILE", requires = "chap_user")]
    chap_secret_file: Option<PathBuf>,
    /// The target's own user, for mutual CHAP. Its secret is asked for, unless a file has it
    #[arg(long, value_name = "USER", requires = "chap_user")]
    chap_target_user: Option<String>,
    /// Read the target's own CHAP secret from this file
    #[arg(long, value_name = "FILE", requires = "chap_target_user")]
    chap_target_secret_file: Option<PathBuf>,
    /// Ask for the host's DH-HMAC-CHAP key, for NVMe
    #[arg(long)]
    dhchap: bool,
    /// Read that key from this file instead
    #[arg(long, value_name = "FILE")]
    dhchap_key_file: Option<PathBuf>,
    /// Ask for the target's own DH-HMAC-CHAP key
    #[arg(long)]
    dhchap_target: bool,
    /// Read that key from this file instead
    #[arg(long, value_name = "FILE")]
    dhchap_target_key_file: Option<PathBuf>,
    /// Ask for the host's TLS key, for nvme+tls:// listeners
    #[arg(long)]
    tls: bool,
    /// Read that key from this file instead
    #[arg(long, value_name = "FILE")]
    tls_key_file: Option<PathBuf>,
}

impl SecretArgs {
    /// Files are read here, because the target may run as another user, or where it cannot see them.
    pub(super) fn add_to(&self, settings: &mut Value) -> Result<(), Error> {
        settings["chap_user"] = self.chap_user.clone().into();
        settings["chap_target_user"] = self.chap_target_user.clone().into();
        let secrets = [
            ("chap_secret", "The host's CHAP secret", &self.chap_secret_file, self.chap_user.is_some()),
            (
                "chap_target_secret",
                "The target's CHAP secret",
                &self.chap_target_secret_file,
                self.chap_target_user.is_some(),
            ),
            ("dhchap_key", "The host's DH-HMAC-CHAP key", &self.dhchap_key_file, self.dhchap),
            ("dhchap_target_key", "The target's DH-HMAC-CHAP key", &self.dhchap_target_key_file, self.dhchap_target),
            ("tls_key", "The host's TLS key", &self.tls_key_file, self.tls),
        ];
        for (key, title, file, is_wanted) in secrets {
            let text = match file {
                Some(file) => read_file(file)?,
                None if is_wanted => ask(title, key)?,
                None => continue,
            };
            settings[key] = text.trim_start_matches('\u{feff}').trim_end_matches(['\r', '\n']).into();
        }
        Ok(())
    }
}

fn read_file(path: &Path) -> Result<String, Error> {
    tiderace_config::read_secret(path).map_err(|error| {
        format!("cannot read {}: {error}; name a text file with the secret on its one line", printable_path(path))
            .into()
    })
}

/// From the terminal, twice. Without a terminal it is the next line of standard input.
fn ask(title: &str, key: &str) -> Result<String, Error> {
    let read_line = || -> Result<String, Error> {
        let mut line = String::new();
        let flag = key.replace('_', "-");
        let read = stdin().lock().take(MAX_READ_BYTES).read_line(&mut line);
        if read.map_err(|error| format!("cannot read {key} from standard input: {error}; give --{flag}-file"))? == 0 {
            return Err(format!("standard input ended before {key}; type it, or give --{flag}-file").into());
        }
        Ok(line)
    };
    if !stdin().is_terminal() {
        return read_line();
    }
    let _hidden = HiddenInput::begin()?;
    write!(stderr(), "{title}: ")?;
    let secret = read_line()?;
    write!(stderr(), "The same again: ")?;
    if read_line()? == secret { Ok(secret) } else { Err("the two differ, so nothing was changed; try again".into()) }
}

/// The terminal echoes only line ends until this is dropped, or a signal ends the program.
struct HiddenInput(Termios);

impl HiddenInput {
    fn begin() -> Result<Self, Error> {
        let before = termios::tcgetattr(stdin())?;
        let mut modes = before.clone();
        modes.local_modes -= LocalModes::ECHO;
        modes.local_modes |= LocalModes::ECHONL;
        let mut signals = Signals::new([SIGINT, SIGQUIT, SIGTERM])?;
        termios::tcsetattr(stdin(), OptionalActions::Now, &modes)?;
        let on_signal = Self(before.clone());
        // It outlives the prompt, since a signal that was once caught never gets its default action back.
        std::thread::Builder::new().spawn(move || {
            let signal = signals.forever().next();
            drop(on_signal);
            _ = emulate_default_handler(signal.unwrap_or(SIGINT));
        })?;
        Ok(Self(before))
    }
}

impl Drop for HiddenInput {
    fn drop(&mut self) {
        _ = termios::tcsetattr(stdin(), OptionalActions::Now, &self.0);
    }
}
