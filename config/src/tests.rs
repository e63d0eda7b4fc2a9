use std::fs;
use std::time::{Duration, Instant};

use super::*;

const SMALL: &str = include_str!("../../docs/examples/small.toml");
const TWO_TENANTS: &str = include_str!("../../docs/examples/two-tenants.toml");
const ESX1: &str = "iqn.2026-12.local.example:esx1";

fn parse_with(text: &str, overrides: &Overrides) -> Result<Config> {
    parse(text, Path::new("/etc/tiderace"), overrides, &[0, 1, 2, 3])
}

#[track_caller]
pub(crate) fn config(text: &str) -> Config {
    parse_with(text, &Overrides::default()).unwrap()
}

/// Each case is a document whose last line is at fault, and a part of the message.
#[track_caller]
fn assert_refused(cases: &[(&str, &str)]) {
    for (text, part) in cases {
        let error = parse_with(text, &Overrides::default()).expect_err(text).to_string();
        let start = format!("line {}: ", text.lines().count());
        assert!(error.starts_with(&start) && error.contains(part) && error.contains("; "), "{text}\n=> {error}");
    }
}

fn admits(allow: &Allow, name: &str, address: &str) -> bool {
    let address: std::net::IpAddr = address.parse().unwrap();
    allow.admits(name, Peer { address, is_local: address == std::net::Ipv4Addr::LOCALHOST })
}

#[test]
fn defaults_are_filled_in() {
    let config = config(SMALL);
    let expected = Runtime {
        cores: vec![3],
        cores_limited_by: None,
        control_cores: vec![0, 1, 2],
        poll: Poll::Adaptive,
        pool_bytes: 32 << 20,
        hugepages: Hugepages::Try,
        shared_receives: None,
        peer_timeout: Duration::from_secs(10),
        quiet_timeout: Duration::from_secs(90),
        offline_timeout: Duration::from_secs(120),
        login_timeout: Duration::from_secs(15),
        drain_timeout: Duration::from_secs(1),
        metrics: None,
    };
    assert_eq!(config.runtime, expected);
    assert_eq!((config.ports[0].name.as_str(), config.ports[0].queue_depth), ("default", 128));
    assert_eq!(config.targets[0].iqn, "iqn.2026-12.local.tiderace:disk0");
    assert!(config.warnings.is_empty() && !config.from_flags);
}

#[test]
fn references_and_relative_paths_are_resolved() {
    let config = config(TWO_TENANTS);
    assert_eq!(
        config.volumes[0].backing,
        Backing::File { path: "/etc/tiderace/db.img".into(), bytes: Some(100 << 30) }
    );
    let build = &config.targets[1];
    assert_eq!(build.ports, [1]);
    assert_eq!(build.luns[1], Lun { number: 1, nsid: 2, volume: 1, allow: None, read_only: true });
}

#[test]
fn a_file_reads_the_same_however_it_was_saved() {
    let dir = tempfile::tempdir().unwrap();
    let load_bytes = |bytes: &[u8]| {
        fs::write(dir.path().join("a.toml"), bytes).unwrap();
        load(&dir.path().join("a.toml"), &Overrides::default()).map(|(config, _)| config)
    };
    let clean = load_bytes(TWO_TENANTS.as_bytes()).unwrap();
    assert_eq!(clean.volumes[0].path(), Some(dir.path().join("db.img").as_path()));
    let windows = format!("\u{feff}{}", TWO_TENANTS.replace('\n', "\r\n"));
    for saved in [
        windows.clone().into_bytes(),
        windows.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        windows.encode_utf16().flat_map(u16::to_be_bytes).collect(),
        [b"# gr\xf6\xdfe\n", TWO_TENANTS.as_bytes()].concat(),
    ] {
        assert_eq!(load_bytes(&saved).unwrap(), clean);
    }
    let error = load_bytes(b"\r\nvolumes.a.file = 'gr\xf6\xdfe'").unwrap_err().to_string();
    assert!(error.contains("a.toml, line 2: ") && error.contains("UTF-8"), "{error}");
    let unmarked = Vec::from_iter(TWO_TENANTS.encode_utf16().flat_map(u16::to_le_bytes));
    assert!(load_bytes(&unmarked).unwrap_err().to_string().contains("save the file as UTF-8"));
    assert!(load_bytes(&vec![b'\n'; 9 << 20]).unwrap_err().to_string().contains("at most 8 MiB"));
}

