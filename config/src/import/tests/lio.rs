use super::*;

const IQN: &str = "iqn.2003-01.org.example:t";

fn store(name: &str, more: Value) -> Value {
    let mut store = json!({ "name": name, "plugin": "fileio", "dev": format!("/srv/{name}"), "write_back": true });
    store.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    store
}

fn saved(stores: &[Value], targets: &[(&str, Value)]) -> String {
    let targets =
        Vec::from_iter(targets.iter().map(|(name, groups)| json!({ "fabric": "iscsi", "wwn": name, "tpgs": groups })));
    json!({ "storage_objects": stores, "targets": targets }).to_string()
}

fn with_groups(groups: Value) -> (Config, String) {
    let a = store("a", json!({ "wwn": "0f1e2d3c-4b5a-6978-8796-a5b4c3d2e1f0" }));
    imported(&[&saved(&[a, store("b", json!({})), store("tape", json!({ "plugin": "pscsi" }))], &[(IQN, groups)])])
}

fn group(tag: u64, addresses: &[&str], attributes: Value, acls: Value) -> Value {
    let luns = [(0, "a"), (1, "b")]
        .map(|(index, name)| json!({ "index": index, "storage_object": format!("/backstores/fileio/{name}") }));
    let portals = Vec::from_iter(addresses.iter().map(|address| json!({ "ip_address": address, "port": 3260 })));
    json!({ "tag": tag, "enable": true, "attributes": attributes, "luns": luns, "portals": portals, "node_acls": acls })
}

fn demo_mode() -> Value {
    json!({ "generate_node_acls": 1, "authentication": 0 })
}

fn open_group(tag: u64, addresses: &[&str]) -> Value {
    group(tag, addresses, demo_mode(), json!([]))
}

fn acl(name: &str, lun: u64, is_protected: bool) -> Value {
    json!({ "node_wwn": name, "mapped_luns": [{ "index": 0, "tpg_lun": lun, "write_protect": is_protected }] })
}

#[test]
fn each_host_keeps_its_own_luns_also_beside_demo_mode() {
    let first = group(3, &["192.0.2.3"], demo_mode(), json!([acl("iqn.one", 0, false), acl("iqn.two", 1, true)]));
    let (config, notes) = with_groups(json!([first, open_group(4, &["192.0.2.4"])]));
    let views = ["iqn.one", "iqn.two", "iqn.three"].map(|name| view(&config, IQN, name, HOST).unwrap());
    assert_eq!(views, ["0=a", "0=b!", "0=a! 1=b!"]);
    assert_eq!(portals(&config, IQN), ["iscsi://192.0.2.3:3260,3"]);
    let expected =
        ["naa.60014050f1e2d3c4b5a69788796a5b4c", "t10.LIO-ORG FILEIO:0f1e2d3c-4b5a-6978-8796-a5b4c3d2e1f0\0"];
    assert_eq!(designators(&config, "a"), expected);
    assert_names(&notes, &["tape", "192.0.2.4:3260]: it has other hosts or LUNs"]);
}

#[test]
fn chap_is_demanded_only_where_lio_demanded_it() {
    // The ACL's setting, the TPG's, and whether the host gets in with no secret.
    for (own, of_group, is_open) in [
        (None, Some(0), true),
        (Some(-1), Some(1), false),
        (Some(0), Some(1), true),
        (Some(1), Some(0), false),
        (None, None, false),
    ] {
        let acls = json!([{ "node_wwn": "iqn.one", "chap_userid": "u", "chap_password": "p", "attributes": { "authentication": own } }]);
        let (config, _) = with_groups(json!([group(1, &["0.0.0.0"], json!({ "authentication": of_group }), acls)]));
        assert_eq!(view(&config, IQN, "iqn.one", HOST).is_some(), is_open, "{own:?} {of_group:?}");
        assert_eq!(config.hosts[0].rule.secrets.is_none(), is_open);
    }
    let no_secret = group(1, &["0.0.0.0"], json!({ "generate_node_acls": 1, "authentication": 1 }), json!([]));
    assert_eq!(view(&with_groups(json!([no_secret])).0, IQN, "iqn.x", HOST), None);
}

