//! Listen URLs. Each error continues a sentence that starts with the URL.

use std::collections::HashMap;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs};
use std::sync::mpsc;
use std::time::{Duration, Instant};

use super::{Listener, Scheme};

pub(super) const DEFAULT_URL: &str = "iscsi://127.0.0.1:3260";
pub(super) const DEFAULT_NVME_URL: &str = "nvme+tcp://127.0.0.1:4420";

/// For all of a document's host names together. Outlasts the C library's 5 s wait for a dead first name server.
const RESOLVE_TIMEOUT: Duration = Duration::from_secs(8);

type Lookup = fn(&str) -> io::Result<Vec<SocketAddr>>;

impl Listener {
    pub fn is_loopback(&self) -> bool {
        self.address.ip().is_loopback()
    }

    /// Whether both would take the same connections. `[::]` is IPv6 only, and port 0 is a new port each time.
    pub fn overlaps(&self, other: &Self) -> bool {
        let ours = self.address;
        let theirs = other.address;
        let either_is_wildcard = ours.ip().is_unspecified() || theirs.ip().is_unspecified();
        self.scheme.is_rdma() == other.scheme.is_rdma()
            && ours.port() == theirs.port()
            && ours.port() != 0
            && ours.is_ipv4() == theirs.is_ipv4()
            && (ours == theirs || either_is_wildcard)
    }
}

pub(super) struct UrlReader {
    lookup: Lookup,
    deadline: Instant,
    resolved: HashMap<String, SocketAddr>,
    pub warnings: Vec<String>,
}

impl UrlReader {
    pub fn new() -> Self {
        Self::with_lookup(|host| Ok((host, 0).to_socket_addrs()?.collect()), RESOLVE_TIMEOUT)
    }

    fn with_lookup(lookup: Lookup, timeout: Duration) -> Self {
        Self { lookup, deadline: Instant::now() + timeout, resolved: HashMap::new(), warnings: Vec::new() }
    }

    pub fn read(&mut self, url: &str) -> Result<Listener, String> {
        let (scheme, rest) = url.split_once("://").ok_or(format!("is not a URL; write one such as {DEFAULT_URL}"))?;
        let scheme = read_scheme(scheme)?;
        let (host, port) = split_authority(rest.strip_suffix('/').unwrap_or(rest))?;
        let port = port.unwrap_or(scheme.default_port());
        if port == 0 && scheme.is_rdma() {
            return Err(format!("has port 0, which only TCP allows; choose a port, such as {}", scheme.default_port()));
        }
        let mut address = self.address(host)?;
        address.set_port(port);
        address.set_ip(address.ip().to_canonical());
        match address {
            _ if address.ip().is_multicast() || address.ip() == Ipv4Addr::BROADCAST => {
                Err("is a multicast or broadcast address; write an address of this machine".into())
            }
            SocketAddr::V6(v6) if v6.ip().is_unicast_link_local() && v6.scope_id() == 0 => {
                Err(format!("is link-local; add its interface, as in [{}%eth0]", v6.ip()))
            }
            _ => Ok(Listener { scheme, address }),
        }
    }

    fn address(&mut self, host: &str) -> Result<SocketAddr, String> {
        if host == "*" {
            return Ok((Ipv4Addr::UNSPECIFIED, 0).into());
        }
        if let Ok(ip) = host.parse::<IpAddr>() {
            return Ok((ip, 0).into());
        }
        let has_interface = host.split_once('%').is_some_and(|(ip, _)| ip.parse::<Ipv6Addr>().is_ok());
        if !has_interface && !is_host_name(host) {
            return Err("has no valid address; write one such as 192.0.2.1 or [::1], a host name, or 0.0.0.0".into());
        }
        if let Some(&address) = self.resolved.get(host) {
            return Ok(address);
        }
        let address = self.resolve(host).map_err(|cause| format!("does not resolve ({cause}); write an IP address"))?;
        self.resolved.insert(host.to_owned(), address);
        Ok(address)
    }

    fn resolve(&mut self, host: &str) -> io::Result<SocketAddr> {
        // A lookup cannot be cancelled, so it runs on a thread that can be left behind.
        let (sender, receiver) = mpsc::channel();
        let lookup = self.lookup;
        let name = host.to_owned();
        std::thread::Builder::new().name("resolve".into()).spawn(move || sender.send(lookup(&name)))?;
        let answer = receiver.recv_timeout(self.deadline.saturating_duration_since(Instant::now()));
        let addresses = answer.map_err(|_| io::Error::other("the name server did not answer in time"))??;

        // The lowest is IPv4 where there is one, and does not depend on the order of the answer.
        let chosen = *addresses.iter().min().ok_or_else(|| io::Error::other("it has no address"))?;
        if addresses.iter().any(|address| *address != chosen && !address.ip().is_loopback()) {
            let ip = chosen.ip();
            self.warnings.push(format!("{host} has several addresses and only {ip} is used; list each one by number"));
        }
        Ok(chosen)
    }
}

fn read_scheme(scheme: &str) -> Result<Scheme, &'static str> {
    let known = Scheme::ALL.into_iter().find(|known| known.name().eq_ignore_ascii_case(scheme));
    known.ok_or("has an unknown scheme; use iscsi://, iser://, srp://, nvme+tcp://, nvme+tls:// or nvme+rdma://")
}

