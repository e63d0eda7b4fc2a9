//! `status` for a terminal. It reads the JSON loosely, so that it can show a target of another version.

use serde_json::{Value, json};
use tiderace_config::text::printable;

use super::table::{Column, items, table, text};

/// The JSON has the last hundred.
const SHOWN_EVENTS: usize = 10;

const TABLES: &[(&str, &[Column])] = &[
    (
        "listeners",
        &[("LISTENER", "/url"), ("PORT", "/port"), ("STATE", "/state"), ("DRAIN", "/drain"), ("", "/reason")],
    ),
    (
        "devices",
        &[
            ("DEVICE", "/name"),
            ("STATE", "/state"),
            ("CONNECTIONS", "/connections"),
            ("PORTS DOWN", "/ports_down"),
            ("", "/reason"),
        ],
    ),
    (
        "gateways",
        &[
            ("GATEWAY", "/name"),
            ("THIS", "/this"),
            ("STATE", "/state"),
            ("DRAIN", "/drain"),
            ("PORTS", "/ports"),
            ("VOLUMES", "/volumes"),
            ("OPEN", "/open_volumes"),
            ("GENERATION", "/generation"),
            ("", "/reason"),
        ],
    ),
    (
        "pools",
        &[
            ("POOL", "/name"),
            ("DIR", "/dir"),
            ("STATE", "/state"),
            ("SHARES BLOCKS", "/shares_blocks"),
            ("SIZE", "/total_bytes"),
            ("ALLOCATED", "/allocated_bytes"),
            ("PROMISED", "/promised_bytes"),
            ("FREE", "/free_bytes"),
            ("VOLUMES", "/volumes"),
            ("SNAPSHOTS", "/snapshots"),
            ("NOT IN THE CONFIG", "/unserved"),
            ("", "/reason"),
        ],
    ),
    (
        "snapshots",
        &[
            ("SNAPSHOT", "/name"),
            ("POOL", "/pool"),
            ("CREATED", "/created"),
            ("SIZE", "/bytes"),
            ("ALLOCATED", "/allocated_bytes"),
            ("FILE", "/path"),
            ("", "/reason"),
        ],
    ),
    (
        "jobs",
        &[
            ("JOB", "/id"),
            ("KIND", "/kind"),
            ("OF", "/subject"),
            ("STATE", "/state"),
            ("DONE", "/done_bytes"),
            ("TOTAL", "/total_bytes"),
            ("SECONDS", "/seconds"),
            ("WAITS FOR", "/waits_for"),
            ("", "/reason"),
        ],
    ),
    (
        "volumes",
        &[
            ("VOLUME", "/name"),
            ("KIND", "/kind"),
            ("POOL", "/pool"),
            ("SIZE", "/bytes"),
            ("ALLOCATED", "/allocated_bytes"),
            ("STATE", "/state"),
            ("OWNER", "/owner"),
            ("DRAIN", "/drain"),
            ("READS", "/reads"),
            ("WRITES", "/writes"),
            ("ERRORS", "/disk_errors"),
            ("STUCK", "/stuck"),
            ("HELD", "/held_writes"),
            ("ORPHANED", "/orphaned_writes"),
            ("RESERVATION", "/reservation/kind"),
            ("", "/reason"),
        ],
    ),
    ("targets", &[("TARGET", "/name"), ("IQN", "/iqn"), ("NQN", "/nqn"), ("DRAIN", "/drain"), ("LUNS", "/luns")]),
    ("ports", &[("PORT", "/name"), ("LISTEN", "/listen"), ("DRAIN", "/drain")]),
    (
        "hosts",
        &[
            ("HOST", "/name"),
            ("NAMES", "/names"),
            ("FROM", "/from"),
            ("AUTHENTICATES", "/authenticates"),
            ("DRAIN", "/drain"),
        ],
    ),
    (
        "connections",
        &[
            ("CONNECTION", "/id"),
            ("LISTENER", "/listener"),
            ("PEER", "/peer"),
            ("INITIATOR", "/initiator"),
            ("CORE", "/core"),
            ("STATE", "/state"),
            ("HELD", "/held"),
            ("WAITS FOR", "/waits_for"),
        ],
    ),
    (
        "cores",
        &[
            ("CORE", "/index"),
            ("CPU", "/cpu"),
            ("RESPONDING", "/responding"),
            ("READS", "/reads"),
            ("P99 us", "/read_latency_us/p99"),
            ("WRITES", "/writes"),
            ("P99 us", "/write_latency_us/p99"),
            ("LONGEST TURN us", "/longest_turn_us"),
            ("BUFFERS IN USE", "/pool/in_use"),
        ],
    ),
];

