//! What a login over TCP takes to the next process, in an upgrade. It need not be complete.

use tiderace_bdev::MAX_UNSOLICITED_BYTES;
use tiderace_handover::{Bytes, IscsiLogin, IscsiParameters, IscsiSecurity, IscsiSessionId};

use super::chap::{self, Challenge};
use super::discovery::TextExchange;
use super::{Directory, Login, Portal, Security, SessionId};
use crate::parameters::{LENGTHS, MAX_BURST_BYTES, Parameters, Transport};
use crate::session::{LoginProgress, Resumed};

fn restore_parameters(saved: &IscsiParameters) -> Result<Parameters, &'static str> {
    let are_legal = [saved.max_recv_data_segment_length, saved.max_burst_length].iter().all(|it| LENGTHS.contains(it));
    if !are_legal || saved.max_burst_length > MAX_BURST_BYTES || saved.first_burst_length > MAX_UNSOLICITED_BYTES {
        return Err("it has negotiated lengths that this program does not take");
    }
    Ok(Parameters {
        header_digest: saved.header_digest,
        data_digest: saved.data_digest,
        max_send_segment: saved.max_recv_data_segment_length,
        max_burst: saved.max_burst_length,
        first_burst: saved.first_burst_length,
        initial_r2t: saved.initial_r2t,
        immediate_data: saved.immediate_data,
        ..Parameters::default()
    })
}

fn restore_security(saved: &IscsiSecurity) -> Result<Security, &'static str> {
    Ok(match saved {
        IscsiSecurity::Open => Security::Open,
        IscsiSecurity::ChapChosen => Security::Chosen,
        &IscsiSecurity::Challenged { chap_a: number, chap_i: id, ref chap_c } => {
            let algorithm = chap::algorithm(number).ok_or("it authenticates with an unknown algorithm")?;
            Security::Challenged(Challenge { number, algorithm, id, bytes: chap_c.0.clone() })
        }
        IscsiSecurity::Passed => Security::Passed,
    })
}

impl Login {
    /// `None` for one that has been refused.
    pub fn save(&self) -> Option<IscsiLogin> {
        let security = match &self.security {
            Security::Open => IscsiSecurity::Open,
            Security::Chosen => IscsiSecurity::ChapChosen,
            Security::Challenged(it) => {
                IscsiSecurity::Challenged { chap_a: it.number, chap_i: it.id, chap_c: Bytes(it.bytes.clone()) }
            }
            Security::Passed => IscsiSecurity::Passed,
            Security::Refused => return None,
        };
        let save_id = |SessionId { initiator, isid, target, group }| IscsiSessionId {
            initiator,
            isid,
            target,
            portal_group_tag: group,
        };
        let (text_request, response) = self.exchange.unfinished();
        let parameters = &self.parameters;
        Some(IscsiLogin {
            tsih: self.handle,
            window: self.portal.window,
            stage: self.stage,
            id: self.id.clone().map(save_id),
            security,
            parameters: IscsiParameters {
                header_digest: parameters.header_digest,
                data_digest: parameters.data_digest,
                max_recv_data_segment_length: parameters.max_send_segment,
                max_burst_length: parameters.max_burst,
                first_burst_length: parameters.first_burst,
                initial_r2t: parameters.initial_r2t,
                immediate_data: parameters.immediate_data,
            },
            has_declared_segment: self.declared_segment,
            request_so_far: Bytes(if self.is_complete() { text_request } else { &self.text }.to_vec()),
            unsent_response: Bytes(response.to_vec()),
        })
    }

    /// A host that had been admitted is admitted again, with the names that it has `proven`. `port_id` is that of its port.
    pub fn restore(
        saved: &IscsiLogin,
        port_id: u16,
        proven: Vec<String>,
        directory: &impl Directory,
    ) -> Result<(Self, Resumed), &'static str> {
        let restore_id = |id: &IscsiSessionId| SessionId {
            initiator: id.initiator.clone(),
            isid: id.isid,
            target: id.target.clone(),
            group: id.portal_group_tag,
        };
        let mut login = Self {
            security: restore_security(&saved.security)?,
            proven,
            stage: saved.stage,
            id: saved.id.as_ref().map(restore_id),
            parameters: restore_parameters(&saved.parameters)?,
            declared_segment: saved.has_declared_segment,
            ..Self::new(Portal { transport: Transport::Tcp, group: port_id, window: saved.window }, saved.tsih)
        };
        let has_passed = matches!(login.security, Security::Passed);
        if has_passed && let Some(SessionId { initiator, target: Some(target), .. }) = &login.id {
            login.admission =
                Some(directory.admit(initiator, target, &login.proven).map_err(|_| "its target would not admit it")?);
        }
        let request = saved.request_so_far.0.clone();
        if !login.is_complete() {
            login.text = request;
            let progress = if login.stage.is_some() { LoginProgress::UnderWay } else { LoginProgress::NotBegun };
            return Ok((login, Resumed(progress)));
        }
        if !has_passed || login.id.is_none() {
            return Err("its login has ended without its first steps");
        }
        login.exchange = TextExchange::resumed(request, saved.unsent_response.0.clone());
        let full_feature = login.full_feature().map_err(|_| "there is no memory for its commands")?;
        Ok((login, Resumed(LoginProgress::Complete(full_feature))))
    }
}
