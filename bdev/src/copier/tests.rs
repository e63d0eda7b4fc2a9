use tiderace_reactor::Doorbell;

use super::*;

const SLICE: u64 = 64 << 10;

/// Notes what it is asked to copy. Its source has data from `data_from` on.
#[derive(Default)]
struct Notes {
    data_from: u64,
    copied: Vec<Range<u64>>,
}

impl Transfer for Notes {
    fn next_data(&mut self, offset: u64) -> io::Result<u64> {
        Ok(offset.max(self.data_from))
    }

    fn copy(&mut self, bytes: Range<u64>, _: bool) -> io::Result<u64> {
        self.copied.push(bytes.clone());
        Ok(bytes.end.saturating_sub(bytes.start.max(self.data_from)))
    }
}

fn start(goal: Goal, bytes: u64, rate: Option<u64>) -> (Arc<Gate>, Copier) {
    let gate = Gate::new(goal, bytes, SLICE, Doorbell::new().unwrap());
    (gate.clone(), Copier::new(gate, rate))
}

#[test]
fn a_waiting_write_gets_its_own_slices_first_whatever_the_rate() {
    let (gate, mut copier) = start(Goal::Instant, 100 * RUN_BYTES, Some(RUN_BYTES));
    let mut notes = Notes::default();
    copier.step(&mut notes, Time::ZERO).unwrap();
    assert_eq!(copier.step(&mut notes, Time::ZERO).unwrap(), Next::At(Time::ZERO + Duration::from_secs(1)));

    let write = 900 * SLICE - 512..900 * SLICE + 512;
    assert!(gate.admits(0..512) && !gate.admits(write.clone()));
    copier.step(&mut notes, Time::ZERO).unwrap();
    assert!(gate.admits(write));
    assert_eq!(notes.copied, [0..RUN_BYTES, 899 * SLICE..901 * SLICE]);
}

#[test]
fn a_hole_of_any_length_takes_one_step_and_the_last_slice_may_be_short() {
    let bytes = (64 << 40) + 512;
    let (gate, mut copier) = start(Goal::Instant, bytes, None);
    let mut notes = Notes { data_from: 64 << 40, ..Notes::default() };
    while copier.step(&mut notes, Time::ZERO).unwrap() != Next::Complete {}
    assert_eq!(notes.copied, [0..64 << 40, 64 << 40..bytes]);
    assert!(gate.admits(0..bytes + SLICE), "a volume may grow meanwhile");
}

#[test]
fn a_move_catches_up_with_a_host_that_is_faster_than_the_copier() {
    const SLICES: u64 = 4096;
    let (gate, mut copier) = start(Goal::Latest, SLICES * SLICE, None);
    let mut slices = (0..).map(|number: u64| number.wrapping_mul(0x9e37_79b9) % SLICES);
    let mut steps = 0;
    while !copier.is_caught_up() {
        copier.step(&mut Notes::default(), Time::ZERO).unwrap();
        for slice in slices.by_ref().take(200) {
            let write = slice * SLICE..slice * SLICE + 512;
            if gate.admits(write.clone()) {
                gate.note_write(write);
            }
        }
        steps += 1;
        assert!(steps < 10 * SLICES, "{} slices are still pending", gate.pending_slices());
    }
}

#[test]
fn an_abandoned_copy_holds_no_write_and_never_completes() {
    let (gate, mut copier) = start(Goal::Instant, SLICE, None);
    gate.abandon();
    assert!(gate.admits(0..512));
    assert!(matches!(copier.step(&mut Notes::default(), Time::ZERO), Err(CopyError::Abandoned)));
}

#[test]
fn hosts_that_were_let_go_for_a_while_are_slowed_again_and_not_stopped() {
    const SLICES: u64 = 4096;
    let (gate, mut copier) = start(Goal::Latest, SLICES * SLICE, None);
    copier.is_first_pass = false;
    copier.double_allowance = Some(CAUGHT_UP_SLICES);
    gate.lift_allowance();
    for _ in 0..3 {
        copier.step(&mut Notes::default(), Time::ZERO).unwrap();
    }
    assert!(!gate.is_allowance_lifted() && gate.admits(0..512));
}
