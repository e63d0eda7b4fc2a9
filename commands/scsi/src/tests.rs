//! Commands run through a nexus onto RAM volumes, with the test as the transport.

use std::sync::Arc;

use proptest::prelude::*;
use tiderace_bdev::{Caller, Fetch, Geometry, Identity, Owner, Storage, Volume};
use tiderace_reactor::{Accounts, Pages, Payer, Pool, Region, Time, narrow, wide};
use zerocopy::IntoBytes;

use crate::nexus::UnitAttention;
use crate::task_set::TaskSet;
use crate::*;

const BLOCKS: u64 = 1024;
const STALE: u8 = 0xdb;

struct Rig {
    nexus: Nexus,
    storage: Storage,
}

fn cdb(bytes: &[u8]) -> Cdb {
    Cdb(std::array::from_fn(|index| bytes.get(index).copied().unwrap_or(0)))
}

fn check(sense: Sense) -> Status {
    Status::CheckCondition(sense)
}

impl Rig {
    /// LUN 0 is RAM, 1 the same read-only, 2 is offline, and 300 a null volume of 4 TiB.
    fn new() -> Self {
        let ram = Volume::ram(Identity([1; 16]), Geometry::new(BLOCKS * 512, 512), false, Pages::Plain).unwrap();
        let null = Volume::null(Identity([2; 16]), Geometry::new(4 << 40, 512), false);
        let offline = Volume::offline(null.info);
        let mut region = Region::on_demand(Pool::MIN_BYTES).unwrap();
        region.slice(0, Pool::MIN_BYTES).fill(STALE);
        let pool = Pool::new(region, Accounts { connections: 1, volumes: 3, targets: 1 });
        let units = [(0, 0, false), (1, 0, true), (2, 2, false), (300, 1, false)];
        let units = units.map(|(number, volume, read_only)| Unit { number, volume, read_only });
        let storage = Storage::new(0, pool, &[ram, null, offline].map(Arc::new), 1, tiderace_bdev::LateWrites::new(1));
        let mut rig = Self { nexus: Nexus::new(TargetPort::default(), Caller::default(), units), storage };
        for unit in units {
            assert_eq!(rig.status(unit.number, &[0], &[]), check(Sense::POWER_ON_OR_RESET));
        }
        rig
    }

    fn task(&mut self, lun: u16, bytes: &[u8], buffers: Buffers) -> Task {
        Task::new(self.nexus.decode(Lun::from_number(lun), cdb(bytes), buffers, &self.storage), Time::ZERO)
    }

    fn run(&mut self, lun: u16, bytes: &[u8], data_in: u32, out: &[u8]) -> (Outcome, Vec<u8>) {
        let mut task = self.task(lun, bytes, Buffers { data_in, data_out: narrow(out.len()) });
        let owner = Owner { handle: self.storage.handle(0, 0), payer: Payer::default() };
        let mut received = Vec::new();
        let outcome = loop {
            match task.step(&mut self.nexus, &mut self.storage, owner) {
                Action::Wait => {
                    if let Some(control_request) = self.storage.take_control_request() {
                        self.storage.decide(control_request.number, Err(tiderace_bdev::Failure::Busy));
                    }
                    let (_, event) = self.storage.next_event().expect("a waiting task is owed an event");
                    task.job().unwrap().handle(&mut self.storage, event);
                }
                Action::Send { offset, mut data, outcome } => {
                    assert_eq!(wide(offset), received.len());
                    received.extend(data.bytes());
                    self.storage.pool.give(data.into_buffer());
                    if let Some(outcome) = outcome {
                        break outcome;
                    }
                }
                Action::Fetch(Fetch { offset, len, mut buffer }) => {
                    buffer.bytes_mut()[..wide(len)].copy_from_slice(&out[wide(offset)..][..wide(len)]);
                    task.job().unwrap().fetched(&mut self.storage, owner, buffer);
                }
                Action::Done(outcome) => break outcome,
            }
        };
        assert_eq!(self.storage.pool.stats().in_use, 0);
        (outcome, received)
    }

