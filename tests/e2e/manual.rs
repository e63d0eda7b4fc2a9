//! The manual's links lead somewhere.

use std::fs;
use std::path::{Path, PathBuf};

fn anchor(heading: &str) -> String {
    let text = heading.trim_start_matches('#').trim().to_lowercase().replace(' ', "-");
    text.chars().filter(|&letter| letter.is_alphanumeric() || "-_".contains(letter)).collect()
}

fn leads_somewhere(page: &Path, link: &str) -> bool {
    let (file, section) = link.split_once('#').unwrap_or((link, ""));
    let file = if file.is_empty() { page.to_owned() } else { page.with_file_name(file) };
    let has_section = |text: String| text.lines().any(|line| line.starts_with('#') && anchor(line) == section);
    if section.is_empty() { file.exists() } else { fs::read_to_string(file).is_ok_and(has_section) }
}

fn entries(folder: &Path) -> Vec<PathBuf> {
    fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).collect()
}

/// The files in a folder, and in all the folders below it.
fn files_below(folder: &Path) -> Vec<PathBuf> {
    let mut files = Vec::new();
    for path in entries(folder) {
        if path.is_dir() {
            files.extend(files_below(&path));
        } else {
            files.push(path);
        }
    }
    files
}

#[test]
fn every_link_leads_to_a_file_and_a_section_that_exist() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let mut files = entries(root);
    files.extend(files_below(&root.join("docs")));
    assert!(files.contains(&root.join("docs/guides/first-disk.md")));
    let mut checked = 0;
    for page in files.into_iter().filter(|path| path.extension().is_some_and(|it| it == "md")) {
        let text = fs::read_to_string(&page).unwrap();
        for link in text.split("](").skip(1).filter_map(|rest| Some(rest.split_once(')')?.0)) {
            assert!(link.contains("://") || leads_somewhere(&page, link), "{}: {link}", page.display());
            checked += 1;
        }
    }
    assert!(checked > 0);
}
