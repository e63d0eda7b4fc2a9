//! The limits on I/O of volumes and targets, which all data cores share.

use std::collections::BTreeMap;
use std::sync::Arc;

use tiderace_bdev::{Limiter, Limits, Rates};
use tiderace_rdma::Verbs;

use super::catalog::Catalog;
use super::cores::Cores;
use crate::data::ToCore;

type RatesBySlot = BTreeMap<u16, Rates>;

#[derive(Default)]
pub(super) struct IoLimits {
    limits: Arc<Limits>,
    volume_rates: RatesBySlot,
    target_rates: RatesBySlot,
}

/// By slot. One whose rates stay the same is kept, with what has been charged to it.
fn limiters(rates: &RatesBySlot, old_rates: &RatesBySlot, old: &[Option<Arc<Limiter>>]) -> Vec<Option<Arc<Limiter>>> {
    let mut limiters = Vec::new();
    for (&slot, rates) in rates {
        limiters.resize(usize::from(slot), None);
        let is_unchanged = old_rates.get(&slot) == Some(rates);
        limiters.push(if is_unchanged { old[usize::from(slot)].clone() } else { Limiter::new(*rates) });
    }
    limiters
}

impl IoLimits {
    /// Sends the cores the limits of the config in force. Gives the old ones, which no core must be left to free.
    pub fn update<V: Verbs>(&mut self, catalog: &Catalog, cores: &mut Cores<V>) -> Arc<Limits> {
        let volumes = catalog.volume_slots().iter().zip(&catalog.config().volumes);
        let volume_rates = volumes.map(|(&slot, volume)| (slot, volume.rates)).collect();
        let target_rates = catalog.targets().map(|(slot, target)| (slot, target.rates)).collect();
        let limits = Arc::new(Limits {
            volumes: limiters(&volume_rates, &self.volume_rates, &self.limits.volumes),
            targets: limiters(&target_rates, &self.target_rates, &self.limits.targets),
        });
        let is_any_set = limits.volumes.iter().chain(&limits.targets).any(Option::is_some);
        cores.send_to_all(|| ToCore::Limits(is_any_set.then(|| limits.clone())));
        std::mem::replace(self, Self { limits, volume_rates, target_rates }).limits
    }
}
