//! `tiderace top`: rates from one status to the next.

use std::collections::HashMap;
use std::io::{IsTerminal, Write, stdin, stdout};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::termios::{self, LocalModes, OptionalActions, Termios};
use serde_json::{Value, json};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use tiderace_bdev::Histogram;
use tiderace_config::text::printable;
use tiderace_engine::status::AtMost;
use tiderace_reactor::Cause;

use crate::rpc;
use crate::serve::Error;
use crate::status::{Column, columns, items, table};

const INTERVAL: Duration = Duration::from_secs(1);
const RATES: [Column; 5] = [
    ("READS/s", "/reads"),
    ("WRITES/s", "/writes"),
    ("READ MiB/s", "/read_bytes"),
    ("WRITE MiB/s", "/written_bytes"),
    ("MEAN us", "/mean"),
];
const POOLS: [Column; 5] = [
    ("POOL", "/name"),
    ("STATE", "/state"),
    ("ALLOCATED", "/allocated_bytes"),
    ("PROMISED", "/promised_bytes"),
    ("FREE", "/free_bytes"),
];
const FAULTS: usize = 5;

/// The percentiles of what a volume's buckets have gained. They are null if that is nothing.
fn recent_percentiles(buckets: &Value, earlier: &Value) -> Value {
    let mut gained = Histogram::default();
    for (bucket, count) in gained.buckets.iter_mut().enumerate() {
        let count_in = |buckets: &Value| buckets[bucket].as_u64().unwrap_or(0);
        *count = count_in(buckets).saturating_sub(count_in(earlier));
    }
    json!({ "p50": gained.quantile_us(0.5), "p99": gained.quantile_us(0.99) })
}

struct Sample {
    status: Value,
    at: Instant,
}

impl Sample {
    fn take(socket: &Path) -> Result<Self, Error> {
        let params = json!({ "at_most": AtMost { listeners: 0, targets: 0, ..AtMost::ALL } });
        Ok(Self { status: rpc::call(socket, "status", Some(params))?, at: Instant::now() })
    }

    fn list(&self, name: &str) -> &[Value] {
        items(&self.status[name])
    }

    /// The items of a list, busiest first, with their counters turned into rates.
    fn rates(&self, before: &Self, list: &str, key: &str) -> Vec<Value> {
        let earlier = HashMap::<_, _>::from_iter(before.list(list).iter().map(|it| (&it[key], it)));
        let seconds = (self.at - before.at).as_secs_f64();
        let rates = |item: &Value| {
            let number = |item: &Value, name| item[name].as_f64().unwrap_or(0.0);
            let rate = |name| {
                (number(item, name) - earlier.get(&item[key]).map_or(0.0, |it| number(it, name))).max(0.0) / seconds
            };
            let mut item = item.clone();
            let commands = rate("reads") + rate("writes");
            for name in ["reads", "writes"] {
                item[name] = rate(name).into();
            }
            for name in ["read_bytes", "written_bytes"] {
                item[name] = format!("{:.1}", rate(name) / 1_048_576.0).into();
            }
            item["mean"] = (commands > 0.0).then(|| rate("latency_ns") / commands / 1000.0).into();
            item["busy"] = format!("{:.0}%", (rate("busy_ns") / 1e7).min(100.0)).into();
            for (recent, name) in [("recent_reads", "read_latency_buckets"), ("recent_writes", "write_latency_buckets")]
            {
                if let Some(buckets) = item.get(name) {
                    item[recent] =
                        recent_percentiles(buckets, earlier.get(&item[key]).map_or(&Value::Null, |it| &it[name]));
                }
            }
            // A core's `stuck` is that of any of its volumes.
            let is_stuck = if list == "cores" { item["responding"] == false } else { item["stuck"] == true };
            if is_stuck {
                item["state"] = "STUCK".into();
            }
            (commands, item)
        };
        let mut items = Vec::from_iter(self.list(list).iter().map(rates));
        items.sort_by(|(one, _), (other, _)| other.total_cmp(one));
        items.into_iter().map(|(_, item)| item).collect()
    }