    fn status(&mut self, lun: u16, bytes: &[u8], out: &[u8]) -> Status {
        self.run(lun, bytes, 0, out).0.status
    }

    fn data(&mut self, lun: u16, bytes: &[u8]) -> Vec<u8> {
        let (outcome, data) = self.run(lun, bytes, 1 << 20, &[]);
        assert_eq!(outcome.status, Status::Good);
        data
    }
}

#[test]
fn a_transfer_of_several_chunks_reads_back_and_verifies() {
    let mut rig = Rig::new();
    let mut data: Vec<u8> = (0..600 * 512u32).map(|n| (n % 251).to_le_bytes()[0]).collect();
    assert_eq!(rig.status(0, &[0x2a, 0, 0, 0, 0, 3, 0, 2, 88], &data), Status::Good);
    assert_eq!(rig.data(1, &[0xa8, 0, 0, 0, 0, 3, 0, 0, 2, 88]), data);
    assert_eq!(rig.status(0, &[0x2f, 2, 0, 0, 0, 3, 0, 2, 88], &data), Status::Good);
    data[200_000] ^= 1;
    let miscompare = tiderace_bdev::Failure::Miscompare { at: 200_000 }.into();
    assert_eq!(rig.status(0, &[0x2f, 2, 0, 0, 0, 3, 0, 2, 88], &data), miscompare);
}

#[test]
fn residuals_are_exact() {
    let mut rig = Rig::new();
    let read_two = [0x28, 0, 0, 0, 0, 0, 0, 0, 2];
    for (room, residual) in [(0, Residual::Over(1024)), (700, Residual::Over(324)), (1030, Residual::Under(6))] {
        let (outcome, data) = rig.run(0, &read_two, room, &[]);
        assert_eq!((outcome, narrow(data.len())), (Outcome { status: Status::Good, residual }, room.min(1024)));
    }
    assert_eq!(rig.run(0, &[0x12, 0, 0, 0, 36], 255, &[]).0.residual, Residual::Under(219));
    assert_eq!(rig.run(0, &[0x12, 0, 0, 0, 255], 36, &[]).0.residual, Residual::Over(60));
    assert_eq!(rig.run(0, &[0x28, 0, 9, 0, 0, 0, 0, 0, 2], 1024, &[]).0.residual, Residual::Under(1024));
}

#[test]
fn a_write_with_a_read_buffer_is_refused_and_not_acknowledged() {
    let status = Rig::new().run(0, &[0x2a, 0, 0, 0, 0, 0, 0, 0, 1], 512, &[]).0.status;
    assert_eq!(status, check(Sense::INVALID_FIELD_IN_COMMAND_UNIT));
}

#[test]
fn one_bad_unmap_descriptor_leaves_every_range_alone() {
    let mut rig = Rig::new();
    assert_eq!(rig.status(0, &[0x41, 0, 0, 0, 0, 0, 0, 0, 4], &[7; 512]), Status::Good);
    let list = |second: u64| {
        let descriptor = |first: u64| [first.to_be_bytes(), [0, 0, 0, 1, 0, 0, 0, 0]].concat();
        [vec![0, 38, 0, 32, 0, 0, 0, 0], descriptor(1), descriptor(second)].concat()
    };
    let unmap = [0x42, 0, 0, 0, 0, 0, 0, 0, 40];
    assert_eq!(rig.status(0, &unmap, &list(BLOCKS)), check(Sense::LBA_OUT_OF_RANGE));
    assert_eq!(rig.data(0, &[0x08, 0, 0, 0, 4]), [7; 2048]);
    assert_eq!(rig.status(0, &unmap, &list(3)), Status::Good);
    assert_eq!(rig.data(0, &[0x08, 0, 0, 0, 4]), [[7; 512], [0; 512], [7; 512], [0; 512]].concat());
}

