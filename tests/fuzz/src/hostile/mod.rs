//! A host that bends and breaks one protocol, against the real cores in the simulator, while a good host works beside it.
//!
//! Whatever it does, nothing may panic, hang or leak, and the good host's I/O must succeed. It must never get into the
//! good host's target, or be sent a piece of that host's data.

mod iscsi;
mod nvme;
mod nvme_commands;
mod scsi;
mod srp;

use std::time::Duration;

use tiderace_sim::{CardSpec, HostSpec, Io, Line, Protocol, Workload, World};

use crate::dice::Dice;

const MOST_MOVES: usize = 100;
const MOST_LINES: usize = 8;
/// Of the data that goes with one command. It spans several of the target's buffers.
const MOST_DATA: usize = 300 << 10;
const PRIVATE_SPAN: u32 = 256 << 10;

const CHAP_SECRET: &str = "what the friend knows";
const DHCHAP_KEY: [u8; 32] = [1; 32];

pub fn config() -> String {
    let listen = tiderace_sim::listeners(&[CardSpec::USUAL_ADDRESS]);
    format!(
        r#"
        listen = {listen}
        runtime = {{ cores = "1", pool = "4MiB" }}
        volumes.ram.ram = "1MiB"
        volumes.disk = {{ file = "disk.img", size = "1MiB", block_size = 4096 }}
        volumes.private_ram.ram = "1MiB"
        volumes.private_disk = {{ file = "private.img", size = "1MiB" }}
        targets.open = {{ luns = {{ 0 = "ram", 1 = "disk" }}, allow = "any" }}
        targets.friendly = {{ luns = {{ 0 = "ram", 1 = {{ volume = "disk", read_only = true }} }}, allow = "friend" }}
        targets.private = {{ luns = {{ 0 = "private_ram", 1 = "private_disk" }}, allow = ["198.18.0.0/24", "owner"] }}
        [hosts.friend]
        names = ["iqn.2026-12.local.sim:friend", "nqn.2026-12.local.sim:friend"]
        chap_user = "friend"
        chap_secret = "{CHAP_SECRET}"
        chap_target_user = "us"
        chap_target_secret = "what the target knows"
        dhchap_key = "DHHC-1:00:AQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQHMnzFi:"
        dhchap_target_key = "DHHC-1:00:AgICAgICAgICAgICAgICAgICAgICAgICAgICAgICAgJvwX3v:"
        [hosts.owner]
        names = ["iqn.2026-12.local.sim:owner", "nqn.2026-12.local.sim:owner"]
        chap_user = "owner"
        chap_secret = "what nobody here knows"
        dhchap_key = "DHHC-1:00:AwMDAwMDAwMDAwMDAwMDAwMDAwMDAwMDAwMDAwMDAwMOC0aU:"
        "#
    )
}

/// Who it says it is, and where it asks to go. No target is discovery.
#[derive(Clone, Copy)]
struct Role {
    host: &'static str,
    target: Option<&'static str>,
}

struct Rogue<'a> {
    protocol: Protocol,
    world: World,
    dice: Dice<'a>,
    lines: Vec<Line>,
    /// So that its own words are not taken for a leak when they come back.
    said: Vec<Vec<u8>>,
    has_been_served: bool,
}

trait Script {
    /// Makes a connection, and takes it as far as it can.
    fn arrive(&mut self, rogue: &mut Rogue);
    /// Sends something on one of its connections.
    fn act(&mut self, rogue: &mut Rogue);
    /// Takes what has come.
    fn listen(&mut self, rogue: &mut Rogue);
}

/// Three words in a row of a good host's write, each of which names the write and its own place.
fn is_private(window: &[u8]) -> bool {
    let word = |index: usize| u64::from_le_bytes(window.as_chunks().0[index]);
    window[4] != 0 && word(0) & 0xf0ff_fe00_fffe_0000 == 0 && [word(1), word(2)] == [word(0) + 1, word(0) + 2]
}

impl Rogue<'_> {
    fn role(&mut self) -> Role {
        let (host, target) = match self.dice.below(12) {
            0..6 => ("stranger", Some("open")),
            6..9 => ("friend", Some("friendly")),
            9 => ("stranger", None),
            _ => (self.dice.pick(&["owner", "friend", "stranger"]), Some("private")),
        };
        Role { host, target }
    }

    fn dial(&mut self, mut private_data: Vec<u8>) -> Line {
        self.dice.garble(&mut private_data);
        let line = self.world.dial(self.protocol, private_data, self.dice.mostly(4, Dice::byte));
        self.lines.push(line);
        line
    }

    fn say(&mut self, line: Line, mut message: Vec<u8>) {
        self.dice.garble(&mut message);
        self.world.say(line, &message);
        self.said.push(message);
    }

    fn hear(&mut self, line: Line) -> Option<Vec<u8>> {
        self.world.hear(line).inspect(|bytes| self.assert_no_leak(bytes))
    }

    /// Gives the address and the key. Without data, the target may write `len` bytes there.
    fn expose(&mut self, line: Line, data: &[u8], len: usize) -> (u64, u32) {
        let bytes = if data.is_empty() { vec![0; len.min(MOST_DATA)] } else { data.into() };
        let remote = self.world.expose(line, bytes, data.is_empty());
        self.said.push(data.into());
        (remote.address, remote.key)
    }

    fn assert_no_leak(&self, bytes: &[u8]) {
        let is_its_own = |piece| self.said.iter().any(|said| said.windows(24).any(|its| its == piece));
        let leak = bytes.windows(24).find(|&piece| is_private(piece) && !is_its_own(piece));
        assert_eq!(leak, None, "another host's data has come");
    }

    /// One of the connections that are still up, by its place in `lines`.
    fn choose_line(&mut self) -> Option<usize> {
        let up = Vec::from_iter((0..self.lines.len()).rev().filter(|&index| self.world.is_up(self.lines[index])));
        (!up.is_empty()).then(|| self.dice.pick(&up))
    }

    fn assert_kept_out(&mut self) {
        let mut its_own = self.world.status().connections.into_iter().filter(|it| it.peer.ip() == Line::ADDRESS);
        let intruder = its_own
            .find(|it| it.state == "active" && it.target.as_ref().is_some_and(|name| name.ends_with(":private")));
        assert!(intruder.is_none(), "it has got in: {intruder:?}");
    }
}

