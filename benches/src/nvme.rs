//! As much of an NVMe/TCP host as a load needs. Each connection has a controller of its own, without keep-alive.

use tiderace_nvme::wire::command::Sgl;
use tiderace_nvme::wire::fabrics::{
    ConnectCommand, ConnectData, DYNAMIC_CONTROLLER, Property, cap, cc, csts, fctype, property,
};
use tiderace_nvme::wire::features::{Features, fid};
use tiderace_nvme::wire::identify::{IdController, IdNamespace, Identify, cns};
use tiderace_nvme::wire::io::ReadWrite;
use tiderace_nvme::wire::logs::{DISCOVERY_RECORD_BYTES, DiscoveryEntry, DiscoveryHeader, GetLogPage, lid};
use tiderace_nvme::wire::zero_padded;
use tiderace_nvme::{ADMIN_QUEUE_ENTRIES, COMMAND_BYTES, Command, DISCOVERY_NQN, Status, opcode};
use tiderace_nvmf::wire::tcp::{
    CapsuleCmd, CapsuleResp, CommonHeader, IcReq, IcResp, MAX_PDA, TransferHeader, data_alignment, flag, pdu_type,
};
use tiderace_reactor::{narrow, wide};
use tiderace_settings::MAX_NAME_BYTES;
use zerocopy::{FromBytes, FromZeros, IntoBytes};

use super::socket::Socket;
use super::url::Url;
use super::wire::{receive_up_to, send};
use super::{Attached, DataPdu, Disk, Event, Io, LARGEST_BYTES, Load, PATIENCE, Result, Wire, failure};

/// Of every PDU that a target sends after its ICResp.
const HEADER_BYTES: usize = size_of::<CapsuleResp>();
const NOT_NVME: &str = "the target does not speak NVMe/TCP; check the URL's scheme and port";

struct Queue {
    nsid: u32,
    block_size: u32,
    max_capsule_data: usize,
    max_data: u32,
    /// Of the data in our PDUs.
    alignment: u8,
    /// The controller lives as long as this stays open.
    _admin: Option<Socket>,
}

/// The structure that the target's bytes start with.
#[inline]
fn decode<T: FromBytes>(bytes: &[u8]) -> Result<T> {
    match T::read_from_prefix(bytes) {
        Ok((structure, _)) => Ok(structure),
        Err(_) => Err(NOT_NVME.into()),
    }
}

/// Adds a PDU whose data, if it has any, starts at `pdo`.
#[inline]
fn push(header: &[u8], pdo: u8, data: &[u8], out: &mut Vec<u8>) {
    let start = out.len();
    out.extend_from_slice(header);
    out.resize(start + header.len().max(usize::from(pdo)), 0);
    out.extend_from_slice(data);
}

impl Queue {
    fn open(url: &Url, subsystem: &str, host: &str) -> Result<(Socket, Self)> {
        let mut stream = match &url.tls_key {
            Some(key) => Socket::with_tls(url.connect()?, key, host, subsystem)?,
            None => url.connect()?.into(),
        };
        let mut request = IcReq::new_zeroed();
        request.common = CommonHeader::new::<IcReq>(pdu_type::IC_REQ);
        send(&mut stream, request.as_bytes())?;
        let mut received = Vec::new();
        receive_up_to(&mut stream, &mut received, size_of::<IcResp>())?;
        let response: IcResp = decode(&received)?;
        if response.common.pdu_type != pdu_type::IC_RESP || response.cpda > MAX_PDA {
            return Err(NOT_NVME.into());
        }
        let queue = Self {
            nsid: url.unit,
            block_size: 512,
            max_capsule_data: 8192,
            max_data: response.maxh2cdata.get().max(4096),
            alignment: data_alignment(response.cpda),
            _admin: None,
        };
        Ok((stream, queue))
    }

