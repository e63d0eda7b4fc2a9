//! What is needed of RADOS, and how a value is kept there.

use std::collections::BTreeMap;
use std::pin::pin;
use std::task::{Context, Poll, Waker};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// Of every stored type. Any change to one needs a new version, and a reader for the old one.
const VERSION: u64 = 1;
/// The key of an object that has one value.
const ONLY_KEY: &str = "value";

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// No call of this client will ever succeed again.
    #[error("Ceph has blocklisted this connection; it is made afresh")]
    Blocklisted,
    /// With the cause and the fix. A write may have been made all the same.
    #[error("{0}")]
    Failed(String),
    #[error("the RADOS object {object} cannot be used: {cause}; upgrade tiderace, or put it back from a backup")]
    Damaged { object: String, cause: String },
}

pub struct Object {
    pub version: u64,
    pub values: BTreeMap<String, Vec<u8>>,
}

/// What must hold of an object for a write to be made.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Expected {
    Anything,
    Absent,
    Version(u64),
}

/// One client's way to one pool. Each call is atomic, and may take any time.
#[allow(async_fn_in_trait)]
pub trait Rados {
    async fn read(&self, object: &str) -> Result<Option<Object>, Error>;

    async fn version(&self, object: &str) -> Result<Option<u64>, Error>;

    /// Sets one key. Gives the object's new version, or `None` if it was not as expected.
    async fn write(&self, object: &str, key: &str, value: &[u8], expected: Expected) -> Result<Option<u64>, Error>;

    /// OSDs learn of that in their own time.
    async fn blocklist(&self, client: &str) -> Result<(), Error>;

    /// From its return on, an OSD refuses all clients that were blocklisted before the call, before it serves this one.
    async fn catch_up(&self) -> Result<(), Error>;
}

/// Runs a function of this crate on a [`Rados`] whose calls block.
pub fn finish<T>(work: impl Future<Output = T>) -> T {
    match pin!(work).poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(outcome) => outcome,
        Poll::Pending => unreachable!("a call that blocks is never pending"),
    }
}

/// A value, with the version of the object that it was in.
#[derive(Clone, Debug)]
pub struct Stored<T> {
    pub value: T,
    pub version: u64,
}

#[derive(Deserialize, Serialize)]
struct Envelope<T> {
    version: u64,
    contents: T,
}

pub(crate) fn encode(contents: &impl Serialize) -> Vec<u8> {
    serde_json::to_vec(&Envelope { version: VERSION, contents }).expect("no field can fail")
}

pub fn decode<T: DeserializeOwned>(object: &str, bytes: &[u8]) -> Result<T, Error> {
    let damaged = |cause: String| Error::Damaged { object: object.into(), cause };
    let envelope: Envelope<&serde_json::value::RawValue> =
        serde_json::from_slice(bytes).map_err(|error| damaged(error.to_string()))?;
    if envelope.version != VERSION {
        let found = envelope.version;
        return Err(damaged(format!("it is in format {found}, and this tiderace reads only format {VERSION}")));
    }
    serde_json::from_str(envelope.contents.get()).map_err(|error| damaged(error.to_string()))
}

pub async fn load<T: DeserializeOwned>(rados: &impl Rados, object: &str) -> Result<Option<Stored<T>>, Error> {
    let Some(Object { version, values }) = rados.read(object).await? else { return Ok(None) };
    let value = decode(object, values.get(ONLY_KEY).map_or(&[], Vec::as_slice))?;
    Ok(Some(Stored { value, version }))
}

/// Replaces the value that was loaded with this version, or makes the first. `None` if another has changed it since.
pub async fn store<T: Serialize>(
    rados: &impl Rados,
    object: &str,
    value: T,
    loaded: Option<u64>,
) -> Result<Option<Stored<T>>, Error> {
    let expected = loaded.map_or(Expected::Absent, Expected::Version);
    let version = rados.write(object, ONLY_KEY, &encode(&value), expected).await?;
    Ok(version.map(|version| Stored { value, version }))
}

/// Edits a value that exists, again if another has changed it meanwhile. Gives it as it is then.
pub async fn update<T: Clone + PartialEq + DeserializeOwned + Serialize>(
    rados: &impl Rados,
    object: &str,
    mut edit: impl FnMut(&mut T),
) -> Result<Option<T>, Error> {
    while let Some(Stored { value, version }) = load::<T>(rados, object).await? {
        let mut edited = value.clone();
        edit(&mut edited);
        if edited == value || store(rados, object, &edited, Some(version)).await?.is_some() {
            return Ok(Some(edited));
        }
    }
    Ok(None)
}
