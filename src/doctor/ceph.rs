//! Whether a config's pools in Ceph can be reached, with this user's rights.

use std::time::Duration;

use tiderace_config::{CephPool, Config};
use tiderace_engine::check_ceph_pool;
use tiderace_engine::fan_out::fan_out;

use super::Finding;

const CHECK: &str = "ceph";
const ANSWERED_WITHIN: Duration = Duration::from_secs(10);

pub(super) fn examine(config: &Config) -> Vec<Finding> {
    let answers = fan_out("ceph", config.ceph_pools.clone(), ANSWERED_WITHIN, |pool| check_ceph_pool(&pool.access));
    let finding = |(CephPool { name, access, .. }, answer): (&CephPool, Option<Result<(), String>>)| match answer
        .unwrap_or_else(|| Err("its OSDs do not answer; check `ceph status`, and the network to them".into()))
    {
        Ok(()) => Finding::ok(CHECK, format!("pool {name}: {} answers", access.spec())),
        Err(error) => Finding::of_error(CHECK, &format!("pool {name}: {error}")),
    };
    config.ceph_pools.iter().zip(answers).map(finding).collect()
}
