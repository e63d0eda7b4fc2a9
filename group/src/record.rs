//! What is kept beside each image, and how its holder changes.

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::rados::{Error, Rados, Stored, load, store};
use crate::table::Membership;

/// What an image or one of its snapshots needs beside its data.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Record {
    pub uuid: Uuid,
    pub block_size: u32,
    pub physical_block_size: u32,
    /// As hosts know it. The image may have more.
    pub bytes: u64,
    /// Otherwise the image was there before, and only a volume that names it may have it.
    pub is_ours: bool,
    /// The snapshot that it is a clone of, in lower case.
    pub cloned_from: Option<String>,
    /// The same in all snapshots that were taken together.
    pub instant: Option<Uuid>,
    /// How often its volume has been moved.
    pub moves: u64,
    pub pending: Option<Pending>,
    /// Only this client may read or write the image for hosts.
    pub holder: Option<Holder>,
    /// `None` until a host has made one.
    pub reservations: Option<ReservationChange>,
}

/// Why an image is not to be served as it is.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub enum Pending {
    /// A move has yet to fill it.
    Copying,
    /// A move has filled it, and it stays if the config names it.
    Moved,
    /// Its next holder first rolls it back to the snapshot of this name.
    Restore(String),
}

/// The last change of a volume's reservations.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct ReservationChange {
    /// Counts the changes, from 1.
    pub serial: u64,
    /// What it has left, as a file of reservations holds it.
    pub state: String,
    /// The registrant that has made it.
    pub by: String,
    /// Those whom it has preempted also lose their commands.
    pub aborts: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct Holder {
    /// The address by which Ceph blocklists it. No other client ever has the same.
    pub client: String,
    /// The id under which it watches the image.
    pub client_id: u64,
    /// Names its state folder in this boot of its machine. One process has that at a time.
    pub seat: String,
    /// For messages.
    pub machine: String,
    pub membership: Option<Membership>,
}

impl Record {
    pub fn new(uuid: Uuid, block_size: u32, bytes: u64) -> Self {
        Self {
            uuid,
            block_size,
            physical_block_size: block_size,
            bytes,
            is_ours: false,
            cloned_from: None,
            instant: None,
            moves: 0,
            pending: None,
            holder: None,
            reservations: None,
        }
    }

    /// By the image's id, so that a copy, or a new image under its name, is another disk.
    pub fn object(image_id: &str, snapshot_id: Option<u64>) -> String {
        match snapshot_id {
            None => format!("tiderace.image.{image_id}"),
            Some(snapshot_id) => format!("tiderace.image.{image_id}.{snapshot_id}"),
        }
    }
}

#[derive(Debug)]
pub enum Claim {
    /// No earlier holder can read or write a block that this one has read or written.
    Granted(Box<Record>),
    HeldBy(Holder),
    /// The record has been deleted.
    Gone,
}

/// Makes `claimant` the holder of an image, unless another is that and may still be serving it.
///
/// A holder that `is_gone` is blocklisted first, so a wrong answer there costs its hosts a pause and no data.
pub async fn claim(
    rados: &impl Rados,
    object: &str,
    claimant: &Holder,
    mut is_gone: impl FnMut(&Holder) -> bool,
) -> Result<Claim, Error> {
    while let Some(Stored { value: mut record, version }) = load::<Record>(rados, object).await? {
        if let Some(holder) = record.holder.replace(claimant.clone())
            && holder.client != claimant.client
        {
            if holder.seat != claimant.seat && !is_gone(&holder) {
                return Ok(Claim::HeldBy(holder));
            }
            rados.blocklist(&holder.client).await?;
        }
        if let Some(stored) = store(rados, object, record, Some(version)).await? {
            // Also for a holder that another has blocklisted, and then let go itself.
            rados.catch_up().await?;
            return Ok(Claim::Granted(stored.value.into()));
        }
    }
    Ok(Claim::Gone)
}

/// Lets the next holder have an image with no blocklisting. Every request of this client to it must have ended.
///
/// Call it also after a [`claim`] that has failed, which may have been stored or be on its way.
pub async fn release(rados: &impl Rados, object: &str, client: &str) -> Result<(), Error> {
    while let Some(Stored { value: mut record, version }) = load::<Record>(rados, object).await? {
        record.holder.take_if(|holder| holder.client == client);
        // Even if nothing has changed: the new version stops a claim that is on its way, which nobody would release.
        if store(rados, object, record, Some(version)).await?.is_some() {
            break;
        }
    }
    Ok(())
}