#[test]
fn a_secrets_file_reads_the_same_however_it_was_saved() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let read = |bytes: &[u8]| {
        fs::write(&file, bytes).unwrap();
        read_secret(file.path())
    };
    let windows = "\u{feff}open sesame 123\r\n";
    assert_eq!(read(windows.as_bytes()).unwrap(), "open sesame 123");
    assert_eq!(read(&Vec::from_iter(windows.encode_utf16().flat_map(u16::to_le_bytes))).unwrap(), "open sesame 123");
    for undecodable in [b"gr\xf6\xdfe", b"o\0p\0\n"] {
        assert!(read(undecodable).unwrap_err().to_string().contains("not UTF-8"));
    }
}

#[test]
fn an_empty_file_is_refused_but_a_config_without_targets_only_draws_a_warning() {
    assert!(parse_with("# nothing\n", &Overrides::default()).unwrap_err().to_string().contains("empty"));
    assert!(config("version = 1").warnings[0].contains("nothing is served"));
}

#[test]
fn values_read_the_same_however_they_were_typed() {
    let mut typed = TWO_TENANTS.to_owned();
    for value in ["box1", "adaptive", "try", "10s", "a0", "esx1", "gold", "64MiB", "iser://192.0.2.1:3260", ESX1] {
        typed = typed.replace(&format!("\"{value}\""), &format!("' {} '", value.to_uppercase()));
    }
    let typed = typed.replace("true", "'Yes'").replace("4096", "'4k'").replace("104", "'104'");
    assert_eq!(config(&typed.replace("[\"b0\"]", "'b0'")), config(TWO_TENANTS));
}

#[test]
fn an_unknown_key_gives_its_line_and_the_nearest_known_key() {
    assert_refused(&[
        ("\n[volume.a]", "key is \"volumes\""),
        ("[volumes.a]\nram = '1M'\nreadonly = true", "key is \"read_only\""),
        ("[targets.a]\nAllow_List = []", "key is \"allow\""),
        ("[targets.a.luns]\n0 = { volume = 'a', alow = [] }", "key is \"allow\""),
        ("[hosts.a]\nnames = []\nform = []", "key is \"from\""),
        ("[runtime]\nnode = 'a'", "above the first [header]"),
    ]);
}

#[test]
fn a_later_format_is_refused() {
    assert_refused(&[("future = 1\nversion = 2", "upgrade")]);
}

#[test]
fn a_port_without_a_path_state_is_optimized_unless_another_is_said_to_be() {
    use tiderace_settings::PathState::{NonOptimized, Optimized, Standby};
    let with = |paths| {
        format!(
            "ports.a.listen = 'iscsi://127.0.0.1:1'\nports.b.listen = 'iscsi://127.0.0.1:2'\nvolumes.v = {{ ram = '1M', paths = {paths} }}"
        )
    };
    for (paths, states) in [
        ("{ b = 'optimized' }", [NonOptimized, Optimized]),
        ("{ A = 'Standby' }", [Standby, Optimized]),
        ("{ a = 'Non_Optimised', b = 'non optimized' }", [NonOptimized; 2]),
    ] {
        assert_eq!(
            super::parse(&with(paths), "/".as_ref(), &Overrides::default(), &[0]).unwrap().volumes[0].paths,
            states
        );
    }
    assert_refused(&[
        (&with("{ c = 'standby' }"), "there is no port"),
        (&with("{ a = 'fast' }"), "write optimized, non-optimized"),
        (&with("{ a = 'standby', A = 'optimized' }"), "given twice"),
        (&with("'optimized'"), "needs its port"),
    ]);
}

#[test]
fn syntax_errors_give_their_line_and_a_fix() {
    assert_refused(&[
        ("[volumes.a]\nram = 256MiB", "in quotes"),
        ("[volumes.a]\nread_only = True", "lower case"),
        ("node = “a”", "straight quotes"),
        ("node = 'a'\nnode = 'b'", "one of the two"),
        ("```toml", "Markdown"),
        ("[[volumes]]", "double brackets"),
        ("[volumes]\nram = '1M'", "[volumes.NAME]"),
        ("\"a\\nb\\u001b\" = 1", r"a\nb\u{1b}"),
    ]);
}

#[test]
fn runtime_values_are_held_to_their_limits() {
    assert_refused(&[
        ("runtime.cores = '2-4'", "may not use CPU 4; choose from 0-3"),
        ("runtime.cores = 2", "a count or a CPU"),
        ("runtime.cores = '3-1'", "backwards"),
        ("runtime.cores = []", "empty"),
        (&format!("runtime.cores = {:?}", [0; 257]), "at most 256"),
        ("runtime.pool = '17G'", "1 MiB to 16 GiB"),
        ("runtime.peer_timeout = 10", "a unit"),
        ("runtime.drain_timeout = '0s'", "10ms to 60s"),
    ]);
}

