//! An input, read as a string of choices. A low byte makes the usual choice, and so does the end of the input.

pub struct Dice<'a>(pub &'a [u8]);

/// Where lengths, counts and offsets tend to go wrong.
const EDGES: [u64; 12] = [127, 128, 255, 256, 512, 2047, 2048, 4096, 8192, 1 << 16, 1 << 31, 1 << 32];

impl Dice<'_> {
    pub fn byte(&mut self) -> u8 {
        self.0.split_off_first().copied().unwrap_or(0)
    }

    pub fn below(&mut self, limit: usize) -> usize {
        usize::from(self.byte()) % limit
    }

    pub fn one_in(&mut self, chances: u8) -> bool {
        self.byte() > u8::MAX - u8::MAX / chances
    }

    pub fn pick<T: Copy>(&mut self, among: &[T]) -> T {
        among[self.below(among.len())]
    }

    /// Mostly small.
    pub fn number(&mut self) -> u64 {
        match self.byte() {
            small @ ..200 => (small % 8).into(),
            200..220 => self.byte().into(),
            220..244 => self.pick(&EDGES) + 1 - self.pick(&[1, 0, 2]),
            244..252 => u64::MAX - u64::from(self.byte() % 4),
            _ => u64::from_le_bytes(std::array::from_fn(|_| self.byte())),
        }
    }

    pub fn word(&mut self) -> u32 {
        (self.number() & 0xffff_ffff) as u32
    }

    pub fn half(&mut self) -> u16 {
        (self.number() & 0xffff) as u16
    }

    pub fn mostly<T>(&mut self, usual: T, other: impl FnOnce(&mut Self) -> T) -> T {
        if self.one_in(16) { other(self) } else { usual }
    }

    pub fn bytes(&mut self) -> Vec<u8> {
        (0..self.byte()).map(|_| self.byte()).collect()
    }

    /// Now and then changes a few bytes, mostly of the headers, or the length.
    pub fn garble(&mut self, message: &mut Vec<u8>) {
        while self.one_in(20) && !message.is_empty() {
            let far = self.mostly(0, |dice| usize::from(dice.byte()) << 6);
            let at = (far + self.below(112)) % message.len();
            match self.below(8) {
                0..3 => message[at] = self.byte(),
                3..5 => message[at] ^= 1 << self.below(8),
                5 => message[at..].iter_mut().take(4).for_each(|byte| *byte = 0xff),
                6 => message.truncate(at),
                _ => message.extend(self.bytes()),
            }
        }
    }
}

pub fn put(message: &mut [u8], at: usize, bytes: impl AsRef<[u8]>) {
    message[at..].iter_mut().zip(bytes.as_ref()).for_each(|(place, byte)| *place = *byte);
}
