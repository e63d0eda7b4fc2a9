//! One file for each volume's reservations. Any change to the types here needs a new version, and a reader for the old one.
//!
//! The first line has the version, and a checksum of the rest.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use tiderace_bdev::{Identity, Registrant, Reservation, Reservations, Sharing, Terms};
use uuid::Uuid;

use super::{StateError, folder};

/// Version 1 had no `write_through`.
const VERSION: u64 = 2;

#[derive(Deserialize, Serialize)]
struct Header {
    version: u64,
    crc32c: u32,
}

#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
struct Contents {
    volume: Uuid,
    /// The boot of the machine that they end with, unless a host has asked that they outlive it.
    until_end_of_boot: Option<String>,
    generation: u32,
    registrations: Vec<Registration>,
    reservation: Option<String>,
    #[serde(default)]
    write_through: bool,
}

#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
struct Registration {
    #[serde(with = "StoredRegistrant")]
    party: Registrant,
    key: u64,
    holds: bool,
}

#[derive(Deserialize, Serialize)]
#[serde(remote = "Registrant", rename_all = "snake_case", deny_unknown_fields)]
enum StoredRegistrant {
    Iscsi {
        name: String,
        isid: [u8; 6],
        target: String,
        port: u16,
    },
    Srp {
        id: [u8; 16],
        #[serde(default, skip_serializing_if = "Option::is_none")]
        address: Option<std::net::IpAddr>,
        target: String,
        port: u16,
    },
    Nvme {
        id: [u8; 16],
        nqn: String,
    },
}

/// `boot` names this boot of the machine.
pub fn encode_reservations(volume: Identity, all: &Reservations, boot: &str) -> Vec<u8> {
    let registration = |(registrant, &key): (&Registrant, &u64)| Registration {
        party: registrant.clone(),
        key,
        holds: all.holds(registrant),
    };
    let contents = Contents {
        volume: Uuid::from_bytes(volume.0),
        until_end_of_boot: (!all.persists).then(|| boot.into()),
        generation: all.generation,
        registrations: all.keys.iter().map(registration).collect(),
        reservation: all.reservation.as_ref().map(|reservation| reservation.terms.name().into()),
        write_through: all.write_through,
    };
    let body = serde_json::to_string(&contents).expect("no field can fail");
    let header = Header { version: VERSION, crc32c: crc32c::crc32c(body.as_bytes()) };
    format!("{}\n{body}\n", serde_json::to_string(&header).expect("no field can fail")).into_bytes()
}

/// An error says what is wrong with the file.
pub fn decode_reservations(volume: Identity, bytes: &[u8], boot: &str) -> Result<Reservations, String> {
    let (header, body) = str::from_utf8(bytes).ok().and_then(|text| text.split_once('\n')).ok_or("it is not whole")?;
    let Header { version, crc32c } = serde_json::from_str(header).map_err(|error| error.to_string())?;
    if !(1..=VERSION).contains(&version) {
        return Err(format!("it is in format {version}, which this tiderace cannot read"));
    } else if crc32c != crc32c::crc32c(body.trim_end().as_bytes()) {
        return Err("its checksum is wrong".into());
    }
    let contents: Contents = serde_json::from_str(body).map_err(|error| error.to_string())?;
    if contents.volume.into_bytes() != volume.0 {
        return Err("it is another volume's".into());
    }
    // Where either boot is unknown, keeping them is the safe side.
    if contents.until_end_of_boot.as_ref().is_some_and(|its| its != boot && !its.is_empty() && !boot.is_empty()) {
        return Ok(Reservations { write_through: contents.write_through, ..Reservations::default() });
    }
    let reservation = |name: &String| {
        let terms = Terms::ALL.into_iter().find(|terms| terms.name() == name)?;
        let holder = contents.registrations.iter().find(|registration| registration.holds)?.party.clone();
        Some(Reservation { terms, holder: (terms.sharing != Sharing::AllRegistrants).then_some(holder) })
    };
    let reservation =
        contents.reservation.as_ref().map(|name| reservation(name).ok_or("its reservation makes no sense"));
    let keys: BTreeMap<_, _> = contents.registrations.iter().map(|it| (it.party.clone(), it.key)).collect();
    let generation = contents.generation;
    let persists = contents.until_end_of_boot.is_none();
    Ok(Reservations {
        generation,
        persists,
        keys,
        reservation: reservation.transpose()?,
        lost: false,
        write_through: contents.write_through,
    })
}

