//! What the engine does as one client of the cluster: it runs rounds, and serves the volumes that the table gives it.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use tiderace_group::{BEAT_EVERY, Error, Gateway, Holder, Membership, Standing, Table, release};

use crate::client::Client;
use crate::cluster::address;
use crate::ledger::{BLOCKS, Data, Tenure};
use crate::machine::{Machine, State};
use crate::world::{GROUP, World, record_object, volume_number};

const RETRY_EVERY: Duration = Duration::from_secs(1);

pub struct Session {
    world: Rc<World>,
    machine: Rc<Machine>,
    client: Client,
    /// As of the last round.
    table: RefCell<Arc<Table>>,
    /// The volumes that it is claiming, serving or releasing.
    busy: RefCell<BTreeSet<String>>,
    serving: Cell<usize>,
}

impl Session {
    pub fn new(machine: &Rc<Machine>) -> Rc<Self> {
        Rc::new(Self {
            world: machine.world.clone(),
            machine: machine.clone(),
            client: Client::connect(&machine.world, &machine.cut_until),
            table: RefCell::default(),
            busy: RefCell::default(),
            serving: 0.into(),
        })
    }

    pub async fn run(self: Rc<Self>) {
        let Self { world, machine, client, .. } = &*self;
        let mut gateway = Gateway::new(GROUP, &machine.name, &address(client.id), &machine.seat());
        while machine.state.get() == State::Running || !self.busy.borrow().is_empty() {
            let start = machine.now();
            let config = machine.config.borrow().clone();
            let fault = (machine.faulty_until.get() > world.now()).then(|| "no port is up".to_owned());
            if is_blocklisted(&gateway.round(client, &config, self.serving.get(), fault, start).await) {
                return machine.reconnect();
            }
            self.table.replace(gateway.table().clone());
            match gateway.standing() {
                Standing::Member(membership) => self.take_on_volumes(&membership),
                Standing::Waiting => world.count("rounds spent waiting"),
                Standing::Expelled => {
                    world.count("expulsions noticed");
                    return machine.reconnect();
                }
            }
            machine.sleep(BEAT_EVERY.saturating_sub(machine.now().since(start))).await;
        }
        if gateway.leave(client).await.is_ok() {
            world.count("clean stops");
        }
        machine.kill();
    }

    fn should_serve(&self, volume: &str) -> bool {
        self.machine.state.get() == State::Running && self.table.borrow().owner(volume) == Some(&self.machine.name)
    }

    fn take_on_volumes(self: &Rc<Self>, membership: &Membership) {
        for (volume, owner) in &self.table.borrow().owners {
            let is_new = owner.as_ref() == Some(&self.machine.name) && !self.busy.borrow().contains(volume);
            if is_new && self.should_serve(volume) {
                self.busy.borrow_mut().insert(volume.clone());
                let work = self.clone().look_after(volume.clone(), membership.clone());
                self.world.scheduler.spawn(Some(&self.machine.process), work);
            }
        }
    }

    async fn look_after(self: Rc<Self>, name: String, membership: Membership) {
        let claimant = Holder {
            client: address(self.client.id),
            client_id: self.client.id as u64,
            seat: self.machine.seat(),
            machine: self.machine.name.clone(),
            membership: Some(membership),
        };
        if is_blocklisted(&self.hold(&name, &claimant).await) {
            return self.machine.reconnect();
        }
        self.busy.borrow_mut().remove(&name);
    }

    /// Fails only once the client is blocklisted.
    async fn hold(&self, name: &str, claimant: &Holder) -> Result<(), Error> {
        let volume = volume_number(name);
        // A claim that has failed may have been stored all the same.
        let mut may_hold = false;
        while self.should_serve(name) {
            match self.claim(volume, claimant).await {
                Ok(Some(tenure)) => {
                    may_hold = true;
                    self.serve(name, tenure).await?;
                    break;
                }
                Ok(None) => self.world.count("claims refused"),
                Err(Error::Failed(_)) => may_hold = true,
                Err(error) => return Err(error),
            }
            self.machine.sleep(RETRY_EVERY).await;
        }
        if may_hold { self.release(volume).await } else { Ok(()) }
    }

    async fn release(&self, volume: usize) -> Result<(), Error> {
        loop {
            match release(&self.client, &record_object(volume), &address(self.client.id)).await {
                Err(Error::Failed(_)) => self.machine.sleep(RETRY_EVERY).await,
                outcome => return outcome,
            }
        }
    }

    async fn claim(&self, volume: usize, claimant: &Holder) -> Result<Option<Tenure>, Error> {
        let is_gone = |holder: &Holder| {
            if holder.membership.as_ref().is_some_and(|it| self.table.borrow().has_ended(it)) {
                return true;
            }
            let is_mistaken = self.world.happens(self.world.odds.get().false_death);
            if is_mistaken {
                self.world.count("holders wrongly taken for gone");
            }
            is_mistaken
        };
        self.client.claim(volume, claimant, is_gone).await
    }

    /// Returns with no request in flight, or else with an error.
    async fn serve(&self, name: &str, tenure: Tenure) -> Result<(), Error> {
        let world = &self.world;
        world.count("claims granted");
        world.ledger.borrow_mut().begin(tenure, &world.cluster.borrow());
        self.serving.update(|serving| serving + 1);
        let mut serial = 0;
        while self.should_serve(name) {
            serial += 1;
            self.burst(tenure, Data { tenure: tenure.version, serial }).await?;
            self.machine.sleep(world.time_below(world.shape.idle)).await;
        }
        self.serving.update(|serving| serving - 1);
        world.ledger.borrow_mut().end(tenure);
        Ok(())
    }

    /// Reads or writes one or two blocks at once.
    async fn burst(&self, tenure: Tenure, data: Data) -> Result<(), Error> {
        let world = &self.world;
        let first = world.below(BLOCKS);
        let mut requests = Vec::new();
        for block in (first..BLOCKS).take(1 + world.below(2)) {
            let earlier = world.ledger.borrow().acknowledged(tenure.volume, block);
            let data = (world.below(2) == 0).then_some(data);
            requests.push((block, earlier, self.client.submit(tenure, block, data)));
        }
        for (block, earlier, request) in requests {
            let data = request.await?;
            world.ledger.borrow_mut().answer(tenure, block, data, earlier, world.now());
            world.count("reads and writes");
        }
        Ok(())
    }
}

fn is_blocklisted<T>(outcome: &Result<T, Error>) -> bool {
    match outcome {
        Ok(_) | Err(Error::Failed(_)) => false,
        Err(Error::Blocklisted) => true,
        Err(error @ Error::Damaged { .. }) => panic!("{error}"),
    }
}
