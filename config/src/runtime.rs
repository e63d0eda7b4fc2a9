//! The `[runtime]` table, and the flags that override it.

use std::ops::RangeInclusive;
use std::time::Duration;

use super::default_cores::{self, Needs};
use super::error::Place;
use super::node::Fields;
use super::node::Node;
use super::units::{parse_duration, parse_size};
use super::{ConfigError, Hugepages, Overrides, Poll, Result, Runtime, cpus, format_size};

const KEYS: [&str; 12] = [
    "cores",
    "control_cores",
    "poll",
    "pool",
    "hugepages",
    "shared_receives",
    "peer_timeout",
    "quiet_timeout",
    "login_timeout",
    "drain_timeout",
    "offline_timeout",
    "metrics",
];

pub(super) const MAX_DATA_CORES: usize = 256;
const DEFAULT_POOL_BYTES: usize = 32 << 20;
const SHARED_RECEIVES: RangeInclusive<u16> = 16..=16_000;
const POOL_BYTES: RangeInclusive<u64> = 1 << 20..=16 << 30;

pub(super) fn read(table: Option<&Node>, overrides: &Overrides, allowed: &[usize]) -> Result<Runtime> {
    let fields = table.map(|table| table.fields(&KEYS)).transpose()?.unwrap_or_default();

    // An overridden value must still be well formed, but need not suit this machine.
    fields.read("cores", cpus::read)?;
    let cores_flag = overrides.cores.as_deref().map(|text| Node::flag("cores", "--cores", text));
    let named_cores = cores_flag.as_ref().or(fields.get("cores")).map(|node| data_cores(node, allowed)).transpose()?;
    let control_cores = fields.read("control_cores", |node| usable_cpus(node, allowed))?;
    let pool_bytes = fields.read("pool", pool_bytes)?.unwrap_or(DEFAULT_POOL_BYTES);
    let hugepages = fields.read("hugepages", hugepages)?.unwrap_or(Hugepages::Try);

    let machine = &overrides.machine;
    let needs = Needs { pool_bytes, hugepages, control_cores: control_cores.as_deref().unwrap_or_default() };
    let (cores, cores_limited_by) = match named_cores {
        Some(cores) => (cores, None),
        None => default_cores::data_cores(machine, allowed, &needs),
    };
    if cores.is_empty() {
        return Err(ConfigError::new(Place::Document, "this process may use no CPU; widen its affinity with taskset"));
    }

    let poll_in_file = fields.read("poll", poll)?;
    let poll_flag = overrides.poll.as_deref().map(|text| poll(&Node::flag("poll", "--poll", text))).transpose()?;
    let timeout = |key, default_ms, range_ms| timeout(fields, key, default_ms, range_ms);
    Ok(Runtime {
        control_cores: control_cores.unwrap_or_else(|| default_cores::control_cores(machine, allowed, &cores)),
        cores,
        cores_limited_by,
        poll: poll_flag.or(poll_in_file).unwrap_or(Poll::Adaptive),
        shared_receives: fields.read("shared_receives", shared_receives)?.flatten(),
        pool_bytes,
        hugepages,
        peer_timeout: timeout("peer_timeout", 10_000, 1_000..=3_600_000)?,
        quiet_timeout: timeout("quiet_timeout", 90_000, 1_000..=86_400_000)?,
        login_timeout: timeout("login_timeout", 15_000, 100..=600_000)?,
        drain_timeout: timeout("drain_timeout", 1_000, 10..=60_000)?,
        offline_timeout: timeout("offline_timeout", 120_000, 0..=86_400_000)?,
        metrics: fields.read("metrics", |node| {
            node.parse(|text| {
                text.parse().map_err(|_| "is not an address with a port; write one such as 127.0.0.1:9464")
            })
        })?,
    })
}

fn data_cores(node: &Node, allowed: &[usize]) -> Result<Vec<usize>> {
    let cores = usable_cpus(node, allowed)?;
    if cores.len() > MAX_DATA_CORES {
        return Err(node.error(format!("{} data cores are too many; name at most {MAX_DATA_CORES}", cores.len())));
    }
    Ok(cores)
}

fn usable_cpus(node: &Node, allowed: &[usize]) -> Result<Vec<usize>> {
    let listed = cpus::read(node)?;
    match listed.iter().find(|cpu| !allowed.contains(cpu)) {
        Some(cpu) => Err(node.error(format!(
            "this process may not use CPU {cpu}; choose from {}, or widen its affinity with taskset",
            cpus::format(allowed)
        ))),
        None => Ok(listed),
    }
}

fn hugepages(node: &Node) -> Result<Hugepages> {
    node.choice(&[("try", Hugepages::Try), ("require", Hugepages::Require)])
}

fn poll(node: &Node) -> Result<Poll> {
    node.choice(&[("adaptive", Poll::Adaptive), ("always", Poll::Always)])
}

fn shared_receives(node: &Node) -> Result<Option<u16>> {
    if let Ok(is_on) = node.boolean() {
        return Ok(if is_on { None } else { Some(0) });
    }
    node.parse(|text| match text.parse() {
        Ok(count) if count == 0 || SHARED_RECEIVES.contains(&count) => Ok(Some(count)),
        _ => {
            let (least, most) = SHARED_RECEIVES.into_inner();
            Err(format!("is not allowed; write a number from {least} to {most}, or false for none"))
        }
    })
}

fn pool_bytes(node: &Node) -> Result<usize> {
    let bytes = node.parse(parse_size)?;
    if POOL_BYTES.contains(&bytes)
        && let Ok(bytes) = usize::try_from(bytes)
    {
        return Ok(bytes);
    }
    let [given, least, most] = [bytes, *POOL_BYTES.start(), *POOL_BYTES.end()].map(format_size);
    Err(node.error(format!("{given} is out of range; write a size from {least} to {most}")))
}

fn duration(node: &Node, range_ms: RangeInclusive<u64>) -> Result<Duration> {
    let [least, most] = [*range_ms.start(), *range_ms.end()].map(Duration::from_millis);
    // Zero would show as "0ns", which is no unit of ours.
    let shown_least = if least.is_zero() { "0s".into() } else { format!("{least:?}") };
    node.parse(|text| match parse_duration(text) {
        Ok(duration) if (least..=most).contains(&duration) => Ok(duration),
        Ok(_) => Err(format!("is out of range; write a duration from {shown_least} to {most:?}")),
        Err(_) if text == "0" && least.is_zero() => Err("has no unit; write \"0s\"".into()),
        Err(why) => Err(why.into()),
    })
}

pub(super) fn timeout(fields: Fields, key: &str, default_ms: u64, range_ms: RangeInclusive<u64>) -> Result<Duration> {
    Ok(fields.read(key, |node| duration(node, range_ms))?.unwrap_or(Duration::from_millis(default_ms)))
}
