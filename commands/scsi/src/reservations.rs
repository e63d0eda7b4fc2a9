//! PERSISTENT RESERVE IN and OUT (SPC-4, 6.15 and 6.16), and RESERVE and RELEASE (SPC-2).

use std::mem::offset_of;

use tiderace_bdev::{Expected, MAX_NAME_BYTES, Registrant, Request, Reservations, Terms};
use tiderace_reactor::{narrow, wide};
use zerocopy::big_endian::U64;
use zerocopy::{FromBytes, FromZeros};

use crate::cdb::Cdb;
use crate::command::{Work, split_list};
use crate::reply::{Reply, length};
use crate::sense::Sense;
use crate::wire::cdb::{PersistentReserveOut, Reserve6};
use crate::wire::opcode::{
    CLEAR, PREEMPT, PREEMPT_AND_ABORT, READ_KEYS, READ_RESERVATION, REGISTER, REGISTER_AND_IGNORE, REGISTER_AND_MOVE,
    RELEASE, REPORT_CAPABILITIES, RESERVE,
};
use crate::wire::reservations::{
    BasicList, Capabilities, FullStatusDescriptor, IscsiTransportId, MoveList, ReportHeader, ReservationDescriptor,
    SrpTransportId,
};

/// SCSI's codes for the reservation types, in the order of [`Terms::ALL`].
const TYPES: [u8; 6] = [1, 3, 5, 6, 7, 8];
const LONGEST_TRANSPORT_ID_BYTES: usize = 256;

pub(crate) fn reserve_or_release(cdb: &Cdb) -> Result<Work, Sense> {
    cdb.forbid(offset_of!(Reserve6, flags), Reserve6::THIRD_PARTY_OR_EXTENT)?;
    Ok(Work::reply(0, 0))
}

fn terms(cdb: &Cdb) -> Result<Terms, Sense> {
    // The scope must be the logical unit, which is zero.
    let code = cdb.view::<PersistentReserveOut>().scope_and_type;
    Terms::from_code(code, TYPES).ok_or(Sense::invalid_field(offset_of!(PersistentReserveOut, scope_and_type)))
}

pub(crate) fn out(cdb: &Cdb, offered: u32) -> Result<Work, Sense> {
    let len = cdb.view::<PersistentReserveOut>().parameter_list_length.get();
    if !(size_of::<BasicList>()..=size_of::<MoveList>() + LONGEST_TRANSPORT_ID_BYTES).contains(&wide(len)) {
        return Err(Sense::PARAMETER_LIST_LENGTH_ERROR);
    }
    Ok(Work::parameters(len, len, offered))
}