/// Of one of the tables, by its key in the status.
pub fn columns(name: &str) -> &'static [Column] {
    TABLES.iter().find(|(key, _)| *key == name).map_or(&[], |(_, columns)| columns)
}

pub fn render_connection(detail: &Value) -> String {
    const SLOW: &[Column] = &[
        ("SECONDS AGO", "/seconds_ago"),
        ("SLOW COMMAND", "/command"),
        ("VOLUME", "/volume"),
        ("OFFSET", "/offset"),
        ("SIZE", "/bytes"),
        ("BUFFER us", "/buffer_us"),
        ("FENCE OR LIMIT us", "/fence_or_limit_us"),
        ("DISK us", "/disk_us"),
        ("FABRIC us", "/fabric_us"),
        ("ABORTED", "/aborted"),
    ];
    let fields = |object: &Value, heading| {
        let plain = object
            .as_object()
            .into_iter()
            .flatten()
            .filter(|(_, it)| !it.is_null() && !it.is_object() && !it.is_array());
        table(&Vec::from_iter(plain.map(|(key, value)| json!([key, value]))), &[(heading, "/0"), ("", "/1")])
    };
    let slow = detail["slow_commands"].as_array().filter(|all| !all.is_empty());
    let slow = slow.map_or("No command has been slow.\n".into(), |all| table(all, SLOW));
    [fields(detail, "CONNECTION"), fields(&detail["negotiated"], "NEGOTIATED"), slow].join("\n")
}

/// What the config's file holds, if that is not what is in force.
fn config_lines(config: &Value) -> String {
    let file = text(&config["file"]);
    let mut lines = match config["state"].as_str() {
        Some("edited") => {
            format!("{file} has edits that are not applied; see them with `tiderace apply --dry-run {file}`\n")
        }
        Some("changing") => format!("A change is being saved to {file}\n"),
        Some("unknown") => format!("{file} may have edits that are not applied: {}\n", text(&config["reason"])),
        _ => String::new(),
    };
    lines.extend(
        items(&config["needs_restart"]).iter().map(|it| format!("Waits for `tiderace upgrade`: {}\n", text(it))),
    );
    lines
}

/// Such as `3 online, 1 offline`.
fn counts(by_name: &Value) -> String {
    let all = by_name.as_object().into_iter().flatten();
    Vec::from_iter(all.map(|(name, count)| format!("{} {}", text(count), printable(name)))).join(", ")
}

/// One of the lists, and a line for those of its items that the status has left out.
fn list_section(status: &Value, name: &str, columns: &[Column]) -> String {
    let shown = items(&status[name]);
    let totals = &status["totals"];
    let mut section = table(shown, columns);
    let total = totals[name].as_u64().unwrap_or(0);
    if total > shown.len() as u64 {
        let states = counts(&totals[format!("{}_states", name.trim_end_matches('s'))]);
        let states = if states.is_empty() { states } else { format!(" ({states})") };
        let drained = totals[format!("drained_{name}")].as_u64().filter(|&count| count > 0);
        let drained = drained.map(|count| format!(", {count} drained")).unwrap_or_default();
        section +=
            &format!("{} of {total} {name}{states}{drained}; `tiderace status --all` shows them all\n", shown.len());
    }
    section
}