    /// Each section starts with its heading.
    fn sections(&self, before: &Self, height: usize) -> Vec<String> {
        let with_rates = |list, key, first: &[Column], last: &[Column]| {
            (self.rates(before, list, key), [first, &RATES, last].concat())
        };
        let is_fault = |it: &&Value| {
            let routine = Cause::ROUTINE.map(Cause::label);
            !["config", "reservation", "volume_online", "pool_online", "job"]
                .iter()
                .chain(&routine)
                .any(|kind| it["kind"] == *kind)
        };
        let faults = self.list("events").iter().rev().filter(is_fault).take(FAULTS).cloned().collect();
        let mut tables = vec![
            with_rates(
                "cores",
                "index",
                &[("CORE", "/index"), ("CPU", "/cpu"), ("BUSY", "/busy")],
                &[("BUFFERS", "/pool/in_use"), ("", "/state")],
            ),
            with_rates(
                "volumes",
                "uuid",
                &[("VOLUME", "/name"), ("STATE", "/state")],
                &[
                    ("IN DISK", "/requests_in_disk"),
                    ("ERRORS", "/disk_errors"),
                    ("R P50", "/recent_reads/p50"),
                    ("R P99", "/recent_reads/p99"),
                    ("W P50", "/recent_writes/p50"),
                    ("W P99", "/recent_writes/p99"),
                ],
            ),
            with_rates(
                "connections",
                "id",
                &[("CONN", "/id"), ("CORE", "/core")],
                &[("LISTENER", "/listener"), ("INITIATOR", "/initiator")],
            ),
            (self.list("pools").into(), POOLS.into()),
            (self.list("devices").into(), columns("devices").into()),
            (faults, vec![("SECONDS AGO", "/seconds_ago"), ("FAULT", "/text")]),
        ];
        tables.retain(|(rows, _)| !rows.is_empty());
        // The longest tables give up their quietest rows.
        let lines = |most: usize| 1 + tables.iter().map(|(rows, _)| 2 + rows.len().min(most)).sum::<usize>();
        let most = (1..=height.min(1 << 16)).take_while(|&most| lines(most) <= height).last().unwrap_or(1);
        let [version, node] = ["version", "node"].map(|name| printable(self.status[name].as_str().unwrap_or("")));
        let [volumes, connections] = ["volumes", "connections"].map(|name| self.list(name).len());
        let uptime = self.status["uptime_seconds"].as_u64().unwrap_or(0);
        let title =
            format!("tiderace {version}, node {node}, up {uptime} s; volumes: {volumes}, connections: {connections}\n");
        [title]
            .into_iter()
            .chain(tables.iter().map(|(rows, columns)| table(&rows[..rows.len().min(most)], columns)))
            .collect()
    }
}

/// The terminal's second screen, with keys that need no Enter. Dropping it puts all back.
struct Screen(Termios);

impl Screen {
    fn enter() -> Result<Self, Error> {
        let before = termios::tcgetattr(stdin())?;
        let mut modes = before.clone();
        modes.local_modes -= LocalModes::ICANON | LocalModes::ECHO;
        termios::tcsetattr(stdin(), OptionalActions::Now, &modes)?;
        _ = write!(stdout(), "\x1b[?1049h\x1b[?25l");
        Ok(Self(before))
    }

    fn draw(&self, now: &Sample, before: &Sample) -> Result<(), Error> {
        let size = termios::tcgetwinsize(stdout())?;
        let [width, height] =
            [(size.ws_col, 80), (size.ws_row, 24)].map(|(it, usual)| if it == 0 { usual } else { it.into() });
        let mut lines = Vec::new();
        for (number, section) in now.sections(before, height).iter().enumerate() {
            if number > 0 {
                lines.push(String::new());
            }
            for (row, line) in section.lines().enumerate() {
                let line: String = line.chars().take(width - 1).collect();
                lines.push(if row == 0 && number > 0 { format!("\x1b[7m{line:0$}\x1b[m", width - 1) } else { line });
            }
        }
        lines.truncate(height);
        write!(stdout(), "\x1b[H{}\x1b[J", lines.join("\x1b[K\n"))?;
        Ok(stdout().flush()?)
    }

    /// Waits for the interval, a key or a signal.
    fn wants_to_quit(&self) -> bool {
        let input = stdin();
        let mut key = [0];
        let has_key = poll(&mut [PollFd::new(&input, PollFlags::IN)], INTERVAL.try_into().ok().as_ref()) == Ok(1);
        has_key && (rustix::io::read(&input, &mut key) != Ok(1) || b"qQ\x04".contains(&key[0]))
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        _ = write!(stdout(), "\x1b[?25h\x1b[?1049l").and_then(|()| stdout().flush());
        _ = termios::tcsetattr(stdin(), OptionalActions::Now, &self.0);
    }
}

/// Gives what is left to print.
pub fn run(socket: &Path, once: bool) -> Result<String, Error> {
    let mut before = Sample::take(socket)?;
    if once || !stdin().is_terminal() || !stdout().is_terminal() {
        std::thread::sleep(INTERVAL);
        return Ok(Sample::take(socket)?.sections(&before, usize::MAX).join("\n"));
    }
    let is_over = Arc::new(AtomicBool::new(false));
    for signal in [SIGINT, SIGTERM, SIGHUP] {
        signal_hook::flag::register(signal, is_over.clone())?;
    }
    let screen = Screen::enter()?;
    std::thread::sleep(INTERVAL / 5);
    loop {
        let now = Sample::take(socket)?;
        screen.draw(&now, &before)?;
        if screen.wants_to_quit() || is_over.load(Ordering::Relaxed) {
            return Ok(String::new());
        }
        before = now;
    }
}

#[test]
fn percentiles_are_of_the_interval_and_not_of_all_time() {
    let earlier = json!([1_000_000]);
    let recent = recent_percentiles(&json!([1_000_000, 0, 0, 100]), &earlier);
    assert_eq!(recent["p50"], 24.0);
    assert_eq!(recent_percentiles(&earlier, &earlier), json!({ "p50": null, "p99": null }));
}
