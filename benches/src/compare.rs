//! Two runs that `--json` has saved, side by side. The JSON field names are promised to users.

use std::fmt;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use serde::{Deserialize, Serialize};
use tiderace_config::text::printable;
use tiderace_config::{decode_text, format_size};

use super::{Result, Sizes};

/// Far above any run's. It stops a disk image that is given by mistake from being read whole.
const MAX_FILE_BYTES: u64 = 64 << 10;

#[derive(Deserialize)]
struct Percentiles {
    p50: f64,
    p99: f64,
    p999: f64,
    max: f64,
}

/// What is compared of a [`super::Report`]. Version 0.1.0 did not save the optional fields.
#[derive(Deserialize)]
struct Saved {
    protocol: Option<String>,
    size: u32,
    sizes: Option<Sizes>,
    write_percent: Option<u8>,
    sequential: Option<bool>,
    span_bytes: Option<u64>,
    depth: u16,
    connections: u16,
    idle_connections: u16,
    verified: bool,
    reads: f64,
    writes: f64,
    iops: f64,
    bytes_per_second: f64,
    mean_latency_us: f64,
    latency_us: Percentiles,
}

impl Saved {
    fn read(path: &Path) -> Result<Self> {
        let fail = |cause: String| {
            let line = format!("{}: {cause}; give a file that holds one output of `bench --json`", path.display());
            printable(&line).into_owned()
        };
        let mut bytes = Vec::new();
        File::open(path)
            .and_then(|file| file.take(MAX_FILE_BYTES).read_to_end(&mut bytes))
            .map_err(|error| fail(format!("cannot read it: {error}")))?;
        let text = decode_text(&bytes);
        let text = text.trim();
        if text.is_empty() {
            return Err(fail("it is empty, as after a run that failed".into()).into());
        }
        if !text.starts_with('{') {
            return Err(fail("it is no JSON object".into()).into());
        }
        Ok(serde_json::from_str(text).map_err(|error| fail(format!("it is no saved run: {error}")))?)
    }

    /// What makes the figures of two runs comparable, by name. `None` if it was not saved.
    fn work(&self) -> [(&'static str, Option<String>); 9] {
        let sizes = self.sizes.clone().unwrap_or_else(|| Sizes::one(self.size));
        let write_percent =
            self.write_percent.map_or(100.0 * self.writes / (self.reads + self.writes).max(1.0), f64::from);
        let order = if self.sequential == Some(true) { "sequential" } else { "random" };
        [
            ("protocol", self.protocol.as_deref().map(|name| printable(name).into_owned())),
            ("size", Some(sizes.to_string())),
            ("writes", Some(format!("{write_percent:.0}%"))),
            ("order", Some(order.into())),
            ("span", self.span_bytes.map(format_size)),
            ("depth", Some(self.depth.to_string())),
            ("connections", Some(self.connections.to_string())),
            ("idle connections", Some(self.idle_connections.to_string())),
            ("verified", Some(if self.verified { "yes" } else { "no" }.into())),
        ]
    }
}

#[derive(Serialize)]
struct Difference {
    what: &'static str,
    before: String,
    after: String,
}

#[derive(Serialize)]
struct Figure {
    before: f64,
    after: f64,
    /// `None` if there was nothing before.
    ratio: Option<f64>,
}

#[derive(Serialize)]
pub struct Comparison {
    /// Empty if both runs did the same work.
    differences: Vec<Difference>,
    iops: Figure,
    bytes_per_second: Figure,
    mean_latency_us: Figure,
    p50_us: Figure,
    p99_us: Figure,
    p999_us: Figure,
    max_us: Figure,
}

pub fn compare(before: &Path, after: &Path) -> Result<Comparison> {
    let before = Saved::read(before)?;
    let after = Saved::read(after)?;
    let mut differences = Vec::new();
    for ((what, before), (_, after)) in before.work().into_iter().zip(after.work()) {
        if let (Some(before), Some(after)) = (before, after)
            && before != after
        {
            differences.push(Difference { what, before, after });
        }
    }
    let figure = |read: fn(&Saved) -> f64| {
        let ratio = Some(read(&after) / read(&before)).filter(|ratio| ratio.is_finite());
        Figure { before: read(&before), after: read(&after), ratio }
    };
    Ok(Comparison {
        differences,
        iops: figure(|run| run.iops),
        bytes_per_second: figure(|run| run.bytes_per_second),
        mean_latency_us: figure(|run| run.mean_latency_us),
        p50_us: figure(|run| run.latency_us.p50),
        p99_us: figure(|run| run.latency_us.p99),
        p999_us: figure(|run| run.latency_us.p999),
        max_us: figure(|run| run.latency_us.max),
    })
}

impl fmt::Display for Comparison {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if !self.differences.is_empty() {
            writeln!(f, "These runs did different work:")?;
            for Difference { what, before, after } in &self.differences {
                writeln!(f, "  {what}: {before} before, {after} after")?;
            }
            writeln!(f)?;
        }
        writeln!(f, "{:10}{:>12}{:>12}{:>14}", "", "BEFORE", "AFTER", "AFTER/BEFORE")?;
        for (name, figure, unit) in [
            ("IOPS", &self.iops, 1.0),
            ("MiB/s", &self.bytes_per_second, f64::from(1 << 20)),
            ("mean µs", &self.mean_latency_us, 1.0),
            ("p50 µs", &self.p50_us, 1.0),
            ("p99 µs", &self.p99_us, 1.0),
            ("p99.9 µs", &self.p999_us, 1.0),
            ("max µs", &self.max_us, 1.0),
        ] {
            let ratio = figure.ratio.map_or("-".into(), |ratio| format!("{ratio:.2}"));
            writeln!(f, "{name:10}{:12.1}{:12.1}{ratio:>14}", figure.before / unit, figure.after / unit)?;
        }
        Ok(())
    }
}
