use super::*;

const IQN: &str = "iqn.2006-10.com.example:t";

/// A `;` ends a line.
fn with_devices(devices: &str, targets: &str) -> String {
    format!("{devices};TARGET_DRIVER iscsi {{;enabled 1;{targets};}}").replace(';', "\n")
}

/// Beside the devices `a`, `b` and `c`.
fn with_targets(targets: &str) -> String {
    with_devices("HANDLER vdisk_nullio {;DEVICE a;DEVICE b;DEVICE c;DEVICE dummy {;dummy 1;};}", targets)
}

fn with_target(lines: &str) -> (Config, String) {
    imported(&[&with_targets(&format!("TARGET {IQN} {{;enabled 1;{lines};}}"))])
}

#[test]
fn a_device_has_the_identity_that_scst_derives_from_its_name() {
    let devices = "HANDLER vdisk_blockio {;DEVICE vg1 {;filename /srv/a;};}";
    let (config, _) = imported(&[&with_devices(devices, "TARGET t")]);
    let labels = &config.volumes[0].labels;
    // As a running SCST saved it for a device of this name.
    assert_eq!(labels.serial.as_deref(), Some("509f7d73"));
    assert_eq!([labels.vendor.as_deref(), labels.product.as_deref()], [Some("SCST_BIO"), Some("vg1")]);
    assert_eq!(designators(&config, "vg1"), ["t10.SCST_BIO509f7d73-vg1", "eui.3530396637643733"]);
    let (config, _) = imported(&[&with_devices(&format!("setup_id 0x12;{devices}"), "TARGET t")]);
    assert_eq!(config.volumes[0].labels.serial.as_deref(), Some("12509f7d73"));
}

#[test]
fn a_device_keeps_the_identifiers_and_modes_that_it_is_given() {
    let devices = r#"HANDLER vdisk_fileio {
        DEVICE a {;filename DIR/disk.img;blocksize 4096;nv_cache 1;usn 42 # a comment;t10_dev_id short;size 8192;}
        DEVICE b {;filename "/srv/b b";write_through 1;t10_vend_id ACME;vend_specific_id own;prod_id "iSCSI Disk"
            naa_id 0x6589cfc000000a0123456789abcdef01;eui64_id 0123456789abcdef;removable 1;}
        DEVICE c {;filename /srv/c;read_only 1;lb_per_pb_exp 0;};}
        HANDLER vcdrom {;DEVICE dvd;}"#;
    let target = "TARGET t {;LUN 0 a;LUN 1 b {;read_only 1;};LUN 2 c;LUN 3 dvd;enabled 1;}";
    let (config, notes) = imported(&[&with_devices(devices, target)]);
    assert_eq!(view(&config, "t", "iqn.x", HOST).unwrap(), "0=a 1=b! 2=c!");
    let modes = Vec::from_iter(config.volumes.iter().map(|it| (it.block_size, it.write_cache)));
    assert_eq!(modes, [(4096, false), (512, false), (512, true)]);
    assert_eq!(["b", "c"].map(|name| volume(&config, name).physical_block_size), [Some(4096), Some(512)]);
    assert_eq!(volume(&config, "a").labels.serial.as_deref(), Some("42"));
    assert_eq!(designators(&config, "a")[1], "eui.73686f7274000000");
    assert_eq!(
        designators(&config, "b"),
        ["t10.ACME    own", "eui.0123456789abcdef", "naa.6589cfc000000a0123456789abcdef01"]
    );
    assert_eq!(volume(&config, "b").labels.product.as_deref(), Some("iSCSI Disk"));
    assert_eq!(volume(&config, "b").path(), Some("/srv/b b".as_ref()));
    assert_names(&notes, &["removable of device b", "vcdrom device dvd", "LUN 3 of t", "the size of 8192 bytes"]);
}

#[test]
fn a_host_sees_the_first_group_that_lists_it_and_else_the_targets_own_luns() {
    let (config, _) = with_target(
        "LUN 0 dummy;LUN 5 c
        GROUP second {;LUN 0 b;LUN 1 c;INITIATOR iqn.a:*;INITIATOR iqn.b:db?;INITIATOR iqn.a:one;}
        GROUP first {;LUN 0 a;INITIATOR IQN.A:one;}
        GROUP no-luns {;INITIATOR iqn.a:bad;}",
    );
    let views =
        ["iqn.a:one", "iqn.a:two", "iqn.b:db1", "iqn.b:db10"].map(|name| view(&config, IQN, name, HOST).unwrap());
    assert_eq!(views, ["0=a", "0=b 1=c", "0=b 1=c", "5=c"]);
    assert_eq!(view(&config, IQN, "iqn.a:bad", HOST), None);
    assert_eq!(portals(&config, IQN), ["iscsi://0.0.0.0:3260,1", "iscsi://[::]:3260,1"]);
    assert_eq!(volume(&config, "a").bytes(), Some(2560 << 30));
}

