//! The group's config. RADOS has the one that counts, and each gateway's file is a copy.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use tiderace_ceph::Watch;
use tiderace_config::{Config, Group};
use tiderace_group::{Error, Rados, SharedConfig, Table, finish, load, store};

use super::{Shared, listening};
use crate::ceph::{Ceph, Client, Message};
use crate::control::Owners;
use crate::fan_out::fan_out;
use crate::lock;
use crate::runtime::error::{CallError, CallErrorKind};
use crate::runtime::manage::{Change, Options, bare_text, generation_after};
use crate::runtime::setup::Setup;
use crate::state::State;

const ANSWERED_WITHIN: Duration = Duration::from_secs(5);

fn with_numbers(mut shared: SharedConfig, group: &Group) -> SharedConfig {
    shared.number_gateways(&Vec::from_iter(group.gateways.iter().map(|gateway| gateway.name.clone())));
    shared
}

/// The first gateway to start gives the group its own config.
fn load_or_found(
    client: &Client,
    group: &Group,
    text: &str,
    port_ids: &BTreeMap<String, u16>,
    after: u64,
) -> Result<SharedConfig, Error> {
    let object = SharedConfig::object(&group.name);
    loop {
        if let Some(stored) = finish(load(client, &object))? {
            return Ok(stored.value);
        }
        let (generation, text) = (generation_after(after), text.to_owned());
        let first = SharedConfig { generation, text, port_ids: port_ids.clone(), gateway_numbers: BTreeMap::new() };
        finish(store(client, &object, with_numbers(first, group), None))?;
    }
}

/// Runs a call that may hang. `None` if it has not ended in time.
fn bounded<T: Send + 'static>(call: impl FnOnce() -> T + Send + 'static) -> Option<T> {
    fan_out("group-config", vec![call], ANSWERED_WITHIN, |call| call()).pop().flatten()
}

/// For a start or an upgrade. `None` if the cluster cannot tell just now, or there is no group.
pub(crate) fn fetch(ceph: &Ceph, setup: &Setup, state: &mut State) -> Result<Option<SharedConfig>, crate::Error> {
    let Some(group) = setup.config.group.clone() else { return Ok(None) };
    ceph.connect_new(&setup.config);
    let Ok(client) = ceph.client(&setup.config, &group.pool) else { return Ok(None) };
    state.port_ids(&setup.config)?;
    let (text, port_ids) = (bare_text(setup.text.clone()), state.all_port_ids().clone());
    let shared = match bounded(move || load_or_found(&client, &group, &text, &port_ids, 0)) {
        Some(Err(error @ Error::Damaged { .. })) => return Err(error.into()),
        outcome => outcome.and_then(Result::ok),
    };
    if let Some(shared) = &shared {
        ceph.take_groups_config(shared);
    }
    Ok(shared)
}

/// For an upgrade, so that hosts are not sent away before this process has joined. Empty if it cannot tell.
pub(crate) fn owners_of_earlier_self(ceph: &Ceph, config: &Config) -> Owners {
    let read = |group: &Group| {
        let (client, object) = (ceph.client(config, &group.pool).ok()?, Table::object(&group.name));
        let table = bounded(move || finish(load::<Table>(&*client, &object)))?.ok()??.value;
        let is_ours = table.members.get(&group.this_gateway()?.name)?.seat == ceph.seat();
        is_ours.then(|| table.owners.into_iter().filter_map(|(volume, owner)| Some((volume, owner?))).collect())
    };
    config.group.as_ref().and_then(read).unwrap_or_default()
}

/// Puts the group's config in place of the one that a gateway is started with.
pub(crate) fn join(
    ceph: &Ceph,
    setup: &mut Setup,
    state: &mut State,
    warnings: &mut Vec<String>,
) -> Result<(), crate::Error> {
    setup.generation = Some(0);
    let Some(shared) = fetch(ceph, setup, state)? else {
        warnings.push(
            "the group's config cannot be read, so no volume is served until it can; see `tiderace gateway list`"
                .into(),
        );
        return Ok(());
    };
    state.adopt_port_ids(&shared.port_ids);
    ceph.set_up_to_date(true);
    warnings.extend(setup.adopt(shared.text, shared.generation)?);
    Ok(())
}