#[test]
fn port_cores_become_indices_and_follow_the_override() {
    let text = "runtime.cores = ['1-2', 1, 3]\n[ports.a]\nlisten = 'iscsi://127.0.0.1'\ncores = '1,3'";
    assert_eq!(config(text).ports[0].cores, Some(vec![0, 2, 3]));
    let with_cores = |cores: &str| parse_with(text, &Overrides { cores: Some(cores.into()), ..Overrides::default() });
    let overridden = with_cores("0,2,3,1").unwrap();
    assert_eq!(overridden.ports[0].cores, Some(vec![2, 3]));
    assert_eq!(overridden.runtime.control_cores, [0, 1, 2, 3]);
    assert_eq!(with_cores("3").unwrap().ports[0].cores, Some(vec![0]));
    assert!(with_cores("0").unwrap_err().to_string().contains("--cores 0 leaves this port no data core"));
}

#[test]
fn ports_may_not_clash() {
    let port = "[ports.a]\nlisten = 'iscsi://0.0.0.0'\nid = 1\n";
    assert_refused(&[
        (&format!("{port}[ports.b]\nlisten = 'iscsi://127.0.0.1'"), "overlaps iscsi://0.0.0.0:3260"),
        (&format!("{port}[ports.b]\nlisten = 'iser://0.0.0.0'\nid = 1"), "already has id 1"),
        (&format!("{port}[ports.A]"), "letter case"),
        (&format!("{port}[ports.b]"), "no listener"),
        (&format!("{port}cores = '0'"), "not a data core"),
        (&format!("{port}queue_depth = 513"), "1 to 512"),
        ("ports.default.id = 1\nlisten = 'iscsi://127.0.0.1'", "short for [ports.default]"),
    ]);
}

#[test]
fn volumes_need_one_backing_of_whole_blocks_and_of_their_own() {
    let uuid = "uuid = '0e2f0f6e-8a3b-4c57-9d41-6f1f4b1c2a10'";
    assert_refused(&[
        ("[volumes.a]", "nothing backs"),
        ("[volumes.a]\nfile = 'a'\nram = '1M'", "one backing"),
        ("[volumes.a]\nram = '1M'\nsize = '1M'", "only to a file"),
        ("volumes.a.ram = 0", "less than one block"),
        ("volumes.a = { null = '6k', block_size = 4096 }", "\"8 KiB\""),
        ("volumes.a.file = '~/a.img'", "full path"),
        ("volumes.a.file = 'a.img '", "space"),
        ("volumes.a.file = 'a'\nvolumes.b.file = '/etc//tiderace/./a'", "same file"),
        (&format!("[volumes.a]\nram = '1M'\n{uuid}\n[volumes.b]\nram = '1M'\n{uuid}"), "same uuid"),
    ]);
}

#[test]
fn targets_need_valid_distinct_names_and_lun_numbers() {
    let luns = "volumes.db.ram = '1M'\n[targets.a.luns]\n";
    assert_refused(&[
        ("targets.a.iqn = 'iqn.2026-12.x:a b'", "holds ' '"),
        (&format!("targets.a.iqn = 'iqn.2026-12.x:{}'", "a".repeat(210)), "shorten it to 223"),
        ("[targets.a_b]", "or set iqn"),
        ("[targets.a]\n[targets.b]\niqn = 'IQN.2026-12.local.tiderace:A'", "target \"a\" is also"),
        ("targets.a.ports = ['defalt']", "nearest is \"default\""),
        (&format!("{luns}0 = 'bd'"), "nearest is \"db\""),
        (&format!("{luns}16384 = 'db'"), "0 to 16383"),
        (&format!("{luns}1 = 'db'\n01 = 'db'"), "given twice"),
        (&format!("{luns}{}", (0..4097).map(|lun| format!("{lun} = 'db'\n")).collect::<String>()), "at most 4096"),
    ]);
}

#[test]
fn the_srp_port_id_follows_from_the_iscsi_name_by_a_fixed_rule() {
    let Config { targets, ports, .. } = config(SMALL);
    for (listener, dest) in [("192.0.2.1:5555", "192.0.2.1:5555"), ("[::]:7", "[ADDRESS]:7")] {
        let line = format!("id_ext=13fdaf1a48d350ad,ioc_guid=a939186c8c097f1f,dest={dest}");
        assert_eq!(targets[0].add_target_line(listener.parse().unwrap(), &ports[0]), line);
    }
}