#[test]
fn a_pattern_that_cannot_be_kept_lets_no_host_fall_through_to_other_luns() {
    let (config, notes) = with_target("LUN 0 a;GROUP g {;LUN 0 b;INITIATOR iqn.a:!x*;}");
    assert_eq!(["iqn.a:y", "iqn.b"].map(|name| view(&config, IQN, name, HOST)), [None, None]);
    assert_names(&notes, &["INITIATOR iqn.a:!x*", "that are not in group g"]);
    let (config, _) = with_target("GROUP g {;LUN 0 b;INITIATOR !iqn.a:*;}");
    assert_eq!(["iqn.a:y", "iqn.b"].map(|name| view(&config, IQN, name, HOST)), [None, Some("0=b".into())]);
}

#[test]
fn chap_guards_a_target_and_discovery_apart() {
    let text = with_targets(
        r#"IncomingUser "finder discovery-secret"
        TARGET t {;enabled 1;LUN 0 a;IncomingUser "one first\#secret";IncomingUser1 "two second-secret";OutgoingUser "us our-secret";}
        TARGET open {;enabled 1;LUN 0 b;}"#,
    );
    let (config, notes) = imported(&[&text]);
    assert_eq!(["t", "open"].map(|name| view(&config, name, "iqn.x", HOST)), [None, Some("0=b".into())]);
    let accounts =
        target(&config, "t").allow.0.iter().map(|rule| rule.secrets.as_ref().unwrap().chap.as_ref().unwrap());
    let secrets = Vec::from_iter(accounts.map(|it| [&it.host.secret, &it.target.as_ref().unwrap().secret]));
    assert_eq!(secrets, [["first#secret", "our-secret"], ["second-secret", "our-secret"]]);
    assert_eq!(config.discovery.unwrap().chap.unwrap().host.user, "finder");
    assert!(!notes.contains("secret"), "{notes}");
}

#[test]
fn a_target_is_offered_only_at_its_portals_and_only_if_it_is_enabled() {
    let text = with_targets(
        r"TARGET named {;enabled 1;LUN 0 a;allowed_portal 203.0.113.1;}
        TARGET pattern {;enabled 1;LUN 0 a;allowed_portal *.1;allowed_portal !2*;}
        TARGET by-group {;enabled 1;per_portal_acl 1;GROUP g {;LUN 0 b;INITIATOR iqn.one\#198.51.*;};}
        TARGET off {;LUN 0 c;}",
    );
    let (config, notes) = imported(&[&text]);
    assert_eq!(portals(&config, "named"), ["iscsi://203.0.113.1:3260,1"]);
    assert_eq!(portals(&config, "pattern"), ["iscsi://192.0.2.1:3260,1", "iscsi://198.51.100.1:3260,1"]);
    assert_eq!(portals(&config, "by-group"), ["iscsi://198.51.100.1:3260,1"]);
    assert_eq!(["iqn.one", "iqn.x"].map(|name| view(&config, "by-group", name, HOST)), [Some("0=b".into()), None]);
    assert_eq!(portals(&config, "off"), [""; 0]);
    assert_names(&notes, &["off is not enabled"]);
    let (with_iser, _) = try_import(&[&text], true).unwrap();
    assert_eq!(portals(&with_iser, "named"), ["iscsi://203.0.113.1:3260,1", "iser://203.0.113.1:3260,1"]);
}

#[test]
fn a_standby_path_stays_one_and_an_srp_target_gets_no_port() {
    let more = "
        DEVICE_GROUP d {;DEVICE a;TARGET_GROUP here {;state standby;TARGET t;};}
        TARGET_DRIVER ib_srpt {;TARGET fe80:0001 {;LUN 0 c;GROUP g {;LUN 1 b;INITIATOR 192.0.2.9;INITIATOR fe80:0002;};};}";
    let (config, notes) = imported(&[&(with_targets("TARGET t {;enabled 1;LUN 0 a;}") + &more.replace(';', "\n"))]);
    assert_eq!(volume(&config, "a").paths, [PathState::Standby]);
    let srp = "iqn.2026-12.local.tiderace:srp-fe800001";
    assert_eq!([HOST, "192.0.2.8"].map(|address| view(&config, srp, "srp:0", address)), [Some("1=b".into()), None]);
    assert_eq!(portals(&config, srp), [""; 0]);
    assert_names(&notes, &["the ALUA groups of d", "host fe80:0002", "that are in no group", "the port and the id"]);
}
