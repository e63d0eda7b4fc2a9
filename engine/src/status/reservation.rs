//! A volume's reservations, as `status` gives them.

use schemars::JsonSchema;
use serde::Serialize;
use tiderace_bdev::Policy;

#[derive(Clone, Debug, Serialize, JsonSchema)]
pub struct Reservation {
    /// `None` while nobody has reserved the volume.
    pub kind: Option<&'static str>,
    /// `None` also if all registrants hold it.
    pub holder: Option<String>,
    pub generation: u32,
    pub persists: bool,
    pub registrations: Vec<Registration>,
}

#[derive(Clone, Debug, Serialize, JsonSchema)]
pub struct Registration {
    pub host: String,
    pub port_id: Option<u16>,
    /// In hexadecimal, since not every reader of JSON keeps 64 bits.
    pub key: String,
}

impl Reservation {
    pub fn of(Policy { reservations: all, reserved_by, .. }: &Policy) -> Self {
        let (kind, holder) = match (&all.reservation, reserved_by) {
            _ if all.lost => (Some("lost"), None),
            (Some(reservation), _) => (Some(reservation.terms.name()), reservation.holder.as_ref()),
            (None, holder) => (holder.as_ref().map(|_| "unit"), holder.as_ref()),
        };
        let registrations = all.keys.iter();
        Self {
            kind,
            holder: holder.map(ToString::to_string),
            generation: all.generation,
            persists: all.persists,
            registrations: registrations
                .map(|(registrant, key)| Registration {
                    host: registrant.to_string(),
                    port_id: registrant.port(),
                    key: format!("{key:#x}"),
                })
                .collect(),
        }
    }
}
