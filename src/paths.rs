//! Where the control socket and the state folder are, when no flag says.

use std::fs::{self, DirBuilder};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use rustix::fs::{Access, access};
use tiderace_config::text::printable_path;

const SOCKET_NAME: &str = "tiderace.sock";
/// How many names in a shared folder are searched for one of ours, should other users have taken the first.
const SHARED_NAMES_SEARCHED: usize = 64;

/// The same for `serve` and for the commands that talk to it. May create a private folder under `/tmp`.
pub fn socket(explicit: Option<PathBuf>) -> PathBuf {
    explicit.unwrap_or_else(|| Environment::of_process().socket())
}

/// The state folder, and a line for the log if it is not in the usual place.
pub fn state_dir(explicit: Option<PathBuf>) -> (PathBuf, Option<String>) {
    explicit.map_or_else(|| Environment::of_process().state_dir(), |dir| (dir, None))
}

struct Environment {
    uid: u32,
    is_root: bool,
    /// `/`, except in tests.
    top: PathBuf,
    home: Option<PathBuf>,
    xdg_runtime: Option<PathBuf>,
    xdg_state: Option<PathBuf>,
}

impl Environment {
    fn of_process() -> Self {
        // The XDG specification has relative paths ignored.
        let folder = |variable| std::env::var_os(variable).map(PathBuf::from).filter(|path| path.is_absolute());
        let uid = rustix::process::geteuid();
        Self {
            uid: uid.as_raw(),
            is_root: uid.is_root(),
            top: PathBuf::from("/"),
            home: folder("HOME"),
            xdg_runtime: folder("XDG_RUNTIME_DIR"),
            xdg_state: folder("XDG_STATE_HOME"),
        }
    }

    fn socket(&self) -> PathBuf {
        let socket_in = |runtime: &Path| runtime.join("tiderace").join(SOCKET_NAME);
        if self.is_root && self.is_usable(&self.top.join("run/tiderace")) {
            return socket_in(&self.top.join("run"));
        }
        // cron and su leave XDG_RUNTIME_DIR unset, yet must find the same socket as a login shell.
        let login_runtime = self.top.join(format!("run/user/{}", self.uid));
        let can_hold = |runtime: &Path| runtime.is_dir() && self.is_usable(&runtime.join("tiderace"));
        if let Some(runtime) = self.xdg_runtime.as_deref().filter(|dir| *dir != login_runtime && can_hold(dir)) {
            return socket_in(runtime);
        }
        // A target that was started before the user logged in is still in the shared folder.
        let shared = self.top.join("tmp");
        let started_earlier = self.find_private_folder(&shared).is_some_and(|dir| dir.join(SOCKET_NAME).exists());
        if can_hold(&login_runtime) && !started_earlier {
            return socket_in(&login_runtime);
        }
        self.private_folder(&shared).join(SOCKET_NAME)
    }

    fn state_dir(&self) -> (PathBuf, Option<String>) {
        let system = self.is_root.then(|| self.top.join("var/lib"));
        let home = self.home.as_ref().filter(|home| home.is_dir()).map(|home| home.join(".local/state"));
        let mut usual = [system, self.xdg_state.clone(), home].into_iter().flatten().map(|dir| dir.join("tiderace"));
        let first_choice = usual.clone().next();
        let dir = usual.find(|dir| self.is_usable(dir));
        let dir = dir.unwrap_or_else(|| self.private_folder(&self.top.join("var/tmp")));
        let cause = match first_choice {
            Some(first) if first == dir => return (dir, None),
            Some(first) => format!("{} is not this user's to write", printable_path(&first)),
            None => "this user has no home folder".to_owned(),
        };
        let note =
            format!("{cause}, so state is kept in {}; choose a lasting place with --state-dir", printable_path(&dir));
        (dir, Some(note))
    }

    /// Whether the folder is ours, or can be made inside one that is.
    fn is_usable(&self, dir: &Path) -> bool {
        let Some((existing, metadata)) = dir.ancestors().find_map(|path| Some((path, fs::metadata(path).ok()?))) else {
            return false;
        };
        // One that exists is kept even when read-only: an error is better than new identities from elsewhere.
        (self.is_root || metadata.uid() == self.uid)
            && metadata.is_dir()
            && (existing == dir || access(existing, Access::WRITE_OK | Access::EXEC_OK).is_ok())
    }

    fn names_in(&self, shared: &Path) -> impl Iterator<Item = PathBuf> {
        (0u64..).map(move |attempt| match attempt {
            0 => shared.join(format!("tiderace-{}", self.uid)),
            _ => shared.join(format!("tiderace-{}.{attempt}", self.uid)),
        })
    }

