//! The state of a volume at a port.

use tiderace_sim::{CardSpec, HostSpec, Io, Outcome, Protocol, World, field};
use tiderace_test_initiator::Sense;

use crate::nvme_admin::{identify, log};

#[test]
fn every_protocol_is_refused_data_on_a_standby_path_and_nvme_is_told_each_state() {
    let states = ["optimized", "non-optimized", "standby"];
    let mut config = format!("listen = {}\n", tiderace_sim::listeners(&[CardSpec::USUAL_ADDRESS]));
    config.extend(states.map(|state| format!("volumes.{state} = {{ ram = '1MiB', paths.default = '{state}' }}\n")));
    config += "targets.t = { luns = { 0 = 'optimized', 1 = 'non-optimized', 2 = 'standby' }, allow = 'any' }";
    let mut world = World::new(0, &config);
    for protocol in Protocol::ALL {
        let host = world.log_in(HostSpec::new(protocol, "t"));
        let expected = [Outcome::Good, Outcome::Good, Outcome::CheckCondition(Sense(0x02, 0x04, 0x0b))];
        for io in [Io::write, Io::read] {
            assert_eq!([0, 1, 2].map(|lun| world.run(host, io(lun, 0, 4096))), expected);
        }
        if protocol.is_nvme() {
            let page = world.ask(host, 0, log(0x0c, 0, 16 + 3 * 36)).data;
            let groups = page[16..].chunks(36).map(|group| [0, 16, 32].map(|at| field(group, at, 4)));
            assert_eq!((field(&page, 8, 2), Vec::from_iter(groups)), (3, vec![[1; 3], [2; 3], [3; 3]]));
            assert_eq!(field(&world.ask(host, 0, identify(0, 2)).data, 92, 4), 2);
        }
    }
}
