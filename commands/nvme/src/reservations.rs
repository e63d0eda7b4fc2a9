//! Reservation Register, Acquire, Release and Report.

use tiderace_bdev::{Expected, Registrant, Request, Reservations, Terms};

use crate::{Status, opcode, put};

const TYPES: [u8; 6] = [1, 2, 3, 4, 5, 6];
const ENTRY_BYTES: usize = 64;

/// Of the keys that come with the command.
pub(crate) fn data_bytes(opcode: u8) -> u32 {
    if opcode == opcode::RESERVATION_RELEASE { 8 } else { 16 }
}

/// `control` is the command's dword 10.
pub(crate) fn request(opcode: u8, control: u32, data: &[u8]) -> Result<Request, Status> {
    let [flags, code, _, top] = control.to_le_bytes();
    let (action, ignores_key, (keys, _)) = (flags & 0x07, flags & 0x08 != 0, data.as_chunks());
    let (key, other_key, terms) =
        (u64::from_le_bytes(keys[0]), u64::from_le_bytes(keys[1]), Terms::from_code(code, TYPES));
    let register = |expected, new_key| match top >> 6 {
        1 => Err(Status::INVALID_FIELD),
        change => {
            Ok(Request::Register { expected, new_key, persists: (change > 0).then_some(change == 3), all_ports: false })
        }
    };
    let present = if ignores_key { Expected::Registered } else { Expected::Key(key) };
    match (opcode, action) {
        // To a SCSI host, which shares these, a key of zero is no registration.
        (opcode::RESERVATION_REGISTER, 0) if other_key == 0 => Err(Status::INVALID_FIELD),
        (opcode::RESERVATION_REGISTER, 1 | 2) if key == 0 && !ignores_key => Err(Status::RESERVATION_CONFLICT),
        (opcode::RESERVATION_REGISTER, 0) => register(Expected::Unregistered, other_key),
        (opcode::RESERVATION_REGISTER, 1) => register(present, 0),
        (opcode::RESERVATION_REGISTER, 2) if ignores_key => register(Expected::Anything, other_key),
        // Linux unregisters by replacing its key with zero.
        (opcode::RESERVATION_REGISTER, 2) => register(present, other_key),
        _ if ignores_key => Err(Status::INVALID_FIELD),
        (opcode::RESERVATION_ACQUIRE, 0) => Ok(Request::Reserve { key, terms: terms.ok_or(Status::INVALID_FIELD)? }),
        (opcode::RESERVATION_ACQUIRE, 1 | 2) => {
            Ok(Request::Preempt { key, victim: other_key, terms, aborts: action == 2 })
        }
        (opcode::RESERVATION_RELEASE, 0) => Ok(Request::Release { key, terms: terms.ok_or(Status::INVALID_FIELD)? }),
        (opcode::RESERVATION_RELEASE, 1) => Ok(Request::Clear { key }),
        _ => Err(Status::INVALID_FIELD),
    }
}

/// Fills all of `data` with the extended report, as far as it fits.
pub(crate) fn report(all: &Reservations, data: &mut [u8]) {
    const ANY_CONTROLLER: [u8; 2] = [0xff; 2];
    let mut header = [0; ENTRY_BYTES];
    put(&mut header, 0, &all.generation.to_le_bytes());
    header[4] = all.reservation.as_ref().map_or(0, |reservation| reservation.terms.code(TYPES));
    put(&mut header, 5, &all.keys.len().to_le_bytes()[..2]);
    header[9] = all.persists.into();
    let entries = all.keys.iter().map(|(registrant, key)| {
        let mut entry = [0; ENTRY_BYTES];
        put(&mut entry, 0, &ANY_CONTROLLER);
        entry[2] = all.holds(registrant).into();
        put(&mut entry, 8, &key.to_le_bytes());
        match registrant {
            Registrant::Nvme { id, .. } | Registrant::Srp { id, .. } => put(&mut entry, 16, id),
            Registrant::Iscsi { isid, .. } => put(&mut entry, 16, isid),
        }
        entry
    });
    data.fill(0);
    for (place, entry) in data.chunks_mut(ENTRY_BYTES).zip([header].into_iter().chain(entries)) {
        place.copy_from_slice(&entry[..place.len()]);
    }
}
