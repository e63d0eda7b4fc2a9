//! Reservation Register, Acquire, Release and Report.

use tiderace_bdev::{Expected, Registrant, Request, Reservations, Terms};
use zerocopy::{FromZeros, IntoBytes};

use crate::ranges::entry;
use crate::wire::fabrics::DYNAMIC_CONTROLLER;
use crate::wire::reservations::{
    AcquireData, RegisterData, RegisteredController, ReleaseData, ReservationCommand, ReservationStatus, cptpl, racqa,
    rrega, rrela,
};
use crate::wire::zero_padded;
use crate::{Status, opcode};

/// The values of RTYPE, in the order that [`Terms`] wants.
const TYPES: [u8; 6] = [1, 2, 3, 4, 5, 6];

/// Of the keys that come with the command.
pub(crate) fn data_bytes(opcode: u8) -> usize {
    match opcode {
        opcode::RESERVATION_REGISTER => size_of::<RegisterData>(),
        opcode::RESERVATION_ACQUIRE => size_of::<AcquireData>(),
        _ => size_of::<ReleaseData>(),
    }
}

/// What a Register, Acquire or Release asks for.
pub(crate) fn request(opcode: u8, command: ReservationCommand, data: &[u8]) -> Result<Request, Status> {
    match opcode {
        opcode::RESERVATION_REGISTER => register(command, entry(data, 0)?),
        _ if command.iekey() => Err(Status::INVALID_FIELD),
        opcode::RESERVATION_ACQUIRE => acquire(command, entry(data, 0)?),
        _ => release(command, entry(data, 0)?),
    }
}

fn register(command: ReservationCommand, data: RegisterData) -> Result<Request, Status> {
    let crkey = data.crkey.get();
    let nrkey = data.nrkey.get();
    let (expected, new_key) = match command.action() {
        // To a SCSI host, which shares these, a key of zero is no registration.
        rrega::REGISTER if nrkey == 0 => return Err(Status::INVALID_FIELD),
        rrega::REGISTER => (Expected::Unregistered, nrkey),
        rrega::UNREGISTER if command.iekey() => (Expected::Registered, 0),
        rrega::REPLACE if command.iekey() => (Expected::Anything, nrkey),
        rrega::UNREGISTER | rrega::REPLACE if crkey == 0 => return Err(Status::RESERVATION_CONFLICT),
        rrega::UNREGISTER => (Expected::Key(crkey), 0),
        // Linux unregisters by replacing its key with zero.
        rrega::REPLACE => (Expected::Key(crkey), nrkey),
        _ => return Err(Status::INVALID_FIELD),
    };
    let persists = match command.cptpl() {
        cptpl::NO_CHANGE => None,
        cptpl::CLEAR => Some(false),
        cptpl::SET => Some(true),
        _ => return Err(Status::INVALID_FIELD),
    };
    Ok(Request::Register { expected, new_key, persists, all_ports: false })
}

fn acquire(command: ReservationCommand, data: AcquireData) -> Result<Request, Status> {
    let key = data.crkey.get();
    let victim = data.prkey.get();
    let terms = Terms::from_code(command.rtype, TYPES);
    match command.action() {
        racqa::ACQUIRE => Ok(Request::Reserve { key, terms: terms.ok_or(Status::INVALID_FIELD)? }),
        racqa::PREEMPT => Ok(Request::Preempt { key, victim, terms, aborts: false }),
        racqa::PREEMPT_AND_ABORT => Ok(Request::Preempt { key, victim, terms, aborts: true }),
        _ => Err(Status::INVALID_FIELD),
    }
}

fn release(command: ReservationCommand, data: ReleaseData) -> Result<Request, Status> {
    let key = data.crkey.get();
    let terms = Terms::from_code(command.rtype, TYPES);
    match command.action() {
        rrela::RELEASE => Ok(Request::Release { key, terms: terms.ok_or(Status::INVALID_FIELD)? }),
        rrela::CLEAR => Ok(Request::Clear { key }),
        _ => Err(Status::INVALID_FIELD),
    }
}

/// Fills all of `data` with the extended report, as far as it fits.
pub(crate) fn report(all: &Reservations, data: &mut [u8]) {
    data.fill(0);
    let mut header = ReservationStatus::new_zeroed();
    header.generation.set(all.generation);
    header.rtype = all.reservation.as_ref().map_or(0, |reservation| reservation.terms.code(TYPES));
    header.regctl.set(u16::try_from(all.keys.len()).unwrap_or(u16::MAX));
    header.ptpls = u8::from(all.persists);
    let (start, rest) = data.split_at_mut(data.len().min(size_of::<ReservationStatus>()));
    start.copy_from_slice(&header.as_bytes()[..start.len()]);

    for (place, (registrant, key)) in rest.chunks_mut(size_of::<RegisteredController>()).zip(&all.keys) {
        let mut controller = RegisteredController::new_zeroed();
        controller.cntlid.set(DYNAMIC_CONTROLLER);
        controller.rcsts = u8::from(all.holds(registrant));
        controller.rkey.set(*key);
        controller.hostid = match registrant {
            Registrant::Nvme { id, .. } | Registrant::Srp { id, .. } => *id,
            Registrant::Iscsi { isid, .. } => zero_padded(isid),
        };
        place.copy_from_slice(&controller.as_bytes()[..place.len()]);
    }
}