#[test]
fn an_srp_port_id_reads_the_same_however_it_was_copied() {
    let id = "srp:00000000000000000002c90300a1b2c3";
    for typed in [id, "SRP:0x00000000000000000002C90300A1B2C3", "srp:0000:0000:0000:0000:0002:c903:00a1:b2c3"] {
        let allow = &config(&format!("targets.a.allow = '{typed}'")).targets[0].allow;
        assert!(admits(allow, id, "192.0.2.7") && !admits(allow, &id.replace("c3", "c4"), "192.0.2.7"));
    }
    assert_refused(&[("hosts.a.names = 'srp:1234'", "32 hexadecimal digits")]);
}

#[test]
fn the_summary_says_which_hosts_need_a_secret() {
    let config = config("[hosts.h]\nchap_user = 'h'\nchap_secret = 'secret'\n[targets.a]\nallow = 'h'");
    assert!(check_report(&config).unwrap().contains("for any host with the secret of h\n"));
}

#[test]
fn nvme_names_and_ids_have_defaults_and_may_not_clash() {
    let text = "volumes.v.ram = '1MiB'\n[targets.A]\nluns = { 0 = 'v', 2 = { volume = 'v', nsid = 7 } }\n";
    let target = &config(text).targets[0];
    assert_eq!((&*target.nqn, target.luns[0].nsid, target.luns[1].nsid), ("nqn.2026-12.local.tiderace:a", 1, 7));
    assert!(check_report(&config(text)).unwrap().contains("nqn.2026-12.local.tiderace:a on [default]"));
    assert!(check_report(&config(text)).unwrap().contains("LUN 2 and NSID 7: v"));
    assert_eq!(default_subsystem_labels("nqn.2026-12.local.tiderace:disk0").serial, "90dad7a31b995b258e93");
    assert_eq!(config(&format!("{text}nqn = 'nqn.2026-12.com.Example:A'")).targets[0].nqn, "nqn.2026-12.com.Example:A");
    assert_refused(&[
        (text.replace("7", "1").trim_end(), "also has NSID 1"),
        (text.replace("7", "0").trim_end(), "65536"),
        (&format!("{text}[targets.b]\nnqn = 'nqn.2026-12.local.tiderace:a'"), "its own nqn"),
        ("targets.a.nqn = '-a'", "not a target's name"),
        ("targets.a.nqn = 'nqn.2014-08.org.nvmexpress.discovery'", "not an NVMe subsystem's name"),
    ]);
}

#[test]
fn luns_are_sorted_and_cannot_write_a_read_only_volume() {
    let config = config("volumes.a = { ram = '1M', read_only = true }\ntargets.a.luns = { 10 = 'a', 9 = 'a' }");
    let luns: Vec<_> = config.targets[0].luns.iter().map(|lun| (lun.number, lun.read_only)).collect();
    assert_eq!(luns, [(9, true), (10, true)]);
}

#[test]
fn a_host_needs_its_name_and_its_subnet_while_any_entry_of_a_list_will_do() {
    let config = config(TWO_TENANTS);
    let (target, masked) = (&config.targets[0].allow, config.targets[0].luns[1].allow.as_ref().unwrap());
    assert!(admits(target, ESX1, "192.0.2.9") && admits(masked, ESX1, "::ffff:192.0.2.9"));
    assert!(!admits(target, ESX1, "198.51.100.9") && !admits(target, "iqn.2026-12.x:other", "192.0.2.9"));
    let backup = "iqn.2026-12.local.example:backup";
    assert!(admits(target, backup, "203.0.113.1") && !admits(masked, backup, "192.0.2.9"));
}

#[test]
fn empty_lists_admit_nobody_and_no_list_admits_only_local_peers() {
    let config = config(
        "hosts.h = { names = [], from = '0.0.0.0/0' }
         targets = { a.allow = [], b.allow = ['h'], c = {}, d.allow = '::ffff:192.0.2.0/120' }",
    );
    let admitted =
        |address| config.targets.iter().map(|target| admits(&target.allow, ESX1, address)).collect::<Vec<_>>();
    assert_eq!(admitted("127.0.0.1"), [false, false, true, false]);
    assert_eq!(admitted("127.0.0.2"), [false; 4]);
    assert_eq!(admitted("192.0.2.1"), [false, false, false, true]);
}

