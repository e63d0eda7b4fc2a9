//! The subcommands for pools, snapshots, LUNs and jobs, and the call that each stands for.

use std::path::PathBuf;

use clap::{Args, Subcommand};
use serde_json::{Value, json};

use super::objects::{Call, ChangeArgs, Named, absolute};
use crate::serve::Error;

#[derive(Debug, Args)]
pub struct JobArgs {
    /// Print the job's id, and do not wait for its end
    #[arg(long)]
    no_wait: bool,
    /// The most to copy in a second, such as 100MiB/s [default: the pool's copy_rate]
    #[arg(long)]
    rate: Option<String>,
}

impl JobArgs {
    pub(super) fn with(&self, mut params: Value) -> Value {
        params["no_wait"] = self.no_wait.into();
        params["rate"] = self.rate.clone().into();
        params
    }

    pub(super) fn is_given(&self) -> bool {
        self.no_wait || self.rate.is_some()
    }
}

#[derive(Debug, Subcommand)]
pub enum PoolCommand {
    /// List them, with what is allocated, promised and free
    List,
    /// Add a folder or a pool of Ceph for volumes and snapshots. On XFS, btrfs and Ceph, snapshots and clones share their blocks
    Add {
        #[command(flatten)]
        it: Named,
        /// The folder. It is created if its parent exists
        #[arg(long, required_unless_present = "rbd", conflicts_with_all = ["rbd", "conf", "user", "keyring"])]
        dir: Option<PathBuf>,
        /// The pool of Ceph
        #[arg(long, value_name = "POOL[/NAMESPACE]")]
        rbd: Option<String>,
        /// Its cluster's ceph.conf [default: as for Ceph's own tools]
        #[arg(long, value_name = "FILE")]
        conf: Option<PathBuf>,
        /// The user of Ceph [default: admin]
        #[arg(long, value_name = "ID")]
        user: Option<String>,
        /// The file with that user's key [default: as ceph.conf says]
        #[arg(long, value_name = "FILE")]
        keyring: Option<PathBuf>,
        /// Warn when so much of its file system is used [default: 80]
        #[arg(long, value_name = "PERCENT")]
        warn_percent: Option<u8>,
        /// The most that a job copies into it in a second, such as 100MiB/s
        #[arg(long, value_name = "RATE")]
        copy_rate: Option<String>,
    },
    /// Remove a pool that no volume of the config is in. No file is deleted
    Remove(Named),
}

impl PoolCommand {
    pub(super) fn call(&self) -> Result<Call, Error> {
        Ok(match self {
            Self::List => ("list", json!({})),
            Self::Remove(it) => it.call("remove", json!({})),
            Self::Add { it, dir, rbd, conf, user, keyring, warn_percent, copy_rate } => {
                let settings = json!({
                    "dir": absolute(dir)?, "rbd": rbd, "conf": absolute(conf)?, "user": user, "keyring": absolute(keyring)?,
                    "warn_percent": warn_percent, "copy_rate": copy_rate,
                });
                it.call("add", json!({ "settings": settings }))
            }
        })
    }
}

#[derive(Debug, Subcommand)]
pub enum SnapshotCommand {
    /// List them, oldest first
    List {
        /// Only those of this volume
        volume: Option<String>,
    },
    /// Take snapshots of volumes in pools, all of one instant
    Add {
        #[arg(required = true, value_name = "VOLUME@NAME")]
        names: Vec<String>,
        #[command(flatten)]
        job: JobArgs,
    },
    /// Delete snapshots. Their volumes and clones keep their data
    Remove {
        #[arg(required = true, value_name = "VOLUME@NAME")]
        names: Vec<String>,
    },
    /// Discard a volume's data, and give it that of its snapshot. Hosts then find it as a new disk
    Restore {
        #[arg(value_name = "VOLUME@NAME")]
        name: String,
        /// Go ahead, though a host is attached to the volume
        #[arg(long)]
        force: bool,
        #[command(flatten)]
        job: JobArgs,
    },
    /// List the ranges of bytes in which two snapshots differ
    Diff {
        /// The snapshot that a backup holds
        from: String,
        /// The snapshot that it is to hold
        to: String,
        #[command(flatten)]
        job: JobArgs,
    },
}

impl SnapshotCommand {
    pub(super) fn call(&self) -> Call {
        match self {
            Self::List { volume } => ("list", json!({ "volume": volume })),
            Self::Add { names, job } => ("add", job.with(json!({ "names": names }))),
            Self::Remove { names } => ("remove", json!({ "names": names })),
            Self::Restore { name, force, job } => ("restore", job.with(json!({ "name": name, "force": force }))),
            Self::Diff { from, to, job } => ("diff", job.with(json!({ "from": from, "to": to }))),
        }
    }
}

#[derive(Debug, Subcommand)]
pub enum LunCommand {
    /// Make a volume, or a snapshot such as db@monday, a LUN of a target
    Add {
        target: String,
        volume: String,
        /// Its number [default: the lowest that no disk has had in that target]
        #[arg(long)]
        lun: Option<u16>,
        #[command(flatten)]
        change: ChangeArgs,
    },
    /// Take a volume or snapshot out of a target. It stays as it is
    Remove {
        target: String,
        #[arg(required_unless_present = "lun")]
        volume: Option<String>,
        /// Only the LUN with this number
        #[arg(long)]
        lun: Option<u16>,
        #[command(flatten)]
        change: ChangeArgs,
    },
}

impl LunCommand {
    pub(super) fn call(&self) -> Call {
        match self {
            Self::Add { target, volume, lun, change } => {
                ("add", change.with(json!({ "target": target, "volume": volume, "lun": lun })))
            }
            Self::Remove { target, volume, lun, change } => {
                ("remove", change.with(json!({ "target": target, "volume": volume, "lun": lun })))
            }
        }
    }
}

#[derive(Debug, Subcommand)]
pub enum JobCommand {
    /// List those that run, and the last that have ended
    List,
    /// Wait for one to end, and print its result
    Wait {
        /// From `job list`
        id: u64,
    },
    /// Stop one, and undo its work
    Cancel {
        /// From `job list`
        id: u64,
    },
}

impl JobCommand {
    pub(super) fn call(&self) -> Call {
        match self {
            Self::List => ("list", json!({})),
            Self::Wait { id } => ("wait", json!({ "id": id })),
            Self::Cancel { id } => ("cancel", json!({ "id": id })),
        }
    }
}
