use super::*;

fn port(host: &str, path: usize) -> Arc<HostPort> {
    Arc::new(HostPort { target: "iqn.t".into(), host: host.into(), path: path.to_string() })
}

fn disks(first: u128, count: u32) -> Arc<DiskMap> {
    Arc::new((0..count).map(|number| (number, Uuid::from_u128(first + u128::from(number)))).collect())
}

#[test]
fn the_first_format_opens_whole() {
    let text = include_str!("version1.json");
    let history = History::decode(text.as_bytes()).unwrap();
    assert_eq!(history.known_to(&port("a", 0)), Some(disks(7, 1)));
    assert_eq!(history.last_disk("iqn.t", 3), Some(Uuid::from_u128(9)));
    assert_eq!(history.encode(), text.as_bytes());
    for (good, bad) in [(r#""version":1"#, r#""version":2"#), (r#""map":0"#, r#""map":1"#), ("]}\n", "")] {
        assert!(History::decode(text.replace(good, bad).as_bytes()).is_err(), "{bad}");
    }
}

#[test]
fn hosts_that_know_the_same_disks_are_stored_with_one_map() {
    let mut history = History::default();
    for host in 0..1000 {
        history.remember(&port(&host.to_string(), 0), disks(0, 100));
    }
    assert!(history.encode().len() < 1000 * 100);
}

#[test]
fn a_new_path_knows_what_the_latest_paths_of_its_name_agree_on() {
    let mut history = History::default();
    history.remember(&port("vm", 0), disks(1, 1));
    history.pass_time(2 * SIBLING_WINDOW);
    history.remember(&port("vm", 1), disks(2, 1));
    assert_eq!(history.known_to_siblings(&port("vm", 2), |_| false), Some(disks(2, 1)));
    let with_both = history.known_to_siblings(&port("vm", 2), |it| *it == *port("vm", 0)).unwrap();
    assert!(with_both.values().eq([&Uuid::nil()]));
    assert_eq!(history.known_to_siblings(&port("other", 0), |_| true), None);
}

#[test]
fn a_tool_that_takes_a_new_port_for_each_run_displaces_no_other_host() {
    let mut history = History::default();
    history.remember(&port("away", 0), disks(0, 1));
    for run in 0..1000 {
        history.remember(&port("tool", run), disks(run as u128, 1));
    }
    history.trim(|it| *it == *port("tool", 0));
    assert_eq!(history.hosts.len(), 2 + MAX_PORTS_OF_A_NAME);
    assert!([port("away", 0), port("tool", 0), port("tool", 999)].iter().all(|it| history.known_to(it).is_some()));
}

#[test]
fn past_its_limit_it_forgets_the_hosts_that_left_first() {
    let mut history = History::default();
    for host in 0..300 {
        history.remember(&port(&host.to_string(), 0), disks(host, 4096));
    }
    history.trim(|it| it.host == "0");
    assert_eq!(history.shared.len(), MAX_WEIGHT / (4096 + PORT_WEIGHT));
    assert_eq!(["0", "1", "299"].map(|host| history.known_to(&port(host, 0)).is_some()), [true, false, true]);
}

#[test]
fn a_copy_is_sent_only_what_has_changed_and_its_trim_spares_a_host_that_has_come_back() {
    let mut history = History::default();
    let mut copy = history.clone();
    for run in 0..MAX_PORTS_OF_A_NAME + 2 {
        history.remember(&port("tool", run), disks(run as u128, 1));
    }
    let forgotten = copy.update(history.take_update(Vec::new()));
    assert_eq!(forgotten, [port("tool", 1), port("tool", 0)]);
    history.remember(&port("tool", 0), disks(0, 1));
    history.forget(&port("tool", 9));
    history.follow_trim(&forgotten);
    assert_eq!([0, 1].map(|run| history.known_to(&port("tool", run)).is_some()), [true, false]);

    let update = history.take_update(Vec::new());
    assert_eq!(update.hosts.len(), 2);
    history.follow_trim(&copy.update(update));
    assert_eq!(copy.encode(), history.encode());
    assert_eq!(history.shared.len(), MAX_PORTS_OF_A_NAME);
}