#[test]
fn the_ipv6_wildcard_takes_ipv4_hosts_too() {
    for address in ["[::0]", "[::]", "::"] {
        let (config, _) = with_groups(json!([open_group(1, &[address])]));
        assert_eq!(portals(&config, IQN), ["iscsi://0.0.0.0:3260,1", "iscsi://[::]:3260,1"]);
    }
}

#[test]
fn the_tpg_in_use_wins_over_those_before_it() {
    let mut disabled = group(3, &["192.0.2.3"], json!({}), json!([acl("iqn.one", 1, false)]));
    disabled["enable"] = json!(false);
    let no_luns = json!({ "tag": 1, "portals": [{ "ip_address": "192.0.2.1" }] });
    let (config, _) = with_groups(json!([{ "tag": 2 }, disabled, no_luns, open_group(4, &["192.0.2.4"])]));
    assert_eq!(view(&config, IQN, "iqn.x", HOST).unwrap(), "0=a! 1=b!");
    assert_eq!(portals(&config, IQN), ["iscsi://192.0.2.4:3260,4"]);
}

#[test]
fn every_target_keeps_its_own_tags_at_its_own_portals() {
    let targets = [
        ("a", json!([open_group(1, &["192.0.2.1", "192.0.2.2"])])),
        ("b", json!([open_group(1, &["192.0.2.3", "192.0.2.4"])])),
        ("c", json!([open_group(2, &["192.0.2.1"]), open_group(0, &["192.0.2.5"])])),
    ];
    let (config, _) = imported(&[&saved(&[], &targets)]);
    assert_eq!(portals(&config, "a"), ["iscsi://192.0.2.1:3260,1", "iscsi://192.0.2.2:3260,1"]);
    assert_eq!(portals(&config, "b"), ["iscsi://192.0.2.3:3260,1", "iscsi://192.0.2.4:3260,1"]);
    assert_eq!(portals(&config, "c"), ["iscsi://192.0.2.1:3260,2", "iscsi://192.0.2.5:3260,0"]);
    assert_eq!(target(&config, "b").ports.len(), 1);
}

#[test]
fn a_store_keeps_its_cache_mode_its_write_protection_and_its_alua_state() {
    let standby = json!([{ "name": "default_tg_pt_gp", "alua_access_state": 2 }]);
    let stores = [
        store("a", json!({ "write_back": false, "alua_tpgs": standby })),
        store("b", json!({ "readonly": true })),
        store("c", json!({ "attributes": { "emulate_write_cache": 0 }, "dev": "DIR/disk.img", "size": 1024 })),
    ];
    let writable = json!({ "generate_node_acls": 1, "authentication": 0, "demo_mode_write_protect": 0 });
    let (config, notes) = imported(&[&saved(&stores, &[(IQN, json!([group(1, &["0.0.0.0"], writable, json!([]))]))])]);
    let modes = ["a", "b", "c"].map(|name| volume(&config, name)).map(|it| (it.write_cache, it.read_only));
    assert_eq!(modes, [(false, false), (true, true), (false, false)]);
    assert_eq!(volume(&config, "c").physical_block_size, Some(512));
    assert_eq!(volume(&config, "a").paths, [PathState::Standby]);
    assert_names(&notes, &["the size of 1024 bytes"]);
}

#[test]
fn write_protection_is_kept_however_a_script_has_written_it() {
    for flag in [json!(true), json!(1), json!(1.0), json!("1"), json!("True")] {
        let acls = json!([{ "node_wwn": "iqn.one", "mapped_luns": [{ "index": 2.0, "tpg_lun": "1", "write_protect": flag }] }]);
        let (config, _) = with_groups(json!([group(1, &["0.0.0.0"], json!({ "authentication": "0" }), acls)]));
        assert_eq!(view(&config, IQN, "iqn.one", HOST).unwrap(), "2=b!", "{flag}");
    }
}

#[test]
fn a_stores_name_is_its_product_to_15_characters() {
    let named = store("a-name-of-over-sixteen", json!({ "attributes": { "emulate_model_alias": 1 } }));
    let (config, _) = imported(&[&saved(&[named], &[(IQN, json!([{ "tag": 1 }]))])]);
    assert_eq!(config.volumes[0].labels.product.as_deref(), Some("a-name-of-over-"));
}