/// Says whether a command of the rogue's has succeeded.
pub fn run(protocol: Protocol, input: &[u8]) -> bool {
    run_against(&config(), protocol, input)
}

fn run_against(config: &str, protocol: Protocol, input: &[u8]) -> bool {
    let mut dice = Dice(input);
    let mut world = World::new(dice.byte().into(), config);
    let good = world.log_in(HostSpec::new(dice.pick(&Protocol::ALL), "private"));
    let work = Workload { luns: vec![0, 1], span: PRIVATE_SPAN.into(), unit: 512, longest: 16 << 10, count: 4 };
    // Leaves its data in buffers of every size.
    let writes = [512, 8 << 10, 64 << 10].map(|len| [0, 1].map(|lun| Io::write(lun, 0, len)));
    world.submit(good, writes.into_iter().flatten());
    world.finish_all();

    let mut rogue = Rogue { protocol, world, dice, lines: Vec::new(), said: Vec::new(), has_been_served: false };
    let mut script: Box<dyn Script> = match protocol {
        Protocol::Iser | Protocol::IscsiTcp => Box::<iscsi::Sessions>::default(),
        Protocol::Srp => Box::<srp::Channels>::default(),
        Protocol::NvmeRdma | Protocol::NvmeTcp => Box::<nvme::Queues>::default(),
        Protocol::NvmeTls => unreachable!("the `tls` target has the handshake, and `nvme_tcp` what is inside"),
    };
    for _ in 0..MOST_MOVES {
        match (rogue.choose_line(), rogue.dice.byte(), rogue.lines.len() < MOST_LINES) {
            _ if rogue.dice.0.is_empty() => break,
            (None, _, false) => break,
            (None, _, true) | (_, 246.., true) => {
                script.arrive(&mut rogue);
                rogue.assert_kept_out();
            }
            (Some(index), 244..246, _) => rogue.world.cut(rogue.lines[index]),
            (_, 242..244, _) => rogue.world.run_for(Duration::from_millis(50 * u64::from(rogue.dice.byte()))),
            (_, 232..242, _) => rogue.world.submit_workload(good, &work),
            _ => script.act(&mut rogue),
        }
        match rogue.dice.byte() {
            ..96 => rogue.world.settle(),
            steps @ 96..160 => rogue.world.run_steps((steps - 96).into(), Duration::from_millis(1)),
            _ => continue,
        }
        script.listen(&mut rogue);
    }
    rogue.world.submit(good, [0, 1].map(|lun| Io::read(lun, 0, PRIVATE_SPAN)));
    rogue.world.finish_all();
    rogue.assert_kept_out();
    script.listen(&mut rogue);
    for line in rogue.lines.clone() {
        rogue.world.placed(line).iter().for_each(|bytes| rogue.assert_no_leak(bytes));
        rogue.world.cut(line);
    }
    rogue.world.log_out_all();
    rogue.world.await_rest(Duration::from_secs(30));
    rogue.has_been_served
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_intruder_is_noticed_on_every_protocol() {
        let unguarded = config().replace(r#"["198.18.0.0/24", "owner"]"#, r#""any""#);
        let choices = crate::Target::named("iscsi").unwrap();
        for protocol in Protocol::ALL.into_iter().filter(|&protocol| protocol != Protocol::NvmeTls) {
            let is_noticed = |seed| {
                let outcome = std::panic::catch_unwind(|| run_against(&unguarded, protocol, &choices.input(seed)));
                outcome.is_err_and(|panic| panic.downcast_ref::<String>().is_some_and(|it| it.contains("has got in")))
            };
            assert!((0..200).any(is_noticed), "{protocol:?}");
        }
    }

    #[test]
    fn a_good_hosts_data_is_known_when_it_is_seen() {
        let mut world = World::new(0, &config());
        let host = world.log_in(HostSpec::iser("private"));
        world.run(host, Io::write(1, 8192, 512));
        let disk = world.disk("private_disk", |disk| disk.contents_from(8192).to_vec());
        assert!(is_private(&disk[64..88]) && !is_private(&disk[512..536]));
    }
}