/// What a PERSISTENT RESERVE OUT asks for, once its parameter list has come.
pub(crate) fn request(cdb: &Cdb, registrant: &Registrant, buffer: &[u8]) -> Result<Request, Sense> {
    let list = &buffer[..wide(cdb.view::<PersistentReserveOut>().parameter_list_length.get())];
    let action = cdb.service_action();
    if action == REGISTER_AND_MOVE {
        let (list, rest) = split_list::<MoveList>(list)?;
        return Ok(Request::Move {
            key: list.reservation_key.get(),
            to: destination(registrant, list, rest).ok_or(Sense::INVALID_FIELD_IN_PARAMETER_LIST)?,
            new_key: list.service_action_reservation_key.get(),
            unregisters: list.flags & MoveList::UNREG != 0,
            persists: list.flags & MoveList::APTPL != 0,
        });
    }
    let (list, rest) = split_list::<BasicList>(list)?;
    if list.flags & BasicList::SPEC_I_PT != 0 {
        return Err(Sense::INVALID_FIELD_IN_PARAMETER_LIST);
    }
    if !rest.is_empty() {
        return Err(Sense::PARAMETER_LIST_LENGTH_ERROR);
    }
    let key = list.reservation_key.get();
    let new_key = list.service_action_reservation_key.get();
    let persists = list.flags & BasicList::APTPL != 0;
    let all_ports = list.flags & BasicList::ALL_TG_PT != 0;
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

/// The I_T nexus that a REGISTER AND MOVE names. It is at the same target.
fn destination(from: &Registrant, list: &MoveList, rest: &[u8]) -> Option<Registrant> {
    let (Registrant::Iscsi { target, .. } | Registrant::Srp { target, .. }) = from else { return None };
    let port = list.relative_target_port_identifier.get();
    let transport_id = rest.get(..wide(list.transport_id_length.get()))?;
    match *transport_id.first()? {
        SrpTransportId::SRP => {
            let (transport_id, _) = SrpTransportId::ref_from_prefix(transport_id).ok()?;
            let id = transport_id.initiator_port_identifier;
            // Without a GUID it names no one host.
            let has_guid = !id.ends_with(&[0; 8]);
            has_guid.then(|| Registrant::Srp { id, address: None, target: target.clone(), port })
        }
        IscsiTransportId::WITH_ISID => {
            let (_, padded) = IscsiTransportId::ref_from_prefix(transport_id).ok()?;
            let text = str::from_utf8(padded.split(|&byte| byte == 0).next()?).ok()?.to_ascii_lowercase();
            let (name, isid) = text.rsplit_once(IscsiTransportId::SEPARATOR)?;
            if name.len() > MAX_NAME_BYTES || isid.len() != IscsiTransportId::ISID_DIGITS {
                return None;
            }
            let isid = *u64::from_str_radix(isid, 16).ok()?.to_be_bytes().last_chunk()?;
            Some(Registrant::Iscsi { name: name.into(), isid, target: target.clone(), port })
        }
        _ => None,
    }
}

fn put_transport_id(registrant: &Registrant, reply: &mut Reply) {
    const HEXADECIMAL: &[u8; 16] = b"0123456789abcdef";
    let binary = |format_and_protocol, id: &[u8; 16]| SrpTransportId {
        format_and_protocol,
        reserved: [0; 7],
        initiator_port_identifier: *id,
    };
    match registrant {
        Registrant::Iscsi { name, isid, .. } => {
            let header = reply.reserve();
            reply.put(name.as_bytes());
            reply.put(IscsiTransportId::SEPARATOR);
            for byte in isid {
                reply.put(&[HEXADECIMAL[usize::from(byte >> 4)], HEXADECIMAL[usize::from(byte & 0x0f)]]);
            }
            reply.terminate_and_pad(name.len() + IscsiTransportId::SEPARATOR.len() + IscsiTransportId::ISID_DIGITS);
            reply.fill_in(header, |len| IscsiTransportId {
                format_and_protocol: IscsiTransportId::WITH_ISID,
                reserved: 0,
                additional_length: length(len),
            });
        }
        Registrant::Srp { id, .. } => reply.put(&binary(SrpTransportId::SRP, id)),
        Registrant::Nvme { id, .. } => reply.put(&binary(SrpTransportId::NO_SPECIFIC_PROTOCOL, id)),
    }
}

/// PERSISTENT RESERVE IN.
pub(crate) fn report(cdb: &Cdb, all: &Reservations, reply: &mut Reply) {
    if cdb.service_action() == REPORT_CAPABILITIES {
        reply.put(&capabilities(all));
        return;
    }
    let header = reply.reserve();
    match cdb.service_action() {
        READ_KEYS => {
            for &key in all.keys.values() {
                reply.put(&U64::new(key));
            }
        }
        READ_RESERVATION => put_reservation(all, reply),
        _ => put_full_status(all, reply),
    }
    reply.fill_in(header, |len| ReportHeader {
        generation: all.generation.into(),
        additional_length: narrow(len).into(),
    });
}

fn capabilities(all: &Reservations) -> Capabilities {
    let persistence = if all.persists { Capabilities::PTPL_A } else { 0 };
    Capabilities {
        length: length(size_of::<Capabilities>()),
        capability_flags: Capabilities::RLR_C | Capabilities::CRH | Capabilities::ATP_C | Capabilities::PTPL_C,
        state_flags: Capabilities::TMV | Capabilities::ALLOW_COMMANDS | persistence,
        type_mask: Capabilities::ALL_SIX_TYPES.into(),
        reserved: [0; 2],
    }
}

fn put_reservation(all: &Reservations, reply: &mut Reply) {
    let Some(reservation) = &all.reservation else { return };
    // One that all registrants hold has no key.
    let key = reservation.holder.as_ref().and_then(|holder| all.keys.get(holder)).copied().unwrap_or(0);
    reply.put(&ReservationDescriptor {
        reservation_key: key.into(),
        scope_and_type: reservation.terms.code(TYPES),
        ..ReservationDescriptor::new_zeroed()
    });
}

fn put_full_status(all: &Reservations, reply: &mut Reply) {
    for (registrant, &key) in &all.keys {
        let mut descriptor = FullStatusDescriptor {
            reservation_key: key.into(),
            relative_target_port_identifier: registrant.port().unwrap_or(0).into(),
            ..FullStatusDescriptor::new_zeroed()
        };
        if all.holds(registrant) {
            descriptor.flags = FullStatusDescriptor::R_HOLDER;
            descriptor.scope_and_type = all.reservation.as_ref().map_or(0, |reservation| reservation.terms.code(TYPES));
        }
        let place = reply.reserve();
        put_transport_id(registrant, reply);
        reply.fill_in(place, |len| FullStatusDescriptor {
            additional_descriptor_length: narrow(len).into(),
            ..descriptor
        });
    }
}
