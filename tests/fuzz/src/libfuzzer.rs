//! Runs the target that `TIDERACE_FUZZ` names, after putting its first inputs in the folder `TIDERACE_CORPUS`.

#![no_main]

use std::path::PathBuf;
use std::sync::LazyLock;

use tiderace_fuzz::{TARGETS, Target};

static TARGET: LazyLock<&Target> = LazyLock::new(|| {
    std::env::var("TIDERACE_FUZZ").ok().and_then(|name| Target::named(&name)).unwrap_or_else(|| {
        TARGETS.iter().for_each(|target| println!("{}", target.name));
        std::process::exit(0)
    })
});

fn sow(target: &Target) {
    let Some(folder) = std::env::var_os("TIDERACE_CORPUS").map(PathBuf::from) else { return };
    for seed in 0..300 {
        std::fs::write(folder.join(format!("seed-{seed}")), target.input(seed)).expect("the corpus can be written");
    }
}

libfuzzer_sys::fuzz_target!(init: sow(&TARGET), |input: &[u8]| {
    (TARGET.run)(input);
});
