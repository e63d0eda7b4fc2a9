//! `serve`'s shorthand for a document with one volume, as LUN 0 of one target.

use std::path::PathBuf;

use super::error::Place;
use super::node::{Node, Value};

const DEFAULT_NAME: &str = "disk0";
const DEFAULT_RAM: &str = "256MiB";

/// The values are kept as typed, since the document's reader checks them.
#[derive(clap::Args, Clone, Debug, Default)]
#[command(next_help_heading = "The disk")]
pub struct Flags {
    /// A file or block device to serve [default: a 256 MiB RAM disk]
    pub file: Option<PathBuf>,
    /// Serve a RAM disk, whose data is lost at exit. Sizes are binary: 4k is 4096 bytes
    #[arg(long, value_name = "SIZE")]
    pub ram: Option<String>,
    /// Serve a disk that stores nothing, for benchmarks
    #[arg(long, value_name = "SIZE")]
    pub null: Option<String>,
    /// Create FILE as a sparse file of this size, or grow it; it never shrinks
    #[arg(long)]
    pub size: Option<String>,
    /// Serve FILE byte for byte, even if it looks like a qcow2, VMDK or other image
    #[arg(long, value_name = "raw")]
    pub format: Option<String>,
    /// 512 or 4096 [default: as it was served before, else a device's own, else 512]
    #[arg(long, value_name = "BYTES")]
    pub block_size: Option<String>,
    /// Refuse writes
    #[arg(long)]
    pub read_only: bool,
    /// Listen on SCHEME://HOST[:PORT], with iscsi, iser, srp, nvme+tcp, nvme+tls or nvme+rdma; repeatable [default: iSCSI and
    /// NVMe/TCP on 127.0.0.1]
    #[arg(long, value_name = "URL", help_heading = "The target")]
    pub listen: Vec<String>,
    /// Admit an initiator name, an address, a subnet, or "any"; repeatable, and needed beyond loopback
    #[arg(long, value_name = "WHO", help_heading = "The target")]
    pub allow: Vec<String>,
    /// The target is iqn.2026-12.local.NODE:NAME, and the same with nqn. [default: disk0]
    #[arg(long, help_heading = "The target")]
    pub name: Option<String>,
    /// This machine's part of the target's name [default: tiderace]
    #[arg(long, help_heading = "The target")]
    pub node: Option<String>,
}

impl Flags {
    /// The document as TOML, with its path made absolute.
    pub fn text(&self) -> String {
        let file = self.file.as_ref().map(|path| std::path::absolute(path).unwrap_or_else(|_| path.clone()));
        super::edit::render(&to_json(&Self { file, ..self.clone() }.document()))
    }

    pub(super) fn document(&self) -> Node {
        let name = self.name.as_deref().unwrap_or(DEFAULT_NAME);
        let luns = table("luns", [Some(Node::flag("0", "--name", name))]);
        let target = table(name, [Some(luns), list("allow", "--allow", &self.allow)]);
        table(
            "",
            [
                single("node", "--node", self.node.as_deref()),
                list("listen", "--listen", &self.listen),
                Some(table("volumes", [Some(self.volume(name))])),
                Some(table("targets", [Some(target)])),
            ],
        )
    }

    fn volume(&self, name: &str) -> Node {
        let default_ram = (self.file.is_none() && self.null.is_none()).then_some(DEFAULT_RAM);
        table(
            name,
            [
                self.file.clone().map(|path| Node::new("file", Place::Flag("FILE"), Value::Path(path))),
                single("ram", "--ram", self.ram.as_deref().or(default_ram)),
                single("null", "--null", self.null.as_deref()),
                single("size", "--size", self.size.as_deref()),
                single("format", "--format", self.format.as_deref()),
                single("block_size", "--block-size", self.block_size.as_deref()),
                single("read_only", "--read-only", self.read_only.then_some("true")),
            ],
        )
    }
}

fn to_json(node: &Node) -> serde_json::Value {
    match node.value() {
        Value::Text(text) | Value::Number(text) => text.as_str().into(),
        Value::Path(path) => path.to_string_lossy().into(),
        Value::List(items) => items.iter().map(to_json).collect(),
        Value::Table(entries) => entries.iter().map(|entry| (entry.key(), to_json(entry))).collect(),
    }
}

fn single(key: &str, flag: &'static str, text: Option<&str>) -> Option<Node> {
    text.map(|text| Node::flag(key, flag, text))
}

fn list(key: &str, flag: &'static str, texts: &[String]) -> Option<Node> {
    let items = texts.iter().map(|text| Node::flag(key, flag, text)).collect();
    (!texts.is_empty()).then(|| Node::new(key, Place::Flag(flag), Value::List(items)))
}

/// The name is the only thing that can be wrong with one of these tables.
fn table<const N: usize>(key: &str, entries: [Option<Node>; N]) -> Node {
    Node::new(key, Place::Flag("--name"), Value::Table(entries.into_iter().flatten().collect()))
}
