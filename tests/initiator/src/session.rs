//! The full feature phase. A session answers pings and R2Ts only while one of its methods is waiting.

use std::collections::{HashMap, VecDeque};
use std::time::Instant;

use crate::error::require;
use crate::keys::{Keys, Negotiated};
use crate::pdu::{NO_TAG, Pdu, field, flag, management, opcode};
use crate::sequence::Sequence;
use crate::task::Task;
use crate::{Command, Error, PATIENCE, Response, Result, Sense, TcpWire, Wire, cdb};

/// Names a submitted command.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Tag {
    pub task_tag: u32,
    pub cmd_sn: u32,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Discovered {
    pub name: String,
    /// Each as `HOST:PORT,GROUP`.
    pub addresses: Vec<String>,
}

pub struct Session<W = TcpWire> {
    /// For sending what the session itself would not.
    pub wire: W,
    /// Every key that the target sent during login.
    pub answer: Keys,
    pub negotiated: Negotiated,
    /// How many of the target's pings have been answered.
    pub pings_answered: usize,
    sequence: Sequence,
    last_task_tag: u32,
    tasks: HashMap<u32, (Tag, Task)>,
    /// In the order of their arrival.
    finished: VecDeque<(Tag, Response)>,
    /// The task tag and response opcode of the one request that is not a command.
    awaited: Option<(u32, u8)>,
    reply: Option<Pdu>,
}

impl<W: Wire> Session<W> {
    pub(crate) fn new(wire: W, sequence: Sequence, answer: Keys, negotiated: Negotiated) -> Self {
        Self {
            wire,
            answer,
            negotiated,
            pings_answered: 0,
            sequence,
            last_task_tag: 0,
            tasks: HashMap::new(),
            finished: VecDeque::new(),
            awaited: None,
            reply: None,
        }
    }

    /// How many more commands the target has room for.
    pub fn window(&self) -> u32 {
        self.sequence.window()
    }

    pub fn new_task_tag(&mut self) -> u32 {
        self.last_task_tag = self.last_task_tag.wrapping_add(1) % NO_TAG;
        self.last_task_tag
    }

    /// Fills in the next CmdSN and ExpStatSN, without using the CmdSN up.
    pub fn stamp(&self, pdu: Pdu) -> Pdu {
        self.sequence.stamp(pdu)
    }

    /// Like [`stamp`](Self::stamp), but uses the CmdSN up if this kind of PDU takes one.
    pub fn number(&mut self, pdu: Pdu) -> Pdu {
        let pdu = self.stamp(pdu);
        if !pdu.is_immediate() && pdu.opcode() != opcode::DATA_OUT {
            self.sequence.cmd_sn = self.sequence.cmd_sn.wrapping_add(1);
        }
        pdu
    }

    /// Sends a command once the window has room for it.
    pub fn submit(&mut self, command: Command) -> Result<Tag> {
        self.serve_until(|session| session.window() > 0)?;
        let tag = Tag { task_tag: self.new_task_tag(), cmd_sn: self.sequence.cmd_sn };
        let (task, pdus) = Task::start(tag.task_tag, command, self.negotiated);
        self.tasks.insert(tag.task_tag, (tag, task));
        pdus.into_iter().try_for_each(|pdu| self.send(pdu))?;
        Ok(tag)
    }

    pub fn wait(&mut self, tag: Tag) -> Result<Response> {
        self.serve_until(|session| !session.is_pending(tag))?;
        let index = self.finished.iter().position(|(finished, _)| *finished == tag);
        Ok(index.and_then(|index| self.finished.remove(index)).expect("the command was aborted or waited for").1)
    }

    /// The response that came first among those not yet taken.
    pub fn wait_any(&mut self) -> Result<(Tag, Response)> {
        self.serve_until(|session| !session.finished.is_empty() || session.tasks.is_empty())?;
        Ok(self.finished.pop_front().expect("no command is in flight"))
    }

    pub fn run(&mut self, command: Command) -> Result<Response> {
        let tag = self.submit(command)?;
        self.wait(tag)
    }

    pub fn is_pending(&self, tag: Tag) -> bool {
        self.tasks.contains_key(&tag.task_tag)
    }

    /// Waits until the target has asked for the data of a [held](Command::held) write.
    pub fn wait_for_r2t(&mut self, tag: Tag) -> Result<()> {
        self.serve_until(|session| {
            session.tasks.get(&tag.task_tag).is_none_or(|(_, task)| !task.solicited.is_empty())
        })?;
        require!(self.is_pending(tag), "a held write ended without an R2T: {:?}", self.finished.back());
        Ok(())
    }

