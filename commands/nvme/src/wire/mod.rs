//! The layouts of commands and their data, under the specifications' names. Every number is little-endian.
//!
//! "NVMe" is the NVM Express Base Specification, and "NVMe-oF" is NVMe over Fabrics. A field `unusedN` starts at byte N
//! of its struct. It is reserved, or holds fields that we leave zero and never read.
//!
//! A struct cites its section by title, behind the number of that section or of one that contains it, if we know one.
//!
//! A command's own struct, such as [`io::ReadWrite`], starts at its dword 10: see [`command::Command::dwords`].

pub mod admin;
pub mod command;
pub mod dhchap;
pub mod fabrics;
pub mod features;
pub mod identify;
pub mod io;
pub mod logs;
pub mod reservations;

/// An ASCII field, which is cut to fit or padded with spaces.
pub fn space_padded<const N: usize>(text: &str) -> [u8; N] {
    padded(text.as_bytes(), b' ')
}

/// A field for an NQN or an identifier, which is cut to fit or padded with zeroes.
pub fn zero_padded<const N: usize>(bytes: &[u8]) -> [u8; N] {
    padded(bytes, 0)
}

fn padded<const N: usize>(bytes: &[u8], padding: u8) -> [u8; N] {
    let mut field = [padding; N];
    let len = bytes.len().min(N);
    field[..len].copy_from_slice(&bytes[..len]);
    field
}
