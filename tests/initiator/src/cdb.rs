//! SCSI command blocks (SPC-4, SBC-3), padded to the 16 bytes of a command PDU.

pub type Cdb = [u8; 16];

/// Joins the fields of a command block.
pub fn from_fields(fields: &[&[u8]]) -> Cdb {
    let mut cdb = [0; 16];
    for (slot, byte) in cdb.iter_mut().zip(fields.iter().copied().flatten()) {
        *slot = *byte;
    }
    cdb
}

fn blocks6(opcode: u8, lba: u32, blocks: u8) -> Cdb {
    assert!(lba < 1 << 21, "a 6-byte command holds 21 bits of LBA");
    from_fields(&[&[opcode], &lba.to_be_bytes()[1..], &[blocks]])
}

fn blocks10(opcode: u8, lba: u32, blocks: u16) -> Cdb {
    from_fields(&[&[opcode, 0], &lba.to_be_bytes(), &[0], &blocks.to_be_bytes()])
}

fn blocks12(opcode: u8, lba: u32, blocks: u32) -> Cdb {
    from_fields(&[&[opcode, 0], &lba.to_be_bytes(), &blocks.to_be_bytes()])
}

fn blocks16(opcode: u8, lba: u64, blocks: u32) -> Cdb {
    from_fields(&[&[opcode, 0], &lba.to_be_bytes(), &blocks.to_be_bytes()])
}

/// Zero blocks means 256.
pub fn read6(lba: u32, blocks: u8) -> Cdb {
    blocks6(0x08, lba, blocks)
}

pub fn read10(lba: u32, blocks: u16) -> Cdb {
    blocks10(0x28, lba, blocks)
}

pub fn read12(lba: u32, blocks: u32) -> Cdb {
    blocks12(0xa8, lba, blocks)
}

pub fn read16(lba: u64, blocks: u32) -> Cdb {
    blocks16(0x88, lba, blocks)
}

/// Zero blocks means 256.
pub fn write6(lba: u32, blocks: u8) -> Cdb {
    blocks6(0x0a, lba, blocks)
}

pub fn write10(lba: u32, blocks: u16) -> Cdb {
    blocks10(0x2a, lba, blocks)
}

pub fn write12(lba: u32, blocks: u32) -> Cdb {
    blocks12(0xaa, lba, blocks)
}

pub fn write16(lba: u64, blocks: u32) -> Cdb {
    blocks16(0x8a, lba, blocks)
}

/// Sets FUA in a read or write of 10 bytes or more.
pub fn with_fua(mut cdb: Cdb) -> Cdb {
    cdb[1] |= 0x08;
    cdb
}

pub fn write_same16(lba: u64, blocks: u32, unmap: bool) -> Cdb {
    let mut cdb = blocks16(0x93, lba, blocks);
    cdb[1] = u8::from(unmap) << 3;
    cdb
}

/// The command and its parameter list, for ranges of (LBA, blocks).
pub fn unmap(ranges: &[(u64, u32)]) -> (Cdb, Vec<u8>) {
    let bytes = u16::try_from(8 + ranges.len() * 16).expect("too many ranges for one UNMAP");
    let mut list = [(bytes - 2).to_be_bytes(), (bytes - 8).to_be_bytes(), [0; 2], [0; 2]].concat();
    for (lba, blocks) in ranges {
        list.extend(lba.to_be_bytes());
        list.extend(blocks.to_be_bytes());
        list.extend([0; 4]);
    }
    (blocks10(0x42, 0, bytes), list)
}

pub fn synchronize_cache10() -> Cdb {
    blocks10(0x35, 0, 0)
}

pub fn test_unit_ready() -> Cdb {
    [0; 16]
}

pub fn request_sense(allocation: u8) -> Cdb {
    from_fields(&[&[0x03, 0, 0, 0, allocation]])
}

pub fn inquiry(allocation: u16) -> Cdb {
    from_fields(&[&[0x12, 0, 0], &allocation.to_be_bytes()])
}

pub fn inquiry_vpd(page: u8, allocation: u16) -> Cdb {
    from_fields(&[&[0x12, 1, page], &allocation.to_be_bytes()])
}

pub fn mode_sense6(page: u8, allocation: u8) -> Cdb {
    from_fields(&[&[0x1a, 0, page, 0, allocation]])
}

pub fn read_capacity10() -> Cdb {
    from_fields(&[&[0x25]])
}

pub fn read_capacity16(allocation: u32) -> Cdb {
    from_fields(&[&[0x9e, 0x10], &[0; 8], &allocation.to_be_bytes()])
}

pub fn report_luns(allocation: u32) -> Cdb {
    from_fields(&[&[0xa0], &[0; 5], &allocation.to_be_bytes()])
}
