//! CPU lists, in the kernel's `2-15,34` form.

use rustix::thread::{CpuSet, sched_getaffinity};

use super::error::Place;
use super::node::{Node, Value};
use super::{ConfigError, Result};

/// The CPUs that the calling thread may run on, in ascending order.
pub fn allowed_cpus() -> Result<Vec<usize>> {
    let set = sched_getaffinity(None).map_err(|error| {
        let message = format!("cannot tell which CPUs this process may use: {error}; allow it sched_getaffinity");
        ConfigError::new(Place::Document, message)
    })?;
    Ok((0..CpuSet::MAX_CPU).filter(|&cpu| set.is_set(cpu)).collect())
}

/// Reads `"2-4,7"`, `[2, 3]` or `["2-4", 7]`, keeping order and repeats. The result is never empty.
pub(super) fn read(node: &Node) -> Result<Vec<usize>> {
    if let Value::Number(number) = node.value() {
        return Err(node.error(format!(
            "{number} could be a count or a CPU; write \"{number}\" for that one CPU, or a list such as \"0-3\""
        )));
    }
    let mut cpus = Vec::new();
    for item in node.items()? {
        item.parse(|text| append(text, &mut cpus))?;
    }
    if cpus.is_empty() {
        return Err(node.error("the list is empty; name at least one CPU, or leave the key out"));
    }
    Ok(cpus)
}

fn append(text: &str, cpus: &mut Vec<usize>) -> std::result::Result<(), String> {
    let number = |text: &str| {
        let cpu = text.trim().parse::<u16>();
        cpu.map(usize::from).map_err(|_| "is not a list of CPUs; write one such as 2 or 2-5,8")
    };
    for part in text.trim_end_matches(',').split(',') {
        let (first, last) = part.split_once(['-', '–']).unwrap_or((part, part));
        let first = number(first)?;
        let last = number(last)?;
        if first > last {
            return Err(format!("has a range that runs backwards; write {last}-{first}"));
        }
        cpus.extend(first..=last);
        if cpus.len() > CpuSet::MAX_CPU {
            return Err(format!("makes the list too long; name at most {} CPUs", CpuSet::MAX_CPU));
        }
    }
    Ok(())
}

pub fn format(cpus: &[usize]) -> String {
    let runs = cpus.chunk_by(|&cpu, &next| cpu.checked_add(1) == Some(next)).map(|run| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    });
    runs.collect::<Vec<_>>().join(",")
}
