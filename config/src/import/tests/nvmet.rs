use super::*;

pub(super) const NVMET: &str = r#"{"hosts": [], "ports": [
    {"portid": 1, "addr": {"trtype": "tcp", "traddr": "192.0.2.1", "trsvcid": "4420"}, "subsystems": ["nqn.2014-08.org.example:k"],
     "ana_groups": [{"grpid": 1, "ana": {"state": "non-optimized"}}]}],
  "subsystems": [{"nqn": "nqn.2014-08.org.example:k", "attr": {"allow_any_host": "1"}, "namespaces": [
    {"nsid": 3, "enable": 1, "device": {"path": "DIR/disk.img"}}, {"nsid": 4, "enable": 0, "device": {"path": "/srv/off"}}]}]}"#;

#[test]
fn plain_names_are_kept_and_the_ipv6_wildcard_takes_ipv4_hosts_too() {
    let text = NVMET
        .replace("nqn.2014-08.org.example:k", "Shop_Disk")
        .replace("192.0.2.1", "::")
        .replace(r#""attr": {"allow_any_host": "1"}"#, r#""allowed_hosts": ["hostnqn"]"#);
    let (config, _) = imported(&[&text]);
    assert_eq!(
        ["hostnqn", "nqn.x"].map(|name| view(&config, "Shop_Disk", name, HOST)),
        [Some("2=disk-img".into()), None]
    );
    assert_eq!(portals(&config, "Shop_Disk"), ["nvme+tcp://0.0.0.0:4420,1", "nvme+tcp://[::]:4420,1"]);
    assert_eq!(config.volumes[0].paths, [PathState::NonOptimized]);
}

#[test]
fn a_port_that_cannot_be_served_is_named_with_the_reason_and_no_other_takes_its_place() {
    for (address, reason) in [(r#""fc""#, "its transport is fc"), (r#""tcp", "treq": "required""#, "a secure channel")]
    {
        let (config, notes) = imported(&[&NVMET.replace(r#""tcp""#, address)]);
        assert_eq!(portals(&config, "nqn.2014-08.org.example:k"), [""; 0]);
        assert_names(&notes, &[reason]);
    }
}

#[test]
fn a_port_with_tls_stays_one_and_asks_for_its_keys() {
    let (config, notes) = imported(&[&NVMET.replace(r#""tcp""#, r#""tcp", "tsas": "tls1.3""#)]);
    assert_eq!(portals(&config, "nqn.2014-08.org.example:k"), ["nvme+tls://192.0.2.1:4420,1"]);
    assert_names(&notes, &["give each host its tls_key_file"]);
}

#[test]
fn an_unknown_subsystem_and_a_second_use_of_an_nsid_are_named() {
    let text = NVMET
        .replace(r#"example:k"],"#, r#"example:k", "typo"],"#)
        .replace(r#""nsid": 4, "enable": 0"#, r#""nsid": 3, "enable": 1"#)
        .replace("/srv/off", "DIR/other.img");
    let (config, notes) = imported(&[&text]);
    assert_eq!(view(&config, "nqn.2014-08.org.example:k", "nqn.x", HOST).unwrap(), "2=disk-img");
    assert_names(&notes, &["typo on port 1", "namespace 3 of nqn.2014-08.org.example:k (", "other.img): an earlier"]);
}
