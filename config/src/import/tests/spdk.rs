use super::*;

pub(super) const SPDK: &str = r#"/* SPDK allows comments. */ {"subsystems": [
  {"subsystem": "bdev", "config": [
    {"method": "bdev_aio_create", "params": {"name": "aio0", "filename": "DIR/disk.img", "block_size": 4096}},
    {"method": "bdev_malloc_create", "params": {"name": "Malloc0", "num_blocks": 2048, "block_size": 512}},
    {"method": "bdev_raid_create", "params": {"name": "raid0"}}]},
  {"subsystem": "iscsi", "config": [
    {"method": "iscsi_create_portal_group", "params": {"tag": 1, "portals": [{"host": "192.0.2.1", "port": "3260"}]}},
    {"method": "iscsi_create_initiator_group", "params": {"tag": 1, "initiators": ["ANY"], "netmasks": ["192.0.2.0/24"]}},
    {"method": "iscsi_create_initiator_group", "params": {"tag": 2, "initiators": ["!iqn.bad", "ANY"], "netmasks": ["ANY"]}},
    {"method": "iscsi_create_target_node", "params": {"name": "t",
      "pg_ig_maps": [{"pg_tag": 1, "ig_tag": 1}],
      "luns": [{"bdev_name": "aio0", "lun_id": 0}, {"bdev_name": "raid0", "lun_id": 1}]}}]},
  {"subsystem": "nvmf", "config": [
    {"method": "nvmf_create_subsystem", "params": {"nqn": "nqn.2016-06.io.spdk:n", "serial_number": "SPDK1"}},
    {"method": "nvmf_subsystem_add_host", "params": {"nqn": "nqn.2016-06.io.spdk:n", "host": "nqn.one"}},
    {"method": "nvmf_subsystem_add_host", "params": {"nqn": "nqn.2016-06.io.spdk:n", "host": "nqn.tls", "psk": "k"}},
    {"method": "nvmf_subsystem_add_ns", "params": {"nqn": "nqn.2016-06.io.spdk:n", "namespace": {"nsid": 5, "bdev_name": "Malloc0"}}}]}]}"#;

#[test]
fn disks_without_a_number_get_the_lowest_that_is_free() {
    let unnumbered = r#""bdev_name": "Malloc0"}}}, {"method": "nvmf_subsystem_add_ns",
        "params": {"nqn": "nqn.2016-06.io.spdk:n", "namespace": {"bdev_name": "aio0"}}}"#;
    let text = SPDK.replace(r#""lun_id": 0"#, r#""lun_id": -1"#).replace(r#""bdev_name": "Malloc0"}}}"#, unnumbered);
    let (config, _) = imported(&[&text]);
    assert_eq!(view(&config, "iqn.2016-06.io.spdk:t", "iqn.x", HOST).unwrap(), "0=aio0");
    let subsystem = config.targets.iter().find(|it| it.nqn == "nqn.2016-06.io.spdk:n").unwrap();
    assert_eq!(Vec::from_iter(subsystem.luns.iter().map(|lun| lun.nsid)), [5, 1]);
}

