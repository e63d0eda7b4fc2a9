//! The side of an upgrade that takes over. Until it has said that it serves, it changes nothing that the old process has.

use std::io;
use std::mem::ManuallyDrop;
use std::os::fd::{AsFd, AsRawFd};
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tiderace_bdev::Volume;
use tiderace_config::Config;
use tiderace_handover::{Answer, Checkpoint, Link, Offer, Received};
use tiderace_reactor::{Clock, Doorbell, MonotonicClock};
use tiderace_tcp::{KernelListener, KernelNetwork};
use uuid::Uuid;

use crate::control::{ListenerSettings, Listeners, SaveHistory, VolumeSetup};
use crate::fan_out::fan_out;
use crate::jobs::{Inherited, Jobs};
use crate::numbers::HistoryFile;
use crate::runtime::disks::{KernelDisks, Known};
use crate::runtime::engine::Assembly;
use crate::runtime::event_loop::EventLoop;
use crate::runtime::volumes::{NO_ANSWER, OPEN_WITHIN, create_at_start};
use crate::runtime::{group, handle, limits};
use crate::state::State;
use crate::{Engine, Error, Handle, Setup};

/// The old process gives up far sooner, and then ends this one.
const OLD_PROCESS_ANSWERS_WITHIN: Duration = Duration::from_secs(30);
/// For connections that come while this process prepares.
const SPARE_DESCRIPTORS: usize = 256;
const LISTENING_WITHIN: Duration = Duration::from_secs(1);
const POLL: Duration = Duration::from_millis(1);

/// An engine with its volumes and its cores, which serves nobody yet.
pub struct Successor {
    /// Dropping it would unlock the state folder and the pools, for both processes.
    engine: ManuallyDrop<Engine>,
    jobs: Inherited,
    save_history: SaveHistory,
    from_version: String,
}

/// What is left to do once the engine runs. Each step waits for its control core.
pub struct Arrival {
    handle: Handle,
    jobs: Jobs,
    inherited: Option<Inherited>,
}

fn inherit_listeners(
    config: &Config,
    offer: &Offer,
    received: &mut Received,
) -> Result<Listeners<KernelNetwork>, Error> {
    let mut sockets = Vec::new();
    for listener in &offer.listeners {
        sockets.push((listener, KernelListener::of(received.take(listener.socket)?)?));
    }
    let take = |settings: &ListenerSettings| {
        let wanted = (&settings.port_name, &settings.url.to_string(), settings.only_discovery);
        let position = sockets.iter().position(|(it, _)| (&it.port, &it.url, it.only_discovery) == wanted)?;
        Some(sockets.remove(position).1)
    };
    Ok(Listeners::inherit(KernelNetwork::default(), config, take)?)
}

fn inherit_volumes(
    config: &Config,
    offer: &Offer,
    received: &mut Received,
) -> Result<(Vec<VolumeSetup>, Vec<Known>), Error> {
    if !offer.volumes.iter().map(|it| &it.name).eq(config.volumes.iter().map(|it| &it.name)) {
        return Err("it finds other volumes in the config than are being served".into());
    }
    let mut volumes = Vec::new();
    for offered in &offer.volumes {
        let volume = Volume::take_over(offered, received, config.runtime.cores.len(), limits::worst_pages(config));
        volumes.push(Arc::new(volume.map_err(|why| format!("volume {}: {why}", offered.name))?));
    }
    let tripwires = fan_out("open", volumes.clone(), OPEN_WITHIN, |volume| volume.set_tripwire());
    let mut known = Vec::new();
    for (index, tripwire) in tripwires.into_iter().enumerate() {
        let (settings, info) = (&config.volumes[index], volumes[index].info);
        let tripwire = tripwire.ok_or_else(|| format!("volume {}: {NO_ANSWER}", settings.name))?;
        let uuid = Uuid::from_bytes(info.identity.0);
        known.push(Known::inherited(settings, uuid, &offer.volumes[index].place, info.online, tripwire, config));
    }
    Ok((volumes.into_iter().map(VolumeSetup::new).collect(), known))
}

/// The kernel takes tens of milliseconds to grow a process's table of descriptors, which must not happen in the pause.
fn make_room_for_descriptors(any: impl AsFd, count: usize) -> io::Result<()> {
    let lowest_free = any.as_fd().try_clone_to_owned()?.as_raw_fd();
    let highest = lowest_free.saturating_add(i32::try_from(count).unwrap_or(i32::MAX));
    Ok(rustix::io::fcntl_dupfd_cloexec(any, highest).map(drop)?)
}