#[test]
fn a_slip_never_widens_access() {
    assert_refused(&[
        ("hosts.esx1.from = '192.0.2.1'\ntargets.a.allow = ['any',\n'exs1']", "nearest host is \"esx1\""),
        ("[hosts.esx1]", "would match everyone"),
        ("hosts.Any.from = '192.0.2.1'", "rename the host"),
        ("hosts.'192.0.2.1'.from = '192.0.2.0/24'", "rename the host"),
        ("hosts.a.names = 'any'", "not a host's name"),
        ("targets.a.allow = '192.0.2.7/24'", "192.0.2.7 for that one host"),
        ("targets.a.allow = '192.0.02.0/24'", "not an address"),
        ("targets.a.allow = 'iqn.2026-12.x:*'", "one exact name"),
        ("targets.a.allow = ''", "names no host"),
        ("listen = ['iscsi://127.0.0.1', 'iser://[::]']\n[targets.a]", "allow = [\"any\"]"),
    ]);
}

#[test]
fn the_default_node_draws_a_warning_only_beyond_loopback() {
    let exposed = SMALL.replace("127.0.0.1", "0.0.0.0");
    assert!(config(&exposed).warnings[0].contains("set node"));
    assert!(config(&format!("node = 'box1'\n{exposed}")).warnings.is_empty());
    assert!(config(&format!("{exposed}iqn = 'eui.02004567A425678D'")).warnings.is_empty());
}

#[test]
fn check_sums_up_and_changes_nothing() {
    let dir = tempfile::tempdir().unwrap();
    let check = |text: &str| check_report(&parse(text, dir.path(), &Overrides::default(), &[0]).unwrap());
    let report = check(TWO_TENANTS).unwrap();
    assert!(report.contains("created with 100 GiB") && report.contains("LUN 2: gold, read-only, for"), "{report}");
    assert_eq!(fs::read_dir(dir.path()).unwrap().count(), 0);

    fs::write(dir.path().join("a.img"), [0; 512]).unwrap();
    std::os::unix::fs::symlink("a.img", dir.path().join("link")).unwrap();
    for (text, cause) in [
        ("volumes.a.file = 'b.img'", "set size to create it"),
        ("volumes.a = { file = 'no/b.img', size = '1M' }", "create or mount it"),
        ("volumes.a.file = '.'", "neither a file nor a block device"),
        ("volumes.a = { file = 'a.img', block_size = 4096 }", "under one block"),
        ("volumes = { a.file = 'a.img', b.file = 'link' }", "same file"),
    ] {
        assert!(check(text).unwrap_err().to_string().contains(cause), "{text}");
    }
}

#[test]
fn time_grows_in_proportion_to_the_document() {
    let best_time = |targets: usize| {
        let volumes = (0..4 * targets).map(|volume| format!("[volumes.v{volume}]\nfile = 'v{volume}.img'\n"));
        let luns = (0..4 * targets).map(|lun| format!("t{}.luns.{lun} = 'v{lun}'\n", lun / 4));
        let text: String = volumes.chain(["[targets]\n".to_owned()]).chain(luns).collect();
        let time = |_| {
            let start = Instant::now();
            assert_eq!(config(&text).targets.len(), targets);
            start.elapsed()
        };
        (0..5).map(time).min().unwrap()
    };
    // Quadratic work would take 2,500 times as long. The margin is for a busy machine.
    assert!(best_time(1000) < best_time(20) * 800);
}

proptest::proptest! {
    #[test]
    fn any_value_gives_a_config_or_one_line(
        line in 0..60usize,
        value in "[-0-9,.:/%_kMs é\u{a0}\\[\\]]{0,12}|\\PC{0,8}",
    ) {
        let mut lines: Vec<String> = TWO_TENANTS.lines().map(str::to_owned).collect();
        let line = line % lines.len();
        lines[line] = format!("{} = {value:?}", lines[line].split('=').next().unwrap());
        if let Err(error) = parse_with(&lines.join("\n"), &Overrides::default()) {
            assert!(!error.to_string().contains(char::is_control));
        }
    }
}

