//! Fuzz targets. `tools/fuzz` runs them under libFuzzer, and the tests here on inputs that follow from seeds.

mod dice;
mod hostile;
mod offline;
mod readers;

use tiderace_sim::{Protocol, Random};

pub struct Target {
    pub name: &'static str,
    /// Good inputs. Without any, the input is a string of choices, and all are good.
    samples: fn() -> Vec<Vec<u8>>,
    /// Panics on a finding. Says whether the input got past the first checks, to the work behind them.
    pub run: fn(&[u8]) -> bool,
}

pub const TARGETS: [Target; 13] = [
    Target { name: "iscsi", samples: Vec::new, run: |input| hostile::run(Protocol::IscsiTcp, input) },
    Target { name: "iser", samples: Vec::new, run: |input| hostile::run(Protocol::Iser, input) },
    Target { name: "srp", samples: Vec::new, run: |input| hostile::run(Protocol::Srp, input) },
    Target { name: "nvme_tcp", samples: Vec::new, run: |input| hostile::run(Protocol::NvmeTcp, input) },
    Target { name: "nvme_rdma", samples: Vec::new, run: |input| hostile::run(Protocol::NvmeRdma, input) },
    Target { name: "tls", samples: readers::tls::samples, run: readers::tls::run },
    Target { name: "config", samples: readers::config::samples, run: readers::config::run },
    Target { name: "import", samples: readers::import::samples, run: readers::import::run },
    Target { name: "state", samples: readers::state::samples, run: readers::state::run },
    Target { name: "handover", samples: readers::handover::samples, run: readers::handover::run },
    Target { name: "rpc", samples: readers::rpc::samples, run: readers::rpc::run },
    Target { name: "client", samples: readers::client::samples, run: readers::client::run },
    Target { name: "commands", samples: readers::commands::samples, run: readers::commands::run },
];

impl Target {
    pub fn named(name: &str) -> Option<&'static Self> {
        TARGETS.iter().find(|target| target.name == name)
    }

    /// Random choices, or a sample with a little damage.
    pub fn input(&self, seed: u64) -> Vec<u8> {
        let mut random = Random::new(seed);
        let Some(mut input) = random.pick((self.samples)().into_iter()) else {
            return (0..100 + random.below(1500)).map(|_| random.below(256).to_le_bytes()[0]).collect();
        };
        for _ in 0..random.below(4) {
            let [at, from] = [(); 2].map(|()| random.index(input.len()));
            let len = (1 + random.index(12)).min(input.len() - at.max(from) - 1);
            match random.below(4) {
                0 => input[at] = random.below(256).to_le_bytes()[0],
                1 => input.copy_within(from..from + len, at),
                2 => drop(input.drain(at..at + len)),
                _ => drop(input.splice(at..at, input[from..from + len].to_vec())),
            }
        }
        input
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn holds(name: &str, usual_seeds: u64) {
        let (target, seeds) = (Target::named(name).unwrap(), tiderace_sim::seeds(usual_seeds));
        assert!((target.samples)().iter().all(|sample| (target.run)(sample)), "a sample is not taken");
        let run = |seed: &u64| {
            let outcome = std::panic::catch_unwind(|| (target.run)(&target.input(*seed)));
            outcome.unwrap_or_else(|_| panic!("replay this input with TIDERACE_SEED={seed}"))
        };
        let (all, deep) = (seeds.clone().count(), seeds.filter(run).count());
        assert!(deep >= all / 5, "only {deep} of {all} inputs got past the first checks");
    }

    macro_rules! seeded {
        ($($name:ident: $seeds:expr),*) => {$(
            #[test]
            fn $name() {
                holds(stringify!($name), $seeds);
            }
        )*};
    }

    seeded!(iscsi: 200, iser: 200, srp: 200, nvme_tcp: 200, nvme_rdma: 200, tls: 500);
    seeded!(config: 500, import: 500, state: 500, handover: 1000, rpc: 200, client: 100, commands: 200);
}
