//! A group's config, as RADOS keeps it.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct SharedConfig {
    pub generation: u64,
    pub text: String,
    /// By the port's name, in lower case. Hosts and reservations know a port by its id, through any gateway.
    pub port_ids: BTreeMap<String, u16>,
    /// By the gateway's name, in lower case. Each number has a range of NVMe controller ids to itself.
    pub gateway_numbers: BTreeMap<String, u16>,
}

impl SharedConfig {
    pub fn object(group: &str) -> String {
        format!("tiderace.group.{group}.config")
    }

    /// Gives each of these gateways the number that it has, or else the lowest that is free.
    pub fn number_gateways(&mut self, names: &[String]) {
        self.gateway_numbers.retain(|name, _| names.contains(name));
        for name in names {
            let free = (0..).find(|number| !self.gateway_numbers.values().any(|taken| taken == number));
            self.gateway_numbers.entry(name.clone()).or_insert(free.unwrap_or_default());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn numbers_after(lists: &[&[&str]]) -> Vec<u16> {
        let mut config =
            SharedConfig { generation: 1, text: String::new(), port_ids: [].into(), gateway_numbers: [].into() };
        for names in lists {
            config.number_gateways(&Vec::from_iter(names.iter().map(ToString::to_string)));
        }
        config.gateway_numbers.into_values().collect()
    }

    #[test]
    fn gateways_are_numbered_from_zero() {
        assert_eq!(numbers_after(&[&["a", "b", "c"]]), [0, 1, 2]);
    }

    #[test]
    fn a_gateway_keeps_its_number_when_others_come_and_go() {
        assert_eq!(numbers_after(&[&["b", "c"], &["a", "b", "c"]]), [2, 0, 1]);
        assert_eq!(numbers_after(&[&["a", "b", "c"], &["c"]]), [2]);
    }

    #[test]
    fn a_new_gateway_gets_the_lowest_free_number() {
        assert_eq!(numbers_after(&[&["a", "b", "c"], &["a", "c", "d", "e"]]), [0, 2, 1, 3]);
    }
}
