//! libiscsi's test suites. Its own summary counts a skipped test as passed; these tests do not.

use crate::support::process::{finish, tool};
use crate::support::{FILE, RAM, Server, one_disk};

/// Skips on every volume: the test, and the reason that it must print. Each must still occur.
const EXPECTED_SKIPS: &[(&str, &str)] = &[
    // There is no MODE SELECT, so no mode page can be changed.
    ("ModeSense6.Control-SWP", "SWP is not changeable"),
    // A length of zero would mean "to the end of the volume". We refuse it, which the test checks before it skips.
    ("WriteSame10.ZeroBlocks", "does not support 0-blocks"),
    ("WriteSame16.ZeroBlocks", "does not support 0-blocks"),
];

/// These need several blocks to a physical block. They skip on RAM, and must pass on the file volume.
const SKIPS_ON_RAM: &[(&str, &str)] = &[
    ("WriteSame10.UnmapUnaligned", "LBPPB < 2"),
    ("WriteSame10.InvalidDataOutSize", "LBPPB < 2"),
    ("WriteSame16.UnmapUnaligned", "LBPPB < 2"),
    ("WriteSame16.InvalidDataOutSize", "LBPPB < 2"),
];

/// One test gives up without the usual mark.
const SKIP_MARKS: [&str; 2] = ["[SKIPP", "SWP is not changeable"];

/// In libiscsi 1.19 this reports a pass without sending anything. `management` covers LUN reset.
const PROVES_NOTHING: &str = "iSCSITMF.LUNResetSimpleAsync";

fn tests_in(suite: &str) -> Vec<String> {
    let list = finish(tool("iscsi-test-cu").arg("--list")).success();
    let tests: Vec<_> = list.lines().filter_map(|line| line.trim().strip_prefix(&format!("{suite}."))).collect();
    assert!(!tests.is_empty(), "libiscsi has no suite {suite}");
    tests.into_iter().map(str::to_owned).collect()
}

/// `log` is what one test printed, up to the next test.
fn judge(name: &str, log: &str, expected_skips: &[(&str, &str)]) -> Result<(), String> {
    let verdict = log.lines().position(|line| line.starts_with("passed") || line.starts_with("FAILED"));
    let lines: Vec<_> = log.lines().collect();
    let Some(verdict) = verdict.filter(|&index| lines[index].starts_with("passed")) else {
        return Err("failed".into());
    };
    let skips: Vec<_> =
        lines[..verdict].iter().filter(|line| SKIP_MARKS.iter().any(|mark| line.contains(mark))).collect();
    match expected_skips.iter().find(|(test, _)| *test == name) {
        None if skips.is_empty() => Ok(()),
        Some(_) if skips.is_empty() => Err("passes now: take it off the list of skips".into()),
        Some((_, reason)) if skips.iter().all(|line| line.contains(reason)) => Ok(()),
        _ => Err(format!("skipped: {skips:?}")),
    }
}

fn check_suite(suite: &str) {
    let (_family, short) = suite.split_once('.').unwrap();
    let tests = tests_in(suite);
    let mut problems = Vec::new();
    for (kind, volume, own_skips) in [("RAM", RAM, SKIPS_ON_RAM), ("file", FILE, &[])] {
        let skips = [EXPECTED_SKIPS, own_skips].concat();
        let server = Server::start(&one_disk(volume));
        let log = finish(tool("iscsi-test-cu").args(["--dataloss", "-V", "-t", suite, &server.disk_url()])).stdout;
        for test in &tests {
            let name = format!("{short}.{test}");
            let own = log.split("\n  Test: ").find_map(|part| part.strip_prefix(&format!("{test} ...")));
            let outcome = own.map_or(Err("did not run".into()), |own| judge(&name, own, &skips));
            if let Some(problem) = outcome.err().filter(|_| name != PROVES_NOTHING) {
                let lines: Vec<_> = own.unwrap_or(&log).lines().collect();
                eprintln!("{name} on {kind}:\n{}", lines[lines.len().saturating_sub(30)..].join("\n"));
                problems.push(format!("{name} on {kind} {problem}"));
            }
        }
        assert!(problems.is_empty(), "{problems:#?}");
    }
}

macro_rules! suites {
    ($($test:ident: $suite:literal,)*) => {$(
        #[test]
        fn $test() {
            check_suite($suite);
        }
    )*};
}

suites! {
    inquiry_passes: "SCSI.Inquiry",
    mode_sense6_passes: "SCSI.ModeSense6",
    read6_passes: "SCSI.Read6",
    read10_passes: "SCSI.Read10",
    read12_passes: "SCSI.Read12",
    read16_passes: "SCSI.Read16",
    read_capacity10_passes: "SCSI.ReadCapacity10",
    read_capacity16_passes: "SCSI.ReadCapacity16",
    test_unit_ready_passes: "SCSI.TestUnitReady",
    unmap_passes: "SCSI.Unmap",
    report_supported_opcodes_passes: "SCSI.ReportSupportedOpcodes",
    verify10_passes: "SCSI.Verify10",
    verify12_passes: "SCSI.Verify12",
    verify16_passes: "SCSI.Verify16",
    write_verify10_passes: "SCSI.WriteVerify10",
    write_verify12_passes: "SCSI.WriteVerify12",
    write_verify16_passes: "SCSI.WriteVerify16",
    write10_passes: "SCSI.Write10",
    write12_passes: "SCSI.Write12",
    write16_passes: "SCSI.Write16",
    write_same10_passes: "SCSI.WriteSame10",
    write_same16_passes: "SCSI.WriteSame16",
    iscsi_cmd_sn_passes: "iSCSI.iSCSIcmdsn",
    iscsi_data_sn_passes: "iSCSI.iSCSIdatasn",
    iscsi_residuals_pass: "iSCSI.iSCSIResiduals",
    iscsi_task_management_passes: "iSCSI.iSCSITMF",
}

#[test]
fn a_skip_or_a_missing_verdict_is_not_a_pass() {
    let judge = |name, log| judge(name, log, EXPECTED_SKIPS);
    assert_eq!(judge("Read6.Simple", "\n    [OK] READ6\npassed    [SKIPPED] the clean-up\n"), Ok(()));
    for log in ["\n    [SKIPPED] READ6 is not implemented.\npassed", "\nFAILED\n", "\n    Send READ6\n"] {
        assert!(judge("Read6.Simple", log).is_err(), "{log}");
    }
    assert!(judge("ModeSense6.Control-SWP", "\n    [SKIPPED] MODESENSE6 is not implemented.\npassed").is_err());
}