pub fn split_authority(authority: &str) -> Result<(&str, Option<u16>), &'static str> {
    if authority.contains(['/', '@', '?', '#']) {
        return Err("has more than an address and a port; remove the rest");
    }
    let (host, port) = match authority.strip_prefix('[').and_then(|bracketed| bracketed.split_once(']')) {
        Some(parts) => parts,
        None if authority.matches(':').count() > 1 => {
            return Err("is ambiguous; put an IPv6 address in brackets, as in [::1]:3260");
        }
        None => authority.split_at(authority.find(':').unwrap_or(authority.len())),
    };
    if port.is_empty() {
        return Ok((host, None));
    }
    let port = port.strip_prefix(':').and_then(|digits| digits.parse().ok());
    Ok((host, Some(port.ok_or("has no valid port; write one up to 65535, or leave it out for the usual one")?)))
}

/// Excludes what the C library would take for a number: to it `0` is the wildcard, and `010.0.0.1` is 8.0.0.1.
fn is_host_name(host: &str) -> bool {
    let is_number = |label: &str| {
        label.bytes().all(|byte| byte.is_ascii_digit()) || label.starts_with("0x") || label.starts_with("0X")
    };
    host.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._".contains(&byte)) && !host.split('.').all(is_number)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn reader() -> UrlReader {
        let lookup: Lookup = |host| match host {
            "box" => Ok(["[2001:db8::1]:0", "192.0.2.1:0"].map(|address| address.parse().unwrap()).into()),
            "fe80::1%eth0" => Ok(vec!["[fe80::1%2]:0".parse().unwrap()]),
            _ => Err(io::Error::other("no such name")),
        };
        UrlReader::with_lookup(lookup, Duration::from_secs(60))
    }

    #[test]
    fn urls_take_defaults_wildcards_and_ipv6() {
        for (url, listener) in [
            ("ISCSI://192.0.2.1", "iscsi://192.0.2.1:3260"),
            ("iser://[2001:DB8::1]:99/", "iser://[2001:db8::1]:99"),
            ("srp://192.0.2.1", "srp://192.0.2.1:5555"),
            ("NVMe+TCP://192.0.2.1", "nvme+tcp://192.0.2.1:4420"),
            ("iscsi://*:0", "iscsi://0.0.0.0:0"),
            ("iscsi://[::]", "iscsi://[::]:3260"),
            ("iscsi://[::ffff:127.0.0.1]", "iscsi://127.0.0.1:3260"),
            ("iscsi://[fe80::1%eth0]", "iscsi://[fe80::1%2]:3260"),
        ] {
            assert_eq!(reader().read(url).unwrap().to_string(), listener);
        }
    }

    #[test]
    fn bad_urls_are_refused_with_their_cause() {
        for (url, cause) in [
            ("192.0.2.1:3260", "not a URL"),
            ("nvme://192.0.2.1", "nvme+tcp://"),
            ("iscsi://::1:3260", "brackets"),
            ("iscsi://192.0.2.1:65536", "no valid port"),
            ("iser://192.0.2.1:0", "port 0"),
            ("iscsi://0", "no valid address"),
            ("iscsi://010.0.0.1", "no valid address"),
            ("iscsi://:3260", "no valid address"),
            ("iscsi://192.0.2.1/iqn.x/0", "remove the rest"),
            ("iscsi://[fe80::1]", "link-local"),
            ("iscsi://224.0.0.1", "multicast"),
            ("iscsi://nowhere", "does not resolve"),
        ] {
            assert!(reader().read(url).unwrap_err().contains(cause), "{url}");
        }
    }

    #[test]
    fn a_name_with_several_addresses_takes_ipv4_and_warns() {
        let mut reader = reader();
        assert_eq!(reader.read("iscsi://box").unwrap().to_string(), "iscsi://192.0.2.1:3260");
        assert!(reader.warnings[0].contains("several addresses"));
    }

    #[test]
    fn a_stuck_lookup_ends_at_the_deadline() {
        let stuck: Lookup = |_| loop {
            std::thread::park();
        };
        let error = UrlReader::with_lookup(stuck, Duration::from_millis(20)).read("iscsi://box").unwrap_err();
        assert!(error.contains("did not answer in time"));
    }

    #[test]
    fn a_wildcard_covers_only_its_own_transport_family_and_port() {
        let overlaps = |first, second| reader().read(first).unwrap().overlaps(&reader().read(second).unwrap());
        assert!(overlaps("iscsi://0.0.0.0", "iscsi://127.0.0.1"));
        assert!(overlaps("iser://[::1]", "iser://[::]"));
        assert!(overlaps("iser://0.0.0.0", "srp://192.0.2.1:3260"));
        assert!(!overlaps("iscsi://[::]", "iscsi://0.0.0.0"));
        assert!(!overlaps("iser://0.0.0.0", "iscsi://0.0.0.0"));
        assert!(!overlaps("iscsi://0.0.0.0:1", "iscsi://0.0.0.0:2"));
        assert!(!overlaps("iscsi://127.0.0.1:0", "iscsi://127.0.0.1:0"));
    }
}
