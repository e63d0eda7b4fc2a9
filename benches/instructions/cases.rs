//! What is counted, and the simulation of each.

use std::time::Duration;

use tiderace_sim::{CardSpec, HostId, HostSpec, Io, Options, Outcome, Protocol, Random, Timing, World};

const KIB: u32 = 1 << 10;
const VOLUME_BYTES: u64 = 64 << 20;
const MANY_CORES: u16 = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Backing {
    Ram,
    File,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    Read,
    Write,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Setup {
    /// One core, and one host that keeps its queue full.
    Plain,
    /// The same, with 4 cores, 64 volumes and 100 idle hosts.
    Crowded,
    /// As plain, on a volume that was added while the target ran.
    AddedLive,
    /// As plain, with no shared receive queue.
    Unshared,
    /// So many cores, each with a host of its own. All send a queue of commands to the one volume at once, and a disk
    /// answers none until it has them all.
    Cores(u16),
}

/// What a case's count is held to.
pub enum Gate {
    Recorded,
    /// At most so many percent over another case's.
    Over(Case, u64),
    /// It is only there for another to be compared with.
    None,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Case {
    protocol: Protocol,
    backing: Backing,
    direction: Direction,
    bytes: u32,
    setup: Setup,
}

pub fn all() -> Vec<Case> {
    let mut cases = Vec::new();
    // With TLS nearly all instructions are those of whichever OpenSSL the machine has.
    for protocol in Protocol::ALL.into_iter().filter(|&protocol| protocol != Protocol::NvmeTls) {
        for direction in [Direction::Read, Direction::Write] {
            for backing in [Backing::Ram, Backing::File] {
                let small = Case { protocol, backing, direction, bytes: 4 * KIB, setup: Setup::Plain };
                cases.extend([4 * KIB, 128 * KIB, 1024 * KIB].map(|bytes| Case { bytes, ..small }));
                if (backing, direction) == (Backing::Ram, Direction::Read) {
                    cases.push(Case { setup: Setup::Crowded, ..small });
                    if protocol == Protocol::NvmeRdma {
                        cases.extend([Setup::AddedLive, Setup::Unshared].map(|setup| Case { setup, ..small }));
                    }
                }
                // What cores share lies below the protocols, so the cheapest shows a rise best.
                if protocol == Protocol::NvmeTcp {
                    cases.extend([1, MANY_CORES].map(|cores| Case { setup: Setup::Cores(cores), ..small }));
                }
            }
        }
    }
    cases
}

impl Case {
    pub fn name(self) -> String {
        let Self { protocol, backing, direction, bytes, setup } = self;
        let name = format!("{protocol:?} {backing:?} {direction:?} {}KiB", bytes / KIB);
        if setup == Setup::Plain { name } else { format!("{name} {setup:?}") }
    }

    pub fn gate(self) -> Gate {
        match self.setup {
            Setup::Plain | Setup::Unshared => Gate::Recorded,
            Setup::AddedLive => Gate::Over(Self { setup: Setup::Plain, ..self }, 1),
            Setup::Crowded => Gate::Over(Self { setup: Setup::Plain, ..self }, 5),
            Setup::Cores(1) => Gate::None,
            Setup::Cores(_) => Gate::Over(Self { setup: Setup::Cores(1), ..self }, 10),
        }
    }

    /// A short read of RAM over RDMA has little else to do, so a core's rate follows from this count.
    pub fn limit(self) -> Option<u64> {
        let is_short_read = (self.backing, self.direction, self.bytes) == (Backing::Ram, Direction::Read, 4 * KIB);
        (is_short_read && self.setup == Setup::Plain && Protocol::RDMA.contains(&self.protocol)).then_some(1000)
    }

    fn depth(self) -> u16 {
        if self.bytes > 4 * KIB { 4 } else { 32 }
    }

    /// Those of a shorter and a longer run. The difference between the two leaves out the logins.
    pub fn commands(self) -> [u16; 2] {
        match self.setup {
            Setup::Cores(_) => [1, 3].map(|rounds| rounds * MANY_CORES * self.depth()),
            _ if self.bytes > 128 * KIB => [4, 20],
            _ if self.bytes > 4 * KIB => [8, 136],
            _ => [320, 1920],
        }
    }

    pub fn simulate(self, commands: u16) {
        let (cores, volumes, hosts) = match self.setup {
            Setup::Plain | Setup::Unshared => (1, 1, 1),
            Setup::AddedLive => (1, 2, 1),
            Setup::Crowded => (4, 64, 101),
            Setup::Cores(cores) => (cores, 1, cores),
        };
        let volume_bytes = if self.setup == Setup::Crowded { 1 << 20 } else { VOLUME_BYTES };
        let mut world = self.world(cores, volumes, volume_bytes);
        let spec = HostSpec { scatters: false, ..HostSpec::new(self.protocol, "t").depth(self.depth().into()) };
        let hosts: Vec<_> = (0..hosts).map(|_| world.log_in(spec.clone())).collect();
        // Cases that are compared then meet the same delays, however many their setups have drawn.
        world.random(|random| *random = Random::new(0));
        let io = if self.direction == Direction::Write { Io::write } else { Io::read };
        // An odd step scatters them over the volume, and comes back to none before it has been to all.
        let offset = |number: u16| u64::from(number) * 4099 * u64::from(self.bytes) % volume_bytes;
        let ios = Vec::from_iter((0..commands).map(|number| io(volumes - 1, offset(number), self.bytes)));
        if let Setup::Cores(_) = self.setup {
            for round in ios.chunks(hosts.len() * usize::from(self.depth())) {
                self.run_round(&mut world, &hosts, round);
            }
        } else {
            world.submit(hosts[0], ios);
            world.finish_all();
        }
    }

    fn config(self, cores: u16, volumes: u16, volume_bytes: u64) -> String {
        let listen = tiderace_sim::listeners(&[CardSpec::USUAL_ADDRESS]);
        let mut config = format!("listen = {listen}\nruntime.cores = '1-{cores}'\ntargets.t.allow = 'any'\n");
        if self.setup == Setup::Unshared {
            config += "runtime.shared_receives = false\n";
        }
        for number in 0..volumes {
            config += &match self.backing {
                Backing::Ram => format!("volumes.v{number}.ram = {volume_bytes}\n"),
                Backing::File => format!("volumes.v{number} = {{ file = 'v{number}', size = {volume_bytes} }}\n"),
            };
            config += &format!("targets.t.luns.{number} = 'v{number}'\n");
        }
        config
    }

    fn world(self, cores: u16, volumes: u16, volume_bytes: u64) -> World {
        // A busy core is the slowest side, and finds many commands in each turn.
        let quick = Duration::from_nanos(10);
        let core = Duration::from_micros(20);
        let timing = Timing { core, control: quick, job: quick, host: quick, wire: quick, disk: quick };
        let at_start = if self.setup == Setup::AddedLive { volumes - 1 } else { volumes };
        let options = Options { timing: Some(timing), ..Options::default() };
        let mut world = World::with_options(0, &self.config(cores, at_start, volume_bytes), options);
        if at_start < volumes {
            world.apply(&self.config(cores, volumes, volume_bytes));
            world.settle();
        }
        world
    }

    fn run_round(self, world: &mut World, hosts: &[HostId], ios: &[Io]) {
        for (&host, ios) in hosts.iter().zip(ios.chunks(self.depth().into())) {
            world.submit(host, ios.iter().copied());
        }
        if self.backing == Backing::File {
            let entered = |world: &mut World| world.disk("v0", |disk| disk.counters.reads + disk.counters.writes);
            let all = entered(world) + ios.len() as u64;
            world.disk("v0", |disk| disk.stuck = true);
            world.run_until("all commands to enter the disk", |world| entered(world) == all);
            world.disk("v0", |disk| disk.stuck = false);
        }
        for &host in hosts {
            assert!(world.finish(host).iter().all(|(_, outcome)| *outcome == Outcome::Good));
        }
        // So that one core goes to sleep between its rounds too, as each of many does.
        world.run_for(Duration::from_millis(1));
    }
}
