//! The names that hosts and targets go by on the wire.

use tiderace_settings::MAX_NAME_BYTES;
use tiderace_settings::PortId;
use tiderace_settings::SubsystemLabels;
use uuid::Uuid;
use wildmatch::WildMatch;

use super::Config;

/// An error continues a sentence that starts with the name.
type Parsed = Result<String, String>;

pub(super) fn default_iqn(node: &str, target: &str) -> String {
    format!("iqn.2026-12.local.{node}:{target}").to_ascii_lowercase()
}

pub(super) fn default_nqn(node: &str, target: &str) -> String {
    default_iqn(node, target).replacen("iqn.", "nqn.", 1)
}

/// The serial is twenty hexadecimal digits of a name-based UUID. Hosts store it, so this rule never changes.
pub fn default_subsystem_labels(nqn: &str) -> SubsystemLabels {
    let serial = format!("{:020x}", Uuid::new_v5(&Uuid::NAMESPACE_URL, nqn.as_bytes()).as_u128() >> 48);
    SubsystemLabels { serial, model: "Tiderace".into() }
}

/// Letter case counts in it, so it is kept as typed.
pub(super) fn subsystem_name(text: &str) -> Parsed {
    target_name(text)?;
    if text == tiderace_settings::DISCOVERY_NQN {
        return Err("is not an NVMe subsystem's name; write one such as nqn.2026-12.com.example:disk0".into());
    }
    Ok(text.into())
}

/// A name-based UUID. Hosts store it, so this rule never changes.
///
/// Its variant bits keep the GUID from starting like those for which Linux turns on other vendors' workarounds.
pub(super) fn srp_id(iqn: &str) -> PortId {
    PortId(Uuid::new_v5(&Uuid::NAMESPACE_URL, iqn.as_bytes()).as_u128())
}

/// Other targets serve any name, and hosts that know one by it must find it here.
///
/// It appears in commands that users paste, so it holds nothing that a shell would act on.
pub(super) fn target_name(text: &str) -> Parsed {
    let name = wire_name(text)?;
    if !name.starts_with(|first: char| first.is_ascii_alphanumeric()) {
        return Err("is not a target's name; write one such as iqn.2026-12.com.example:disk0".into());
    }
    check_characters(name, "-.:_@+/")
}

/// Held to the letter of RFC 7143, section 4.2.7, so that every initiator takes it.
pub(super) fn standard_iscsi_name(text: &str) -> Parsed {
    let name = wire_name(text)?;
    if !is_iscsi_name(&name) {
        return Err("is not an iSCSI name; write one such as iqn.2026-12.com.example:disk0".into());
    }
    check_characters(name, "-.:")
}

fn check_characters(name: String, marks: &str) -> Parsed {
    match name.chars().find(|&character| !character.is_ascii_alphanumeric() && !marks.contains(character)) {
        Some(character) => Err(format!("holds {character:?}; use only ASCII letters, digits and any of {marks}")),
        None => Ok(name),
    }
}

fn is_standard_nqn(name: &str) -> bool {
    let parts = name.strip_prefix("nqn.").and_then(|rest| rest.split_once('.'));
    parts.is_some_and(|(date, authority)| is_year_and_month(date) && !authority.is_empty())
}

/// A line for each name that is in use and is not of the standard's form, since it may be a typing error.
pub(super) fn unusual_name_warnings(config: &Config) -> Vec<String> {
    let mut warnings = Vec::new();
    for target in &config.targets {
        let mut unusual = Vec::new();
        if standard_iscsi_name(&target.iqn).is_err() {
            unusual.push((&target.iqn, "iqn"));
        }
        if !is_standard_nqn(&target.nqn) {
            unusual.push((&target.nqn, "nqn"));
        }
        for (name, kind) in unusual {
            warnings.push(format!(
                "{name} is not a standard name, so some hosts may refuse it; unless hosts already know it, write one \
                 such as {kind}.2026-12.com.example:disk0"
            ));
        }
    }
    for host in &config.hosts {
        let mut names = host.rule.names.as_deref().unwrap_or_default().iter();
        if let Some(name) = names.find(|name| !has_initiator_prefix(name) && !name.starts_with(['*', '?', '!'])) {
            warnings.push(format!(
                "{name} is not a standard name; check that host {} goes by exactly that, with no iqn. or nqn. before it",
                host.name
            ));
        }
    }
    warnings
}

/// Whether the text is meant as a host's name, valid or not.
pub(super) fn has_initiator_prefix(text: &str) -> bool {
    text.get(..4).is_some_and(|start| {
        ["iqn.", "eui.", "naa.", "nqn.", "srp:"].iter().any(|prefix| prefix.eq_ignore_ascii_case(start))
    })
}

/// A host's name. Real initiators stray from the standard, so only what cannot have been meant is refused.
pub(super) fn initiator_name(text: &str) -> Parsed {
    let name = wire_name(text)?;
    if !has_initiator_prefix(&name) || name.len() == "iqn.".len() {
        return Err("is not a host's name; write it in full, starting with iqn., eui., naa., nqn. or srp:".into());
    }
    if name
        .contains(|character: char| character.is_whitespace() || character.is_control() || ",;*?".contains(character))
    {
        return Err("is not one exact name; give each name in full, as an entry of its own".into());
    }
    name.strip_prefix("srp:").map_or(Ok(name.clone()), srp_name)
}