fn limits_section(status: &Value) -> Option<String> {
    const COLUMNS: &[Column] =
        &[("HELD BY A LIMIT", "/name"), ("COMMANDS", "/limited_commands"), ("LIMIT", "/limited_by")];
    let held = Vec::from_iter(items(&status["volumes"]).iter().filter(|it| it["limited_by"].is_string()).cloned());
    let others = status["totals"]["limited_volumes"].as_u64().unwrap_or(0).saturating_sub(held.len() as u64);
    if held.is_empty() && others == 0 {
        return None;
    }
    let mut section = table(&held, COLUMNS);
    if others > 0 {
        section += &format!("and {others} more\n");
    }
    Some(section)
}

/// For the result of an upgrade, or a status's last one.
pub fn describe_pause(upgrade: &Value) -> String {
    let pause_ms = upgrade["pause_ms"].as_f64().unwrap_or(0.0);
    let count = |name: &str| upgrade[name].as_u64().unwrap_or(0);
    let mut text = format!("hosts paused for {pause_ms:.0} ms, TCP connections kept: {}", count("connections"));
    if count("rdma_connections") > 0 {
        text += &format!(", RDMA connections closed: {}", count("rdma_connections"));
    }
    text
}

fn upgrade_line(status: &Value) -> String {
    if status["upgrade_waits_for"].is_string() {
        return format!("An upgrade is under way, and waits for {}\n", text(&status["upgrade_waits_for"]));
    }
    let upgrade = &status["last_upgrade"];
    let Some(seconds_ago) = upgrade["seconds_ago"].as_f64() else { return String::new() };
    format!(
        "Upgraded from version {} to {} {seconds_ago:.0} s ago: {}\n",
        text(&upgrade["from_version"]),
        text(&status["program"]),
        describe_pause(upgrade)
    )
}

pub fn render(status: &Value) -> String {
    let list = |name: &str| items(&status[name]);
    let [version, node, uptime] = ["version", "node", "uptime_seconds"].map(|name| text(&status[name]));
    let mut sections = vec![format!(
        "tiderace {version}, node {node}, up {uptime} s\n{}{}",
        upgrade_line(status),
        config_lines(&status["config"])
    )];
    for (name, columns) in TABLES.iter().filter(|(name, _)| !list(name).is_empty()) {
        sections.push(list_section(status, name, columns));
    }
    if let Some(section) = limits_section(status) {
        sections.push(section);
    }
    let add_target = |target: &Value| {
        let lines = items(&target["add_target"]).iter();
        lines.map(|line| json!({ "name": target["name"], "line": line })).collect::<Vec<_>>()
    };
    let lines: Vec<Value> = list("targets").iter().flat_map(add_target).collect();
    if !lines.is_empty() {
        sections.push(table(&lines, &[("TARGET", "/name"), ("SRP ADD_TARGET", "/line")]));
    }
    if let Some(count) = status["quarantined_buffers"].as_u64().filter(|&count| count > 0) {
        sections.push(format!("{count} buffers are quarantined\n"));
    }
    let closed = counts(&status["closed_connections"]);
    if !closed.is_empty() {
        sections.push(format!("Closed connections: {closed}\n"));
    }
    let events = list("events");
    if !events.is_empty() {
        sections.push(table(
            &events[events.len().saturating_sub(SHOWN_EVENTS)..],
            &[("SECONDS AGO", "/seconds_ago"), ("EVENT", "/text")],
        ));
    }
    sections.join("\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_peers_name_cannot_drive_the_terminal() {
        let shown = render(&json!({ "connections": [{ "id": 7, "initiator": "iqn.\u{1b}[2J\nready" }] }));
        assert!(shown.contains("iqn.") && !shown.contains('\u{1b}') && !shown.contains("\nready"), "{shown}");
    }
}
