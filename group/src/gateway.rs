//! One gateway's part in its group: it beats, watches the others' beats, and keeps the table up to date.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tiderace_reactor::Time;

use crate::placement::{Candidate, Fitness, place};
use crate::rados::{Error, Expected, Rados, decode, encode, load, store, update};
use crate::table::{Member, Membership, Table};

/// How often [`Gateway::round`] is to be run.
pub const BEAT_EVERY: Duration = Duration::from_millis(500);
/// A longer time between two rounds is this gateway's own pause, or the cluster's, and no sign that another is dead.
const LONGEST_COUNTED_GAP: Duration = Duration::from_secs(1);

/// What a gateway has from its config. Names are in lower case.
#[derive(Clone, Debug)]
pub struct Settings {
    /// Counts the config's changes, from 1.
    pub generation: u64,
    pub volumes: BTreeSet<String>,
    pub drained: BTreeSet<String>,
    /// A member that is silent for so long is expelled.
    pub failover_timeout: Duration,
    /// From joining until a gateway takes volumes that others serve.
    pub failback_delay: Duration,
}

/// What each member says of itself in each round.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub struct Beat {
    pub client: String,
    /// Only its changes count, so no two clocks are ever compared.
    pub count: u64,
    /// Of the config that it has in force.
    pub generation: u64,
    /// How many volumes it has open.
    pub serving: usize,
    pub is_ready: bool,
    /// Why it should serve no volume.
    pub fault: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Standing {
    Member(Membership),
    /// Another process is this gateway, and has yet to fall silent.
    Waiting,
    /// Its client may be blocklisted at any time. It must close its volumes, and go on as a new client and [`Gateway`].
    Expelled,
}

#[derive(Clone)]
struct Silence {
    client: String,
    count: Option<u64>,
    lasted: Duration,
}

/// It lasts as long as one client of the cluster.
#[derive(Clone)]
pub struct Gateway {
    group: String,
    name: String,
    client: String,
    seat: String,
    table: Arc<Table>,
    /// Of the table's object. `None` if there is none.
    version: Option<u64>,
    has_joined: bool,
    count: u64,
    /// For how long it has been a member with no fault.
    fit_for: Duration,
    last_round: Option<Time>,
    beats: BTreeMap<String, Beat>,
    silences: BTreeMap<String, Silence>,
}

impl Gateway {
    /// `client` and `seat` are as for [`crate::Holder`].
    pub fn new(group: &str, name: &str, client: &str, seat: &str) -> Self {
        Self {
            group: group.into(),
            name: name.into(),
            client: client.into(),
            seat: seat.into(),
            table: Arc::default(),
            version: None,
            has_joined: false,
            count: 0,
            fit_for: Duration::ZERO,
            last_round: None,
            beats: BTreeMap::new(),
            silences: BTreeMap::new(),
        }
    }

    /// As it was last read or written.
    pub fn table(&self) -> &Arc<Table> {
        &self.table
    }

    /// The last beat of a member.
    pub fn beat_of(&self, gateway: &str) -> Option<&Beat> {
        let member = self.table.members.get(gateway)?;
        self.beats.get(gateway).filter(|beat| beat.client == member.client)
    }

    pub fn silence_of(&self, gateway: &str) -> Duration {
        self.silences.get(gateway).map_or(Duration::ZERO, |silence| silence.lasted)
    }

    pub fn standing(&self) -> Standing {
        match self.table.members.get(&self.name) {
            Some(Member { client, joined, .. }) if *client == self.client => Standing::Member(Membership {
                table: self.table.id.clone(),
                gateway: self.name.clone(),
                joined: *joined,
            }),
            _ if self.has_joined => Standing::Expelled,
            _ => Standing::Waiting,
        }
    }

