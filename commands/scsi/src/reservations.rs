//! PERSISTENT RESERVE IN and OUT (SPC-4, 6.15 and 6.16), and RESERVE and RELEASE (SPC-2).

use tiderace_bdev::{Expected, Registrant, Request, Reservations, Terms};

use crate::command::Work;
use crate::reply::Reply;
use crate::{Cdb, Sense};

const TYPES: [u8; 6] = [1, 3, 5, 6, 7, 8];
const LIST_BYTES: u32 = 24;
/// With the longest TransportID.
const MOVE_LIST_BYTES: u32 = LIST_BYTES + 256;

const REGISTER: u8 = 0;
const RESERVE: u8 = 1;
const RELEASE: u8 = 2;
const CLEAR: u8 = 3;
const PREEMPT: u8 = 4;
const PREEMPT_AND_ABORT: u8 = 5;
const REGISTER_AND_IGNORE: u8 = 6;
const REGISTER_AND_MOVE: u8 = 7;

const SRP: u8 = 0x04;
const ISCSI_WITH_ISID: u8 = 0x45;
const NO_SCSI_PROTOCOL: u8 = 0x0f;

/// For RESERVE and RELEASE.
pub(crate) fn of_unit(cdb: &Cdb) -> Result<Work, Sense> {
    const THIRD_PARTY_OR_EXTENT: u8 = 0x1f;
    cdb.forbid(1, THIRD_PARTY_OR_EXTENT)?;
    Ok(Work::reply(0, 0))
}

fn terms(cdb: &Cdb) -> Result<Terms, Sense> {
    // The upper half is the scope, which must be the logical unit.
    Terms::from_code(cdb.0[2], TYPES).ok_or(Sense::invalid_field(2))
}

pub(crate) fn out(cdb: &Cdb, offered: u32) -> Result<Work, Sense> {
    match cdb.u32(5) {
        len @ LIST_BYTES..=MOVE_LIST_BYTES => Ok(Work::parameters(len, len, offered)),
        _ => Err(Sense::PARAMETER_LIST_LENGTH),
    }
}

pub(crate) fn request(cdb: &Cdb, registrant: &Registrant, buffer: &[u8]) -> Result<Request, Sense> {
    const PERSIST: u8 = 0x01;
    const UNREGISTER: u8 = 0x02;
    const ALL_PORTS: u8 = 0x04;
    const SPECIFY_INITIATORS: u8 = 0x08;
    let (action, list) = (cdb.service_action(), &buffer[..tiderace_reactor::wide(cdb.u32(5))]);
    let (words, _) = list.as_chunks();
    let (key, new_key, flags) = (u64::from_be_bytes(words[0]), u64::from_be_bytes(words[1]), list[20]);
    if action == REGISTER_AND_MOVE {
        let (to, flags) = (destination(registrant, list).ok_or(Sense::INVALID_PARAMETER)?, list[17]);
        return Ok(Request::Move {
            key,
            to,
            new_key,
            unregisters: flags & UNREGISTER != 0,
            persists: flags & PERSIST != 0,
        });
    }
    if flags & SPECIFY_INITIATORS != 0 {
        return Err(Sense::INVALID_PARAMETER);
    }
    if cdb.u32(5) != LIST_BYTES {
        return Err(Sense::PARAMETER_LIST_LENGTH);
    }
    let (persists, all_ports) = (flags & PERSIST != 0, flags & ALL_PORTS != 0);
    let register = |expected| Request::Register { expected, new_key, persists: Some(persists), all_ports };
    Ok(match action {
        REGISTER => register(Expected::Key(key)),
        REGISTER_AND_IGNORE => register(Expected::Anything),
        RESERVE => Request::Reserve { key, terms: terms(cdb)? },
        RELEASE => Request::Release { key, terms: terms(cdb)? },
        CLEAR => Request::Clear { key },
        PREEMPT | PREEMPT_AND_ABORT => {
            Request::Preempt { key, victim: new_key, terms: terms(cdb).ok(), aborts: action == PREEMPT_AND_ABORT }
        }
        _ => Request::ReplaceLost { new_key, terms: terms(cdb)?, persists },
    })
}

