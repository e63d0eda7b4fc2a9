//! The identifiers that hosts know a volume by. Hosts store them, so these rules never change.

/// A volume's UUID.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Identity(pub [u8; 16]);

impl Identity {
    /// The UUID as 32 lower-case hexadecimal digits.
    pub fn serial(&self) -> [u8; 32] {
        let nibble = |index: usize| self.0[index / 2] >> (4 - index % 2 * 4) & 0xf;
        std::array::from_fn(|index| b"0123456789abcdef"[usize::from(nibble(index))])
    }

    /// An NAA type 6 name: the digit 6, then the UUID without its version digit.
    ///
    /// Type 6 is the only one long enough to be unique by chance. Its company id is as random as the rest.
    pub fn naa(&self) -> [u8; 16] {
        const BELOW_VERSION: u32 = 76;
        let uuid = u128::from_be_bytes(self.0);
        let high = uuid >> (BELOW_VERSION + 4);
        let low = uuid & ((1 << BELOW_VERSION) - 1);
        (6 << 124 | high << BELOW_VERSION | low).to_be_bytes()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn identifiers_follow_from_the_uuid_by_a_fixed_rule() {
        let identity = Identity(0x01234567_89ab_4cde_8f01_23456789abcd_u128.to_be_bytes());
        assert_eq!(&identity.serial(), b"0123456789ab4cde8f0123456789abcd");
        assert_eq!(identity.naa(), 0x6012_3456_789a_bcde_8f01_2345_6789_abcd_u128.to_be_bytes());
    }
}