    /// Says whether it has changed the table. Run it every [`BEAT_EVERY`], and sooner if another has changed that.
    ///
    /// `serving` and `fault` are for its [`Beat`].
    pub async fn round(
        &mut self,
        rados: &impl Rados,
        settings: &Settings,
        serving: usize,
        fault: Option<String>,
        now: Time,
    ) -> Result<bool, Error> {
        let gap = self.last_round.replace(now).map_or(Duration::ZERO, |last| now.since(last)).min(LONGEST_COUNTED_GAP);
        let beats_object = format!("tiderace.group.{}.beats", self.group);
        if matches!(self.standing(), Standing::Member(_)) {
            self.count += 1;
            self.fit_for = if fault.is_some() { Duration::ZERO } else { self.fit_for + gap };
            let beat = Beat {
                client: self.client.clone(),
                count: self.count,
                generation: settings.generation,
                serving,
                is_ready: self.fit_for >= settings.failback_delay,
                fault,
            };
            rados.write(&beats_object, &self.name, &encode(&beat), Expected::Anything).await?;
        }
        self.read_table(rados).await?;
        let values = rados.read(&beats_object).await?.map(|object| object.values).unwrap_or_default();
        // One that cannot be read is none, and its member's next beat replaces it.
        let read = |(name, bytes): (String, Vec<u8>)| Some((name, decode(&beats_object, &bytes).ok()?));
        self.beats = values.into_iter().filter_map(read).collect();
        self.count_silences(gap);

        let Some(next) = self.next_table(settings) else { return Ok(false) };
        let Some(stored) = store(rados, &Table::object(&self.group), next, self.version).await? else {
            self.read_table(rados).await?;
            return Ok(false);
        };
        self.take_table(stored.value, Some(stored.version));
        Ok(true)
    }

    /// Gives its volumes to the others at once. What it has not released yet is blocklisted.
    pub async fn leave(&self, rados: &impl Rados) -> Result<(), Error> {
        let remove = |table: &mut Table| {
            if table.members.get(&self.name).is_some_and(|member| member.client == self.client) {
                table.members.remove(&self.name);
                table.epoch += 1;
                self.place(table);
            }
        };
        update(rados, &Table::object(&self.group), remove).await.map(drop)
    }

    async fn read_table(&mut self, rados: &impl Rados) -> Result<(), Error> {
        let object = Table::object(&self.group);
        if rados.version(&object).await? != self.version {
            let (table, version) = load(rados, &object).await?.map(|it| (it.value, it.version)).unzip();
            self.take_table(table.unwrap_or_default(), version);
        }
        Ok(())
    }

    fn take_table(&mut self, table: Table, version: Option<u64>) {
        self.table = table.into();
        self.version = version;
        self.has_joined |= matches!(self.standing(), Standing::Member(_));
    }

    fn count_silences(&mut self, gap: Duration) {
        let mut silences = BTreeMap::new();
        for (name, Member { client, .. }) in &self.table.members {
            let count = self.beat_of(name).map(|beat| beat.count);
            let unbroken = self.silences.get(name).filter(|it| it.client == *client && it.count == count);
            let lasted = unbroken.map_or(Duration::ZERO, |silence| silence.lasted + gap);
            silences.insert(name.clone(), Silence { client: client.clone(), count, lasted });
        }
        self.silences = silences;
    }

    /// `None` if it is to stay as it is.
    fn next_table(&self, settings: &Settings) -> Option<Table> {
        let mut next = Table::clone(&self.table);
        let is_silent = |name: &str| self.silence_of(name) >= settings.failover_timeout;
        next.members.retain(|name, member| member.client == self.client || !is_silent(name));
        match self.standing() {
            Standing::Member(_) => {}
            Standing::Expelled => return None,
            Standing::Waiting if next.members.get(&self.name).is_some_and(|it| it.seat != self.seat) => return None,
            Standing::Waiting => {
                let member = Member { client: self.client.clone(), seat: self.seat.clone(), joined: next.epoch + 1 };
                next.members.insert(self.name.clone(), member);
            }
        }
        if self.version.is_none() {
            next.id.clone_from(&self.client);
        }
        if settings.generation > next.generation {
            let with_owner = |volume: &String| (volume.clone(), self.table.owner(volume).map(str::to_owned));
            next.owners = settings.volumes.iter().map(with_owner).collect();
            next.drained.clone_from(&settings.drained);
            next.generation = settings.generation;
        }
        self.place(&mut next);
        (next != *self.table).then(|| Table { epoch: next.epoch + 1, ..next })
    }

    fn place(&self, table: &mut Table) {
        let Table { members, drained, owners, .. } = table;
        let mut candidates = Vec::new();
        for (name, member) in members.iter() {
            let beat = self.beats.get(name).filter(|beat| beat.client == member.client);
            let fitness = match beat {
                _ if drained.contains(name) => Fitness::Unwilling,
                Some(Beat { fault: Some(_), .. }) => Fitness::Unwilling,
                // One that has just missed some beats may be dead.
                Some(Beat { is_ready: true, .. }) if self.silence_of(name) <= 3 * BEAT_EVERY => Fitness::Ready,
                _ => Fitness::New,
            };
            candidates.push(Candidate { name, fitness, serving: beat.map_or(0, |beat| beat.serving) });
        }
        place(owners, &candidates);
    }
}
