//! Unpredictable bytes, for challenges.

pub(super) fn random<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    let filled =
        rustix::io::retry_on_intr(|| rustix::rand::getrandom(&mut bytes, rustix::rand::GetRandomFlags::empty()));
    assert_eq!(filled, Ok(N), "the kernel gives up to 256 random bytes whole");
    bytes
}