/// An entry of a host's `names`: a name of any form, or a pattern with `*` and `?`. A leading `!` excludes.
pub(super) fn name_pattern(text: &str) -> Parsed {
    let pattern = text.strip_prefix('!').unwrap_or(text);
    let negation = &text[..text.len() - pattern.len()];
    if has_initiator_prefix(pattern) && !has_wildcard(pattern) {
        return Ok(format!("{negation}{}", initiator_name(pattern)?));
    }
    let is_keyword = ["", "any", "all", "local"].iter().any(|word| word.eq_ignore_ascii_case(pattern));
    if is_keyword || pattern.parse::<std::net::IpAddr>().is_ok() {
        return Err("is not a host's name; write it in full, starting with iqn., eui., naa., nqn. or srp:".into());
    }
    Ok(format!("{negation}{}", check_characters(wire_name(pattern)?, "-.:_@+*?")?))
}

fn has_wildcard(pattern: &str) -> bool {
    pattern.contains(['*', '?'])
}

/// In any letter case. `*` stands for any text, and `?` for one character.
fn fits(pattern: &str, name: &str) -> bool {
    if has_wildcard(pattern) {
        WildMatch::new_case_insensitive(pattern).matches(name)
    } else {
        pattern.eq_ignore_ascii_case(name)
    }
}

/// Whether the name fits one of the patterns, and none of those that start with `!`.
pub(super) fn selects(patterns: &[String], name: &str) -> bool {
    let is_excluded = patterns.iter().filter_map(|it| it.strip_prefix('!')).any(|pattern| fits(pattern, name));
    !is_excluded && patterns.iter().any(|pattern| !pattern.starts_with('!') && fits(pattern, name))
}

/// Takes the digits as sysfs and other targets show them, too.
fn srp_name(id: &str) -> Parsed {
    let digits = id.strip_prefix("0x").unwrap_or(id).replace(':', "");
    if digits.len() == 32 && digits.bytes().all(|digit| digit.is_ascii_hexdigit()) {
        return Ok(format!("srp:{digits}"));
    }
    Err("is not an SRP port id; write 32 hexadecimal digits after srp:, as the log shows for a refused host".into())
}

fn wire_name(text: &str) -> Parsed {
    if text.len() > MAX_NAME_BYTES {
        return Err(format!("is {} bytes long; shorten it to {}", text.len(), MAX_NAME_BYTES));
    }
    Ok(text.to_ascii_lowercase())
}

fn is_iscsi_name(name: &str) -> bool {
    let is_hex = |digits: &str| digits.bytes().all(|byte| byte.is_ascii_hexdigit());
    match name.split_once('.') {
        Some(("eui", digits)) => digits.len() == 16 && is_hex(digits),
        Some(("naa", digits)) => matches!(digits.len(), 16 | 32) && is_hex(digits),
        Some(("iqn", rest)) => rest.split_once('.').is_some_and(|(date, authority)| {
            is_year_and_month(date) && authority.starts_with(|first: char| first.is_ascii_alphanumeric())
        }),
        _ => false,
    }
}

fn is_year_and_month(date: &str) -> bool {
    date.split_once('-').is_some_and(|(year, month)| {
        year.len() == 4 && month.len() == 2 && year.parse::<u16>().is_ok() && matches!(month.parse(), Ok(1..=12u8))
    })
}

#[cfg(test)]
mod tests {
    use crate::tests::config;
    use crate::{Overrides, Peer, check_report, parse};

    #[test]
    fn patterns_admit_and_exclude_in_any_letter_case() {
        let config = config("hosts.h.names = ['iqn.a:*', 'Plain', '!*:test-?']\ntargets.t.allow = 'h'");
        let peer = Peer::from(std::net::IpAddr::from([192, 0, 2, 1]));
        let names = ["IQN.A:db", "plain", "iqn.a:test-10", "iqn.a:Test-1", "iqn.b:db", "!*:test-1"];
        assert_eq!(
            names.map(|name| config.targets[0].allow.admits(name, peer)),
            [true, true, true, false, false, false]
        );
        assert!(check_report(&config).unwrap().contains("iqn.a:* or plain but not *:test-?"));
        let only_excluding = parse("hosts.h.names = '!iqn.a'", "".as_ref(), &Overrides::default(), &[0]);
        assert!(only_excluding.unwrap_err().to_string().contains("nobody would match"));
    }

    #[test]
    fn names_of_no_standard_form_are_kept_with_a_warning() {
        let config = config("hosts.h.names = 'laptop'\ntargets.t = { iqn = 'shop_1', nqn = 'shop_1', allow = 'h' }");
        assert_eq!([&config.targets[0].iqn, &config.targets[0].nqn], ["shop_1"; 2]);
        assert_eq!(config.warnings.iter().filter(|line| line.contains("not a standard name")).count(), 3);
    }
}
