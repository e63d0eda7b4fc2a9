//! The subcommands for volumes, targets, ports, hosts and connections, and the call that each stands for.

use std::path::PathBuf;

use clap::{Args, Subcommand};
use serde_json::{Map, Value, json};

use super::pools::JobArgs;
use super::secrets::SecretArgs;
use crate::serve::Error;

/// The second half of a method's name, and its parameters.
pub(super) type Call = (&'static str, Value);

#[derive(Debug, Args)]
pub struct ChangeArgs {
    /// Print what would change, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// Go ahead even if that discards a RAM volume's data, removes a LUN in use, or alters a disk's identity
    #[arg(long)]
    force: bool,
    /// Refuse unless this generation, from `config show`, is still in force
    #[arg(long, value_name = "NUMBER")]
    generation: Option<u64>,
}

impl ChangeArgs {
    pub(super) fn with(&self, mut params: Value) -> Value {
        params["dry_run"] = self.dry_run.into();
        params["force"] = self.force.into();
        params["generation"] = self.generation.into();
        params
    }
}

#[derive(Debug, Args)]
pub struct Named {
    /// Its name in the config
    name: String,
    #[command(flatten)]
    change: ChangeArgs,
}

impl Named {
    pub(super) fn call(&self, verb: &'static str, mut params: Value) -> Call {
        params["name"] = self.name.as_str().into();
        (verb, self.change.with(params))
    }
}

#[derive(Debug, Subcommand)]
pub enum ListOrDrain {
    /// List them
    List,
    /// Let no new login in. A port's paths also turn non-optimized; a volume's turn standby, which stops its I/O
    Drain {
        #[command(flatten)]
        it: Named,
        /// End the drain
        #[arg(long)]
        undo: bool,
    },
}

#[derive(Debug, Subcommand)]
pub enum Common {
    #[command(flatten)]
    ListOrDrain(ListOrDrain),
    /// Remove one, with every mention of it
    Remove(Named),
}

impl ListOrDrain {
    fn call(&self) -> Call {
        match self {
            Self::List => ("list", json!({})),
            Self::Drain { it, undo } => it.call("drain", json!({ "undo": undo })),
        }
    }
}

impl Common {
    fn call(&self) -> Call {
        match self {
            Self::ListOrDrain(command) => command.call(),
            Self::Remove(it) => it.call("remove", json!({})),
        }
    }
}

#[derive(Debug, Subcommand)]
pub enum VolumeCommand {
    #[command(flatten)]
    ListOrDrain(ListOrDrain),
    /// Add a volume in a pool, a clone, a file, a block device, a RAM disk or a null disk
    Add(Box<AddVolume>),
    /// Remove one, with every mention of it. Without --delete, its data stays
    Remove {
        #[command(flatten)]
        it: Named,
        /// Also delete its data from its pool
        #[arg(long)]
        delete: bool,
    },
    /// Move a volume into a pool while it is served, from another pool, a file or a device
    Move {
        /// Its name in the config
        name: String,
        /// Where it is to go
        #[arg(long)]
        pool: String,
        #[command(flatten)]
        job: JobArgs,
    },
    /// Grow a volume, and tell its hosts. Grow a block device itself first
    Resize {
        #[command(flatten)]
        it: Named,
        /// The new size, such as 200GiB
        size: String,
    },
    /// Close a stale volume's open file and serve the one at its path, or accept a device that was attached afresh
    Reopen {
        /// Its name in the config
        name: String,
        /// Go ahead, though the open file may be the only copy of the data
        #[arg(long)]
        force: bool,
    },
}

impl VolumeCommand {
    pub(super) fn call(&self) -> Result<Call, Error> {
        Ok(match self {
            Self::ListOrDrain(command) => command.call(),
            Self::Remove { it, delete } => it.call("remove", json!({ "delete": delete })),
            Self::Move { name, pool, job } => ("move", job.with(json!({ "name": name, "pool": pool }))),
            Self::Resize { it, size } => it.call("resize", json!({ "size": size })),
            Self::Reopen { name, force } => ("reopen", json!({ "name": name, "force": force })),
            Self::Add(add) => add.call()?,
        })
    }
}

#[derive(Debug, Args)]
#[command(group = clap::ArgGroup::new("backing").required(true).multiple(true))]
#[command(group = clap::ArgGroup::new("outside_pools").conflicts_with_all(["pool", "from", "reserve"]))]
pub struct AddVolume {
    #[command(flatten)]
    it: Named,
    /// The pool that it is in, or is to be created in
    #[arg(long, group = "backing")]
    pool: Option<String>,
    /// Serve this image, which the pool in Ceph has already
    #[arg(long, requires = "pool", conflicts_with = "from", value_name = "NAME")]
    image: Option<String>,
    /// Clone this snapshot, in its own pool unless --pool is given
    #[arg(long, group = "backing", value_name = "VOLUME@NAME")]
    from: Option<String>,
    /// A file or block device
    #[arg(long, groups = ["backing", "outside_pools"])]
    file: Option<PathBuf>,
    /// A RAM disk of this size
    #[arg(long, groups = ["backing", "outside_pools"], value_name = "SIZE")]
    ram: Option<String>,
    /// A disk of this size that stores nothing
    #[arg(long, groups = ["backing", "outside_pools"], value_name = "SIZE")]
    null: Option<String>,
    /// Create it with this size, or grow it
    #[arg(long)]
    size: Option<String>,
    /// Take all its space in the pool now, so that no write can lack any
    #[arg(long)]
    reserve: bool,
    /// Serve the file byte for byte, even if it looks like a qcow2, VMDK or other image
    #[arg(long, value_name = "raw")]
    format: Option<String>,
    /// 512 or 4096 [default: as it was served before, else a device's own, else 512]
    #[arg(long, value_name = "BYTES")]
    block_size: Option<String>,
    /// Refuse writes
    #[arg(long)]
    read_only: bool,
    /// Also make it a LUN of this target
    #[arg(long)]
    target: Option<String>,
    /// That LUN's number [default: the lowest that no disk has had in that target]
    #[arg(long, requires = "target")]
    lun: Option<u16>,
    #[command(flatten)]
    job: JobArgs,
}

impl AddVolume {
    fn call(&self) -> Result<Call, Error> {
        let file = absolute(&self.file)?;
        let settings = json!({
            "pool": self.pool, "file": file, "ram": self.ram, "null": self.null, "size": self.size,
            "reserve": self.reserve.then_some(true), "format": self.format, "block_size": self.block_size,
            "read_only": self.read_only.then_some(true), "image": self.image,
        });
        let params = json!({ "settings": settings, "target": self.target, "lun": self.lun, "from": self.from });
        if self.pool.is_some() || self.from.is_some() {
            return Ok(self.it.call("add", self.job.with(params)));
        }
        if self.job.is_given() {
            return Err("--no-wait and --rate are for a volume in a pool; leave them out".into());
        }
        Ok(self.it.call("add", params))
    }
}

/// The target has another working directory.
pub(super) fn absolute(path: &Option<PathBuf>) -> Result<Value, Error> {
    Ok(serde_json::to_value(path.as_deref().map(std::path::absolute).transpose()?)?)
}

/// A flag that was not given leaves its key out.
fn given(list: &[String]) -> Option<&[String]> {
    (!list.is_empty()).then_some(list)
}

#[derive(Debug, Subcommand)]
pub enum TargetCommand {
    #[command(flatten)]
    Common(Common),
    /// Add a target
    Add {
        #[command(flatten)]
        it: Named,
        /// One of its LUNs; repeatable. Without a number, it is its place among these flags, from 0
        #[arg(long, value_name = "[NUMBER=]VOLUME")]
        lun: Vec<String>,
        /// Admit a host, an initiator name, a subnet, or "any"; repeatable [default: local]
        #[arg(long, value_name = "WHO")]
        allow: Vec<String>,
        /// Offer it on this port; repeatable [default: all]
        #[arg(long)]
        port: Vec<String>,
    },
}

impl TargetCommand {
    pub(super) fn call(&self) -> Result<Call, Error> {
        let (it, lun, allow, port) = match self {
            Self::Common(common) => return Ok(common.call()),
            Self::Add { it, lun, allow, port } => (it, lun, allow, port),
        };
        let mut luns = Map::new();
        for (place, lun) in lun.iter().enumerate() {
            let (number, volume) = match lun.split_once('=') {
                Some((number, volume)) => (number.to_owned(), volume),
                None => (place.to_string(), lun.as_str()),
            };
            if luns.insert(number, volume.into()).is_some() {
                return Err("two of the LUNs have one number; give each its own".into());
            }
        }
        Ok(it.call("add", json!({ "settings": { "luns": luns, "allow": given(allow), "ports": given(port) } })))
    }
}

#[derive(Debug, Subcommand)]
pub enum PortCommand {
    #[command(flatten)]
    Common(Common),
    /// Add a port. Targets that name no ports are offered on it
    Add {
        #[command(flatten)]
        it: Named,
        /// Listen on SCHEME://HOST[:PORT]; repeatable
        #[arg(long, value_name = "URL", required = true)]
        listen: Vec<String>,
        /// In a group: the gateway that listens there. One that is new is added
        #[arg(long, value_name = "NAME")]
        gateway: Option<String>,
    },
}

impl PortCommand {
    pub(super) fn call(&self) -> Call {
        match self {
            Self::Common(common) => common.call(),
            Self::Add { it, listen, gateway } => {
                it.call("add", json!({ "settings": { "listen": listen }, "gateway": gateway }))
            }
        }
    }
}

#[derive(Debug, Subcommand)]
pub enum GatewayCommand {
    /// List them, with their shares of the volumes
    List,
    /// Have the others take its volumes. It keeps them while no other is ready
    Drain {
        #[command(flatten)]
        it: Named,
        /// End the drain
        #[arg(long)]
        undo: bool,
    },
    /// Remove one that has been stopped, with its ports
    Remove(Named),
}

impl GatewayCommand {
    pub(super) fn call(&self) -> Call {
        match self {
            Self::List => ("list", json!({})),
            Self::Drain { it, undo } => it.call("drain", json!({ "undo": undo })),
            Self::Remove(it) => it.call("remove", json!({})),
        }
    }
}

#[derive(Debug, Subcommand)]
pub enum HostCommand {
    #[command(flatten)]
    Common(Common),
    /// Add a host, which must have one of its names and come from one of its subnets
    Add {
        #[command(flatten)]
        it: Named,
        /// An IQN, NQN or SRP port id of the host; repeatable
        #[arg(long = "name", value_name = "NAME")]
        names: Vec<String>,
        /// An address or subnet that it comes from; repeatable
        #[arg(long, value_name = "SUBNET")]
        from: Vec<String>,
        /// Also admit it to this target
        #[arg(long)]
        target: Option<String>,
        #[command(flatten)]
        secrets: Box<SecretArgs>,
    },
}

impl HostCommand {
    pub(super) fn call(&self) -> Result<Call, Error> {
        let (it, names, from, target, secrets) = match self {
            Self::Common(common) => return Ok(common.call()),
            Self::Add { it, names, from, target, secrets } => (it, names, from, target, secrets),
        };
        let mut settings = json!({ "names": given(names), "from": given(from) });
        secrets.add_to(&mut settings)?;
        Ok(it.call("add", json!({ "settings": settings, "target": target })))
    }
}

#[derive(Debug, Subcommand)]
pub enum ConnectionCommand {
    /// List them
    List,
    /// Show what one has negotiated, and where the time of its slow commands went
    Show {
        /// From `connection list`
        id: u64,
    },
    /// Close one. Its host may log in again
    Drop {
        /// From `connection list`
        id: u64,
    },
}

impl ConnectionCommand {
    pub(super) fn call(&self) -> Call {
        match self {
            Self::List => ("list", json!({})),
            Self::Show { id } => ("show", json!({ "id": id })),
            Self::Drop { id } => ("drop", json!({ "id": id })),
        }
    }
}