/// Names this boot of the machine.
pub fn boot_id() -> Option<String> {
    Some(std::fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?.trim().into())
}

/// Only for the process that holds the state folder, or the pool.
#[derive(Debug)]
pub struct ReservationFiles {
    folder: PathBuf,
    boot: String,
}

impl ReservationFiles {
    pub(super) fn new(folder: &Path) -> Self {
        Self { folder: folder.into(), boot: boot_id().unwrap_or_default() }
    }

    /// Those of one volume in a pool. They outlast a boot, since a standby has another.
    pub fn in_pool(folder: &Path) -> Self {
        Self { folder: folder.into(), boot: String::new() }
    }

    /// `notes` is told if they cannot be read. No host may then use the volume.
    pub fn load_or_lose(&self, volume: Uuid, notes: &mut Vec<String>) -> Reservations {
        self.load(Identity(volume.into_bytes())).unwrap_or_else(|error| {
            notes.push(error.to_string());
            Reservations { lost: true, ..Reservations::default() }
        })
    }

    fn path(&self, volume: Identity) -> PathBuf {
        self.folder.join(format!("reservations-{}.json", Uuid::from_bytes(volume.0)))
    }

    pub fn load(&self, volume: Identity) -> Result<Reservations, StateError> {
        let path = self.path(volume);
        let bytes = folder::read(&path).map_err(|error| error.to_string());
        let decoded =
            bytes.and_then(|bytes| bytes.map(|bytes| decode_reservations(volume, &bytes, &self.boot)).transpose());
        decoded.map(Option::unwrap_or_default).map_err(|cause| StateError::ReservationsLost { path, cause })
    }

    /// A file that stays does no harm.
    pub(super) fn remove(&self, volume: Identity) {
        let _ = std::fs::remove_file(self.path(volume));
    }

    pub fn save(&self, volume: Identity, reservations: &Reservations) -> Result<(), StateError> {
        folder::replace(&self.path(volume), &encode_reservations(volume, reservations, &self.boot))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const VOLUME: Identity = Identity([7; 16]);

    fn example(persists: bool) -> Reservations {
        let iscsi =
            Registrant::Iscsi { name: "iqn.a".into(), isid: [0x80, 0, 0, 0, 0, 1], target: "iqn.t".into(), port: 2 };
        let (srp, nvme) = (
            Registrant::Srp { id: [3; 16], address: None, target: "iqn.t".into(), port: 1 },
            Registrant::Nvme { id: [4; 16], nqn: "nqn.b".into() },
        );
        let reservation = Some(Reservation { terms: Terms::ALL[2], holder: Some(srp.clone()) });
        Reservations {
            generation: 5,
            persists,
            keys: [(iscsi, u64::MAX), (srp, 2), (nvme, 3)].into(),
            reservation,
            ..Reservations::default()
        }
    }

    #[test]
    fn a_file_of_version_1_opens_whole() {
        assert_eq!(decode_reservations(VOLUME, include_bytes!("reservations1.json"), "boot"), Ok(example(true)));
    }

    #[test]
    fn only_what_a_host_has_asked_to_persist_outlives_the_machines_boot() {
        let after =
            |persists, boot| decode_reservations(VOLUME, &encode_reservations(VOLUME, &example(persists), "one"), boot);
        assert_eq!(
            [after(false, "one"), after(false, ""), after(true, "two")],
            [false, false, true].map(|it| Ok(example(it)))
        );
        assert_eq!(after(false, "two"), Ok(Reservations::default()));
    }

    #[test]
    fn a_write_cache_that_was_turned_off_stays_off_after_the_machines_boot() {
        let stored = encode_reservations(VOLUME, &Reservations { write_through: true, ..example(false) }, "one");
        let after = decode_reservations(VOLUME, &stored, "two");
        assert_eq!(after, Ok(Reservations { write_through: true, ..Reservations::default() }));
    }

    #[test]
    fn no_cut_or_flipped_bit_reads_as_anything_else() {
        let bytes = encode_reservations(VOLUME, &example(false), "one");
        let is_safe =
            |damaged: &[u8]| decode_reservations(VOLUME, damaged, "one").ok().is_none_or(|read| read == example(false));
        for at in 0..bytes.len() {
            assert!(is_safe(&bytes[..at]));
            (0..8)
                .for_each(|bit| assert!(is_safe(&[&bytes[..at], &[bytes[at] ^ 1 << bit], &bytes[at + 1..]].concat())));
        }
        assert!(decode_reservations(Identity([8; 16]), &bytes, "one").is_err());
    }
}
