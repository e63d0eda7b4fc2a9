//! NVMe's fused Compare and Write, and its Copy.

use tiderace_sim::{Capsule, HostId, HostSpec, Protocol, World, seeds};

use crate::config;
use crate::nvme_admin::with_controller;
use crate::nvme_io::command;

fn half(opcode: u8, nsid: u64, blocks: u64, fill: u8) -> Capsule {
    let mut capsule = command(opcode, nsid, 8, blocks).writing(vec![fill; 512 * usize::try_from(blocks).unwrap()]);
    capsule.command[1] |= if opcode == 0x05 { 1 } else { 2 };
    capsule
}

/// In the order of the commands.
fn statuses(world: &mut World, host: HostId, capsules: impl IntoIterator<Item = Capsule>) -> Vec<u16> {
    capsules.into_iter().for_each(|capsule| world.send(host, 1, capsule));
    world.settle();
    let mut completions = world.take_raw(host);
    completions.sort_by_key(|completion| completion.id);
    completions.iter().map(|completion| completion.status).collect()
}

#[test]
fn a_fused_pair_writes_only_if_it_is_whole_and_its_comparison_holds() {
    for (seed, protocol) in seeds(4).flat_map(|seed| Protocol::NVME.map(|protocol| (seed, protocol))) {
        let mut world = World::new(seed, &config(1, 1));
        let host = world.log_in(HostSpec { immediate_data: seed % 2 == 0, ..HostSpec::new(protocol, "t") });
        for nsid in [1, 2] {
            let [compare, write] = [0x05, 0x01].map(|opcode| move |blocks, fill| half(opcode, nsid, blocks, fill));
            for (capsules, expected) in [
                (vec![compare(16, 0), write(16, 7)], vec![0, 0]),
                (vec![compare(16, 0), write(16, 9)], vec![0x285, 0x09]),
                (vec![compare(16, 7), write(8, 9)], vec![0x09, 0x02]),
                (vec![compare(17, 7), write(17, 9)], vec![0x14, 0x14]),
                (vec![compare(17, 7), write(16, 9)], vec![0x14, 0x09]),
                (vec![write(16, 9)], vec![0x0a]),
                (vec![compare(16, 7), Capsule::new(0x00, &[(4, nsid)]), write(16, 9)], vec![0x0a, 0, 0x0a]),
                (vec![compare(1, 7), compare(1, 7), write(1, 7)], vec![0x0a, 0, 0]),
            ] {
                assert_eq!(statuses(&mut world, host, capsules), expected);
                assert!(world.ask(host, 1, command(0x02, nsid, 8, 16).reading(8192)).data == [7; 8192]);
            }
        }
        world.log_out_all();
        assert_eq!(world.status().cores[0].pool.as_ref().map(|pool| pool.stats.in_use), Some(0));
    }
}

#[test]
fn of_hosts_that_race_for_a_block_exactly_one_wins() {
    for (seed, nsid) in seeds(40).zip([1, 2].into_iter().cycle()) {
        let mut world = World::new(seed, &config(4, 1));
        let hosts = Vec::from_iter(Protocol::NVME.repeat(2).into_iter().map(|it| world.log_in(HostSpec::new(it, "t"))));
        for (&host, fill) in hosts.iter().zip(1..) {
            [half(0x05, nsid, 1, 0), half(0x01, nsid, 1, fill)].into_iter().for_each(|it| world.send(host, 1, it));
        }
        let won = hosts.iter().zip(1..).filter(|&(&host, _)| statuses(&mut world, host, []) == [0, 0]);
        let [(_, fill)] = won.collect::<Vec<_>>()[..] else { panic!("there is not one winner") };
        assert!(world.ask(hosts[0], 1, command(0x02, nsid, 8, 1).reading(512)).data == [fill; 512]);
    }
}

fn copy(nsid: u64, to: u64, sources: &[(u64, u64)]) -> Capsule {
    let entry = |&(first, blocks): &(u64, u64)| [0, first, blocks - 1, 0].map(u64::to_le_bytes).concat();
    Capsule::new(0x19, &[(4, nsid), (40, to), (48, sources.len() as u64 - 1)])
        .writing(sources.iter().flat_map(entry).collect())
}

#[test]
fn a_copy_gathers_its_sources_may_overlap_them_and_is_checked_before_it_begins() {
    with_controller(|world, host| {
        for nsid in [1, 2] {
            let mut expected: Vec<u8> = (0..512 * 1000).map(|byte: u32| (byte % 251).to_le_bytes()[0]).collect();
            let mut ask = |capsule| world.ask(host, 1, capsule);
            assert_eq!(ask(command(0x01, nsid, 0, 1000).writing(expected.clone())).status, 0);
            assert_eq!(ask(copy(nsid, 900, &[(0, 1), (2047, 2)])).status, 0x80);
            assert_eq!(ask(copy(nsid, 0, &[(1, 1); 129])).status, 0x183);
            for (to, sources) in [(700, &[(300, 200), (5, 1)][..]), (3, &[(0, 400)]), (500, &[(507, 300)])] {
                assert_eq!(ask(copy(nsid, to, sources)).status, 0);
                let byte = |block| usize::try_from(block * 512).unwrap();
                let gathered =
                    sources.iter().flat_map(|&(first, blocks)| expected[byte(first)..byte(first + blocks)].to_vec());
                let gathered: Vec<u8> = gathered.collect();
                expected[byte(to)..][..gathered.len()].copy_from_slice(&gathered);
            }
            assert!(ask(command(0x02, nsid, 0, 1000).reading(512 * 1000)).data == expected);
        }
    });
}