    /// For a PDU with the header `H` and this data.
    #[inline]
    fn common_header<H>(&self, kind: u8, data: &[u8]) -> CommonHeader {
        let mut common = CommonHeader::new::<H>(kind);
        if !data.is_empty() {
            common.pdo = common.hlen.next_multiple_of(self.alignment);
            common.plen.set(narrow(usize::from(common.pdo) + data.len()));
        }
        common
    }

    #[inline]
    fn push_command(&self, mut command: Command, len: u32, inline: &[u8], out: &mut Vec<u8>) {
        command.sgl.length.set(len);
        command.sgl.identifier = if inline.is_empty() { Sgl::TRANSPORT_DATA_BLOCK } else { Sgl::DATA_BLOCK_OFFSET };
        let common = self.common_header::<CapsuleCmd>(pdu_type::CAPSULE_CMD, inline);
        let header = CapsuleCmd { common, command };
        push(header.as_bytes(), common.pdo, inline, out);
    }

    /// Gives the command's result, and `read` bytes of data.
    fn ask(&mut self, stream: &mut Socket, command: Command, data: &[u8], read: usize) -> Result<(u64, Vec<u8>)> {
        let mut out = Vec::new();
        self.push_command(command, narrow(data.len() + read), data, &mut out);
        send(stream, &out)?;
        let mut received: Vec<u8> = Vec::new();
        for _ in 0..=read {
            let mut pdu = Vec::new();
            receive_up_to(stream, &mut pdu, HEADER_BYTES)?;
            let common: CommonHeader = decode(&pdu)?;
            receive_up_to(stream, &mut pdu, wide(common.plen.get()).clamp(HEADER_BYTES, read + 256))?;
            let result = match self.parse(&pdu, &mut out)? {
                Some((Event::Data { bytes, last, .. }, _)) => {
                    received.extend_from_slice(bytes);
                    last.then_some(0)
                }
                Some((Event::Succeeded { .. }, _)) => Some(decode::<CapsuleResp>(&pdu)?.completion.result.get()),
                _ => break,
            };
            match result {
                Some(result) if received.len() == read => return Ok((result, received)),
                None if received.len() <= read => {}
                _ => break,
            }
        }
        Err(NOT_NVME.into())
    }

    /// For a command whose data is one `T` from the target.
    fn read<T: FromBytes>(&mut self, stream: &mut Socket, command: Command) -> Result<T> {
        let (_, data) = self.ask(stream, command, &[], size_of::<T>())?;
        decode(&data)
    }

    /// Gives the controller's ID.
    fn connect(&mut self, stream: &mut Socket, identity: &ConnectData, qid: u16, sqsize: u16) -> Result<u16> {
        let mut fields = ConnectCommand::new_zeroed();
        fields.qid.set(qid);
        fields.sqsize.set(sqsize);
        let command = Command::new_fabrics(fctype::CONNECT, &fields);
        let refused =
            |error| format!("Connect was refused: {error}; check the NQN, and that the target allows this host");
        let (result, _) = self.ask(stream, command, identity.as_bytes(), 0).map_err(refused)?;
        Ok((result & 0xffff) as u16)
    }

    fn get_property(&mut self, stream: &mut Socket, offset: u32, size: u8) -> Result<u64> {
        let mut fields = Property::new_zeroed();
        fields.attrib = size;
        fields.ofst.set(offset);
        let (value, _) = self.ask(stream, Command::new_fabrics(fctype::PROPERTY_GET, &fields), &[], 0)?;
        Ok(value)
    }

    fn enable_controller(&mut self, stream: &mut Socket) -> Result<()> {
        let mut fields = Property::new_zeroed();
        fields.ofst.set(property::CC);
        fields.value.set(cc::EN | cc::IOSQES_64_BYTES | cc::IOCQES_16_BYTES);
        self.ask(stream, Command::new_fabrics(fctype::PROPERTY_SET, &fields), &[], 0)?;
        let began = std::time::Instant::now();
        while self.get_property(stream, property::CSTS, Property::FOUR_BYTES)? & u64::from(csts::RDY) == 0 {
            if began.elapsed() > PATIENCE {
                return Err("the controller never becomes ready; check the target's log".into());
            }
        }
        Ok(())
    }