impl Successor {
    /// `setup` must have the offer's config. Also gives a line for each thing that the operator should know.
    pub fn prepare(
        setup: Setup,
        state_dir: &Path,
        offer: &mut Offer,
        received: &mut Received,
    ) -> Result<(Self, Vec<String>), Error> {
        let config = setup.config.clone();
        limits::check_memory_to_take_over(&config)?;
        let listeners = inherit_listeners(&config, offer, received)?;
        let mut state = State::inherit(state_dir, received.take(offer.state_lock)?.into())?;
        let history_file = HistoryFile::new(state_dir)?;
        let port_ids = state.port_ids(&config)?;
        let clock = MonotonicClock::started_at(offer.clock_start_ns);
        let bell = Doorbell::new()?;
        let (handle, calls) = handle::connect(bell.clone());
        handle.moratorium.begin(Duration::ZERO);
        handle.pools.ceph.take_seat(state_dir)?;
        handle.pools.inherit(&config, &offer.pools, received, |dir| create_at_start(&state.pooled(), dir))?;
        if !config.ceph_pools.is_empty() {
            tiderace_ceph::load()?;
        }
        group::fetch(&handle.pools.ceph, &setup, &mut state)?;
        let owners = group::owners_of_earlier_self(&handle.pools.ceph, &config);
        let jobs = Inherited::open(std::mem::take(&mut offer.jobs), &config, &handle.pools)?;
        let (volumes, known) = inherit_volumes(&config, offer, received)?;
        let disks = KernelDisks::new(&config, state, handle.pools.clone(), known);
        let event_loop = EventLoop::new(clock, calls);
        let assembly =
            Assembly { setup, port_ids, volumes, disks, listeners, clock, bell: bell.clone(), event_loop, handle };
        let mut engine = ManuallyDrop::new(assembly.start(Vec::new())?);
        // If there is no room, the connections say so when they come.
        _ = make_room_for_descriptors(&*bell, offer.connections.saturating_add(SPARE_DESCRIPTORS));
        let notes = engine.take_warnings();
        let control = engine.control();
        control.stand_by(&offer.rdma_devices, clock.now());
        control.set_owners(owners, clock.now());
        let deadline = Instant::now() + OPEN_WITHIN;
        while !control.is_prepared() && Instant::now() < deadline {
            control.turn(clock.now());
            std::thread::sleep(POLL);
        }
        let save_history: SaveHistory = Arc::new(move |history| history_file.save(history));
        Ok((Self { engine, jobs, save_history, from_version: offer.version.clone() }, notes))
    }

    /// Its calls are answered once it runs.
    pub fn engine(&self) -> &Engine {
        &self.engine
    }

    /// Asks the old process to pause, and takes its connections. Call [`Engine::serve`] at once after success.
    ///
    /// After an error the old process serves on, and this one must end.
    pub fn take_over(mut self, link: &Link, notes: Vec<String>) -> Result<(Engine, Arrival), Error> {
        let deadline = Instant::now() + OLD_PROCESS_ANSWERS_WITHIN;
        link.send(&Answer::Prepared { notes }, deadline)?;
        let (checkpoint, mut received) = link.receive::<Checkpoint>(deadline)?;
        let predecessor = self.engine.predecessor();
        let (clock, handle) = (predecessor.clock, predecessor.handle);
        let control = self.engine.control();
        let socket = |descriptor| received.take(descriptor).map(Into::into);
        control.adopt(&checkpoint, socket, &predecessor.late_writes, self.save_history, clock.now())?;
        self.jobs.adopt(&checkpoint.copies, |volume, gate| control.resume_gate(volume, gate))?;
        link.send(&Answer::Serving, deadline)?;
        control.take_over(&checkpoint, &self.from_version, clock.now());
        handle.moratorium.end();
        let arrival = Arrival { handle, jobs: predecessor.jobs, inherited: Some(self.jobs) };
        Ok((ManuallyDrop::into_inner(self.engine), arrival))
    }
}

impl Arrival {
    /// Call before any other job can start.
    pub fn resume_jobs(&mut self) {
        if let Some(inherited) = self.inherited.take() {
            self.jobs.resume(inherited);
        }
    }

    /// Call once the old process has released the RDMA ports, or has ended. Returns when each has been tried.
    pub fn listen_on_rdma(&self) {
        self.handle.tell(|control, _| control.listen_on_rdma());
        let deadline = Instant::now() + LISTENING_WITHIN;
        while self.handle.visit(|control, _| control.has_started()) == Ok(false) && Instant::now() < deadline {
            std::thread::sleep(POLL);
        }
    }
}
