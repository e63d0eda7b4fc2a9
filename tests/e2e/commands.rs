//! SCSI behaviour as a host sees it: unit attentions, residuals, sense and the rarer commands.

use tiderace_test_initiator::{Command, Login, Residual, Sense, cdb};

use crate::support::{Disk, FILE, HOST, KIB, LUN, MIB, RAM, Random, Server, TARGET, assert_same, one_disk};

#[test]
fn a_new_session_gets_one_power_on_attention_for_each_lun() {
    let config = one_disk(RAM).replace(r#"0 = "a""#, r#"0 = "a", 5 = "b""#) + "[volumes.b]\nnull = \"1GiB\"";
    let server = Server::start(&config);
    for _ in 0..2 {
        let mut session = Login::normal(HOST, TARGET).connect(server.address).unwrap();
        // Neither of these reports it or clears it.
        session.good(Command::read(0, cdb::inquiry(36), 36));
        assert_eq!(session.luns(), [0, 5]);
        for lun in [0, 5] {
            assert_eq!(session.clear_attention(lun).unwrap(), [Sense::POWER_ON]);
        }
    }
}

#[test]
fn request_sense_takes_the_unit_attention() {
    let server = Server::ram();
    let mut session = Login::normal(HOST, TARGET).connect(server.address).unwrap();
    for expected in [Sense::POWER_ON, Sense(0, 0, 0)] {
        assert_eq!(Sense::parse(&session.good(Command::read(LUN, cdb::request_sense(252), 252))), Some(expected));
    }
}

#[test]
fn a_write_that_meets_a_unit_attention_is_not_done() {
    let server = Server::ram();
    let mut session = Login::normal(HOST, TARGET).key("ImmediateData", "No").connect(server.address).unwrap();
    assert_eq!(session.sense(Command::write(LUN, cdb::write10(0, 512), vec![1; 256 * KIB])), Sense::POWER_ON);
    assert_same(&session.read_at(0, 256 * KIB), &vec![0; 256 * KIB]);
}

#[test]
fn read_residuals_are_exact() {
    for volume in [RAM, FILE] {
        let server = Server::start(&one_disk(volume));
        let mut session = server.attach();
        let data = Random::new(1).bytes(1024);
        session.write_at(0, &data);
        for (buffer, residual) in [
            (1024, Residual::None),
            (10_000, Residual::Underflow(8976)),
            (512, Residual::Overflow(512)),
            (201, Residual::Overflow(823)),
            (0, Residual::Overflow(1024)),
        ] {
            let response = session.run(Command::read(LUN, cdb::read10(0, 2), buffer)).unwrap();
            assert_eq!(response.residual, residual, "a buffer of {buffer}");
            assert_same(&response.good().unwrap(), &data[..buffer.min(1024)]);
        }
    }
}

#[test]
fn a_write_with_too_much_data_touches_only_its_blocks() {
    let server = Server::ram();
    let mut session = server.attach();
    let response = session.run(Command::write(LUN, cdb::write10(0, 1), [7; 2048])).unwrap();
    assert_eq!(response.residual, Residual::Underflow(1536));
    assert_eq!(session.read_at(0, 1024), [[7; 512], [0; 512]].concat());
}

#[test]
fn an_answer_is_cut_to_the_allocation_length() {
    let server = Server::ram();
    let mut session = server.attach();
    let whole = session.run(Command::read(LUN, cdb::inquiry(255), 255)).unwrap();
    assert_eq!(whole.residual, Residual::Underflow(255 - 5 - usize::from(whole.data[4])));
    let cut = session.run(Command::read(LUN, cdb::inquiry(9), 255)).unwrap();
    assert_eq!((cut.residual, &cut.data[..]), (Residual::Underflow(246), &whole.data[..9]));
}

#[test]
fn a_bad_command_fails_with_its_own_sense() {
    let server = Server::ram();
    let mut session = server.attach();
    let (blocks, _) = session.capacity(LUN);
    for (command, sense) in [
        (Command::plain(LUN, cdb::from_fields(&[&[0xc7]])), Sense::INVALID_OPCODE),
        (Command::read(LUN, cdb::read16(blocks - 1, 2), 1024), Sense::LBA_OUT_OF_RANGE),
        (Command::read(LUN, cdb::read16(u64::MAX, 2), 1024), Sense::LBA_OUT_OF_RANGE),
        (Command::write(LUN, cdb::write16(blocks, 2048), vec![1; MIB]), Sense::LBA_OUT_OF_RANGE),
        (Command::read(LUN, cdb::read16(0, 65_537), 32 * MIB + 512), Sense::INVALID_FIELD_IN_CDB),
        (Command::read(LUN, cdb::inquiry_vpd(0x7e, 255), 255), Sense::INVALID_FIELD_IN_CDB),
        (Command::plain(9, cdb::test_unit_ready()), Sense::LUN_NOT_SUPPORTED),
    ] {
        let cdb = command.cdb;
        assert_eq!(session.sense(command), sense, "{cdb:02x?}");
    }
    session.round_trip(blocks - 1, 512);
}

#[test]
fn every_size_of_read_and_write_command_moves_the_same_blocks() {
    let server = Server::start(&one_disk(FILE));
    let mut session = server.attach();
    let lba = 70_001;
    let fua = cdb::with_fua;
    let writes = [cdb::write6(lba, 0), cdb::write10(lba, 256), cdb::write12(lba, 256), fua(cdb::write10(lba, 256))];
    let reads = [cdb::read6(lba, 0), cdb::read10(lba, 256), cdb::read12(lba, 256), fua(cdb::read16(lba.into(), 256))];
    let mut random = Random::new(1);
    for write in writes {
        let data = random.bytes(128 * KIB);
        session.good(Command::write(LUN, write, data.clone()));
        session.good(Command::plain(LUN, cdb::synchronize_cache10()));
        for read in reads {
            assert_same(&session.good(Command::read(LUN, read, data.len())), &data);
        }
    }
}

#[test]
fn unmap_and_write_same_change_exactly_their_blocks() {
    for volume in [RAM, FILE] {
        let server = Server::start(&one_disk(volume));
        let mut session = server.attach();
        let mut image = Random::new(1).bytes(4 * MIB);
        session.write_at(0, &image);
        let (unmap, ranges) = cdb::unmap(&[(3, 1), (1001, 2050)]);
        session.good(Command::write(LUN, unmap, ranges));
        session.good(Command::write(LUN, cdb::write_same16(4001, 77, true), [0; 512]));
        session.good(Command::write(LUN, cdb::write_same16(5001, 3000, false), [9; 512]));
        for (lba, blocks, fill) in [(3, 1, 0), (1001, 2050, 0), (4001, 77, 0), (5001, 3000, 9)] {
            image[lba * 512..][..blocks * 512].fill(fill);
        }
        assert_same(&session.read_at(0, image.len()), &image);
    }
}