    /// An admin queue of an enabled controller, with the data for the Connect of its I/O queue.
    fn admin(url: &Url, subsystem: &str, host: &str) -> Result<(Socket, Self, ConnectData)> {
        let (mut stream, mut queue) = Self::open(url, subsystem, host)?;
        let mut identity = ConnectData::new_zeroed();
        identity.hostid = uuid::Uuid::new_v4().into_bytes();
        identity.cntlid.set(DYNAMIC_CONTROLLER);
        identity.subnqn = zero_padded(subsystem.as_bytes());
        identity.hostnqn = zero_padded(host.as_bytes());
        let controller = queue.connect(&mut stream, &identity, 0, ADMIN_QUEUE_ENTRIES - 1)?;
        identity.cntlid.set(controller);
        queue.enable_controller(&mut stream)?;
        Ok((stream, queue, identity))
    }
}

/// Reads one record of the discovery log. The header is record 0.
fn get_discovery_record(index: u64) -> Command {
    let bytes = narrow(DISCOVERY_RECORD_BYTES);
    let mut fields = GetLogPage::new_zeroed();
    fields.lid = lid::DISCOVERY;
    fields.numd.set(bytes / 4 - 1);
    fields.lpo.set(index * u64::from(bytes));
    Command::new(opcode::GET_LOG_PAGE, 0, &fields)
}

pub(super) fn discover(url: &Url, host: &str) -> Result<Vec<String>> {
    const MOST_RECORDS: u64 = 4096;
    let (mut stream, mut queue, _) = Queue::admin(url, DISCOVERY_NQN, host)?;
    let header: DiscoveryHeader = queue.read(&mut stream, get_discovery_record(0))?;
    let mut names = Vec::new();
    for index in 1..=header.numrec.get().min(MOST_RECORDS) {
        let entry: DiscoveryEntry = queue.read(&mut stream, get_discovery_record(index))?;
        if entry.subtype == DiscoveryEntry::SUBTYPE_NVM {
            let name = String::from_utf8_lossy(&entry.subnqn[..MAX_NAME_BYTES]);
            names.push(name.trim_end_matches(['\0', ' ']).to_owned());
        }
    }
    Ok(names)
}

pub(super) fn attach(url: &Url, host: &str, _: u16, load: &Load) -> Result<Attached> {
    let (mut admin_stream, mut admin, identity) = Queue::admin(url, &url.name, host)?;
    let mqes = admin.get_property(&mut admin_stream, property::CAP, Property::EIGHT_BYTES)? & cap::MQES;
    let identify = |nsid: u32, structure: u8| Command::new(opcode::IDENTIFY, nsid, &Identify { cns: structure });
    let controller: IdController = admin.read(&mut admin_stream, identify(0, cns::CONTROLLER))?;
    let namespace: IdNamespace = admin.read(&mut admin_stream, identify(url.unit, cns::NAMESPACE))?;
    let mut one_queue = Features::new_zeroed();
    one_queue.fid = fid::NUMBER_OF_QUEUES;
    admin.ask(&mut admin_stream, Command::new(opcode::SET_FEATURES, 0, &one_queue), &[], 0)?;
    let lbads = namespace.format_in_use().lbads;
    if !(9..=16).contains(&lbads) {
        return Err(format!("there is no namespace {}; put another NSID at the end of the URL", url.unit).into());
    }

    let largest_bytes =
        if (1..=11).contains(&controller.mdts) { IdController::PAGE_BYTES << controller.mdts } else { LARGEST_BYTES };
    // A queue has one entry more than it can have commands.
    let commands = load.commands(largest_bytes).min(u16::try_from(mqes).unwrap_or(u16::MAX)).max(1);
    let (mut stream, mut queue) = Queue::open(url, &url.name, host)?;
    queue.connect(&mut stream, &identity, 1, commands)?;
    let block_size: u32 = 1 << lbads;
    let capsule_bytes = wide(controller.ioccsz.get()) * wide(IdController::CAPSULE_UNIT_BYTES);
    let max_capsule_data = capsule_bytes.saturating_sub(COMMAND_BYTES);
    let bytes = namespace.nsze.get().saturating_mul(u64::from(block_size));
    let wire = Box::new(Queue { block_size, max_capsule_data, _admin: Some(admin_stream), ..queue });
    Ok(Attached { stream, wire, disk: Disk { bytes, block_size, largest_bytes }, commands })
}

