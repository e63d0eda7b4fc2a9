//! What RADOS keeps: objects with versions, and a blocklist of which each OSD has its own, older, view.

use std::collections::BTreeMap;
use std::time::Duration;

use tiderace_group::{Error, Expected, Object, Record, Table, decode};
use uuid::Uuid;

use crate::world::{GROUP, Shape, record_object};

pub type ClientId = usize;

pub fn address(client: ClientId) -> String {
    format!("client.{client}")
}

pub fn client_at(address: &str) -> ClientId {
    address.strip_prefix("client.").unwrap().parse().unwrap()
}

pub struct Cluster {
    /// Of the monitors' map.
    pub epoch: u64,
    /// The newest epoch that each OSD has.
    osds: Vec<u64>,
    /// For each client, the first epoch that has it on the blocklist.
    blocklist: Vec<Option<u64>>,
    objects: BTreeMap<String, Object>,
    table_object: String,
    /// Every table that has been stored, with the time.
    tables: Vec<(Duration, Vec<u8>)>,
}

impl Cluster {
    pub fn new(shape: Shape) -> Self {
        let record = serde_json::json!({ "version": 1, "contents": Record::new(Uuid::nil(), 512, 1 << 30) });
        let values = BTreeMap::from([("value".to_owned(), record.to_string().into_bytes())]);
        let with_record = |volume| (record_object(volume), Object { version: 1, values: values.clone() });
        Self {
            epoch: 0,
            osds: vec![0; shape.osds],
            blocklist: Vec::new(),
            objects: (0..shape.volumes).map(with_record).collect(),
            table_object: Table::object(GROUP),
            tables: Vec::new(),
        }
    }

    pub fn connect(&mut self) -> ClientId {
        self.blocklist.push(None);
        self.blocklist.len() - 1
    }

    /// Makes a new epoch, unless the client is on the list already. Says whether it has.
    pub fn blocklist(&mut self, client: ClientId) -> bool {
        if self.is_blocklisted(client) {
            return false;
        }
        self.epoch += 1;
        self.blocklist[client] = Some(self.epoch);
        true
    }

    pub fn is_blocklisted(&self, client: ClientId) -> bool {
        self.blocklist[client].is_some()
    }

    pub fn learn(&mut self, osd: usize, epoch: u64) {
        self.osds[osd] = self.osds[osd].max(epoch);
    }

    /// An OSD catches up with the epoch in which a request was sent, and judges it by the map that it then has.
    pub fn admit(&mut self, osd: usize, client: ClientId, sent_in: u64) -> Result<(), Error> {
        self.learn(osd, sent_in);
        match self.blocklist[client] {
            Some(since) if since <= self.osds[osd] => Err(Error::Blocklisted),
            _ => Ok(()),
        }
    }

    pub fn read(&self, object: &str) -> Option<Object> {
        self.objects.get(object).map(|it| Object { version: it.version, values: it.values.clone() })
    }

    pub fn version(&self, object: &str) -> Option<u64> {
        self.objects.get(object).map(|it| it.version)
    }

    pub fn write(
        &mut self,
        object: String,
        key: String,
        value: Vec<u8>,
        expected: Expected,
        now: Duration,
    ) -> Option<u64> {
        let found = self.version(&object).map_or(Expected::Absent, Expected::Version);
        if expected != Expected::Anything && expected != found {
            return None;
        }
        if object == self.table_object {
            self.tables.push((now, value.clone()));
        }
        let object = self.objects.entry(object).or_insert(Object { version: 0, values: BTreeMap::new() });
        object.values.insert(key, value);
        object.version += 1;
        Some(object.version)
    }

    pub fn table(&self) -> Table {
        self.tables.last().map(|(_, bytes)| decode(GROUP, bytes).unwrap()).unwrap_or_default()
    }

    pub fn tables_since(&self, start: Duration) -> Vec<(Duration, Table)> {
        let recent = self.tables.iter().filter(|(time, _)| *time >= start);
        recent.map(|(time, bytes)| (*time, decode(GROUP, bytes).unwrap())).collect()
    }
}
