//! The status in Prometheus's text format. Metric and label names are promised to users.
//!
//! No label holds a peer's text, so a host can neither forge a line nor make the number of series grow.

use std::fmt::{Display, Write};

use tiderace_bdev::Histogram;
use tiderace_engine::status::{Core, Status, StoragePool, Volume};

struct Page(String);

/// A name without its prefix, its help, and how to read it. One that ends in `_total` is a counter.
type Metric<T> = (&'static str, &'static str, fn(&T) -> f64);

const VOLUME: &[Metric<Volume>] = &[
    ("online", "Whether the volume serves.", |it| (it.state == "online").into()),
    ("standby", "Whether another gateway serves it.", |it| (it.state == "standby" && it.owner.is_some()).into()),
    ("size_bytes", "Its size.", |it| it.bytes as f64),
    ("reads_total", "Reads that succeeded.", |it| it.counters.traffic.reads as f64),
    ("writes_total", "Writes that succeeded.", |it| it.counters.traffic.writes as f64),
    ("read_bytes_total", "Bytes read.", |it| it.counters.traffic.read_bytes as f64),
    ("written_bytes_total", "Bytes written.", |it| it.counters.traffic.written_bytes as f64),
    ("latency_seconds_total", "Time that its reads and writes took.", |it| it.counters.traffic.latency_ns as f64 / 1e9),
    ("flushes_total", "Flushes that its disk completed.", |it| it.counters.flushes as f64),
    ("disk_errors_total", "Requests that its disk failed.", |it| it.counters.disk_errors as f64),
    ("fenced_writes_total", "Writes that waited for an overlapping one.", |it| it.counters.fenced_writes as f64),
    ("requests_in_disk", "Requests that its disk has.", |it| it.counters.requests_in_disk as f64),
    ("orphaned_writes", "Writes in its disk whose commands are gone.", |it| it.counters.orphaned_writes as f64),
    ("stuck", "Whether its disk has answered nothing for a second.", |it| it.counters.stuck.into()),
    ("limited_commands", "Commands that wait for a limit on I/O.", |it| it.counters.limited_commands as f64),
];

const POOL_SPACE: &[Metric<StoragePool>] = &[
    ("size_bytes", "The size of its file system.", |it| it.total_bytes as f64),
    ("allocated_bytes", "What its volumes and snapshots take up.", |it| it.allocated_bytes as f64),
    ("promised_bytes", "The sizes of its volumes together.", |it| it.promised_bytes as f64),
    ("free_bytes", "What its file system has free.", |it| it.free_bytes as f64),
    ("snapshots", "Its snapshots.", |it| it.snapshots as f64),
];

const CORE: &[Metric<Core>] = &[
    ("responding", "Whether the data core answered within a second.", |it| it.responding.into()),
    ("busy_seconds_total", "Time in turns that did work.", |it| it.turns.busy_ns as f64 / 1e9),
    ("longest_turn_seconds", "Its longest turn since the start.", |it| it.turns.longest_turn_us as f64 / 1e6),
    ("reads_total", "Reads that succeeded.", |it| it.counters.traffic.reads as f64),
    ("writes_total", "Writes that succeeded.", |it| it.counters.traffic.writes as f64),
    ("buffers", "Buffers in its pool.", |it| it.pool.as_ref().map_or(0.0, |pool| pool.stats.buffers.into())),
    ("buffers_in_use", "Those in use.", |it| it.pool.as_ref().map_or(0.0, |pool| pool.stats.in_use.into())),
    ("buffer_waits_total", "Waits for a buffer.", |it| it.pool.as_ref().map_or(0.0, |pool| pool.waits as f64)),
];

/// Each bucket is a series, so only these of a histogram's bounds are shown, and few of them beyond 16 ms.
const BOUNDS_US: [u64; 15] =
    [16, 32, 64, 128, 256, 512, 1024, 2048, 4096, 8192, 16_384, 65_536, 262_144, 1_048_576, 4_194_304];

fn escaped(label_value: &str) -> String {
    label_value.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n")
}

impl Page {
    fn heading(&mut self, name: &str, help: &str, kind: &str) {
        _ = writeln!(self.0, "# HELP tiderace_{name} {help}\n# TYPE tiderace_{name} {kind}");
    }