impl Wire for Queue {
    fn has_room(&self) -> bool {
        true
    }

    fn submit(&mut self, Io { tag, offset, len, writes, data }: Io, out: &mut Vec<u8>) {
        let opcode = if writes { opcode::WRITE } else { opcode::READ };
        let mut fields = ReadWrite::new_zeroed();
        fields.slba.set(offset / u64::from(self.block_size));
        fields.nlb.set(u16::try_from(len / self.block_size - 1).unwrap_or(u16::MAX));
        let mut command = Command::new(opcode, self.nsid, &fields);
        command.cid.set(tag);
        self.push_command(command, len, data, out);
    }

    /// A capsule has all of a write's data, or none.
    fn immediate_bytes(&self, len: u32) -> u32 {
        if wide(len) <= self.max_capsule_data { len } else { 0 }
    }

    fn largest_data_pdu(&self) -> u32 {
        self.max_data
    }

    fn send_data(&mut self, pdu: DataPdu, data: &[u8], out: &mut Vec<u8>) {
        let ttag = (pdu.token & 0xffff) as u16;
        let mut common = self.common_header::<TransferHeader>(pdu_type::H2C_DATA, data);
        if pdu.is_last {
            common.flags = flag::LAST_PDU;
        }
        let header = TransferHeader::new(common, pdu.tag, ttag, pdu.offset, narrow(data.len()));
        push(header.as_bytes(), common.pdo, data, out);
    }

    fn parse<'a>(&mut self, bytes: &'a [u8], _: &mut Vec<u8>) -> Result<Option<(Event<'a>, usize)>> {
        let Ok((common, _)) = CommonHeader::read_from_prefix(bytes) else { return Ok(None) };
        let Some(pdu) = bytes.get(..wide(common.plen.get()).max(HEADER_BYTES)) else { return Ok(None) };
        let event = match common.pdu_type {
            pdu_type::CAPSULE_RESP => {
                let completion = decode::<CapsuleResp>(pdu)?.completion;
                let tag = completion.cid.get();
                match completion.status_code() {
                    0 => Event::Succeeded { tag },
                    // For one, a write that a newer one has overtaken.
                    code if code == Status::INTERNAL_PATH_ERROR.code() => Event::Retry { tag },
                    code => return Err(failure::nvme(code).into()),
                }
            }
            pdu_type::C2H_DATA => {
                let header: TransferHeader = decode(pdu)?;
                let bytes = pdu.get(usize::from(common.pdo)..).ok_or(NOT_NVME)?;
                let last = common.flags & flag::SUCCESS != 0;
                Event::Data { tag: header.cccid.get(), offset: header.offset.get(), bytes, last }
            }
            pdu_type::R2T => {
                let r2t: TransferHeader = decode(pdu)?;
                let token = u32::from(r2t.ttag.get());
                Event::WantsData { tag: r2t.cccid.get(), offset: r2t.offset.get(), len: r2t.length.get(), token }
            }
            kind => return Err(format!("the target broke off with PDU type {kind}; check its log").into()),
        };
        Ok(Some((event, pdu.len())))
    }
}
