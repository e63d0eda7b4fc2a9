//! Just enough of an NVMe/TCP host to move single blocks. It shares no code with the target.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};

use tiderace_test_initiator::PATIENCE;

const NQN: &str = "nqn.2026-12.local.tiderace:disk0";

/// For namespace 1, with blocks of 512 bytes.
pub struct NvmeHost {
    admin: Queue,
    io: Queue,
    number: u8,
    controller: u16,
}

pub struct Queue(TcpStream);

/// A capsule with its data. Each field is given with its offset.
fn capsule(opcode: u8, fields: &[(usize, u64)], data: &[u8], read_bytes: usize) -> Vec<u8> {
    let mut command = [0; 72];
    let sgl = [(32, (data.len() + read_bytes) as u64), (39, if data.is_empty() { 0x5a } else { 0x01 })];
    for (at, value) in [(0, u64::from(opcode) | 0x4000)].iter().chain(fields).chain(&sgl) {
        command[*at..].iter_mut().zip(value.to_le_bytes()).for_each(|(byte, part)| *byte |= part);
    }
    let total = u32::try_from(72 + data.len()).unwrap().to_le_bytes();
    [&[4, 0, 72, if data.is_empty() { 0 } else { 72 }], &total, &command[..64], data].concat()
}

fn status_of(completion: &[u8]) -> u16 {
    u16::from_le_bytes([completion[14], completion[15]]) >> 1 & 0x7ff
}

fn connect_data(subsystem: &str, host: u8, controller: u16) -> Vec<u8> {
    let (mut data, name) = (vec![0; 1024], format!("nqn.2026-12.local.test:host{host}"));
    for (at, bytes) in
        [(0, &[host][..]), (16, &controller.to_le_bytes()), (256, subsystem.as_bytes()), (512, name.as_bytes())]
    {
        data[at..at + bytes.len()].copy_from_slice(bytes);
    }
    data
}

impl Queue {
    fn open(address: SocketAddr) -> Self {
        let mut queue = Self(TcpStream::connect(address).unwrap());
        queue.0.set_nodelay(true).and_then(|()| queue.0.set_read_timeout(Some(PATIENCE))).unwrap();
        queue.0.write_all(&[&[0, 0, 128, 0, 128][..], &[0; 123]].concat()).unwrap();
        queue.next_pdu();
        queue
    }

    fn connect(address: SocketAddr, subsystem: &str, host: u8, controller: u16, id: u64) -> (Self, u16) {
        let mut queue = Self::open(address);
        let data = connect_data(subsystem, host, controller);
        let (status, result) = queue.ask(&capsule(0x7f, &[(4, 1), (42, id), (44, 31)], &data, 0));
        assert_eq!(status, 0);
        (queue, u16::from_le_bytes([result[0], result[1]]))
    }

    fn admin(address: SocketAddr, subsystem: &str, host: u8) -> (Self, u16) {
        let (mut admin, controller) = Self::connect(address, subsystem, host, 0xffff, 0);
        assert_eq!(admin.ask(&capsule(0x7f, &[(44, 0x14), (48, 0x0046_0001)], &[], 0)).0, 0);
        (admin, controller)
    }

    /// Sends a Connect, and leaves whatever the answer is. Gives its status.
    pub fn try_connect(address: SocketAddr, subsystem: &str, host: u8) -> u16 {
        Self::open(address).ask(&capsule(0x7f, &[(4, 1), (44, 31)], &connect_data(subsystem, host, 0xffff), 0)).0
    }

    /// Has asked for so much of the discovery log, and taken none of it.
    pub fn asking_for_log(address: SocketAddr, bytes: u64) -> Self {
        let (mut queue, _) = Self::admin(address, "nqn.2014-08.org.nvmexpress.discovery", 1);
        let request = capsule(0x02, &[(40, 0x70), (42, bytes / 4 - 1)], &[], bytes.try_into().unwrap());
        queue.0.write_all(&request).unwrap();
        queue.0.peek(&mut [0]).unwrap();
        queue
    }

    pub fn take_log(&mut self) -> Vec<u8> {
        let (status, log) = self.answer();
        assert_eq!(status, 0);
        log
    }