/// The nexus that a REGISTER AND MOVE names. It is at the same target.
fn destination(from: &Registrant, list: &[u8]) -> Option<Registrant> {
    let (Registrant::Iscsi { target, .. } | Registrant::Srp { target, .. }) = from else { return None };
    let (port, len) = (u16::from_be_bytes([list[18], list[19]]), u32::from_be_bytes(*list[20..].first_chunk()?));
    let id = list[24..].get(..tiderace_reactor::wide(len))?;
    match *id.first()? {
        SRP => {
            // Without a GUID it names no one host.
            let id = *id.get(8..)?.first_chunk().filter(|id| id[8..] != [0; 8])?;
            Some(Registrant::Srp { id, address: None, target: target.clone(), port })
        }
        ISCSI_WITH_ISID => {
            let text = str::from_utf8(id.get(4..)?.split(|&byte| byte == 0).next()?).ok()?.to_ascii_lowercase();
            let (name, isid) = text
                .rsplit_once(",i,0x")
                .filter(|(name, isid)| name.len() <= Registrant::MAX_NAME_BYTES && isid.len() == 12)?;
            let isid = *u64::from_str_radix(isid, 16).ok()?.to_be_bytes().last_chunk()?;
            Some(Registrant::Iscsi { name: name.into(), isid, target: target.clone(), port })
        }
        _ => None,
    }
}

fn transport_id(registrant: &Registrant, reply: &mut Reply) {
    match registrant {
        Registrant::Iscsi { name, isid, .. } => reply.put(&[ISCSI_WITH_ISID, 0]).counted::<2>(|reply| {
            reply.put(name.as_bytes()).put(b",i,0x");
            for digit in isid.iter().flat_map(|byte| [byte >> 4, byte & 0x0f]) {
                reply.put(&[b"0123456789abcdef"[usize::from(digit)]]);
            }
            reply.zeroes(4 - (name.len() + 17) % 4);
        }),
        Registrant::Srp { id, .. } => reply.put(&[SRP]).zeroes(7).put(id),
        Registrant::Nvme { id, .. } => reply.put(&[NO_SCSI_PROTOCOL]).zeroes(7).put(id),
    };
}

/// PERSISTENT RESERVE IN.
pub(crate) fn report(cdb: &Cdb, all: &Reservations, reply: &mut Reply) {
    const READ_KEYS: u8 = 0;
    const READ_RESERVATION: u8 = 1;
    const REPORT_CAPABILITIES: u8 = 2;
    const REPLACES_LOST_SHARES_WITH_RESERVE_ALL_PORTS_AND_PERSISTS: u8 = 0x95;
    /// TEST UNIT READY passes any reservation, and MODE SENSE a write-exclusive one.
    const TYPES_ARE_GIVEN_AND_COMMANDS_ALLOWED: u8 = 0xb0;
    const EVERY_TYPE: u16 = 0xea01;
    if cdb.service_action() == REPORT_CAPABILITIES {
        let flags = TYPES_ARE_GIVEN_AND_COMMANDS_ALLOWED | u8::from(all.persists);
        reply.u16(8).put(&[REPLACES_LOST_SHARES_WITH_RESERVE_ALL_PORTS_AND_PERSISTS, flags]).u16(EVERY_TYPE).u16(0);
        return;
    }
    let code = all.reservation.as_ref().map_or(0, |reservation| reservation.terms.code(TYPES));
    reply.u32(all.generation).counted::<4>(|reply| match cdb.service_action() {
        READ_KEYS => all.keys.values().for_each(|&key| _ = reply.u64(key)),
        READ_RESERVATION => all.reservation.iter().for_each(|reservation| {
            let key = reservation.holder.as_ref().and_then(|holder| all.keys.get(holder));
            reply.u64(key.map_or(0, |key| *key)).zeroes(5).put(&[code, 0, 0]);
        }),
        _ => all.keys.iter().for_each(|(registrant, &key)| {
            let held = if all.holds(registrant) { [1, code] } else { [0, 0] };
            reply.u64(key).zeroes(4).put(&held).zeroes(4).u16(registrant.port().unwrap_or(0));
            reply.counted::<4>(|reply| transport_id(registrant, reply));
        }),
    });
}