#[test]
fn a_host_that_one_group_denies_gets_in_by_no_later_one() {
    let (config, _) = imported(&[&SPDK.replace(r#""ig_tag": 1}]"#, r#""ig_tag": 2}, {"pg_tag": 1, "ig_tag": 1}]"#)]);
    let views = ["iqn.bad", "iqn.x"].map(|name| view(&config, "iqn.2016-06.io.spdk:t", name, HOST));
    assert_eq!(views, [None, Some("0=aio0".into())]);
}

#[test]
fn what_a_call_leaves_out_has_spdks_default() {
    let text = SPDK
        .replace(r#""name": "Malloc0", "#, "")
        .replace(r#", "serial_number": "SPDK1""#, "")
        .replace("_aio_", "_uring_");
    let (config, _) = imported(&[&text]);
    let views = ["nqn.one", "nqn.tls"].map(|name| view(&config, "nqn.2016-06.io.spdk:n", name, HOST));
    assert_eq!(views, [Some("0=malloc0".into()), None]);
    let subsystem_labels = &target(&config, "nqn.2016-06.io.spdk:n").subsystem_labels;
    assert_eq!([&subsystem_labels.serial, &subsystem_labels.model], ["00000000000000000000", "SPDK bdev Controller"]);
    assert!(!volume(&config, "aio0").write_cache);
}

#[test]
fn keys_stay_on_a_masked_namespace_and_on_discovery() {
    let calls = r#"{"method": "keyring_file_add_key", "params": {"name": "k", "path": "DIR/unreadable"}},
        {"method": "nvmf_ns_add_host", "params": {"nqn": "nqn.2016-06.io.spdk:n", "nsid": 5, "host": "nqn.tls"}},
        {"method": "iscsi_set_options", "params": {"require_chap": true, "chap_group": 1}},
        {"method": "iscsi_create_auth_group", "params": {"tag": 1, "secrets": [{"user": "d", "secret": "seek"}]}},
        {"method": "bdev_raid_create""#;
    let text = SPDK
        .replace(r#"{"method": "bdev_raid_create""#, calls)
        .replace(r#""psk""#, r#""dhchap_key""#)
        .replace(r#""serial_number""#, r#""allow_any_host": true, "serial_number""#)
        .replace(r#"{"nsid": 5, "#, r#"{"no_auto_visible": true, "nsid": 5, "#);
    let (config, _) = imported(&[&text]);
    assert_eq!(
        ["nqn.tls", "nqn.x"].map(|name| view(&config, "nqn.2016-06.io.spdk:n", name, HOST)),
        [None, Some("".into())]
    );
    assert!(config.discovery.is_some());
    let (without_secret, notes) = imported(&[&text.replace("auth_group", "other")]);
    assert!(without_secret.discovery.is_some());
    assert_names(&notes, &["CHAP for discovery"]);
}

#[test]
fn a_later_call_closes_a_subsystem_that_was_made_open() {
    let open = SPDK.replace(r#""serial_number""#, r#""allow_any_host": true, "serial_number""#);
    let call = r#"{"method": "nvmf_subsystem_allow_any_host", "params": {"nqn": "nqn.2016-06.io.spdk:n", "allow_any_host": false}},
        {"method": "nvmf_subsystem_add_ns""#;
    let closed = open.replace(r#"{"method": "nvmf_subsystem_add_ns""#, call);
    let admits = |text: &str| view(&imported(&[text]).0, "nqn.2016-06.io.spdk:n", "nqn.x", HOST).is_some();
    assert!(admits(&open) && !admits(&closed));
}

#[test]
fn calls_that_spdk_would_refuse_are_named() {
    let calls = r#""bdev_name": "Malloc0"}}},
        {"method": "nvmf_subsystem_add_ns", "params": {"nqn": "nqn.2016-06.io.spdk:n", "namespace": {"nsid": 5, "bdev_name": "aio0"}}},
        {"method": "nvmf_subsystem_add_host", "params": {"nqn": "typo", "host": "nqn.two"}},
        {"method": "nvmf_subsystem_add_listener", "params": {"nqn": "typo"}}"#;
    let text = SPDK.replace(r#""bdev_name": "Malloc0"}}}"#, calls).replace(r#""ig_tag": 1"#, r#""ig_tag": 9"#);
    let (config, notes) = imported(&[&text]);
    assert_eq!(view(&config, "nqn.2016-06.io.spdk:n", "nqn.one", HOST).unwrap(), "0=malloc0");
    assert_names(&notes, &["add_host for typo", "add_listener for typo", "spdk:n (aio0): an earlier", "ig_tag 9 of"]);
    assert!(!imported(&[SPDK]).1.contains("makes no such"));
}

#[test]
fn a_bdev_keeps_its_physical_block_for_scsi_and_the_loss_for_nvme_is_named() {
    let (config, notes) = imported(&[&SPDK.replace(r#""block_size": 4096"#, r#""block_size": 512"#)]);
    assert_eq!(volume(&config, "aio0").physical_block_size, Some(512));
    assert!(!notes.contains("atomic write"), "{notes}");
    let (config, notes) = imported(&[&SPDK.replace("2048,", r#"2048, "physical_block_size": 4096,"#)]);
    assert_eq!(volume(&config, "malloc0").physical_block_size, Some(4096));
    assert_names(&notes, &["the atomic write of 4096 bytes for bdev Malloc0"]);
}

#[test]
fn a_secure_listener_and_its_hosts_key_are_carried_over() {
    let key = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&key, "NVMeTLSkey-1:01:AQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQHMnzFi:\n").unwrap();
    let calls = r#"{"method": "keyring_file_add_key", "params": {"name": "k", "path": "KEY"}},
        {"method": "nvmf_subsystem_add_listener", "params": {"nqn": "nqn.2016-06.io.spdk:n", "secure_channel": true,
          "listen_address": {"trtype": "TCP", "traddr": "192.0.2.1", "trsvcid": "4420"}}},
        {"method": "bdev_raid_create""#;
    let calls = calls.replace("KEY", key.path().to_str().unwrap());
    let (config, _) = imported(&[&SPDK.replace(r#"{"method": "bdev_raid_create""#, &calls)]);
    assert!(portals(&config, "nqn.2016-06.io.spdk:n")[0].starts_with("nvme+tls://192.0.2.1:4420"));
    let peer = std::net::IpAddr::from([192, 0, 2, 7]).into();
    assert_eq!(["nqn.tls", "nqn.one"].map(|name| config.tls_keys(name, peer).len()), [1, 0]);
}
