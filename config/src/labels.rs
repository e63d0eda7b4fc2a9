//! Keys that volumes and targets share the reading of: identifiers from another target, and limits.

use tiderace_settings::{Designator, Labels, Rates};

use super::Result;
use super::node::{Fields, Node};
use super::units::parse_size;

/// So that the device identification page stays short, with the names of the target and its port.
const MAX_DESIGNATORS: usize = 4;
const MAX_T10_BYTES: usize = 136;

pub(super) fn text(node: &Node, longest: usize) -> Result<String> {
    // Hosts compare these byte for byte, and other targets pad them with spaces.
    let given = node.untrimmed_text()?;
    if given.trim().is_empty() || given.len() > longest || !given.bytes().all(|byte| (b' '..=b'~').contains(&byte)) {
        return Err(node.error(format!("write 1 to {longest} printable ASCII characters")));
    }
    Ok(given.into())
}

/// As `/dev/disk/by-id` and other tools show them, too.
fn hexadecimal(node: &Node, lengths: &[usize]) -> Result<Vec<u8>> {
    node.parse(|text| {
        let text = text.to_ascii_lowercase();
        let text = ["0x", "naa.", "eui."].iter().find_map(|prefix| text.strip_prefix(prefix)).unwrap_or(&text);
        let digits: Option<Vec<u32>> =
            text.chars().filter(|it| !"-: ".contains(*it)).map(|it| it.to_digit(16)).collect();
        let digits = digits.filter(|digits| lengths.contains(&digits.len()));
        let lengths = Vec::from_iter(lengths.iter().map(usize::to_string)).join(" or ");
        let digits = digits.ok_or(format!("is not allowed; write {lengths} hexadecimal digits, in quotes"))?;
        Ok::<_, String>(digits.chunks(2).map(|pair| (pair[0] << 4 | pair[1]).to_le_bytes()[0]).collect())
    })
}

fn array<const N: usize>(node: &Node) -> Result<[u8; N]> {
    hexadecimal(node, &[2 * N]).map(|bytes| std::array::from_fn(|index| bytes[index]))
}

fn naa(node: &Node) -> Result<Vec<u8>> {
    let name = hexadecimal(node, &[16, 32])?;
    match (name[0] >> 4, name.len()) {
        (2 | 3 | 5, 8) | (6, 16) => Ok(name),
        _ => Err(node.error("this is no NAA name; write 32 digits that start with 6, or 16 that start with 2, 3 or 5")),
    }
}

fn designator(node: &Node) -> Result<Designator> {
    // Other targets pad the text with spaces or zeroes, and hosts compare those too.
    let (prefix, rest) = node.untrimmed_text()?.split_once('.').unwrap_or_default();
    let is_text = (8..=MAX_T10_BYTES).contains(&rest.len()) && rest.is_ascii();
    match prefix.trim().to_ascii_lowercase().as_str() {
        "naa" => Ok(Designator { kind: Designator::NAA, bytes: naa(node)? }),
        "eui" => Ok(Designator { kind: Designator::EUI, bytes: hexadecimal(node, &[16, 24, 32])? }),
        "t10" if is_text => Ok(Designator { kind: Designator::T10, bytes: rest.into() }),
        _ => Err(node.error(format!(
            "write naa. or eui. and hexadecimal digits, or t10. and 8 to {MAX_T10_BYTES} ASCII characters"
        ))),
    }
}

fn designators(list: &Node, fields: Fields) -> Result<Vec<Designator>> {
    if fields.get("naa").is_some() {
        return Err(list.error("these take the place of naa; move that into the list, as \"naa.DIGITS\""));
    }
    if list.items()?.len() > MAX_DESIGNATORS {
        return Err(list.error(format!("too many; keep at most {MAX_DESIGNATORS}")));
    }
    list.items()?.iter().map(designator).collect()
}

/// What no two volumes may share, each with the key that sets it. An id comes with its kind.
pub(super) fn unique_ids(labels: &Labels) -> Vec<(&'static str, (&'static str, Vec<u8>))> {
    let plain = [
        ("serial", labels.serial.clone().map(Vec::from)),
        ("naa", labels.naa.clone()),
        ("nguid", labels.nguid.map(Vec::from)),
        ("eui64", labels.eui64.map(Vec::from)),
    ];
    let plain = plain.into_iter().filter_map(|(key, id)| Some((key, (key, id?))));
    let listed = labels.designators.iter().map(|it| {
        let kind = if it.kind == Designator::NAA { "naa" } else { "designator" };
        ("designators", (kind, it.bytes.clone()))
    });
    plain.chain(listed).filter(|(_, (_, id))| id.iter().any(|&byte| byte != 0)).collect()
}

pub(super) fn labels(fields: Fields) -> Result<Labels> {
    Ok(Labels {
        vendor: fields.read("vendor", |node| text(node, 8))?,
        product: fields.read("product", |node| text(node, 16))?,
        serial: fields.read("serial", |node| text(node, 64))?,
        naa: fields.read("naa", naa)?,
        designators: fields.read("designators", |list| designators(list, fields))?.unwrap_or_default(),
        nguid: fields.read("nguid", array)?,
        eui64: fields.read("eui64", array)?,
    })
}

/// An error continues a sentence that starts with the text.
pub fn parse_bandwidth(text: &str) -> std::result::Result<u64, &'static str> {
    match parse_size(text.strip_suffix("/s").or(text.strip_suffix("/S")).unwrap_or(text).trim())? {
        ..0x10_0000 => Err("is under 1 MiB a second, where hosts would time out; write more, such as \"100MiB/s\""),
        _ if text.contains("b/") => Err("could mean bits; write bytes a second, such as \"100MiB/s\""),
        bytes => Ok(bytes),
    }
}

pub(super) fn rates(fields: Fields) -> Result<Rates> {
    Ok(Rates {
        iops: fields.read("max_iops", |node| node.integer(10..=1_000_000_000))?,
        bytes_per_second: fields.read("max_bandwidth", |node| node.parse(parse_bandwidth))?,
    })
}

#[cfg(test)]
mod tests {
    use crate::{Overrides, parse};

    #[test]
    fn designators_are_well_formed_and_no_two_volumes_share_one() {
        for (keys, said) in [
            ("designators = '5001405000000002'", "write naa. or eui."),
            ("designators = 't10.short'", "8 to 136"),
            ("designators = 'eui.01'", "16 or 24 or 32"),
            ("designators = 'eui.0102030405060708', naa = '5001405000000002'", "take the place of naa"),
            ("designators = 'NAA.5001405000000001'", "volume \"a\" has the same"),
        ] {
            let text =
                format!("[volumes]\na = {{ null = 512, naa = '5001405000000001' }}\nb = {{ null = 512, {keys} }}");
            let error = parse(&text, "".as_ref(), &Overrides::default(), &[0]).unwrap_err().to_string();
            assert!(error.contains(said), "{error}");
        }
    }
}
