//! One connection to one pool. Ceph fences a client as a whole, and for good, so a new one then takes its place.

use std::collections::HashSet;
use std::ops::Deref;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use tiderace_ceph::{BLOCKLISTED, Cluster, Condition, Credentials, Errno, Pool};
use tiderace_config::CephAccess;
use tiderace_config::text::printable;
use tiderace_group::{Error, Expected, Object, Rados};

use super::error::{advice, explain_connect};
use crate::lock;

pub struct Client {
    /// `None` only while it is dropped.
    pool: Option<Arc<Pool>>,
    pub address: String,
    /// The cluster's.
    pub fsid: String,
    /// Names the pool and the namespace among all clusters'.
    pub place: String,
    is_retired: AtomicBool,
    answered_at: Mutex<Instant>,
    /// By this client. Hundreds of volumes may have had one holder.
    blocklisted: Mutex<HashSet<String>>,
}

impl Client {
    /// An error has the cause and the fix.
    pub(super) fn connect(access: &CephAccess) -> Result<Self, String> {
        let CephAccess { conf, user, keyring, namespace, .. } = access.clone();
        let cluster =
            Cluster::connect(&Credentials { conf, user, keyring }).map_err(|error| explain_connect(error, access))?;
        let name = printable(&access.pool);
        let failed = |errno: Errno| format!("cannot use Ceph's pool {name}: {errno}; {}", advice(errno));
        let pool = cluster.pool(&access.pool, &namespace).map_err(|errno| match errno {
            Errno::NOENT => {
                format!("Ceph has no pool {name}; see `ceph osd pool ls`, or make it with `ceph osd pool create`")
            }
            errno => failed(errno),
        })?;
        // A user that has only its namespace may not ask.
        if !namespace.is_empty() && pool.has_namespace(&namespace) == Ok(false) {
            let spec = printable(&access.spec()).into_owned();
            return Err(format!("Ceph has no namespace {spec}; make it with `rbd namespace create {spec}`"));
        }
        let fsid = cluster.fsid().map_err(failed)?;
        Ok(Self {
            address: cluster.address().map_err(failed)?,
            place: format!("{fsid}/{}/{namespace}", pool.id()),
            fsid,
            pool: Some(pool),
            is_retired: false.into(),
            answered_at: Instant::now().into(),
            blocklisted: Mutex::default(),
        })
    }

    /// Its volumes are closed, and another client takes its place.
    pub fn retire(&self) {
        self.is_retired.store(true, Ordering::SeqCst);
    }

    pub fn is_retired(&self) -> bool {
        self.is_retired.load(Ordering::SeqCst)
    }

    pub fn has_blocklisted(&self, address: &str) -> bool {
        lock(&self.blocklisted).contains(address)
    }

    /// Since an OSD last answered a call about an object.
    pub fn silence(&self) -> Duration {
        lock(&self.answered_at).elapsed()
    }

    fn answered<T>(&self, object: &str, outcome: Result<T, Errno>) -> Result<T, Error> {
        match outcome {
            Ok(answer) => {
                *lock(&self.answered_at) = Instant::now();
                Ok(answer)
            }
            Err(BLOCKLISTED) => {
                self.retire();
                Err(Error::Blocklisted)
            }
            Err(errno) => {
                Err(Error::Failed(format!("cannot use the RADOS object {object}: {errno}; {}", advice(errno))))
            }
        }
    }
}

impl Deref for Client {
    type Target = Arc<Pool>;

    fn deref(&self) -> &Arc<Pool> {
        self.pool.as_ref().expect("only a drop takes it")
    }
}

impl Rados for Client {
    async fn read(&self, object: &str) -> Result<Option<Object>, Error> {
        let found = self.answered(object, self.read_object(object))?;
        Ok(found.map(|found| Object { version: found.version, values: found.values }))
    }

    async fn version(&self, object: &str) -> Result<Option<u64>, Error> {
        self.answered(object, self.object_version(object))
    }

    async fn write(&self, object: &str, key: &str, value: &[u8], expected: Expected) -> Result<Option<u64>, Error> {
        let condition = match expected {
            Expected::Anything => Condition::None,
            Expected::Absent => Condition::IsAbsent,
            Expected::Version(version) => Condition::HasVersion(version),
        };
        self.answered(object, self.set_value(object, key, value, condition))
    }

    async fn blocklist(&self, client: &str) -> Result<(), Error> {
        let mut done = lock(&self.blocklisted);
        if !done.contains(client) {
            let failed = |errno| {
                Error::Failed(format!("cannot blocklist its last holder, {client}: {errno}; {}", advice(errno)))
            };
            self.cluster.blocklist(client).map_err(failed)?;
            done.insert(client.into());
        }
        Ok(())
    }

    async fn catch_up(&self) -> Result<(), Error> {
        self.cluster
            .catch_up()
            .map_err(|errno| Error::Failed(format!("cannot get the cluster's map: {errno}; {}", advice(errno))))
    }
}

impl Drop for Client {
    /// Disconnecting may wait, which the thread that drops it may not.
    fn drop(&mut self) {
        let pool = self.pool.take();
        _ = std::thread::Builder::new().name("ceph-close".into()).spawn(move || drop(pool));
    }
}
