//! What `serve` says when it has started.

use std::io::Write;

use tiderace_config::{Listener, Port, Scheme, Target};
use tiderace_engine::Ready;

/// In a group the command attaches all paths that discovery names, since one alone may be standby.
fn attach_command(listener: Listener, port: &Port, target: &Target, is_in_group: bool) -> String {
    match listener.scheme {
        Scheme::Iscsi | Scheme::Iser => iscsiadm_command(listener, &target.iqn, is_in_group),
        Scheme::NvmeTcp | Scheme::NvmeTls | Scheme::NvmeRdma => {
            let transport = if listener.scheme.is_rdma() { "rdma" } else { "tcp" };
            let address = listener.address;
            let host = if address.ip().is_unspecified() { host_name() } else { address.ip().to_string() };
            let tls = if listener.scheme == Scheme::NvmeTls { " --tls" } else { "" };
            if is_in_group {
                return format!("nvme connect-all -t {transport} -a {host} -s {}{tls}\n", address.port());
            }
            format!("nvme connect -t {transport} -a {host} -s {} -n {}{tls}\n", address.port(), target.nqn)
        }
        Scheme::Srp => target.add_target_line(listener.address, port) + "\n",
    }
}

fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

fn iscsiadm_command(listener: Listener, iqn: &str, is_in_group: bool) -> String {
    let interface = if listener.scheme == Scheme::Iser { " -I iser" } else { "" };
    let address = listener.address;
    let (portal, known_as) = if address.ip().is_unspecified() {
        // The host records whichever address the name leads it to.
        (format!("{}:{}", host_name(), address.port()), String::new())
    } else if is_in_group {
        (address.to_string(), String::new())
    } else {
        (address.to_string(), format!(" -p {address}"))
    };
    format!("iscsiadm -m discovery -t st -p {portal}{interface} && iscsiadm -m node -T {iqn}{known_as}{interface} -l\n")
}

pub fn ready(ready: &Ready, metrics: Option<std::net::SocketAddr>) {
    let config = ready.config;
    let mut text = metrics.map(|address| format!("metrics: http://{address}/metrics\n")).unwrap_or_default();
    for bound in &ready.listeners {
        for target in config.targets.iter().filter(|target| target.ports.contains(&bound.port)) {
            text += &attach_command(bound.listener, &config.ports[bound.port], target, config.group.is_some());
        }
    }
    let waiting = ready.listeners.iter().filter(|bound| bound.is_waiting).count();
    let count = |count: usize, what: &str| format!("{count} {what}{}", if count == 1 { "" } else { "s" });
    let waiting = if waiting > 0 { format!(" ({waiting} waiting)") } else { String::new() };
    let volumes = count(config.volumes.len(), "volume");
    let listeners = count(ready.listeners.len(), "listener");
    text += &format!("ready: {volumes}, {listeners}{waiting}, {}\n", count(config.runtime.cores.len(), "data core"));
    // Hosts are served even if standard output is closed, or full and never read.
    let print = move || drop(std::io::stdout().write_all(text.as_bytes()));
    if let Err(error) = std::thread::Builder::new().name("announce".into()).spawn(print) {
        tracing::warn!("ready, but cannot say so on standard output: {error}");
    }
}
