//! Which disk to load.

use std::net::{TcpStream, ToSocketAddrs};
use std::path::Path;

use tiderace_config::text::{printable, printable_path};
use tiderace_config::{Scheme, read_secret, split_authority};
use tiderace_settings::{MAX_NAME_BYTES, TlsKey};

use super::{Attached, Load, PATIENCE, Result, iscsi, nvme};

#[derive(Clone)]
pub struct Url {
    scheme: Scheme,
    host: String,
    port: u16,
    /// Empty until discovery has found it.
    pub name: String,
    /// A LUN or an NSID.
    pub unit: u32,
    pub(super) tls_key: Option<TlsKey>,
}

/// Without the key.
impl std::fmt::Debug for Url {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}://{}:{}/{}/{}", self.protocol(), self.host, self.port, self.name, self.unit)
    }
}

impl Url {
    pub fn parse(text: &str) -> std::result::Result<Self, &'static str> {
        let (scheme, rest) =
            text.trim().split_once("://").ok_or("is not a URL; write one such as iscsi://127.0.0.1")?;
        let scheme = [Scheme::Iscsi, Scheme::NvmeTcp, Scheme::NvmeTls]
            .into_iter()
            .find(|known| known.name().eq_ignore_ascii_case(scheme));
        let scheme = scheme
            .ok_or("is not iscsi://, nvme+tcp:// or nvme+tls://; measure RDMA with fio on the kernel's initiator")?;
        let mut parts = rest.trim_end_matches('/').splitn(3, '/');
        let (host, port) = split_authority(parts.next().unwrap_or_default())?;
        let name = parts.next().unwrap_or_default();
        let units = if scheme.is_nvme() { 1..=0xffff_fffe } else { 0..=16383 };
        let unit =
            parts.next().map_or(Some(*units.start()), |unit| unit.parse().ok().filter(|unit| units.contains(unit)));
        if name.len() > MAX_NAME_BYTES {
            return Err("has a name of more than 223 bytes; check it");
        }
        Ok(Self {
            scheme,
            host: host.trim_matches(['[', ']']).into(),
            port: port.unwrap_or(scheme.default_port()),
            name: name.into(),
            unit: unit.ok_or("does not end in a LUN (from 0) or an NSID (from 1); write a number, or leave it out")?,
            tls_key: None,
        })
    }

    /// The same, with the key in this file.
    pub fn with_tls_key(&self, file: Option<&Path>) -> Result<Self> {
        let file = match (file, self.scheme == Scheme::NvmeTls) {
            (None, false) => return Ok(self.clone()),
            (None, true) => return Err("nvme+tls:// needs the host's key; give --tls-key-file".into()),
            (Some(_), false) => return Err("--tls-key-file is for nvme+tls://; change the URL's scheme".into()),
            (Some(file), true) => file,
        };
        let name = printable_path(file);
        let text = read_secret(file).map_err(|error| format!("cannot read {name}: {error}; check --tls-key-file"))?;
        let key = TlsKey::parse(&text)
            .ok_or_else(|| format!("{name} holds no whole key; copy all that `nvme gen-tls-key` prints into it"))?;
        Ok(Self { tls_key: Some(key), ..self.clone() })
    }

    pub fn protocol(&self) -> &'static str {
        self.scheme.name()
    }

    pub fn connect(&self) -> Result<TcpStream> {
        let connect = || -> std::io::Result<TcpStream> {
            let mut outcome = Err(std::io::ErrorKind::NotFound.into());
            for address in (self.host.as_str(), self.port).to_socket_addrs()? {
                outcome = outcome.or_else(|_: std::io::Error| TcpStream::connect_timeout(&address, PATIENCE));
            }
            let stream = outcome?;
            stream.set_nodelay(true)?;
            stream.set_read_timeout(Some(PATIENCE))?;
            stream.set_write_timeout(Some(PATIENCE))?;
            Ok(stream)
        };
        let host = printable(&self.host);
        let port = self.port;
        Ok(connect().map_err(|error| {
            format!("cannot connect to {host} port {port}: {error}; check that a target listens there")
        })?)
    }

    fn host_name(&self, chosen: Option<&str>) -> Result<String> {
        let usual = format!("{}.2026-12.local.tiderace:bench", if self.scheme.is_nvme() { "nqn" } else { "iqn" });
        let name = chosen.map_or(usual, String::from);
        if name.len() > MAX_NAME_BYTES {
            return Err("--host-name is over 223 bytes long; shorten it".into());
        }
        Ok(name)
    }

    /// The same, with a name.
    pub fn discovered(&self, host: Option<&str>) -> Result<Self> {
        if !self.name.is_empty() {
            return Ok(self.clone());
        }
        let discover = if self.scheme.is_nvme() { nvme::discover } else { iscsi::discover };
        let mut names = discover(self, &self.host_name(host)?)?;
        names.sort_unstable();
        names.dedup();
        match &names[..] {
            [name] => Ok(Self { name: name.clone(), ..self.clone() }),
            [] => Err("the target shows this host nothing; allow it there, or give another --host-name".into()),
            _ => Err(format!("there are several targets; add one to the URL: {}", printable(&names.join(", "))).into()),
        }
    }

    /// `number` tells this run's connections apart.
    pub fn attach(&self, host: Option<&str>, number: u16, load: &Load) -> Result<Attached> {
        let attach = if self.scheme.is_nvme() { nvme::attach } else { iscsi::attach };
        attach(self, &self.host_name(host)?, number, load)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn all_but_the_host_may_be_left_out() {
        let parts = |text| Url::parse(text).map(|url| format!("{} {} {} {}", url.host, url.port, url.name, url.unit));
        assert_eq!(parts("iscsi://box/").unwrap(), "box 3260  0");
        assert_eq!(parts("NVMe+TCP://[::1]/nqn.A").unwrap(), "::1 4420 nqn.A 1");
        assert_eq!(parts("iscsi://192.0.2.1:7/iqn.a/3").unwrap(), "192.0.2.1 7 iqn.a 3");
        for bad in ["box", "iser://box", "nvme+tcp://box/nqn.a/0", "iscsi://box/iqn.a/x", "iscsi://box:x"] {
            assert!(parts(bad).is_err(), "{bad}");
        }
    }
}
