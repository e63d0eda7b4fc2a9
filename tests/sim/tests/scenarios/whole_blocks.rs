//! A block is read whole, whatever is written meanwhile.

use std::time::Duration;

use tiderace_sim::{Fault, HostSpec, Io, Outcome, Protocol, World, seeds};

use crate::{DISK, KIB, MIB, RAM, assert_all_is_back, config};

#[test]
fn a_slow_reader_gets_whole_blocks_while_another_host_overwrites_them() {
    for (seed, protocol) in (0..20).zip(Protocol::ALL.into_iter().cycle()) {
        let mut world = World::new(seed, &config(2, 1));
        let [reader, writer] = [protocol, Protocol::Iser].map(|protocol| world.log_in(HostSpec::new(protocol, "t")));
        world.inject(Fault::ReadSlowly(reader, 700));
        for lun in [RAM, DISK] {
            world.submit(reader, [Io::read(lun, 0, 16 * KIB); 16]);
            world.submit(writer, [Io::write(lun, 0, 16 * KIB); 64]);
            assert_eq!(world.finish_all(), 80);
        }
    }
}

#[test]
fn long_reads_that_are_sent_from_ram_hold_up_no_write_when_their_host_stops_reading() {
    for seed in seeds(8) {
        for spec in
            [HostSpec::tcp("t").key("MaxRecvDataSegmentLength", 256 << 10), HostSpec::new(Protocol::NvmeTcp, "t")]
        {
            let mut world = World::new(seed, &config(2, 1).replace(r#"pool = "1MiB""#, r#"pool = "8MiB""#));
            let before = world.resources();
            let [reader, writer] = [spec, HostSpec::new(Protocol::Iser, "t")].map(|spec| world.log_in(spec));
            assert_eq!(world.run(writer, Io::write(RAM, 0, MIB)), Outcome::Good);
            for _ in 0..8 {
                assert_eq!(world.run(reader, Io::read(RAM, 0, 128 * KIB)), Outcome::Good);
            }
            assert!(world.effects().contains("sent from a volume"));
            // More than the socket takes, so the rest of a batch is copied.
            world.submit(reader, [Io::read(RAM, 0, MIB); 8]);
            world.run_within(Duration::from_secs(1), "the first answer", |world| {
                world.status().volumes[0].counters.traffic.reads > 8
            });
            world.inject(Fault::StallHost(reader, Duration::from_secs(2)));
            world.run_for(Duration::from_millis(10));
            world.patience = Duration::from_millis(100);
            assert_eq!(world.run(writer, Io::write(RAM, 0, MIB)), Outcome::Good);
            world.patience = Duration::from_secs(5);
            assert_eq!(world.finish_all(), 8);
            // These writes meet their own host's loans.
            world.submit(reader, [[Io::read(RAM, 0, MIB), Io::write(RAM, 0, 4 * KIB)]; 4].concat());
            assert_eq!(world.finish_all(), 8);
            world.log_out_all();
            assert_all_is_back(&mut world, before);
        }
    }
}
