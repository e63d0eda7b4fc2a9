//! A session's part in an upgrade: coming to rest, and going on in the next process.

use std::time::Duration;

use tiderace_handover::IscsiSession;
use tiderace_reactor::Time;

use super::{Phase, Session, Settings};
use crate::message::FullFeature;
use crate::parameters::Parameters;
use crate::pdu::{Header, opcode};
use crate::timers::Timers;
use crate::window::Window;

/// How far a connection's login had got, as `Login::restore` has found.
pub struct Resumed(pub(crate) LoginProgress);

pub(crate) enum LoginProgress {
    NotBegun,
    UnderWay,
    Complete(Box<FullFeature>),
}

impl Session {
    /// Whether it has no open command, and owes its host nothing.
    pub fn is_at_rest(&mut self) -> bool {
        matches!(self.phase, Phase::AwaitingLogin | Phase::Login | Phase::FullFeature)
            && self.commands.tasks().is_at_rest()
            && self.request.is_none()
            && !self.negotiating
    }

    /// The volume of some open command.
    pub fn volume_in_use(&mut self) -> Option<u16> {
        self.commands.tasks().volume_in_use()
    }

    pub(crate) fn awaits_data(&self) -> bool {
        self.commands.awaits_data()
    }

    /// Whether this PDU has data for an open command.
    pub(crate) fn awaits(&mut self, header: &Header) -> bool {
        header.opcode() == opcode::DATA_OUT && self.commands.awaits(header)
    }

    /// `None` during the login.
    pub(crate) fn parameters(&self) -> Option<&Parameters> {
        self.is_logged_in().then_some(&self.parameters)
    }

    /// It must be at rest.
    pub fn save(&self, now: Time) -> IscsiSession {
        let numbers = self.window.numbers();
        IscsiSession {
            cid: self.cid,
            exp_cmd_sn: numbers.exp_cmd_sn.get(),
            stat_sn: numbers.stat_sn.get(),
            has_unanswered_ping: self.timers.has_unanswered_ping(),
            heard_at_ns: self.timers.received_at().as_nanos(),
            input_delay_ns: u64::try_from(self.backlog.all_delays(now).as_nanos()).unwrap_or(u64::MAX),
        }
    }

    pub fn restore(settings: Settings, saved: &IscsiSession, Resumed(login): Resumed, now: Time) -> Self {
        let mut session = Self::new(settings, now);
        session.cid = saved.cid;
        session.window = Window::new(settings.window, saved.exp_cmd_sn, saved.stat_sn);
        session.timers = Timers::resumed(Time::from_nanos(saved.heard_at_ns), saved.has_unanswered_ping, now);
        if saved.input_delay_ns > 0 {
            session.input_is_delayed(Duration::from_nanos(saved.input_delay_ns));
        }
        match login {
            LoginProgress::NotBegun => {}
            LoginProgress::UnderWay => session.phase = Phase::Login,
            LoginProgress::Complete(full_feature) => session.enter_full_feature(*full_feature),
        }
        session
    }
}
