//! The composite temperature and its thresholds, which every controller must have (NVMe 1.4, 5.21.1.4).
//!
//! We have no thermometer. The standard lets the value stand for no physical point, so it is a nominal one.

use crate::Status;
use crate::wire::features::bits;

pub(super) const NOMINAL_KELVIN: u16 = 298;
pub(super) const WARNING_KELVIN: u16 = 343;
pub(super) const CRITICAL_KELVIN: u16 = 358;

pub(super) struct Thresholds {
    pub over: u16,
    pub under: u16,
}

impl Default for Thresholds {
    fn default() -> Self {
        Self { over: WARNING_KELVIN, under: 0 }
    }
}

/// Whether the feature's value names the lower threshold. Only a Set Features may name all sensors.
fn names_lower(value: u32, is_set: bool) -> Result<bool, Status> {
    let sensor = value & bits::TMPSEL;
    let is_known_sensor = sensor == bits::TMPSEL_COMPOSITE || (sensor == bits::TMPSEL_ALL && is_set);
    match value & bits::THSEL {
        bits::THSEL_OVER if is_known_sensor => Ok(false),
        bits::THSEL_UNDER if is_known_sensor => Ok(true),
        _ => Err(Status::INVALID_FIELD),
    }
}

impl Thresholds {
    pub fn get(&self, value: u32) -> Result<u32, Status> {
        let kelvin = if names_lower(value, false)? { self.under } else { self.over };
        Ok((value & (bits::TMPSEL | bits::THSEL)) | u32::from(kelvin))
    }

    pub fn set(&mut self, value: u32) -> Result<(), Status> {
        let threshold = if names_lower(value, true)? { &mut self.under } else { &mut self.over };
        *threshold = u16::try_from(value & bits::TMPTH).unwrap_or(u16::MAX);
        Ok(())
    }

    pub fn is_crossed(&self) -> bool {
        NOMINAL_KELVIN >= self.over || NOMINAL_KELVIN <= self.under
    }
}