#[test]
fn absent_offline_and_read_only_units_each_say_so() {
    let mut rig = Rig::new();
    assert_eq!(rig.status(9, &[0], &[]), check(Sense::LUN_NOT_SUPPORTED));
    assert_eq!(rig.data(9, &[0x12, 0, 0, 0, 1]), [0x7f]);
    assert_eq!(rig.data(9, &[0xa0, 0, 0, 0, 0, 0, 0, 0, 1, 0])[32..], [0x41, 0x2c, 0, 0, 0, 0, 0, 0]);
    assert_eq!(rig.status(2, &[0], &[]), check(Sense::OFFLINE));
    assert_eq!(rig.status(1, &[0x0a, 0, 0, 0, 1], &[0; 512]), check(Sense::WRITE_PROTECTED));
    assert_eq!(rig.data(1, &[0x1a, 0, 0x3f, 0, 4])[2], 0x90);
}

#[test]
fn a_volume_past_two_tebibytes_sends_hosts_to_the_long_capacity_command() {
    let mut rig = Rig::new();
    assert_eq!(rig.data(300, &[0x25]), [0xff, 0xff, 0xff, 0xff, 0, 0, 2, 0]);
    assert_eq!(rig.data(300, &[0x9e, 0x10, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 8]), ((1u64 << 33) - 1).to_be_bytes());
}

#[test]
fn a_unit_attention_passes_inquiry_by_and_is_reported_once() {
    let mut rig = Rig::new();
    rig.nexus.raise(UnitAttention::Reset, |volume| volume == 0);
    rig.data(0, &[0x12, 0, 0, 0, 36]);
    assert_eq!(rig.data(0, &[0x03, 0, 0, 0, 18]), Sense::DEVICE_RESET.fixed_format().as_bytes());
    assert_eq!([0, 1, 1, 300].map(|lun| rig.status(lun, &[0], &[]) == Status::Good), [true, false, true, true]);
}

#[test]
fn an_ordered_task_waits_for_its_own_unit_only_and_holds_back_later_ones() {
    let mut rig = Rig::new();
    let mut set = TaskSet::new(8).unwrap();
    let attributes = [Attribute::Simple, Attribute::Ordered, Attribute::Simple, Attribute::Ordered];
    for (lun, attribute) in [0, 0, 0, 300].into_iter().zip(attributes) {
        let task = rig.task(lun, &[0], Buffers::default());
        let handle = set.insert(task, attribute, (), |slot| rig.storage.handle(0, slot));
        set.wake(handle.task);
    }
    let mut after = |done: Option<u16>| {
        done.and_then(|slot| set.remove(slot));
        set.enable_dormant();
        std::iter::from_fn(|| set.next_ready()).map(|handle| handle.task).collect::<Vec<_>>()
    };
    assert_eq!(after(None), [0, 3]);
    assert_eq!(after(Some(0)), [1]);
    assert_eq!(after(Some(1)), [2]);
}

/// A transport with one connection to a nexus.
struct Tagged {
    tag: u32,
    is_fetching: bool,
}

impl TransportState for Tagged {
    type Tag = u32;
    type Response = ServiceResponse;
    const NEXUS_SPANS_CONNECTIONS: bool = false;

    fn tag(&self) -> u32 {
        self.tag
    }

    fn open_fetches(&self) -> u16 {
        self.is_fetching.into()
    }

    fn release_buffers(&mut self, _: tiderace_bdev::CommandHandle, _: &mut Storage) {}
}

/// Counts the places that come back.
#[derive(Default)]
struct Released(usize);

impl FlowControl for Released {
    fn release(&mut self, _: Place) {
        self.0 += 1;
    }

    fn is_nearly_closed(&self) -> bool {
        false
    }

    fn size(&self) -> usize {
        usize::MAX
    }

    fn can_park(&self) -> bool {
        true
    }

    fn park(&mut self) {}
}

impl Rig {
    /// With a read open on each of LUNs 0, 1 and 300, whose tag is that number.
    fn manager(&mut self, is_fetching: bool) -> TaskManager<Tagged> {
        let mut manager = TaskManager::new(self.nexus.clone(), 4, 4).unwrap();
        for lun in [0, 1, 300] {
            let buffers = Buffers { data_in: 512, data_out: 0 };
            let command = self.nexus.decode(Lun::from_number(lun), cdb(&[0x08, 0, 0, 0, 1]), buffers, &self.storage);
            let transport = Tagged { tag: lun.into(), is_fetching };
            manager.start(command, Attribute::Simple, transport, 0, &Released::default(), &mut self.storage);
        }
        manager
    }
}

