//! Keeps one pool connected, on a thread of its own, and knows whether its cluster answers and has room.

use std::collections::HashMap;
use std::sync::{Arc, Condvar, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use serde_json::Value;
use tiderace_config::CephAccess;
use tiderace_group::{Error, Rados, finish};

use super::client::Client;
use super::error::NO_ANSWER;
use crate::lock;

const STEP: Duration = Duration::from_millis(100);
const PROBE_EVERY: Duration = Duration::from_secs(1);
const LIST_EVERY: Duration = Duration::from_secs(5);
const SILENT_AFTER: Duration = Duration::from_secs(3);
/// It is never made.
const PROBE_OBJECT: &str = "tiderace.probe";

/// What the cluster last said of a pool.
#[derive(Clone, Default)]
pub(super) struct Figures {
    pub is_full: bool,
    /// Both are zero where the cluster has no manager.
    pub stored_bytes: u64,
    pub free_bytes: u64,
    pub images: Vec<String>,
    /// The size and the number of snapshots of each image that has been looked at.
    pub sizes: HashMap<String, (u64, usize)>,
}

struct State {
    /// An error says why there is none.
    client: Result<Arc<Client>, String>,
    has_answered: bool,
    probing_since: Option<Instant>,
    has_ended: bool,
    figures: Figures,
}

pub(super) struct Link {
    access: CephAccess,
    state: Mutex<State>,
    changed: Condvar,
}

fn ask(client: &Client, command: &str) -> Option<Value> {
    serde_json::from_slice(&client.cluster.ask_monitor(command).ok()?).ok()
}

/// Asks an OSD. A client that turns out to be blocklisted retires itself.
pub(super) fn check(client: &Client) -> Result<(), String> {
    match finish(client.version(PROBE_OBJECT)) {
        Ok(_) | Err(Error::Blocklisted) => Ok(()),
        Err(error) => Err(error.to_string()),
    }
}

impl Link {
    pub fn start(access: CephAccess) -> Arc<Self> {
        let state = State {
            client: Err(NO_ANSWER.into()),
            has_answered: false,
            probing_since: None,
            has_ended: false,
            figures: Figures::default(),
        };
        let link = Arc::new(Self { access, state: state.into(), changed: Condvar::new() });
        let its_link = link.clone();
        if let Err(error) = thread::Builder::new().name("ceph-pool".into()).spawn(move || its_link.run()) {
            link.set_client(Err(format!("cannot start a thread: {error}; raise the limit on threads, and restart")));
        }
        link
    }

    pub fn await_first_answer(&self, deadline: Instant) {
        let within = deadline.saturating_duration_since(Instant::now());
        drop(self.changed.wait_timeout_while(lock(&self.state), within, |state| !state.has_answered));
    }

    pub fn end(&self) {
        lock(&self.state).has_ended = true;
        self.set_client(Err("it has been removed".into()));
    }

    /// An error says why it is offline.
    pub fn client(&self) -> Result<Arc<Client>, String> {
        let state = lock(&self.state);
        match &state.client {
            Ok(client) if client.is_retired() => Err("its connection has been fenced, and is made afresh".into()),
            Ok(_) if state.probing_since.is_some_and(|since| since.elapsed() >= SILENT_AFTER) => Err(NO_ANSWER.into()),
            client => client.clone(),
        }
    }

    pub fn is_full(&self) -> bool {
        lock(&self.state).figures.is_full
    }

    pub fn with_figures<T>(&self, visit: impl FnOnce(&mut Figures) -> T) -> T {
        visit(&mut lock(&self.state).figures)
    }

    fn set_client(&self, client: Result<Arc<Client>, String>) {
        let mut state = lock(&self.state);
        if let Ok(old) = std::mem::replace(&mut state.client, client) {
            old.retire();
        }
        state.has_answered = true;
        self.changed.notify_all();
    }

    fn run(&self) {
        while !lock(&self.state).has_ended {
            let outcome = Client::connect(&self.access).map(Arc::new).and_then(|client| {
                self.probe(&client)?;
                self.set_client(Ok(client.clone()));
                self.watch(&client)
            });
            if let Err(why) = outcome {
                self.set_client(Err(why));
                thread::sleep(PROBE_EVERY);
            }
        }
        self.end();
    }

    /// Until the client is retired.
    fn watch(&self, client: &Client) -> Result<(), String> {
        let mut probe_at = Instant::now() + PROBE_EVERY;
        let mut list_at = Instant::now();
        while !client.is_retired() && !lock(&self.state).has_ended {
            if Instant::now() >= probe_at {
                self.probe(client)?;
                probe_at = Instant::now() + PROBE_EVERY;
            }
            if Instant::now() >= list_at {
                self.timed(|| self.measure(client));
                list_at = Instant::now() + LIST_EVERY;
            }
            thread::sleep(STEP);
        }
        Ok(())
    }

    /// The pool counts as offline while this takes long.
    fn timed<T>(&self, call: impl FnOnce() -> T) -> T {
        lock(&self.state).probing_since = Some(Instant::now());
        let outcome = call();
        lock(&self.state).probing_since = None;
        outcome
    }

    fn probe(&self, client: &Client) -> Result<(), String> {
        self.timed(|| check(client))?;
        let command = r#"{"prefix": "osd pool ls", "detail": "detail", "format": "json"}"#;
        let Some(Value::Array(pools)) = self.timed(|| ask(client, command)) else { return Ok(()) };
        let pool = pools.iter().find(|pool| pool["pool_id"] == client.id() || pool["pool"] == client.id());
        let pool = pool.ok_or("Ceph's pool has been deleted")?;
        let is_full = pool["flags_names"].as_str().is_some_and(|flags| flags.split(',').any(|flag| flag == "full"));
        self.with_figures(|figures| figures.is_full = is_full);
        Ok(())
    }

    fn measure(&self, client: &Client) {
        let usage = ask(client, r#"{"prefix": "df", "format": "json"}"#).unwrap_or_default();
        let pool = usage["pools"].as_array().into_iter().flatten().find(|pool| pool["id"] == client.id());
        let figure = |name: &str| pool.and_then(|pool| pool["stats"][name].as_u64()).unwrap_or(0);
        let images = client.image_names().unwrap_or_default();
        self.with_figures(|figures| {
            figures.stored_bytes = figure("stored");
            figures.free_bytes = figure("max_avail");
            figures.images = images;
        });
    }
}
