//! Which LUNs a host sees of an SCST target: those of the first group that lists it, or else the target's own.

use std::net::IpAddr;

use wildmatch::WildMatch;

use super::devices::{Device, Devices};
use super::syntax::Stanza;
use crate::import::draft::Draft;
use crate::import::exports::{Host, Lun, Name, View};

/// Whether an address fits a pattern of SCST's. `None` stands for all addresses.
pub(super) fn fits(pattern: &str, address: Option<IpAddr>) -> bool {
    address.is_none_or(|address| WildMatch::new_case_insensitive(pattern).matches(&address.to_string()))
}

/// The patterns for the target's own addresses that its groups have, as in `NAME#ADDRESS`.
pub(super) fn portal_patterns(target: &Stanza) -> impl Iterator<Item = &str> {
    let groups = if target.is_on("per_portal_acl") { Vec::from_iter(target.all("GROUP")) } else { Vec::new() };
    groups.into_iter().flat_map(|group| group.all("INITIATOR")).filter_map(|it| Some(it.name().split_once('#')?.1))
}

fn is_pattern(name: &str) -> bool {
    name.contains(['*', '?'])
}

/// What an `INITIATOR` line comes to at one address.
enum Members<'a> {
    Nobody,
    Fitting(&'a str),
    AllBut(&'a str),
    /// No list of names says the same.
    Unclear,
}

fn members<'a>(line: &'a str, target: &Stanza, address: Option<IpAddr>) -> Members<'a> {
    if !target.is_on("per_portal_acl") {
        return match line.strip_prefix('!') {
            _ if line.rfind('!').is_some_and(|at| at > 0) => Members::Unclear,
            Some(pattern) => Members::AllBut(pattern),
            None if line.contains('#') => Members::Nobody,
            None => Members::Fitting(line),
        };
    }
    // The line is then compared with NAME#ADDRESS.
    match line.split_once('#') {
        _ if line.contains('!') => Members::Unclear,
        Some((name, portal)) if fits(portal, address) => Members::Fitting(name),
        Some(_) => Members::Nobody,
        None if line.ends_with('*') => Members::Fitting(line),
        None if is_pattern(line) => Members::Unclear,
        None => Members::Nobody,
    }
}

/// The hosts that fit `pattern`, without those that are `taken` by earlier groups.
fn host(pattern: &str, taken: &[&str]) -> Option<Host> {
    if !is_pattern(pattern) {
        let is_taken = taken.iter().any(|earlier| WildMatch::new_case_insensitive(earlier).matches(pattern));
        return (!is_taken).then(|| Host::named(pattern));
    }
    let name = if pattern == "*" { Name::Any } else { Name::Pattern(pattern.into()) };
    let except = taken.iter().map(|&earlier| earlier.to_owned()).collect();
    (!taken.contains(&"*")).then(|| Host { name, except, ..Host::default() })
}

/// `None` if it has none at all: SCST then refuses the login.
pub(super) fn luns(owner: &Stanza, target: &str, devices: &Devices, draft: &mut Draft) -> Option<Vec<Lun>> {
    owner.all("LUN").next()?;
    let mut luns: Vec<Lun> = Vec::new();
    for lun in owner.all("LUN") {
        let what = format!("LUN {} of {target} ({})", lun.name(), lun.word(2));
        match (lun.name().parse(), devices.get(lun.word(2))) {
            (_, Some(Device::Dummy)) => {}
            (Ok(number), _) if luns.iter().any(|it| it.number == number) => draft.leave_out(what, "it is given twice"),
            (Ok(number), Some(Device::Disk { volume, read_only })) => {
                luns.push(Lun { read_only: *read_only || lun.is_on("read_only"), ..Lun::new(number, volume.clone()) });
            }
            (Err(_), _) => draft.leave_out(what, "that is no number"),
            (_, None) => draft.leave_out(what, "its device is missing or left out"),
        }
    }
    Some(luns)
}

/// At one of the machine's addresses; or with `None`, at all.
pub(super) fn views(target: &Stanza, address: Option<IpAddr>, devices: &Devices, draft: &mut Draft) -> Vec<View> {
    let name = target.name();
    let mut groups = Vec::from_iter(target.all("GROUP"));
    // scstadmin adds them in the order of their names.
    groups.sort_by_key(|group| group.name());
    let mut views = Vec::new();
    let mut taken = Vec::new();
    for (index, group) in groups.iter().enumerate() {
        let mut hosts = Vec::new();
        let mut listed = Vec::new();
        let mut is_rest_known = true;
        for line in group.all("INITIATOR").map(Stanza::name) {
            match members(line, target, address) {
                Members::Nobody => {}
                Members::Fitting(pattern) => {
                    if let Some(host) = host(pattern, &taken) {
                        hosts.push(host);
                    }
                    listed.push(pattern);
                }
                Members::AllBut(pattern) => {
                    if let Some(host) = host("*", &[&taken[..], &[pattern]].concat()) {
                        hosts.push(host);
                    }
                    is_rest_known = false;
                }
                Members::Unclear => {
                    draft.leave_out(
                        format!("INITIATOR {line} of {name}"),
                        "`names` has no such pattern; list the hosts",
                    );
                    is_rest_known = false;
                }
            }
        }
        if let Some(luns) = luns(group, name, devices, draft) {
            views.push(View { hosts, luns });
        }
        if !is_rest_known {
            if groups[index + 1..].iter().chain([&target]).any(|later| later.all("LUN").next().is_some()) {
                let what = format!("the hosts of {name} that are not in group {}", group.name());
                draft.leave_out(what, "its patterns do not tell who they are; list them");
            }
            return views;
        }
        taken.append(&mut listed);
    }
    let hosts = Vec::from_iter(host("*", &taken));
    if let Some(luns) = luns(target, name, devices, draft) {
        views.push(View { hosts, luns });
    }
    views
}
