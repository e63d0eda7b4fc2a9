use super::*;

const TGT: &str = "
<target iqn.2008-09.com.example:z2>  # the second, by its name
    <backing-store /srv/c>
        lun 7
        readonly 1
    </backing-store>
    <backing-store /srv/dvd>
        device-type cd
    </backing-store>
</target>
<target iqn.2008-09.com.example:z2>
    initiator-address 192.0.2.0/24
    initiator-name iqn.2008-09.com.example:one
</target>
<target iqn.2008-09.com.example:a>
    backing-store /srv/b
    backing-store = /srv/a
    MaxConnections 4
</target>";

#[test]
fn a_name_or_an_address_admits_a_host() {
    let (config, notes) = imported(&[&TGT.replace('\n', "\r\n")]);
    assert_eq!(view(&config, "iqn.2008-09.com.example:a", "iqn.x", HOST).unwrap(), "1=a 2=b");
    let second = |name, address| view(&config, "iqn.2008-09.com.example:z2", name, address);
    assert_eq!(second("iqn.x", HOST).unwrap(), "7=c!");
    assert_eq!(second("iqn.2008-09.com.example:one", "198.51.100.1").unwrap(), "7=c!");
    assert_eq!(second("iqn.x", "198.51.100.1"), None);
    assert_eq!(designators(&config, "c")[1..], ["naa.3000000200000007", "naa.60000000000000000e00000000020007"]);
    assert!(volume(&config, "c").read_only && !volume(&config, "a").read_only);
    assert_names(&notes, &["/srv/dvd", "MaxConnections"]);
}

