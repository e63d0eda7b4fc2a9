//! Other targets' configs. Whatever is imported must be a config that we can read.

use super::assert_is_one_plain_line;

pub fn samples() -> Vec<Vec<u8>> {
    let all = [
        include_str!("../../samples/tgt.conf"),
        include_str!("../../samples/targetcli.json"),
        include_str!("../../samples/nvmetcli.json"),
        include_str!("../../samples/spdk.json"),
        include_str!("../../samples/scst.conf"),
    ];
    all.map(Vec::from).into()
}

/// Keeps the slashes of end tags, subnets and `/srv`. With no other, no `include` can open a file outside its folder.
fn confined(input: &[u8]) -> Vec<u8> {
    let is_harmless = |at: usize| {
        input[at + 1..].starts_with(b"srv")
            || input[..at].last().is_some_and(|&byte| byte == b'<' || byte.is_ascii_digit())
    };
    let leaves_folders = input.windows(2).any(|pair| pair == b"..") || input.contains(&b'\\') || input.contains(&0);
    let keeps = |at| input[at] != b'/' || (is_harmless(at) && !leaves_folders);
    (0..input.len()).map(|at| if keeps(at) { input[at] } else { b'_' }).collect()
}

pub fn run(input: &[u8]) -> bool {
    crate::offline::assert_in_force();
    let folder = tempfile::tempdir().expect("a folder");
    let path = folder.path().join("input");
    let is_json = input.starts_with(b"{\"");
    std::fs::write(&path, if is_json { input.into() } else { confined(input) }).expect("a file");
    let Ok((text, notes)) = tiderace_config::import::import(&[path]).map_err(assert_is_one_plain_line) else {
        return false;
    };
    notes.iter().for_each(assert_is_one_plain_line);
    assert!(super::config::parse(&text).is_some(), "{text}");
    true
}
