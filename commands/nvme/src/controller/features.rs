//! Get Features and Set Features. None can be saved.

use std::collections::BTreeMap;
use std::time::Duration;

use super::temperature::Thresholds;
use super::{Answer, Change, Controller, Reply, Subsystem};
use crate::wire::command::ALL_NAMESPACES;
use crate::wire::features::{Features, bits, fid};
use crate::{Command, MAX_IO_QUEUES, Namespace, Status};

/// Features that a host may set and read back, and that we meet whatever their value.
pub(super) struct Settings {
    /// Each queue has a connection of its own, so none waits for another's burst.
    pub arbitration: u32,
    /// There is one power state. This holds the workload hint.
    pub power_management: u32,
    pub write_atomicity: u32,
    /// By NSID, in units of 100 ms. We never retry what a disk has failed.
    pub recovery_limits: BTreeMap<u32, u32>,
    pub temperature: Thresholds,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            arbitration: bits::BURST_WITHOUT_LIMIT,
            power_management: 0,
            write_atomicity: 0,
            recovery_limits: BTreeMap::new(),
            temperature: Thresholds::default(),
        }
    }
}

impl Controller {
    fn feature_value(&self, command: &Command) -> Result<u32, Status> {
        let fields: Features = command.dwords();
        let of_namespace = |values: &BTreeMap<u32, u32>| {
            self.named_namespace(command).map(|namespace| values.get(&namespace.id).copied().unwrap_or(0))
        };
        match fields.fid {
            fid::ASYNC_EVENT_CONFIG => Ok(self.events.enabled),
            fid::KEEP_ALIVE_TIMER => Ok(u32::try_from(self.keep_alive.as_millis()).unwrap_or(u32::MAX)),
            _ if self.is_discovery() => Err(Status::INVALID_FIELD),
            fid::ARBITRATION => Ok(self.settings.arbitration),
            fid::POWER_MANAGEMENT => Ok(self.settings.power_management),
            fid::TEMPERATURE_THRESHOLD => self.settings.temperature.get(fields.value.get()),
            // nvme-cli and others ask without naming a namespace.
            fid::ERROR_RECOVERY if matches!(command.nsid.get(), 0 | ALL_NAMESPACES) => {
                Ok(self.settings.recovery_limits.values().next().copied().unwrap_or(0))
            }
            fid::ERROR_RECOVERY => of_namespace(&self.settings.recovery_limits),
            fid::WRITE_ATOMICITY => Ok(self.settings.write_atomicity),
            fid::RESERVATION_NOTIFICATION_MASK => of_namespace(&self.reservation_log.masks),
            fid::VOLATILE_WRITE_CACHE => Ok(if self.namespaces.writes_through() { 0 } else { bits::WCE }),
            fid::NUMBER_OF_QUEUES => {
                // There are as many completion queues as submission queues.
                let less_one = u32::from(self.granted_queues - 1);
                Ok((less_one << 16) | less_one)
            }
            _ => Err(Status::INVALID_FIELD),
        }
    }

    fn named_namespace(&self, command: &Command) -> Result<Namespace, Status> {
        self.namespaces.get(command.nsid.get()).ok_or(Status::INVALID_NAMESPACE)
    }

    /// Those that a Set Features is for.
    fn named_namespaces(&self, command: &Command) -> Result<Vec<Namespace>, Status> {
        if command.nsid.get() == ALL_NAMESPACES {
            return Ok(self.namespaces.iter().collect());
        }
        Ok(vec![self.named_namespace(command)?])
    }

    pub(super) fn set_persistence(&self, command: &Command, all: &impl Subsystem) -> Result<Answer, Status> {
        let fields: Features = command.dwords();
        let named = self.named_namespaces(command)?;
        if fields.saves() {
            return Err(Status::FEATURE_NOT_SAVEABLE);
        }
        if !named.iter().all(|namespace| all.volume(namespace.volume).may_be_bound_by(namespace.read_only)) {
            return Err(Status::WRITE_PROTECTED);
        }
        let volumes = named.iter().map(|namespace| namespace.volume).collect();
        Ok(Answer::Persist { volumes, persists: fields.value.get() & bits::PTPL != 0 })
    }