    /// Takes the answers to a held write's R2Ts, for a test to damage, delay or drop.
    pub fn take_data_out(&mut self, tag: Tag) -> Vec<Pdu> {
        let pdus = self.tasks.get_mut(&tag.task_tag).map(|(_, task)| task.answer_r2ts()).unwrap_or_default();
        pdus.into_iter().map(|pdu| self.stamp(pdu)).collect()
    }

    /// Lets a held write go on.
    pub fn release(&mut self, tag: Tag) -> Result<()> {
        if let Some((_, task)) = self.tasks.get_mut(&tag.task_tag) {
            task.command.held = false;
        }
        self.take_data_out(tag).iter().try_for_each(|pdu| self.wire.send(pdu))
    }

    /// Takes the LUN's unit attentions, and returns them.
    pub fn clear_attention(&mut self, lun: u16) -> Result<Vec<Sense>> {
        let mut seen = Vec::new();
        loop {
            let response = self.run(Command::plain(lun, cdb::test_unit_ready()))?;
            match response.sense {
                Some(sense @ Sense(0x06, ..)) => seen.push(sense),
                _ => return response.good().map(|_| seen),
            }
            require!(seen.len() < 8, "unit attentions do not clear: {seen:?}");
        }
    }

    /// Sends a NOP-Out, and checks the echo.
    pub fn ping(&mut self, data: &[u8]) -> Result<()> {
        let request = Pdu::nop_out(self.new_task_tag(), NO_TAG).with_data(data);
        let reply = self.request(request, opcode::NOP_IN)?;
        require!(reply.get(field::TRANSFER_TAG) == NO_TAG, "a ping's reply has a transfer tag");
        require!(reply.data == data, "a ping came back with other data");
        Ok(())
    }

    /// Returns the [`management`] response. After it, any PDU for that command is a violation.
    pub fn abort(&mut self, lun: u16, tag: Tag) -> Result<u8> {
        let request = Pdu::management(self.new_task_tag(), management::ABORT_TASK, lun)
            .with(field::REFERENCED_TAG, tag.task_tag)
            .with(field::REFERENCED_CMD_SN, tag.cmd_sn);
        let response = self.request(request, opcode::MANAGEMENT_RESPONSE)?.header[2];
        if response == management::COMPLETE {
            self.tasks.remove(&tag.task_tag);
        }
        Ok(response)
    }

    /// A [`management`] function on a whole LUN or target. After it, any PDU for its commands is a violation.
    pub fn manage(&mut self, function: u8, lun: u16) -> Result<u8> {
        let request = Pdu::management(self.new_task_tag(), function, lun);
        let response = self.request(request, opcode::MANAGEMENT_RESPONSE)?.header[2];
        if response == management::COMPLETE {
            self.tasks.retain(|_, (_, task)| task.command.lun != lun && function != management::TARGET_WARM_RESET);
        }
        Ok(response)
    }

    /// A text exchange, through all its continuations.
    pub fn text(&mut self, keys: &Keys) -> Result<Keys> {
        let task_tag = self.new_task_tag();
        let mut request = Pdu::text(task_tag, NO_TAG, &keys.encode());
        let mut text = Vec::new();
        loop {
            let reply = self.request(request, opcode::TEXT_RESPONSE)?;
            text.extend_from_slice(&reply.data);
            let transfer_tag = reply.get(field::TRANSFER_TAG);
            require!(reply.has(flag::FINAL) == (transfer_tag == NO_TAG), "text: F bit and transfer tag disagree");
            if reply.has(flag::FINAL) {
                require!(!reply.has(flag::CONTINUE), "a text response is both final and continued");
                return Keys::parse(&text);
            }
            require!(!reply.data.is_empty() && text.len() < 16 << 20, "a text response does not end");
            request = Pdu::text(task_tag, transfer_tag, &[]);
            request.header[8..16].copy_from_slice(&reply.header[8..16]);
        }
    }

