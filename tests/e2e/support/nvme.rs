//! Just enough of an NVMe/TCP host to move single blocks. It shares no code with the target.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};

use tiderace_test_initiator::PATIENCE;

const NQN: &str = "nqn.2026-12.local.tiderace:disk0";

/// For namespace 1, with blocks of 512 bytes.
pub struct NvmeHost {
    _admin: Queue,
    io: Queue,
}

struct Queue(TcpStream);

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

impl Queue {
    fn connect(address: SocketAddr, host: u8, controller: u16, id: u64) -> (Self, u16) {
        let mut queue = Self(TcpStream::connect(address).unwrap());
        queue.0.set_nodelay(true).and_then(|()| queue.0.set_read_timeout(Some(PATIENCE))).unwrap();
        queue.0.write_all(&[&[0, 0, 128, 0, 128][..], &[0; 123]].concat()).unwrap();
        queue.next_pdu();
        let (mut data, name) = (vec![0; 1024], format!("nqn.2026-12.local.test:host{host}"));
        for (at, bytes) in
            [(0, &[host][..]), (16, &controller.to_le_bytes()), (256, NQN.as_bytes()), (512, name.as_bytes())]
        {
            data[at..at + bytes.len()].copy_from_slice(bytes);
        }
        let (status, result) = queue.ask(&capsule(0x7f, &[(4, 1), (42, id), (44, 31)], &data, 0));
        assert_eq!(status, 0);
        (queue, u16::from_le_bytes([result[0], result[1]]))
    }

    fn next_pdu(&mut self) -> Vec<u8> {
        let mut pdu = vec![0; 8];
        self.0.read_exact(&mut pdu).unwrap();
        pdu.resize(u32::from_le_bytes(pdu[4..].try_into().unwrap()).try_into().unwrap(), 0);
        self.0.read_exact(&mut pdu[8..]).unwrap();
        pdu
    }

    /// The next status, with its data or else its completion.
    fn answer(&mut self) -> (u16, Vec<u8>) {
        let first = self.next_pdu();
        let response = if first[0] == 7 { self.next_pdu() } else { first.clone() };
        assert_eq!(response[0], 5);
        (
            u16::from_le_bytes([response[22], response[23]]) >> 1 & 0x7ff,
            first[if first[0] == 7 { 24 } else { 8 }..].to_vec(),
        )
    }

    fn ask(&mut self, capsules: &[u8]) -> (u16, Vec<u8>) {
        self.0.write_all(capsules).unwrap();
        self.answer()
    }
}

impl NvmeHost {
    pub fn connect(address: SocketAddr, number: u8) -> Self {
        let (mut admin, controller) = Queue::connect(address, number, 0xffff, 0);
        assert_eq!(admin.ask(&capsule(0x7f, &[(44, 0x14), (48, 0x0046_0001)], &[], 0)).0, 0);
        Self { _admin: admin, io: Queue::connect(address, number, controller, 1).0 }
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
