//! A temporary folder for one target's config, state, socket and files.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Arc, LazyLock};

use tempfile::TempDir;

use super::process::{end_with_this_thread, finish, on_a_small_machine};

const NOBODY: u32 = 65534;

/// Run through its descriptor, because `nobody` may not be able to enter the checkout.
static PROGRAM: LazyLock<File> = LazyLock::new(|| File::open(program_path()).unwrap());

/// `TIDERACE` names another build, as for showing that a test fails on an earlier release.
fn program_path() -> PathBuf {
    std::env::var_os("TIDERACE").unwrap_or_else(|| env!("CARGO_BIN_EXE_tiderace").into()).into()
}

#[derive(Clone)]
pub struct Home {
    dir: Arc<TempDir>,
    /// Who the program runs as, where the tests themselves run as root.
    user: Option<u32>,
}

impl Home {
    pub fn new() -> Self {
        Self::within(std::env::temp_dir())
    }

    pub fn within(folder: impl AsRef<Path>) -> Self {
        let user = rustix::process::geteuid().is_root().then_some(NOBODY);
        let dir = tempfile::Builder::new().prefix("tiderace-").tempdir_in(folder).unwrap();
        std::os::unix::fs::chown(dir.path(), user, user).unwrap();
        Self { dir: Arc::new(dir), user }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    /// Makes a file that the program may read and write.
    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) -> PathBuf {
        let path = self.path(name);
        std::fs::write(&path, contents).unwrap();
        self.give(name);
        path
    }

    pub fn make_folder(&self, name: &str) {
        std::fs::create_dir(self.path(name)).unwrap();
        self.give(name);
    }

    /// To the user that the program runs as.
    pub fn give(&self, name: &str) {
        std::os::unix::fs::chown(self.path(name), self.user, self.user).unwrap();
    }

    pub fn read(&self, name: &str) -> Vec<u8> {
        std::fs::read(self.path(name)).unwrap()
    }

    /// The program, run in this folder and never as root.
    pub fn tiderace(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(format!("/proc/self/fd/{}", PROGRAM.as_raw_fd()));
        command.arg0("tiderace").args(arguments);
        self.confine(command)
    }

    /// Puts a copy of the program in this folder. Another process writes it, since a file cannot be run while a child
    /// that some other test is starting has it open.
    pub fn install(&self, name: &str) {
        finish(Command::new("install").arg(program_path()).arg(self.path(name))).success();
    }

    pub fn write_script(&self, name: &str, text: &str) {
        let draft = self.write("script", format!("#!/bin/sh\n{text}\n"));
        finish(Command::new("install").arg(draft).arg(self.path(name))).success();
    }

    /// A script that has another command's words as its arguments.
    pub fn shell(&self, script: &str, inner: &Command) -> Command {
        let mut command = Command::new("/bin/sh");
        self.install("tiderace");
        command.args(["-c", script, "sh", "./tiderace"]).args(inner.get_args());
        self.confine(command)
    }

    fn confine(&self, mut command: Command) -> Command {
        command.current_dir(self.dir.path());
        command.env_clear().env("HOME", self.dir.path());
        command.envs(std::env::vars().filter(|(name, _)| name == "ASAN_OPTIONS"));
        if let Some(user) = self.user {
            command.uid(user).gid(user);
        }
        end_with_this_thread(&mut command);
        on_a_small_machine(&mut command);
        command
    }

    pub fn serve(&self, arguments: &[&str]) -> Command {
        let mut command = self.tiderace(&["serve"]);
        command.args(arguments).arg("--socket").arg(self.path("socket")).arg("--state-dir").arg(self.path("state"));
        command
    }

    pub fn serve_config(&self, config: &str) -> Command {
        self.write("tiderace.toml", config);
        self.serve(&["--config", "tiderace.toml"])
    }

    pub fn status(&self, arguments: &[&str]) -> Command {
        let mut command = self.tiderace(&["status"]);
        command.args(arguments).arg("--socket").arg(self.path("socket"));
        command
    }
}