    /// An empty histogram is left out, so that thousands of unused volumes add nothing to the page.
    fn histograms(&mut self, name: &str, help: &str, volumes: &[(String, &Volume)], read: fn(&Volume) -> &Histogram) {
        self.heading(name, help, "histogram");
        for (volume, histogram) in volumes.iter().map(|(key, it)| (key, read(it))).filter(|(_, it)| it.count() > 0) {
            let label = format!("volume=\"{}\"", escaped(volume));
            let mut count = 0;
            for (bucket, in_bucket) in histogram.buckets.iter().enumerate() {
                count += in_bucket;
                let bound = match Histogram::bound_us(bucket) {
                    Some(micros) if BOUNDS_US.contains(&micros) => micros as f64 / 1e6,
                    _ => continue,
                };
                _ = writeln!(self.0, "tiderace_{name}_bucket{{{label},le=\"{bound}\"}} {count}");
            }
            _ = writeln!(self.0, "tiderace_{name}_bucket{{{label},le=\"+Inf\"}} {count}");
            _ = writeln!(self.0, "tiderace_{name}_sum{{{label}}} {}", histogram.sum_ns as f64 / 1e9);
            _ = writeln!(self.0, "tiderace_{name}_count{{{label}}} {count}");
        }
    }

    /// An empty `label` is none.
    fn family(&mut self, name: &str, help: &str, label: &str, samples: impl IntoIterator<Item = (impl Display, f64)>) {
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        self.heading(name, help, kind);
        for (key, value) in samples {
            let key = escaped(&key.to_string());
            let labels = if label.is_empty() { String::new() } else { format!("{{{label}=\"{key}\"}}") };
            _ = writeln!(self.0, "tiderace_{name}{labels} {value}");
        }
    }

    fn each<T>(&mut self, label: &str, metrics: &[Metric<T>], items: &[(String, &T)]) {
        for (name, help, read) in metrics {
            self.family(&format!("{label}_{name}"), help, label, items.iter().map(|(key, item)| (key, read(item))));
        }
    }
}

pub fn metrics(status: &Status) -> String {
    let mut page = Page(String::new());
    page.family("build_info", "The version that runs.", "version", [(status.version, 1.0)]);
    page.family("uptime_seconds", "Time since the start.", "", [("", status.uptime_seconds as f64)]);
    page.family("upgrades_total", "Upgrades since the start.", "", [("", status.upgrades as f64)]);
    // A removed volume may share its name with its successor.
    let volumes = status.volumes.iter().filter(|it| it.state != "removed");
    let volumes = Vec::from_iter(volumes.map(|it| (it.name.clone(), it)));
    page.each("volume", VOLUME, &volumes);
    page.histograms("volume_read_latency_seconds", "Latency of its reads.", &volumes, |it| &it.read_latency_buckets);
    page.histograms("volume_write_latency_seconds", "Latency of its writes.", &volumes, |it| &it.write_latency_buckets);
    let allocated = volumes.iter().filter_map(|(name, it)| Some((name, it.allocated_bytes? as f64)));
    page.family("volume_allocated_bytes", "What its file takes up.", "volume", allocated);
    let is_online = |pool: &StoragePool| pool.state == "online";
    let pools = status.pools.iter().map(|it| (&it.name, is_online(it).into()));
    page.family("pool_online", "Whether the pool is open.", "pool", pools);
    let measured = status.pools.iter().filter(|it| is_online(it)).map(|it| (it.name.clone(), it));
    page.each("pool", POOL_SPACE, &Vec::from_iter(measured));
    let gateways = status.gateways.iter().map(|it| (&it.name, matches!(it.state, "up" | "new").into()));
    page.family("gateway_up", "Whether this one hears from it.", "gateway", gateways);
    let shares = status.gateways.iter().map(|it| (&it.name, it.open_volumes as f64));
    page.family("gateway_open_volumes", "How many volumes it serves.", "gateway", shares);
    page.each("core", CORE, &Vec::from_iter(status.cores.iter().map(|it| (it.index.to_string(), it))));
    let listeners = status.listeners.iter().map(|it| (&it.url, (it.state == "listening").into()));
    page.family("listener_up", "Whether it listens.", "url", listeners);
    let devices = status.devices.iter().map(|it| (&it.name, (it.state == "ready" && it.ports_down.is_empty()).into()));
    page.family("device_up", "Whether the RDMA device is ready, with all ports up.", "device", devices);
    let in_state = |state| (state, status.totals.connection_states.get(state).copied().unwrap_or(0) as f64);
    page.family("connections", "Connections that exist.", "state", ["login", "active", "closing"].map(in_state));
    let closed = status.closed_connections.iter().map(|(cause, &count)| (cause, count as f64));
    page.family("closed_connections_total", "Connections that have ended.", "cause", closed);
    page.family(
        "quarantined_buffers",
        "Buffers that a card may still touch.",
        "",
        [("", status.quarantined_buffers as f64)],
    );
    page.0
}