/// A change that is about to be the group's.
pub(crate) struct Proposal {
    pub config: Arc<Config>,
    pub text: String,
    pub port_ids: BTreeMap<String, u16>,
    /// The one that it was made of, and its own.
    pub old_generation: u64,
    pub generation: u64,
}

/// After success every gateway takes it, whatever becomes of this one.
pub(crate) fn publish(ceph: &Ceph, proposal: Proposal) -> Result<(), CallError> {
    let Proposal { config, text, port_ids, old_generation, generation } = proposal;
    let Some(group) = config.group.clone() else { return Ok(()) };
    let client = ceph.client(&config, &group.pool)?;
    let swap = move || {
        let object = SharedConfig::object(&group.name);
        loop {
            let old = finish(load::<SharedConfig>(&*client, &object))?;
            let Some(old) = old.filter(|old| old.value.generation == old_generation) else { return Ok(None) };
            let next = SharedConfig { generation, text: text.clone(), port_ids: port_ids.clone(), ..old.value };
            if let Some(stored) = finish(store(&*client, &object, with_numbers(next, &group), Some(old.version)))? {
                return Ok::<_, Error>(Some(stored.value));
            }
        }
    };
    let unsure = |why: String| {
        let message = format!("the change may or may not have reached the group ({why}); see `tiderace config show`");
        CallError::new(CallErrorKind::Unfinished, message)
    };
    let shared =
        bounded(swap).ok_or_else(|| unsure("Ceph does not answer".into()))?.map_err(|it| unsure(it.to_string()))?;
    let shared = shared.ok_or_else(|| {
        let message = "the group has a config that this gateway does not have in force yet; see `tiderace gateway list`, and try again";
        CallError::new(CallErrorKind::Stale, message)
    })?;
    ceph.take_groups_config(&shared);
    ceph.tell_group(&config, &Message::ConfigChanged);
    Ok(())
}

#[derive(Default)]
pub(super) struct Following {
    watch: Option<(Arc<Client>, Arc<Watch>)>,
    /// Of the config's object, when that was last found to be in force.
    version: Option<u64>,
}

impl Following {
    pub fn turn(&mut self, shared: &Arc<Shared>) {
        let config = shared.config();
        let Some((group, client)) = config.group.as_ref().zip(shared.client(&config)) else { return };
        let object = SharedConfig::object(&group.name);
        self.watch.take_if(|(its_client, watch)| !Arc::ptr_eq(its_client, &client) || !watch.is_intact());
        if self.watch.is_none() {
            self.watch = listening::watch(shared, &client, &object).map(|watch| (client.clone(), watch));
            shared.must_reread_all.fetch_or(self.watch.is_some(), Ordering::SeqCst);
        }
        let Ok(version) = finish(client.version(&object)) else { return };
        if version.is_some() && version == self.version {
            return;
        }
        let fault = follow(shared, &client, group).err();
        self.version = version.filter(|_| fault.is_none());
        if std::mem::replace(&mut *lock(&shared.config_fault), fault.clone()) != fault
            && let Some(fault) = fault
        {
            shared.handle.note_event("config_error", true, fault);
        }
        shared.view().beat.ring();
    }
}

/// An error says why the group's config is not in force.
fn follow(shared: &Shared, client: &Client, group: &Group) -> Result<(), String> {
    let current = shared.manager.current();
    let port_ids = shared.disks.state().all_port_ids().clone();
    let latest = load_or_found(client, group, &current.text, &port_ids, current.generation)
        .map_err(|error| error.to_string())?;
    shared.ceph().take_groups_config(&latest);
    if let Some(&number) = group.this_gateway().and_then(|this| latest.gateway_numbers.get(&this.name)) {
        shared.handle.tell(move |control, _| control.set_gateway_number(number));
    }
    let generation = latest.generation;
    if generation > current.generation {
        shared.ceph().set_up_to_date(false);
        let outcome = shared.manager.change(Change::Follow(latest), Options { force: true, ..Options::default() });
        outcome.map_err(|error| format!("generation {generation} of the config cannot be put in force: {error}"))?;
    }
    shared.ceph().set_up_to_date(true);
    Ok(())
}