#[test]
fn an_edit_after_a_bad_one_is_refused_in_plain_text() {
    let mut document = edit::Document::parse("").unwrap();
    document.add(edit::Kind::Target, "\0t", serde_json::json!({ "luns": 5 }).as_object().unwrap()).unwrap();
    assert_eq!(document.admit("t", "h").unwrap_err().to_string(), r#"there is no target "t"; the nearest is "\u{0}t""#);
    assert_eq!(
        document.add_lun("\0t", "v@s", None, None).unwrap_err().to_string(),
        r#"the luns of target "\u{0}t" must be a table"#
    );
}

#[test]
fn an_edit_that_names_nothing_keeps_that_name_text() {
    let error = edit::Document::parse("").unwrap().remove(edit::Kind::Volume, "a\x1b[2J\n").unwrap_err();
    assert!(error.to_string().starts_with(r#"there is no volume "a\u{1b}[2J\n";"#), "{error}");
}

#[test]
fn a_volume_in_two_subsystems_is_named_only_where_one_host_can_see_both() {
    let warns = |listen: &str, one: &str, other: &str| {
        let text = format!(
            "listen = '{listen}://127.0.0.1'
             hosts.x = {{ names = 'nqn.2026-12.x:x', from = '192.0.2.1' }}
             hosts.x2 = {{ names = 'nqn.2026-12.x:x', from = '198.51.100.1' }}
             hosts.chap = {{ chap_user = 'u', chap_secret = 'only-for-iscsi' }}
             volumes = {{ a.null = '1m', b.null = '1m' }}
             targets = {{ t = {{ {one} }}, u = {{ {other} }} }}"
        );
        config(&text).warnings.iter().any(|line| line.starts_with(r#"volume "a" is in the NVMe subsystems"#))
    };
    let allowing = |who: &str| format!("luns.0 = 'a', allow = '{who}'");
    for (one, other, expected) in [
        ("local", "local", true),
        ("local", "any", true),
        ("x", "any", true),
        ("x", "x2", true),
        ("x", "192.0.2.0/24", true),
        ("nqn.2026-12.x:y", "192.0.2.0/24", true),
        ("192.0.0.0/16", "192.0.2.0/24", true),
        ("x", "nqn.2026-12.x:y", false),
        ("x", "198.51.100.0/24", false),
        ("192.0.2.0/24", "198.51.100.0/24", false),
        ("local", "192.0.2.0/24", false),
        ("iqn.2026-12.x:y", "any", false),
        ("chap", "any", false),
    ] {
        assert_eq!(warns("nvme+tcp", &allowing(one), &allowing(other)), expected, "{one} and {other}");
        assert!(!warns("iscsi", &allowing(one), &allowing(other)));
    }
    for (luns, expected) in [
        ("luns.0 = { volume = 'a', allow = 'x' }", true),
        ("luns.0 = { volume = 'a', allow = 'nqn.2026-12.x:y' }", false),
        ("luns.0 = [{ volume = 'b', allow = 'x' }, { volume = 'a' }]", false),
        ("luns.0 = 'a', ports = []", false),
    ] {
        assert_eq!(warns("nvme+tcp", &allowing("x"), &format!("{luns}, allow = 'any'")), expected, "{luns}");
    }
    assert!(!warns("nvme+tcp", "luns = { 0 = 'a', 1 = 'a' }", "luns.0 = 'b'"));

    let one_each =
        (0..MAX_TARGETS).map(|it| format!("targets.t{it} = {{ luns.0 = 'a', allow = 'nqn.2026-12.x:{it}' }}\n"));
    assert_eq!(config(&format!("volumes.a.null = '1m'\n{}", String::from_iter(one_each))).warnings, [""; 0]);
}

#[test]
fn a_timeout_of_zero_is_shown_as_it_must_be_written() {
    assert_refused(&[
        ("runtime.offline_timeout = 0", "write \"0s\""),
        ("runtime.offline_timeout = '25h'", "from 0s to"),
    ]);
    assert_eq!(config("runtime.offline_timeout = '0s'").runtime.offline_timeout, Duration::ZERO);
}

#[test]
fn a_discovery_port_that_iscsi_has_gets_a_warning() {
    for (iscsi, number, expected) in
        [("127.0.0.1", 3260, true), ("0.0.0.0", 3260, true), ("127.0.0.2", 3260, false), ("127.0.0.1", 4420, false)]
    {
        let text = format!(
            "ports.a.listen = 'iscsi://{iscsi}:3260'\n\
             ports.b = {{ listen = 'nvme+tcp://127.0.0.1:4420', discovery_port = {number} }}"
        );
        assert_eq!(
            config(&text).warnings.iter().any(|it| it.contains("discovery_port in [ports.b]")),
            expected,
            "{text}"
        );
    }
}