/// Each open task's tag, and whether it is to end with TASK ABORTED.
fn open_tasks(manager: &TaskManager<Tagged>) -> Vec<(u32, bool)> {
    manager.iter().map(|entry| (entry.transport.tag, entry.is_aborted())).collect()
}

#[test]
fn abort_task_set_ends_a_read_whose_unit_has_since_become_read_only() {
    let mut rig = Rig::new();
    let mut manager = rig.manager(false);
    let units = Vec::from_iter(rig.nexus.units().map(|unit| Unit { read_only: true, ..unit }));
    manager.update_lun_map(rig.nexus.successor(&units, &[]).unwrap(), &mut rig.storage);
    let mut released = Released::default();
    let response = manager.execute(Function::AbortTaskSet(Lun::from_number(0)), &mut released, &mut rig.storage);
    assert_eq!((response, released.0), (ServiceResponse::FunctionComplete, 1));
    assert_eq!(open_tasks(&manager), [(1, false), (300, false)]);
}

#[test]
fn an_ordered_task_waits_for_one_from_before_its_unit_became_read_only() {
    let mut rig = Rig::new();
    let mut manager = rig.manager(false);
    let older = manager.iter().next().unwrap().handle;
    let units = Vec::from_iter(rig.nexus.units().map(|unit| Unit { read_only: true, ..unit }));
    manager.update_lun_map(rig.nexus.successor(&units, &[]).unwrap(), &mut rig.storage);
    let buffers = Buffers { data_in: 512, data_out: 0 };
    let command = manager.nexus_mut().decode(Lun::from_number(0), cdb(&[0x08, 0, 0, 0, 1]), buffers, &rig.storage);
    let transport = Tagged { tag: 7, is_fetching: false };
    manager.start(command, Attribute::Ordered, transport, 0, &Released::default(), &mut rig.storage);
    assert!(!manager.has_ready());
    manager.remove(older, &mut Released::default());
    assert!(manager.has_ready());
}

#[test]
fn a_reset_reaches_the_volumes_other_lun_and_its_response_waits_for_other_hosts_and_for_rdma_reads() {
    let mut rig = Rig::new();
    let mut manager = rig.manager(true);
    let reset = Function::LogicalUnitReset(Lun::from_number(0));
    let response = manager.execute(reset, &mut Released::default(), &mut rig.storage);
    assert!(matches!(response, ServiceResponse::CompleteAfter(Broadcast::ResetUnit(Unit { volume: 0, .. }))));
    assert_eq!(open_tasks(&manager), [(1, true), (300, false)]);
    manager.queue_response(response);
    assert_eq!(manager.take_response(), None);
    manager.broadcast_done();
    assert_eq!(manager.take_response(), None);
    manager.orphaned_fetch_ended();
    assert_eq!(manager.take_response(), Some(response));
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 300, failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn no_cdb_panics_overruns_the_hosts_buffer_or_leaks_a_stale_byte(
        commands in prop::collection::vec((
            prop::sample::select(vec![0u16, 1, 2, 5, 300]),
            prop::array::uniform16(prop_oneof![6 => Just(0u8), 2 => 0..40u8, 1 => prop::sample::select(vec![0x3f, 0x83, 0xb0, 0xff])]),
            prop::sample::select(vec![0u32, 1, 24, 512, 1000, 200_000]),
            any::<bool>(),
        ), 4)
    ) {
        let mut rig = Rig::new();
        for (lun, mut bytes, len, writes) in commands {
            let out = if writes { bytes.iter().copied().cycle().take(wide(len)).collect() } else { Vec::new() };
            for opcode in 0..=0xb7u8 {
                bytes[0] = opcode;
                let room = if writes { 0 } else { len };
                let (_, data) = rig.run(lun, &bytes, room, &out);
                prop_assert!(data.len() <= wide(room) && !data.contains(&STALE));
            }
        }
    }
}
