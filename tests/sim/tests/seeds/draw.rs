//! What a seed chooses: the machine, its hosts, and each fault.

use std::net::IpAddr;
use std::time::Duration;

use tiderace_reactor::Errno;
use tiderace_sim::{
    Call, CardSpec, FOREVER, Fault, HostId, HostSpec, Limits, Manage, OpKind, Options, Profile, Protocol, Random,
    Recovery, Trouble, Workload,
};

pub const VOLUME_BYTES: u32 = 192 << 10;
/// The disk is there twice, since only its commands last long enough to be aborted.
const LUNS: [u16; 4] = [0, 1, 1, 2];
const SPARE_KINDS: [&str; 3] = ["ram", "ram", "file"];
const DISK: &str = "disk";
const LANES: [&str; 9] = [
    "rdma-setup",
    "rdma-teardown",
    "rdma-stop",
    "rdma-route",
    "rdma-reject",
    "rdma-listen",
    "rdma-scan",
    "disk-check",
    "volume",
];

fn one_of<T: Copy>(random: &mut Random, choices: &[T]) -> T {
    choices[random.index(choices.len())]
}

/// From far below every timeout to beyond them all.
fn time(random: &mut Random) -> Duration {
    Duration::from_millis(random.scaled(2000))
}

/// The volume that live changes replace, and its LUN.
#[derive(Clone, Copy)]
struct Spare {
    number: usize,
    kind: &'static str,
    lun: u16,
}

pub struct Layout {
    spare: Spare,
    pub options: Options,
    pub wildcard: bool,
    cores: usize,
    queue_depth: u16,
    pool: &'static str,
    shared_receives: u16,
    pub workload: Workload,
}

impl Layout {
    pub fn draw(random: &mut Random) -> Self {
        let cards = one_of(random, &[1, 2]);
        let card =
            |number| CardSpec { present: !random.percent(10), ..CardSpec::new(number, one_of(random, &Profile::ALL)) };
        let options = Options {
            cards: (0..cards).map(card).collect(),
            timing: None,
            mailbox_messages: one_of(random, &[1, 2, 256]),
            direct: random.percent(70),
            numa_nodes: 1,
        };
        // Mostly a small span, so that writes overlap; sometimes transfers of more than one chunk.
        let (span, longest) = if random.percent(10) { (VOLUME_BYTES, VOLUME_BYTES) } else { (32 << 10, 16 << 10) };
        let mut layout = Self {
            spare: Spare { number: 0, kind: one_of(random, &SPARE_KINDS), lun: 2 },
            options,
            wildcard: random.percent(40),
            cores: 1 + random.index(2),
            queue_depth: one_of(random, &[4, 8, 16]),
            pool: one_of(random, &["2MiB", "16MiB"]),
            shared_receives: one_of(random, &[0, 16, 16, 64]),
            workload: Workload { luns: LUNS.into(), span: span.into(), unit: 512, longest, count: 3 },
        };
        // So that the hosts can use up the smallest shared receive queue.
        if layout.is_crowded() {
            layout.workload.count = 16;
        }
        layout
    }

    fn is_crowded(&self) -> bool {
        self.shared_receives == 16 && self.queue_depth == 16 && self.cores == 1
    }

    /// Those of the present config.
    pub fn luns(&self) -> [u16; 3] {
        [0, 1, self.spare.lun]
    }

    /// Puts another volume in the spare one's place, or moves that to another LUN, or both.
    pub fn change(&mut self, random: &mut Random) {
        let next = Spare { number: self.spare.number + 1, kind: one_of(random, &SPARE_KINDS), lun: self.spare.lun };
        if random.percent(80) {
            self.spare = next;
        }
        self.spare.lun = one_of(random, &[2, 2, 3]);
    }

    pub fn addresses(&self) -> impl Iterator<Item = IpAddr> + Clone {
        self.options.cards.iter().map(|card| card.address)
    }

    pub fn config(&self) -> String {
        let addresses = if self.wildcard { vec![[0; 4].into()] } else { self.addresses().collect() };
        let listen = tiderace_sim::listeners(&addresses);
        let Self { cores, queue_depth, pool, shared_receives, spare: Spare { number, kind, lun }, .. } = self;
        let spare = if *kind == "ram" { "ram".into() } else { format!("file = 'spare{number}.img', size") };
        format!(
            r#"
            ports.p = {{ listen = {listen}, queue_depth = {queue_depth} }}
            volumes.ram = {{ ram = {VOLUME_BYTES} }}
            volumes.{DISK} = {{ file = "disk.img", size = {VOLUME_BYTES} }}
            volumes.spare{number} = {{ {spare} = {VOLUME_BYTES} }}
            targets.t = {{ luns = {{ 0 = "ram", 1 = "{DISK}", {lun} = "spare{number}" }}, allow = ["any"] }}
            [runtime]
            cores = "1-{cores}"
            pool = "{pool}"
            shared_receives = {shared_receives}
            peer_timeout = "1s"
            login_timeout = "500ms"
            drain_timeout = "50ms"
            "#
        )
    }

