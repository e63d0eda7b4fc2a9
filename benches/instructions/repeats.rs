//! A CPU counts a `rep movsb` as one instruction. Callgrind counts it for each byte, as one that jumps to itself.

use std::collections::{BTreeMap, BTreeSet};

/// They make callgrind print a profile that [`in_copies`] can read.
pub const OPTIONS: &[&str] = &[
    "--callgrind-out-file=/dev/stdout",
    "--compress-strings=no",
    "--compress-pos=no",
    "--dump-instr=yes",
    "--dump-line=no",
    "--collect-jumps=yes",
];

fn address(word: &str) -> Option<u64> {
    u64::from_str_radix(word.strip_prefix("0x")?, 16).ok()
}

/// By how much callgrind has overcounted the C library's copies.
pub fn in_copies(profile: &str) -> u64 {
    let mut costs = BTreeMap::<u64, u64>::new();
    let mut repeating = BTreeSet::new();
    let mut is_copy = false;
    let mut jump_target = None;
    for line in profile.lines() {
        let mut words = line.split_whitespace();
        let (first, second) = (words.next().unwrap_or(""), words.next());
        if first.starts_with("fn=") {
            is_copy = line.contains("memcpy") || line.contains("memmove");
        } else if is_copy && first.starts_with("jcnd=") {
            // The next line says where the jump is.
            jump_target = second.and_then(address);
        } else if is_copy && let Some(at) = address(first) {
            *costs.entry(at).or_default() += second.and_then(|cost| cost.parse().ok()).unwrap_or(0);
            repeating.extend(jump_target.take().filter(|&target| target == at));
        }
    }
    // It has really run as often as the instruction behind it.
    let runs = |at: u64| costs.range(at + 1..).next().map_or(0, |(_, &cost)| cost);
    repeating.into_iter().map(|at| costs[&at] - runs(at)).sum()
}