    pub(super) fn get_feature(
        &self,
        command: &Command,
        host_bytes: u32,
        all: &impl Subsystem,
    ) -> Result<Reply, Status> {
        let fields: Features = command.dwords();
        if !fields.selects_current() {
            return Err(Status::INVALID_FIELD);
        }
        match fields.fid {
            fid::HOST_IDENTIFIER if host_bytes == 16 && fields.value.get() & bits::EXHID != 0 => {
                Ok(Reply::data(self.host_id.to_vec()))
            }
            fid::RESERVATION_PERSISTENCE => {
                let namespace = self.named_namespace(command)?;
                Ok(Reply::value(all.policy(namespace.volume).reservations.persists))
            }
            _ => self.feature_value(command).map(Reply::value),
        }
    }

    /// Gives the command's result.
    pub(super) fn set_feature(&mut self, command: &Command, all: &impl Subsystem) -> Result<u32, Status> {
        let fields: Features = command.dwords();
        if self.is_discovery() && !matches!(fields.fid, fid::ASYNC_EVENT_CONFIG | fid::KEEP_ALIVE_TIMER) {
            return Err(Status::INVALID_FIELD);
        }
        if fields.saves() {
            return Err(Status::FEATURE_NOT_SAVEABLE);
        }
        let value = fields.value.get();
        match fields.fid {
            fid::ASYNC_EVENT_CONFIG => {
                self.events.enabled = value & (self.supported_notices() | self.supported_warnings());
                self.report_events();
            }
            fid::RESERVATION_NOTIFICATION_MASK => {
                for namespace in self.named_namespaces(command)? {
                    self.reservation_log.masks.insert(namespace.id, value & bits::NOTIFICATION_TYPES);
                }
            }
            fid::ARBITRATION => self.settings.arbitration = value & bits::ARBITRATION_FIELDS,
            fid::POWER_MANAGEMENT if value & bits::POWER_STATE == 0 => {
                self.settings.power_management = value & bits::WORKLOAD_HINT;
            }
            fid::TEMPERATURE_THRESHOLD => {
                let was_crossed = self.settings.temperature.is_crossed();
                self.settings.temperature.set(value)?;
                if self.settings.temperature.is_crossed() && !was_crossed {
                    self.temperature_crossed();
                }
            }
            fid::ERROR_RECOVERY if value & bits::DULBE == 0 => {
                for namespace in self.named_namespaces(command)? {
                    self.settings.recovery_limits.insert(namespace.id, value & bits::TLER);
                }
            }
            fid::WRITE_ATOMICITY => self.settings.write_atomicity = value & bits::DN,
            // A fabric's host names itself in its Connect.
            fid::HOST_IDENTIFIER => return Err(Status::SEQUENCE_ERROR),
            fid::KEEP_ALIVE_TIMER => {
                self.keep_alive = Duration::from_millis(u64::from(value));
                self.changes.push(Change::KeepAlive(self.keep_alive()));
            }
            fid::VOLATILE_WRITE_CACHE => self.namespaces.set_write_through(value & bits::WCE == 0),
            fid::NUMBER_OF_QUEUES if self.open_queues > 0 => return Err(Status::SEQUENCE_ERROR),
            fid::NUMBER_OF_QUEUES => {
                let (nsqr, ncqr) = fields.queues_requested();
                let wanted = nsqr.max(ncqr).checked_add(1).ok_or(Status::INVALID_FIELD)?.min(MAX_IO_QUEUES);
                self.granted_queues = wanted.min(all.io_queues_on_offer());
                self.changes.push(Change::QueuesGranted { wanted, granted: self.granted_queues });
                return self.feature_value(command);
            }
            _ => return Err(Status::INVALID_FIELD),
        }
        Ok(0)
    }
}
