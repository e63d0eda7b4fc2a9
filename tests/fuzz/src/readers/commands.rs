//! What the commands read: the flags of `serve`, the URL of `bench`, and the status that the others show.

use clap::Parser;
use tiderace::status;
use tiderace_bench::Url;
use tiderace_config::{self as config, Flags, Overrides};

use super::assert_is_one_plain_line;

#[derive(Parser)]
struct Serve {
    #[command(flatten)]
    flags: Flags,
    #[arg(long)]
    cores: Option<String>,
}

pub fn samples() -> Vec<Vec<u8>> {
    let world = tiderace_sim::World::new(0, &crate::hostile::config());
    let samples = [
        "serve --ram 1.5GiB --cores 1-2,3 --listen iscsi://127.0.0.1:3261 --listen nvme+tcp://[::1] --read-only",
        "serve disk.img --size 10g --node box1 --listen iser://192.0.2.1:3260 --allow 192.0.2.0/24",
        "iscsi://[::1]:3261/iqn.2026-12.x:a/3",
        "NVMe+TCP://127.0.0.1/nqn.2026-12.x:a/1",
        &serde_json::to_string(&{ world }.status()).expect("JSON"),
    ];
    samples.map(Vec::from).into()
}

pub fn run(input: &[u8]) -> bool {
    crate::offline::assert_in_force();
    let input = String::from_utf8_lossy(input);
    if let Ok(status) = serde_json::from_str(&input) {
        let shown = status::render(&status) + &status::render_connection(&status);
        assert!(!shown.contains(|it: char| it.is_control() && it != '\n'), "{shown:?}");
        return true;
    }
    let Ok(Serve { flags, cores }) = Serve::try_parse_from(input.split(' ')) else { return false };
    if !input.starts_with("serve") {
        return Url::parse(&input).is_ok();
    }
    let config = config::from_flags(&flags, &Overrides { cores, ..Overrides::default() }, &[0, 1, 2, 3]);
    config.map_err(assert_is_one_plain_line).is_ok()
}