#[test]
fn names_alone_keep_no_host_out_and_what_tgt_never_matches_admits_none() {
    let (config, notes) = imported(&["
        <target open>
            initiator-name iqn.one
        </target>
        <target closed>
            initiator-address storage.example.com
            initiator-address 192.0.2.7/24
            initiator-address 192.0.2.9/32
            initiator-address 0.0.0.0/0
            initiator-address [2001:db8::]/32
            initiator-name iqn.*
        </target>"]);
    assert!(view(&config, "open", "iqn.x", HOST).is_some());
    assert!(view(&config, "closed", "iqn.x", HOST).is_none());
    assert!(view(&config, "closed", "iqn.x", "2001:db8::9").is_some());
    assert_names(&notes, &["open admits every host", "storage.example.com", "192.0.2.7/24", "iqn.*"]);
}

#[test]
fn labels_are_cut_as_tgt_cuts_them_and_a_bad_one_costs_no_lun() {
    let (config, notes) = imported(&["
        <target iqn.2015.12.com.example:under_score>
            <backing-store /srv/a>
                vendor_id Example Storage
            </backing-store>
            <backing-store /srv/b>
                vendor_id M\u{fc}ller
            </backing-store>
            product_id A-long-product-label
            scsi_id 10
        </tagret>"]);
    assert_eq!(view(&config, "iqn.2015.12.com.example:under_score", "iqn.x", HOST).unwrap(), "1=a 2=b");
    let labels = &volume(&config, "a").labels;
    assert_eq!([labels.vendor.as_deref(), labels.product.as_deref()], [Some("Example "), Some("A-long-product-l")]);
    assert_eq!(designators(&config, "b"), ["naa.3000000100000002"]);
    assert_names(&notes, &["the vendor of /srv/b", "the designators of /srv/b"]);
}

#[test]
fn each_way_to_switch_the_cache_off_makes_a_volume_write_through() {
    for (lines, has_cache) in [
        ("", true),
        ("write-cache off", false),
        ("bsoflags direct:sync", false),
        ("params mode_page=8:0:18:0x10:0", false),
        ("write-cache off\nmode_page 8:0:18:0x14:0", true),
        ("/*\nwrite-cache off\n*/", true),
    ] {
        let (config, _) = imported(&[&format!("<target t>\nbacking-store /srv/a\n{lines}\n</target>")]);
        assert_eq!(config.volumes[0].write_cache, has_cache, "{lines}");
    }
}

#[test]
fn a_disk_that_is_exported_again_is_one_volume_if_tgt_was_allowed_to() {
    let text =
        "<target a>\nbacking-store DIR/disk.img\n</target>\n<target b>\nbacking-store DIR/link\nreadonly 1\n</target>";
    let views = |config: &Config| ["a", "b"].map(|name| view(config, name, "iqn.x", HOST).unwrap());
    let (config, notes) = imported(&[text]);
    assert_eq!(views(&config), ["1=disk-img", ""]);
    assert_names(&notes, &["link as LUN 1: it is in use"]);
    let (config, notes) = imported(&[&text.replace("readonly", "allow-in-use yes\nreadonly")]);
    assert_eq!(views(&config), ["1=disk-img", "1=disk-img!"]);
    assert_names(&notes, &["of a second export"]);
    let (config, _) =
        imported(&[nvmet::NVMET, "<target a>\n<backing-store DIR/link>\nblock-size 4096\n</backing-store>\n</target>"]);
    assert_eq!(view(&config, "a", "iqn.x", HOST).unwrap(), "1=disk-img");
}

#[test]
fn only_stores_that_exist_are_numbered_and_only_their_own_block_size_counts() {
    let (config, notes) = imported(&["
        <target iqn.2008-09.a:a>
            backing-store DIR/disk.img
            backing-store DIR/absent.img
            backing-store DIR/disk.img
            block-size 4096
        </target>
        <target iqn.2008-09.a:b>
            <backing-store /srv/z>
                lun 4
                block-size 4096
                params scsi_sn=inner
            </backing-store>
            lun 9
            params scsi_sn=outer
        </target>"]);
    assert_eq!(view(&config, "iqn.2008-09.a:a", "iqn.x", HOST).unwrap(), "1=disk-img");
    assert_eq!(view(&config, "iqn.2008-09.a:b", "iqn.x", HOST).unwrap(), "9=z");
    assert_eq!(Vec::from_iter(config.volumes.iter().map(|it| it.block_size)), [512, 4096]);
    assert!(config.volumes.iter().all(|it| it.sets_block_size && it.is_raw));
    assert_eq!(config.volumes[1].labels.serial.as_deref().map(str::trim), Some("outer"));
    assert!(notes.contains("absent.img") && notes.contains("block-size"), "{notes}");
}

#[test]
fn secrets_come_along_and_open_only_their_own_target() {
    let text = "incomingdiscoveryuser d seek\n<target iqn.2008-09.a:a>\nincominguser one first\noutgoinguser us ours\n</target>
                <target iqn.2008-09.a:b>\nincominguser two second\n</target>\n<target iqn.2008-09.a:c>\nincominguser half\n</target>";
    let (config, notes) = imported(&[text]);
    let secrets = config.targets[0].allow.0[0].secrets.as_ref().unwrap();
    let account = secrets.chap.as_ref().unwrap();
    assert_eq!([&account.host.secret, &account.target.as_ref().unwrap().secret], ["first", "ours"]);
    let admitted = |proven: &[String]| {
        Vec::from_iter(config.targets.iter().map(|it| it.allow.lets_in("iqn.x", peer(HOST), proven)))
    };
    assert_eq!([admitted(&[]), admitted(std::slice::from_ref(&secrets.owner))], [[false; 3], [true, false, false]]);
    assert!(config.discovery.is_some() && !notes.contains("first"));
}

#[test]
fn a_secret_for_both_directions_costs_only_the_mutual_half() {
    let same = "<target iqn.2008-09.a:a>\nincominguser one first\noutgoinguser us first\n</target>";
    let crossed = "<target iqn.2008-09.a:a>\nincominguser one first\noutgoinguser us second\n</target>
                   <target iqn.2008-09.a:b>\nincominguser two second\n</target>";
    for text in [same, crossed] {
        let (config, notes) = imported(&[text]);
        let account = config.targets[0].allow.0[0].secrets.as_ref().unwrap().chap.as_ref().unwrap();
        assert!(account.host.secret == "first" && account.target.is_none());
        assert!(notes.contains("not carried over: mutual CHAP") && !notes.contains("first"), "{notes}");
    }
}

#[test]
fn a_secret_is_what_the_shell_of_tgt_admin_makes_of_it() {
    for (written, expected, note) in [
        (r#""hush1234""#, Some("hush1234"), ""),
        ("'hush$1234'", Some("hush$1234"), ""),
        ("hush$1234", Some("hush$1234"), "may have changed it"),
        ("hush 1234", Some("hush"), "ends at its first space"),
        (r#""hush 1234""#, None, "not carried over: the secret of CHAP user al"),
    ] {
        let (config, notes) = imported(&[&format!("<target t>\nincominguser al {written}\n</target>")]);
        let secret = |rule: &config::Rule| rule.secrets.as_ref().unwrap().chap.as_ref().unwrap().host.secret.clone();
        assert_eq!(config.targets[0].allow.0.first().map(secret).as_deref(), expected, "{written}");
        assert!(notes.contains(note) && !notes.contains("hush") && !notes.contains("1234"), "{notes}");
        assert_eq!(notes.contains("the secret of CHAP user"), !note.is_empty(), "{notes}");
    }
}

#[test]
fn a_cache_mode_that_tgt_ignores_is_named() {
    let (config, notes) = imported(&["<target t>\nbacking-store /srv/a\nwrite-cache Off\n</target>"]);
    assert!(config.volumes[0].write_cache);
    assert_names(&notes, &["`write-cache Off` does nothing for /srv/a"]);
}

#[test]
fn a_store_keeps_the_physical_block_that_tgt_gave_it() {
    let import = |path: &str, line: &str| {
        let (config, notes) = imported(&[&format!("<target t>\nbacking-store {path}\n{line}\n</target>")]);
        (config.volumes[0].physical_block_size, notes)
    };
    assert_eq!(import("/dev/absent/a", "").0, Some(512));
    assert_eq!(import("/srv/a", "").0, None);
    assert_eq!(import("/dev/absent/a", "lbppbe 3").0, Some(4096));
    assert_eq!(import("DIR/disk.img", "params lbppbe=0").0, Some(512));
    for too_large in ["lbppbe 8", "lbppbe 4000000000"] {
        let (size, notes) = import("DIR/disk.img", too_large);
        assert_eq!(size, None);
        assert_names(&notes, &["not carried over: the physical_block_size"]);
    }
}
