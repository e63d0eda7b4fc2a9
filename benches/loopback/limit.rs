//! The limit: a server that does nothing but copy between RAM and a socket, with headers as long as the protocol's.

use std::io::{ErrorKind, IoSlice, Read, Write};
use std::net::{TcpListener, TcpStream};

use tiderace_bench::{Attached, DataPdu, Disk, Event, Io, Wire, measure};
use tiderace_reactor::wide;

use crate::clients::Sample;
use crate::process::pin_this_thread;
use crate::rows::{Protocol, Row};
use crate::{Bench, Result, VOLUME_BYTES};

/// A request is a tag and an offset, padded to its length. An answer starts with that tag.
#[derive(Clone, Copy)]
struct Shape {
    request: usize,
    answer: usize,
    written: usize,
    read: usize,
}

impl Wire for Shape {
    fn has_room(&self) -> bool {
        true
    }

    fn submit(&mut self, io: Io, out: &mut Vec<u8>) {
        let start = out.len();
        out.extend(io.tag.to_le_bytes().into_iter().chain(io.offset.to_le_bytes()));
        out.resize(start + self.request, 0);
        out.extend_from_slice(io.data);
    }

    fn immediate_bytes(&self, len: u32) -> u32 {
        len
    }

    fn largest_data_pdu(&self) -> u32 {
        u32::MAX
    }

    fn send_data(&mut self, _: DataPdu, _: &[u8], _: &mut Vec<u8>) {
        unreachable!("a write's data goes with its request")
    }

    fn parse<'a>(&mut self, bytes: &'a [u8], _: &mut Vec<u8>) -> Result<Option<(Event<'a>, usize)>> {
        Ok(bytes.get(..self.answer + self.read).map(|answer| {
            let (tag, bytes) = (u16::from_le_bytes([answer[0], answer[1]]), &answer[self.answer..]);
            (
                if bytes.is_empty() {
                    Event::Succeeded { tag }
                } else {
                    Event::Data { tag, offset: 0, bytes, last: true }
                },
                answer.len(),
            )
        }))
    }
}

fn spinning(mut call: impl FnMut() -> std::io::Result<usize>) -> std::io::Result<usize> {
    loop {
        match call() {
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            result => return result,
        }
    }
}

/// Until the client leaves.
fn serve(mut stream: TcpStream, shape: Shape, ram: &mut [u8]) -> Result<()> {
    stream.set_nonblocking(true)?;
    stream.set_nodelay(true)?;
    let (mut receive_buffer, mut filled, len) = (vec![0; 256 << 10], 0, shape.request + shape.written);
    let offset = |request: &[u8]| wide(u32::from_le_bytes([request[2], request[3], request[4], request[5]]));
    while let received @ 1.. = spinning(|| stream.read(&mut receive_buffer[filled..]))? {
        filled += received;
        let requests = receive_buffer[..filled].chunks_exact(len);
        requests.clone().for_each(|it| ram[offset(it)..][..shape.written].copy_from_slice(&it[shape.request..]));
        let answers = requests.flat_map(|it| [&it[..shape.answer], &ram[offset(it)..][..shape.read]]);
        let mut pieces: Vec<_> = answers.filter(|piece| !piece.is_empty()).map(IoSlice::new).collect();
        let mut unsent = &mut pieces[..];
        while !unsent.is_empty() {
            let sent = spinning(|| stream.write_vectored(unsent))?;
            IoSlice::advance_slices(&mut unsent, sent);
        }
        receive_buffer.copy_within(filled - filled % len..filled, 0);
        filled %= len;
    }
    Ok(())
}

pub fn run(bench: &Bench, row: &Row) -> Result<Sample> {
    let (written, read) = if row.write_percent > 0 { (wide(row.size), 0) } else { (0, wide(row.size)) };
    let (request, answer) = if row.setup.protocol == Protocol::Iscsi { (48, 48) } else { (72, 24) };
    let (shape, listener) = (Shape { request, answer, written, read }, TcpListener::bind("127.0.0.1:0")?);
    // On pages as large as a target's.
    let mut ram = tiderace_reactor::Region::reserve(
        wide(VOLUME_BYTES),
        tiderace_reactor::Pages::Hugetlb,
        tiderace_reactor::Pages::Plain,
    )?;
    let (client, server) = (TcpStream::connect(listener.local_addr()?)?, listener.accept()?.0);
    client.set_nodelay(true)?;
    std::thread::scope(|scope| {
        let ram = ram.slice(0, wide(VOLUME_BYTES));
        let serving = scope.spawn(move || pin_this_thread(bench.target_cpu).and_then(|()| serve(server, shape, ram)));
        let disk = Disk { bytes: VOLUME_BYTES.into(), block_size: 512, largest_bytes: row.size };
        let attach =
            |_| Ok(Attached { stream: client.try_clone()?.into(), wire: Box::new(shape), disk, commands: row.depth });
        let report = measure(&row.load(bench), 1, attach);
        client.shutdown(std::net::Shutdown::Both)?;
        serving.join().map_err(|_| "the server failed")??;
        report.map(|report| Sample { iops: report.iops, p99_us: Some(report.latency_us.p99), ..Sample::default() })
    })
}