    /// Has sent a Connect without its data. Also gives the target's request for that.
    pub fn owing_connect_data(address: SocketAddr) -> (Self, Vec<u8>) {
        let mut queue = Self::open(address);
        queue.0.write_all(&capsule(0x7f, &[(4, 1), (44, 31)], &[], 1024)).unwrap();
        let request = queue.next_pdu();
        assert_eq!(request[0], 9);
        (queue, request)
    }

    /// Sends keep-alives, and takes no answer.
    pub fn pester(&mut self, bytes: usize) -> std::io::Result<()> {
        let keep_alive = capsule(0x18, &[], &[], 0);
        self.0.write_all(&keep_alive.repeat(bytes / keep_alive.len()))
    }

    /// In two PDUs. Gives the status.
    pub fn send_connect_data(&mut self, request: &[u8]) -> u16 {
        let data = connect_data(NQN, 1, 0xffff);
        let half = |at: u32, flags: u8| {
            let words = [24 + 512, u32::from_le_bytes(request[8..12].try_into().unwrap()), at, 512, 0];
            let part = &data[at.try_into().unwrap()..][..512];
            [&[6, flags, 24, 24], words.map(u32::to_le_bytes).as_flattened(), part].concat()
        };
        self.ask(&[half(0, 0), half(512, 4)].concat()).0
    }

    fn next_pdu(&mut self) -> Vec<u8> {
        let mut pdu = vec![0; 8];
        self.0.read_exact(&mut pdu).unwrap();
        pdu.resize(u32::from_le_bytes(pdu[4..].try_into().unwrap()).try_into().unwrap(), 0);
        self.0.read_exact(&mut pdu[8..]).unwrap();
        pdu
    }

    /// With the data that comes before it.
    fn next_completion(&mut self) -> (Vec<u8>, Vec<u8>) {
        let (mut pdu, mut data) = (self.next_pdu(), Vec::new());
        while pdu[0] == 7 {
            data.extend(&pdu[24..]);
            pdu = self.next_pdu();
        }
        assert_eq!(pdu[0], 5);
        (pdu[8..].into(), data)
    }

    /// The next status, with its data or else its completion.
    fn answer(&mut self) -> (u16, Vec<u8>) {
        let (completion, data) = self.next_completion();
        (status_of(&completion), if data.is_empty() { completion } else { data })
    }

    fn ask(&mut self, capsules: &[u8]) -> (u16, Vec<u8>) {
        self.0.write_all(capsules).unwrap();
        self.answer()
    }
}

impl NvmeHost {
    pub fn connect(address: SocketAddr, number: u8) -> Self {
        Self::connect_to(address, NQN, number)
    }

    pub fn connect_to(address: SocketAddr, subsystem: &str, number: u8) -> Self {
        let (admin, controller) = Queue::admin(address, subsystem, number);
        Self { admin, io: Queue::connect(address, subsystem, number, controller, 1).0, number, controller }
    }

    /// Over queues that are connected already.
    pub fn over(admin: TcpStream, io: TcpStream) -> Self {
        [&admin, &io].map(|stream| stream.set_read_timeout(Some(PATIENCE))).into_iter().for_each(Result::unwrap);
        Self { admin: Queue(admin), io: Queue(io), number: 1, controller: 0 }
    }

    /// To a new controller that asks for so many.
    pub fn queues_granted(address: SocketAddr, wanted: u64) -> u16 {
        let request = capsule(0x09, &[(40, 0x07), (44, wanted - 1), (46, wanted - 1)], &[], 0);
        let (status, completion) = Queue::admin(address, NQN, 1).0.ask(&request);
        assert_eq!(status, 0);
        u16::from_le_bytes([completion[0], completion[1]]) + 1
    }

    /// Closes its I/O queue, and connects the same id again at once.
    pub fn reconnect_queue(&mut self) {
        let mut new = Queue::open(self.io.0.peer_addr().unwrap());
        let connect = capsule(0x7f, &[(4, 1), (42, 1), (44, 31)], &connect_data(NQN, self.number, self.controller), 0);
        self.io.0.shutdown(std::net::Shutdown::Both).unwrap();
        assert_eq!(new.ask(&connect).0, 0);
        self.io = new;
    }

