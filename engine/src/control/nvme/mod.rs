//! The control core's part of NVMe over Fabrics: how connections become queues, and queues make up controllers.

mod association;
mod controllers;
mod grants;
mod logins;
mod outbox;
mod view;

pub(super) use self::controllers::{AdminCommand, Controllers};
pub(super) use self::grants::Grants;
pub(super) use self::logins::{LoginCommand, NvmeLogins, PendingConnect};
pub(super) use self::outbox::Output;
pub(super) use self::view::{DiscoveryLog, View};
