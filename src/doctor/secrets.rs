//! Whether others can read a config's secrets.

use std::collections::BTreeSet;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use tiderace_config::Config;

use super::{Finding, word};

/// A group may have been let in on purpose.
const READABLE_BY_ALL: u32 = 0o004;

pub(super) fn examine(config: &Config, file: &Path) -> Vec<Finding> {
    let mut files: BTreeSet<&Path> = config.secret_files.iter().map(PathBuf::as_path).collect();
    if config.holds_secret {
        files.insert(file);
    }
    let is_open = |path: &&&Path| path.metadata().is_ok_and(|it| it.mode() & READABLE_BY_ALL != 0);
    let finding = |path: &&Path| {
        let found = format!("{} holds a secret, and every user can read it", path.display());
        Finding::warn("secrets", found, format!("chmod o-r {}  # and change the secret", word(path)))
    };
    let mut findings = Vec::from_iter(files.iter().filter(is_open).map(finding));
    if findings.is_empty() && !files.is_empty() {
        findings.push(Finding::ok("secrets", "no file with a secret is open to every user".into()));
    }
    findings
}