    pub fn host(&self, random: &mut Random) -> HostSpec {
        let kin = one_of(random, &Protocol::RDMA).kin();
        let mut path = || {
            let protocol = if random.percent(60) || self.is_crowded() { kin[0] } else { one_of(random, kin) };
            (protocol, random.pick(self.addresses()).expect("there is a card"))
        };
        let paths = vec![path(), path()];
        let (protocol, address) = paths[1];
        let recovery = Some(Recovery { timeout: Duration::from_millis(one_of(random, &[300, 1500])), paths });
        let depth = 1 + random.index(8) + if self.is_crowded() { 8 } else { 0 };
        let spec = HostSpec { address, recovery, ..HostSpec::new(protocol, "t") }.depth(depth);
        let (digests, flow_control) = (random.percent(30), random.percent(70));
        let spec = HostSpec { keep_alive: Duration::from_secs(1), digests, flow_control, ..spec }
            .channels(1 + random.index(3));
        if random.percent(30) { spec.without_immediate_data() } else { spec }
    }

    pub fn fault(&self, random: &mut Random, hosts: &[HostId]) -> Fault {
        match random.below(5) {
            0 => self.card_fault(random),
            1 => queue_fault(random),
            2 => self.call_fault(random),
            3 => host_fault(one_of(random, hosts), random),
            _ => disk_fault(random),
        }
    }

    fn card_fault(&self, random: &mut Random) -> Fault {
        let card = random.index(self.options.cards.len());
        let mut limit = |small| one_of(random, &[0, small, 65536, 65536, i32::MAX, i32::MAX]);
        let limits = Limits { work_requests: limit(16), completions: limit(64), reads: limit(1) };
        let faults = [
            Fault::Remove,
            Fault::Remove,
            Fault::Return,
            Fault::Fatal,
            Fault::PortDown,
            Fault::PortUp,
            Fault::MoveAddress,
        ];
        if random.percent(20) { Fault::Refit(card, limits) } else { one_of(random, &faults)(card) }
    }

    fn call_fault(&self, random: &mut Random) -> Fault {
        let calls = [Call::Open, Call::Create, Call::Modify, Call::Register, Call::Destroy, Call::Connect];
        let (call, time) = (one_of(random, &calls), time(random));
        match random.below(12) {
            0..4 => Fault::Call(call, Trouble::Fails),
            4 => Fault::Call(call, Trouble::Takes(time)),
            5 => Fault::Call(call, Trouble::Takes(FOREVER)),
            6 => Fault::Call(Call::Post, Trouble::Fails),
            7 => Fault::StallCore(random.index(self.cores), time / 4),
            8 => Fault::StallControl(time / 8),
            _ => Fault::StallWorkers(one_of(random, &LANES), one_of(random, &[time, FOREVER])),
        }
    }
}

fn queue_fault(random: &mut Random) -> Fault {
    match random.below(10) {
        0 => Fault::QueueError,
        1 | 2 => Fault::LoseEvents(one_of(random, &[30, 100])),
        3 => Fault::DelayEvents(time(random)),
        4 => Fault::ReorderEvents,
        5 => Fault::LoseCompletions(one_of(random, &[1, 3])),
        6 | 7 => Fault::DelayCompletions(time(random)),
        8 => Fault::EndlessDrain,
        _ => Fault::Status(one_of(random, &[12, 13])),
    }
}

fn host_fault(host: HostId, random: &mut Random) -> Fault {
    match random.below(12) {
        0 | 1 => Fault::PowerLoss(host, time(random)),
        2 => Fault::StallHost(host, time(random)),
        3 | 4 => Fault::HangUp(host),
        5..9 => Fault::Manage(host, Manage::Abort),
        9 => Fault::ReadSlowly(host, one_of(random, &[700, 5000])),
        10 => Fault::Manage(host, Manage::ResetLun(one_of(random, &[0, 1]))),
        _ => Fault::Manage(host, Manage::ResetTarget),
    }
}

fn disk_fault(random: &mut Random) -> Fault {
    let kind = one_of(random, &[OpKind::Read, OpKind::Write, OpKind::Flush]);
    match random.below(8) {
        0 | 1 => Fault::StickDisk(DISK),
        2 | 3 => Fault::FreeDisk(DISK),
        4 | 5 => Fault::FailDisk(DISK, kind, one_of(random, &[Errno::IO, Errno::NOSPC, Errno::AGAIN])),
        6 => Fault::PullDisk(DISK),
        _ => Fault::ReturnDisk(DISK),
    }
}
