//! Every method. Calls are dispatched by this table, and the OpenRPC document is made from it.

use std::sync::LazyLock;

use tiderace_config::edit::Kind;

use super::method::Method;
use super::params::Unknown;
use super::{changes, jobs, openrpc, operations, pools, queries};

pub(super) static TABLE: LazyLock<Vec<Method>> = LazyLock::new(|| {
    vec![
        Method::query("status", "Tell what the target is doing", queries::status).with(Unknown::IgnoredEvenInAList),
        Method::query("volume.list", "List the volumes", queries::volumes),
        Method::query("target.list", "List the targets", queries::targets),
        Method::query("port.list", "List the ports", queries::ports),
        Method::query("host.list", "List the hosts", queries::hosts),
        Method::query("connection.list", "List the connections", queries::connections),
        Method::query("connection.show", "Show one connection in detail", queries::connection),
        Method::query("config.show", "Show the config in force", queries::config),
        Method::new("connection.drop", "Close a connection", operations::drop_connection),
        Method::new("volume.reopen", "Open a stale, failed or offline volume again", operations::reopen_volume),
        Method::new("log.level", "Show or change how much is logged", operations::log_level),
        Method::new("upgrade", "Hand everything to a new process, and keep the connections", operations::upgrade),
        Method::change("config.apply", "Put a whole config in force", changes::apply),
        Method::change("volume.add", "Add a volume", changes::add_volume),
        Method::change("volume.resize", "Grow a volume", changes::resize_volume),
        Method::change("volume.drain", "Drain a volume, or undo that", changes::drain(Kind::Volume)),
        Method::change("volume.remove", "Remove a volume", changes::remove_volume),
        Method::change("target.add", "Add a target", changes::add(Kind::Target)),
        Method::change("target.drain", "Drain a target, or undo that", changes::drain(Kind::Target)),
        Method::change("target.remove", "Remove a target", changes::remove(Kind::Target)),
        Method::change("port.add", "Add a port", changes::add_port),
        Method::change("port.drain", "Drain a port, or undo that", changes::drain(Kind::Port)),
        Method::change("port.remove", "Remove a port", changes::remove(Kind::Port)),
        Method::change("host.add", "Add a host", changes::add_host),
        Method::change("host.drain", "Drain a host, or undo that", changes::drain(Kind::Host)),
        Method::change("host.remove", "Remove a host", changes::remove(Kind::Host)),
        Method::query("gateway.list", "List the gateways of this target's group", queries::gateways),
        Method::change(
            "gateway.drain",
            "Have the others take a gateway's volumes, or undo that",
            changes::drain(Kind::Gateway),
        ),
        Method::change(
            "gateway.remove",
            "Remove a gateway that has been stopped, with its ports",
            changes::remove(Kind::Gateway),
        ),
        Method::change("lun.add", "Make a volume or snapshot a LUN of a target", changes::add_lun),
        Method::change("lun.remove", "Take a volume or snapshot out of a target", changes::remove_lun),
        Method::query("pool.list", "List the pools, with their space", pools::list),
        Method::change("pool.add", "Add a pool", changes::add(Kind::Pool)),
        Method::change("pool.remove", "Remove a pool, and keep its files", changes::remove(Kind::Pool)),
        Method::job("volume.move", "Move a volume into a pool while it is served", pools::move_volume),
        Method::new("snapshot.list", "List the snapshots, oldest first", pools::list_snapshots),
        Method::job("snapshot.add", "Take snapshots of one instant", pools::add_snapshots),
        Method::new("snapshot.remove", "Delete snapshots", pools::remove_snapshots),
        Method::job("snapshot.restore", "Give a volume the data of its snapshot, as a new disk", pools::restore),
        Method::job("snapshot.diff", "Find the ranges in which two snapshots differ", pools::diff),
        Method::query("job.list", "List the jobs that run, and the last that have ended", jobs::list),
        Method::new("job.wait", "Wait for a job. One that has failed gives its error", jobs::wait),
        Method::new("job.cancel", "Stop a job, and undo its work", jobs::cancel),
        Method::new("rpc.discover", "Give this OpenRPC document", openrpc::discover),
    ]
});
