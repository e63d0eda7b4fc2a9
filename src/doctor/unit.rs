//! Whether the systemd unit lets the target reach a config's files.

use std::collections::{BTreeMap, HashMap};
use std::fs;
use std::path::{Path, PathBuf};

use tiderace_config::Config;

use super::Finding;

const UNIT: &str = "tiderace.service";
/// Each overrides those before it.
const UNIT_FOLDERS: [&str; 4] =
    ["lib/systemd/system", "usr/lib/systemd/system", "run/systemd/system", "etc/systemd/system"];

/// The unit's settings, each as its words. A key that is given again adds to them, and an empty one clears them.
pub(super) struct Sandbox(HashMap<String, Vec<String>>);

impl Sandbox {
    /// `None` unless the unit is installed, and serves this config. `top` is `/`, except in tests.
    pub fn of_unit_for(top: &Path, config: &Path) -> Option<Self> {
        let folders = UNIT_FOLDERS.map(|folder| top.join(folder));
        let unit = folders.iter().rev().find_map(|folder| fs::read_to_string(folder.join(UNIT)).ok())?;
        let drop_ins = folders.iter().filter_map(|folder| fs::read_dir(folder.join(format!("{UNIT}.d"))).ok());
        let drop_ins = BTreeMap::from_iter(drop_ins.flatten().flatten().map(|it| (it.file_name(), it.path())));
        let drop_ins = drop_ins.values().filter(|path| path.extension().is_some_and(|it| it == "conf"));

        let mut settings: HashMap<String, Vec<String>> = HashMap::new();
        for text in [unit].into_iter().chain(drop_ins.filter_map(|path| fs::read_to_string(path).ok())) {
            for (key, value) in text.replace("\\\n", " ").lines().filter_map(|line| line.split_once('=')) {
                let words = settings.entry(key.trim().into()).or_default();
                if value.trim().is_empty() {
                    words.clear();
                }
                words.extend(value.split_whitespace().map(|word| word.trim_matches('"').to_owned()));
            }
        }
        let sandbox = Self(settings);
        let serves_it =
            sandbox.words("ExecStart").any(|word| config == Path::new(word.trim_start_matches("--config=")));
        serves_it.then_some(sandbox)
    }

    fn words(&self, key: &str) -> impl DoubleEndedIterator<Item = &str> {
        self.0.get(key).into_iter().flatten().map(String::as_str)
    }

    /// The last value of a key, with one spelling for each of a boolean's.
    fn setting(&self, key: &str) -> &str {
        match self.words(key).next_back().unwrap_or("no") {
            "true" | "on" | "1" => "yes",
            "false" | "off" | "0" => "no",
            other => other,
        }
    }

    fn lists(&self, key: &str, path: &Path) -> bool {
        let folders = self.words(key).map(|word| word.trim_start_matches(['-', '+']));
        folders.filter_map(|word| word.split(':').next()).any(|folder| path.starts_with(folder))
    }

    /// Says how the unit keeps the target from a path, and gives the line that would let it through.
    fn obstacle(&self, path: &Path, writes: bool) -> Option<(&'static str, String)> {
        let is_under = |folders: &[&str]| folders.iter().any(|folder| path.starts_with(folder));
        let folder = path.parent().unwrap_or(path).display();
        let home = if is_under(&["/home", "/root", "/run/user"]) { self.setting("ProtectHome") } else { "no" };
        let is_bound = self.lists("BindPaths", path);
        if home == "yes" || (home == "tmpfs" && !is_bound) {
            return Some(("cannot see", "ProtectHome=no".into()));
        }
        if self.setting("PrivateTmp") != "no" && is_under(&["/tmp", "/var/tmp"]) && !is_bound {
            return Some(("cannot see", format!("BindPaths={folder}")));
        }
        let is_read_only = match self.setting("ProtectSystem") {
            "yes" => is_under(&["/usr", "/boot", "/efi"]),
            "full" => is_under(&["/usr", "/boot", "/efi", "/etc"]),
            "strict" => !is_under(&["/dev", "/var/lib/tiderace"]),
            _ => false,
        };
        let is_let_through = is_bound || self.lists("ReadWritePaths", path);
        let is_refused = writes && (is_read_only || home == "read-only") && !is_let_through;
        is_refused.then(|| ("cannot write", format!("ReadWritePaths={folder}")))
    }

    pub fn examine(&self, config: &Config) -> Vec<Finding> {
        let volumes = config.volumes.iter().filter_map(|it| Some((it.path()?, !it.read_only)));
        let secrets = config.secret_files.iter().map(|path| (PathBuf::as_path(path), false));
        let finding = |(path, writes): (&Path, bool)| {
            let (what, line) = self.obstacle(path, writes)?;
            let fix = format!("systemctl edit tiderace  # add {line} under [Service], and restart it");
            Some(Finding::fail("unit", format!("under {UNIT} the target {what} {}", path.display()), fix))
        };
        let mut findings = Vec::from_iter(volumes.chain(secrets).filter_map(finding));
        if findings.is_empty() {
            findings.push(Finding::ok("unit", format!("{UNIT} lets the target reach every file")));
        }
        findings
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_packaged_unit_and_its_drop_ins_decide_what_can_be_reached() {
        let top = tempfile::tempdir().unwrap();
        let put = |path: &str, text: &str| {
            let path = top.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).and_then(|()| fs::write(path, text)).unwrap();
        };
        let text = "volumes.home.file = '/home/me/a.img'
             volumes.scratch.file = '/var/tmp/b.img'
             volumes.system.file = '/usr/local/c.img'
             volumes.image = { file = '/usr/share/d.iso', read_only = true }
             volumes.beside.file = 'e.img'
             volumes.data.file = '/srv/f.img'";
        let config = tiderace_config::parse(text, Path::new("/etc/tiderace"), &Default::default(), &[0]).unwrap();
        let fixes = || {
            let sandbox = Sandbox::of_unit_for(top.path(), Path::new("/etc/tiderace/tiderace.toml")).unwrap();
            let fixes = sandbox.examine(&config).into_iter().filter_map(|finding| finding.fix);
            Vec::from_iter(fixes.map(|fix| fix.split(' ').find(|word| word.contains('=')).unwrap().to_owned()))
        };
        put("lib/systemd/system/tiderace.service", include_str!("../../packaging/tiderace.service"));
        let wanted = fixes();
        assert_eq!(wanted, ["ProtectHome=no", "BindPaths=/var/tmp", "ReadWritePaths=/usr/local"]);
        put("etc/systemd/system/tiderace.service.d/override.conf", &format!("[Service]\n{}\n", wanted.join("\n")));
        assert_eq!(fixes(), [""; 0]);
        assert!(Sandbox::of_unit_for(top.path(), Path::new("/srv/other.toml")).is_none());
    }
}
