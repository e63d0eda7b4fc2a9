//! One connection to the cluster, and all that may befall a request on its way.
//!
//! A request outlives the process that has sent it. It may be held on the way there or back, overtake others, and wait
//! for a cut link or a paused cluster. A call that fails has been made, will never be, or has yet to be.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use tiderace_group::{Claim, Error, Expected, Holder, Object, Rados, claim};

use crate::cluster::{ClientId, client_at};
use crate::ledger::{BLOCKS, Data, Tenure};
use crate::world::{World, record_object};

#[derive(Clone)]
pub struct Client {
    pub id: ClientId,
    world: Rc<World>,
    /// Of its machine's link.
    cut_until: Rc<Cell<Duration>>,
    /// The newest that it has. It learns of none unless it asks the monitors.
    epoch: Rc<Cell<u64>>,
    /// The version that the last write through this copy has made.
    written: Cell<u64>,
}

impl Client {
    pub fn connect(world: &Rc<World>, cut_until: &Rc<Cell<Duration>>) -> Self {
        let mut cluster = world.cluster.borrow_mut();
        Self {
            id: cluster.connect(),
            world: world.clone(),
            cut_until: cut_until.clone(),
            epoch: Rc::new(cluster.epoch.into()),
            written: 0.into(),
        }
    }

    /// `None` while another holds the volume.
    pub async fn claim(
        &self,
        volume: usize,
        claimant: &Holder,
        is_gone: impl FnMut(&Holder) -> bool,
    ) -> Result<Option<Tenure>, Error> {
        let own_copy = self.clone();
        match claim(&own_copy, &record_object(volume), claimant, is_gone).await? {
            Claim::Granted(_) => Ok(Some(Tenure { volume, client: self.id, version: own_copy.written.get() })),
            Claim::HeldBy(_) => Ok(None),
            Claim::Gone => panic!("no record is ever deleted"),
        }
    }

    /// Sends a write of `data`, or else a read, at once. As in librbd, it has no timeout.
    pub fn submit(
        &self,
        tenure: Tenure,
        block: usize,
        data: Option<Data>,
    ) -> impl Future<Output = Result<Data, Error>> + use<> {
        let serve = move |world: &Rc<World>| world.ledger.borrow_mut().serve(tenure, block, data);
        self.send(Duration::ZERO, self.at_osd(tenure.volume * BLOCKS + block, serve))
    }

    fn at_osd<T, S: FnOnce(&Rc<World>) -> T>(
        &self,
        hash: usize,
        serve: S,
    ) -> impl FnOnce(&Rc<World>) -> Result<T, Error> + use<T, S> {
        let client = self.id;
        let sent_in = self.epoch.get();
        move |world| {
            let admitted = world.cluster.borrow_mut().admit(hash % world.shape.osds, client, sent_in);
            if admitted.is_err() {
                world.count("requests refused as blocklisted");
            } else if world.cluster.borrow().is_blocklisted(client) {
                world.count("requests served by an old map");
            }
            admitted.map(|()| serve(world))
        }
    }

    fn send<T: 'static, S: FnOnce(&Rc<World>) -> T + 'static>(
        &self,
        delay: Duration,
        serve: S,
    ) -> impl Future<Output = T> + use<T, S> {
        let world = self.world.clone();
        let cut_until = self.cut_until.clone();
        self.world.scheduler.detach(async move {
            let scheduler = &world.scheduler;
            scheduler.sleep(delay + world.travel_time()).await;
            scheduler.sleep_until(&cut_until).await;
            scheduler.sleep_until(&world.paused_until).await;
            let answer = serve(&world);
            scheduler.sleep(world.travel_time()).await;
            scheduler.sleep_until(&cut_until).await;
            answer
        })
    }

    async fn call<T: 'static>(&self, serve: impl FnOnce(&Rc<World>) -> Result<T, Error> + 'static) -> Result<T, Error> {
        let world = &self.world;
        if !world.happens(world.odds.get().failed_call) {
            return self.send(Duration::ZERO, serve).await;
        }
        world.count("failed calls");
        match world.below(3) {
            0 => drop(self.send(Duration::ZERO, serve).await),
            1 => drop(self.send(world.long_time(), serve)),
            _ => {}
        }
        world.scheduler.sleep(world.travel_time()).await;
        Err(Error::Failed("the call has timed out".into()))
    }

    async fn call_on<T: 'static>(
        &self,
        object: &str,
        serve: impl FnOnce(&World, String) -> T + 'static,
    ) -> Result<T, Error> {
        let hash = object.bytes().map(usize::from).sum();
        let object = object.to_owned();
        self.call(self.at_osd(hash, move |world| serve(world, object))).await
    }
}

impl Rados for Client {
    async fn read(&self, object: &str) -> Result<Option<Object>, Error> {
        self.call_on(object, |world, object| world.cluster.borrow().read(&object)).await
    }

    async fn version(&self, object: &str) -> Result<Option<u64>, Error> {
        self.call_on(object, |world, object| world.cluster.borrow().version(&object)).await
    }

    async fn write(&self, object: &str, key: &str, value: &[u8], expected: Expected) -> Result<Option<u64>, Error> {
        let key = key.to_owned();
        let value = value.to_owned();
        let write =
            move |world: &World, object| world.cluster.borrow_mut().write(object, key, value, expected, world.now());
        let version = self.call_on(object, write).await?;
        match version {
            Some(version) => self.written.set(version),
            None => self.world.count("lost races"),
        }
        Ok(version)
    }

    /// The monitors take this even from a client that is on the list itself.
    async fn blocklist(&self, client: &str) -> Result<(), Error> {
        let client = client_at(client);
        self.call(move |world| Ok(blocklist(world, client))).await.map(drop)
    }

    async fn catch_up(&self) -> Result<(), Error> {
        let epoch = self.call(|world| Ok(world.cluster.borrow().epoch)).await?;
        self.epoch.update(|known| known.max(epoch));
        Ok(())
    }
}

/// Gives an epoch that has `client` on the blocklist. Each OSD learns of it in its own time.
fn blocklist(world: &Rc<World>, client: ClientId) -> u64 {
    let is_new = world.cluster.borrow_mut().blocklist(client);
    let epoch = world.cluster.borrow().epoch;
    if is_new {
        world.count("blocklisted clients");
        for osd in 0..world.shape.osds {
            let shared = world.clone();
            world.scheduler.spawn(None, async move {
                shared.scheduler.sleep(shared.long_time()).await;
                shared.cluster.borrow_mut().learn(osd, epoch);
            });
        }
    }
    epoch
}