    /// `which` is `All`, a target's name, or empty for this session's target.
    pub fn send_targets(&mut self, which: &str) -> Result<Vec<Discovered>> {
        let mut targets: Vec<Discovered> = Vec::new();
        for (key, value) in self.text(&Keys::of(&[("SendTargets", which)]))?.0 {
            match (key.as_str(), targets.last_mut()) {
                ("TargetName", _) => targets.push(Discovered { name: value, addresses: Vec::new() }),
                ("TargetAddress", Some(target)) => target.addresses.push(value),
                _ => return Err(Error::Violation(format!("{key}={value} in a SendTargets answer"))),
            }
        }
        Ok(targets)
    }

    pub fn logout(&mut self) -> Result<()> {
        let request = Pdu::logout(self.new_task_tag());
        let response = self.request(request, opcode::LOGOUT_RESPONSE)?.header[2];
        require!(response == 0, "logout response {response}");
        Ok(())
    }

    /// Waits for the target to close the connection. Pings are answered, so a peer timeout does not count.
    pub fn wait_closed(&mut self) -> Result<()> {
        let deadline = Instant::now() + PATIENCE;
        loop {
            match self.serve_one(deadline) {
                Err(Error::Closed) => return Ok(()),
                Ok(()) | Err(Error::Rejected { .. }) => {}
                Err(error) => return Err(error),
            }
        }
    }

    /// Handles what the target sends until the condition holds.
    pub fn serve_until(&mut self, done: impl Fn(&Self) -> bool) -> Result<()> {
        let deadline = Instant::now() + PATIENCE;
        while !done(self) {
            self.serve_one(deadline)?;
        }
        Ok(())
    }

    /// Sends a request that is not a SCSI command, and waits for its reply.
    pub fn request(&mut self, request: Pdu, reply_opcode: u8) -> Result<Pdu> {
        self.serve_until(|session| request.is_immediate() || session.window() > 0)?;
        self.awaited = Some((request.get(field::TASK_TAG), reply_opcode));
        self.send(request)?;
        self.serve_until(|session| session.reply.is_some())?;
        Ok(self.reply.take().expect("just waited for"))
    }

    fn send(&mut self, pdu: Pdu) -> Result<()> {
        let pdu = self.number(pdu);
        self.wire.send(&pdu)
    }

    /// Receives and handles one PDU.
    pub fn serve_one(&mut self, deadline: Instant) -> Result<()> {
        let pdu = self.wire.receive(deadline)?;
        let length = pdu.data.len();
        require!(length <= self.negotiated.receive_segment, "a data segment of {length} bytes");
        self.sequence.observe(&pdu)?;
        let task_tag = pdu.get(field::TASK_TAG);
        match pdu.opcode() {
            opcode::RESPONSE | opcode::DATA_IN | opcode::R2T => self.on_task_pdu(&pdu),
            opcode::REJECT => Err(Error::Rejected { reason: pdu.header[2] }),
            opcode::ASYNC_MESSAGE => Ok(()),
            opcode::NOP_IN if task_tag == NO_TAG => {
                require!(length == 0, "a target's ping carries data");
                if pdu.get(field::TRANSFER_TAG) == NO_TAG {
                    return Ok(());
                }
                self.pings_answered += 1;
                self.send(Pdu::ping_reply(&pdu))
            }
            opcode => {
                let awaited = self.awaited.take();
                require!(awaited == Some((task_tag, opcode)), "opcode {opcode:#04x} for unknown tag {task_tag:#x}");
                self.reply = Some(pdu);
                Ok(())
            }
        }
    }

    fn on_task_pdu(&mut self, pdu: &Pdu) -> Result<()> {
        let task_tag = pdu.get(field::TASK_TAG);
        let Some((tag, mut task)) = self.tasks.remove(&task_tag) else {
            return Err(Error::Violation(format!("opcode {:#04x} for unknown task {task_tag:#x}", pdu.opcode())));
        };
        match pdu.opcode() {
            opcode::R2T => task.on_r2t(pdu)?,
            opcode::DATA_IN => task.on_data_in(pdu)?,
            _ => {}
        }
        if pdu.opcode() == opcode::RESPONSE {
            self.finished.push_back((tag, task.finish(pdu, &pdu.data)?));
        } else if pdu.opcode() == opcode::DATA_IN && pdu.has(flag::STATUS) {
            self.finished.push_back((tag, task.finish(pdu, &[])?));
        } else {
            let answers = if task.command.held { Vec::new() } else { task.answer_r2ts() };
            self.tasks.insert(task_tag, (tag, task));
            answers.into_iter().try_for_each(|pdu| self.send(pdu))?;
        }
        Ok(())
    }
}