    fn is_private(&self, dir: &Path) -> bool {
        fs::symlink_metadata(dir)
            .is_ok_and(|metadata| metadata.is_dir() && metadata.uid() == self.uid && metadata.mode() & 0o022 == 0)
    }

    fn find_private_folder(&self, shared: &Path) -> Option<PathBuf> {
        self.names_in(shared).take(SHARED_NAMES_SEARCHED).find(|dir| self.is_private(dir))
    }

    /// Creates the folder here and now, so that nobody else can between the check and its use.
    fn private_folder(&self, shared: &Path) -> PathBuf {
        let claim = |dir: &PathBuf| match DirBuilder::new().mode(0o700).create(dir) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => self.is_private(dir),
            // Any other failure comes up again where the folder is used, and is explained there.
            _ => true,
        };
        self.find_private_folder(shared).or_else(|| self.names_in(shared).find(claim)).expect("the names never run out")
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::{PermissionsExt, symlink};

    use super::*;

    fn user() -> (tempfile::TempDir, Environment) {
        let top = tempfile::tempdir().unwrap();
        for dir in ["tmp", "var/tmp", "home", "runtime"] {
            fs::create_dir_all(top.path().join(dir)).unwrap();
        }
        let uid = rustix::process::geteuid().as_raw();
        let user =
            Environment { uid, is_root: false, top: top.path().into(), home: None, xdg_runtime: None, xdg_state: None };
        (top, user)
    }

    #[test]
    fn flags_win() {
        assert_eq!(socket(Some("a.sock".into())), Path::new("a.sock"));
        assert_eq!(state_dir(Some("state".into())), ("state".into(), None));
    }

    #[test]
    fn root_uses_the_system_folders() {
        let (top, user) = user();
        let root = Environment { is_root: true, xdg_runtime: Some(top.path().join("runtime")), ..user };
        assert_eq!(root.socket(), top.path().join("run/tiderace/tiderace.sock"));
        assert_eq!(root.state_dir(), (top.path().join("var/lib/tiderace"), None));
    }

    #[test]
    fn a_user_uses_the_xdg_folders() {
        let (top, mut user) = user();
        user.home = Some(top.path().join("home"));
        user.xdg_runtime = Some(top.path().join("runtime"));
        assert_eq!(user.socket(), top.path().join("runtime/tiderace/tiderace.sock"));
        assert_eq!(user.state_dir(), (top.path().join("home/.local/state/tiderace"), None));
        user.xdg_state = Some(top.path().join("state"));
        assert_eq!(user.state_dir(), (top.path().join("state/tiderace"), None));
    }

    #[test]
    fn without_a_home_state_goes_to_a_private_folder_and_a_line_says_so() {
        let (top, mut user) = user();
        user.home = Some(top.path().join("nonexistent"));
        let (dir, note) = user.state_dir();
        assert_eq!(dir, top.path().join(format!("var/tmp/tiderace-{}", user.uid)));
        assert_eq!(fs::metadata(dir).unwrap().mode() & 0o777, 0o700);
        assert!(note.unwrap().contains("--state-dir"));
    }

    #[test]
    fn the_home_of_another_user_is_left_alone() {
        let (top, user) = user();
        let guest = Environment { uid: user.uid + 1, home: Some(top.path().join("home")), ..user };
        assert!(guest.state_dir().0.starts_with(top.path().join("var/tmp")));
    }

    #[test]
    fn a_planted_link_or_an_open_folder_is_passed_over_for_good() {
        let (top, user) = user();
        let names: Vec<_> = user.names_in(&top.path().join("tmp")).take(3).collect();
        symlink(top.path().join("home"), &names[0]).unwrap();
        fs::create_dir(&names[1]).unwrap();
        fs::set_permissions(&names[1], fs::Permissions::from_mode(0o777)).unwrap();
        assert_eq!(user.socket(), names[2].join(SOCKET_NAME));
        fs::remove_file(&names[0]).unwrap();
        assert_eq!(user.socket(), names[2].join(SOCKET_NAME));
    }

    #[test]
    fn the_socket_is_found_with_or_without_a_login() {
        let (top, mut user) = user();
        let before_login = user.socket();
        fs::write(&before_login, "").unwrap();
        let runtime = top.path().join(format!("run/user/{}", user.uid));
        fs::create_dir_all(&runtime).unwrap();
        user.xdg_runtime = Some(runtime.clone());
        assert_eq!(user.socket(), before_login);

        fs::remove_file(before_login).unwrap();
        user.xdg_runtime = None;
        assert_eq!(user.socket(), runtime.join("tiderace/tiderace.sock"));
    }
}