    pub fn identify(&mut self, structure: u64, nsid: u64) -> Vec<u8> {
        let (status, data) = self.admin.ask(&capsule(0x06, &[(4, nsid), (40, structure)], &[], 4096));
        assert_eq!(status, 0);
        data
    }

    /// Gives the controller's status once the shutdown is complete or has failed.
    pub fn shut_down(&mut self) -> u8 {
        assert_eq!(self.admin.ask(&capsule(0x7f, &[(44, 0x14), (48, 0x0046_4001)], &[], 0)).0, 0);
        super::eventually("the shutdown to end", || {
            Some(self.admin.ask(&capsule(0x7f, &[(4, 4), (44, 0x1c)], &[], 0)).1[0]).filter(|csts| csts & 0x0a != 0)
        })
    }

    /// Of namespaces that change.
    pub fn enable_notices(&mut self) {
        assert_eq!(self.admin.ask(&capsule(0x09, &[(40, 0x0b), (44, 1 << 8)], &[], 0)).0, 0);
    }

    /// Waits for one, and reads its log so that the next can come.
    pub fn take_notice(&mut self) {
        self.request_notice();
        self.await_notice();
    }

    pub fn request_notice(&mut self) {
        self.admin.0.write_all(&capsule(0x0c, &[], &[], 0)).unwrap();
    }

    pub fn await_notice(&mut self) {
        assert_eq!(self.admin.answer().1[..4], [0x02, 0, 0x04, 0]);
        assert_eq!(self.admin.ask(&capsule(0x02, &[(40, 0x04), (42, 1023)], &[], 4096)).0, 0);
    }

    /// Gives the status.
    pub fn set_feature(&mut self, feature: u8, value: u64) -> u16 {
        self.admin.ask(&capsule(0x09, &[(40, feature.into()), (44, value)], &[], 0)).0
    }

    pub fn feature(&mut self, feature: u8) -> u8 {
        let (status, completion) = self.admin.ask(&capsule(0x0a, &[(40, feature.into())], &[], 0));
        assert_eq!(status, 0);
        completion[0]
    }

    pub fn send_read(&mut self, block: u64, bytes: usize) {
        let fields = [(4, 1), (40, block), (48, bytes as u64 / 512 - 1)];
        self.io.0.write_all(&capsule(0x02, &fields, &[], bytes)).unwrap();
    }

    pub fn send_write(&mut self, block: u64, data: &[u8]) {
        self.send_bytes(&Self::write_capsule(block, data));
    }

    pub fn write_capsule(block: u64, data: &[u8]) -> Vec<u8> {
        capsule(0x01, &[(4, 1), (40, block), (48, data.len() as u64 / 512 - 1)], data, 0)
    }

    /// On the I/O queue.
    pub fn send_bytes(&mut self, bytes: &[u8]) {
        self.io.0.write_all(bytes).unwrap();
    }

    /// The next status of the I/O queue, with all data that has come before it.
    pub fn take_answer(&mut self) -> (u16, Vec<u8>) {
        let (completion, data) = self.io.next_completion();
        (status_of(&completion), data)
    }

    pub fn read(&mut self, block: u64) -> Vec<u8> {
        let (status, data) = self.io.ask(&capsule(0x02, &[(4, 1), (40, block)], &[], 512));
        assert_eq!(status, 0);
        data
    }

    /// Gives the status.
    pub fn write(&mut self, block: u64, data: &[u8]) -> u16 {
        self.io.ask(&capsule(0x01, &[(4, 1), (40, block)], data, 0)).0
    }

    /// Says whether the block was as expected, and so has been written.
    pub fn compare_and_write(&mut self, block: u64, expected: &[u8], new: &[u8]) -> bool {
        let half = |opcode, order, data| capsule(opcode, &[(1, order), (2, order), (4, 1), (40, block)], data, 0);
        let first = self.io.ask(&[half(0x05, 1, expected), half(0x01, 2, new)].concat()).0;
        match (first, self.io.answer().0) {
            (0, 0) => true,
            (0x285, 0x09) | (0x09, 0x285) => false,
            other => panic!("a fused pair ended with {other:x?}"),
        }
    }
}
