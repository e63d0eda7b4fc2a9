//! Edits of a target's LUNs.

use std::collections::HashSet;

use toml_edit::{Array, InlineTable, Item, TableLike, Value};

use super::{Document, EditError, Kind, Result, is_name};
use crate::error::quoted;

impl Document {
    /// Says whether it is new. Without a `number` any LUN that has the volume will do, and a new one is `unused`, or else the
    /// lowest that is free.
    pub fn add_lun(&mut self, target: &str, volume: &str, number: Option<u16>, unused: Option<u16>) -> Result<bool> {
        if !volume.contains('@') {
            self.key(Kind::Volume, volume)?;
        }
        let luns = self.table(Kind::Target, target)?.entry("luns").or_insert(toml_edit::value(InlineTable::new()));
        let not_a_table = || EditError::Invalid(format!("the luns of target {} must be a table", quoted(target)));
        let luns = luns.as_table_like_mut().ok_or_else(not_a_table)?;
        if luns.iter().any(|(key, lun)| has_number(key, number) && has_volume(lun, volume)) {
            return Ok(false);
        }
        let taken: HashSet<u16> = luns.iter().filter_map(|(key, _)| key.parse().ok()).collect();
        let is_free = |number: &u16| !taken.contains(number);
        let free = match number.or(unused) {
            Some(number) => Some(number).filter(is_free),
            None => (0..u16::MAX).find(is_free),
        };
        let is_taken = || EditError::Exists(format!("target {} has that LUN already; choose another", quoted(target)));
        luns.insert(&free.ok_or_else(is_taken)?.to_string(), toml_edit::value(volume));
        Ok(true)
    }

    /// Those that have this volume, this number, or both.
    pub fn remove_lun(&mut self, target: &str, volume: Option<&str>, number: Option<u16>) -> Result<()> {
        let table = self.table(Kind::Target, target)?;
        if volume.is_some_and(|volume| falls_through(table, Kind::Volume, volume)) {
            return Err(falling_through());
        }
        if !remove_luns(table, volume, number) {
            let text = format!("target {} has no such LUN; see `tiderace target list`", quoted(target));
            return Err(EditError::AlreadyGone(text));
        }
        self.keep_emptied_tables();
        Ok(())
    }
}

pub(super) fn falling_through() -> EditError {
    EditError::Invalid(
        "hosts would then find another volume under the same LUN; edit that LUN, and apply the file".into(),
    )
}

/// The tables in those of a target's LUNs that have several volumes.
pub(super) fn choices(target: &mut dyn TableLike) -> impl Iterator<Item = &mut InlineTable> {
    let luns = target.get_mut("luns").and_then(Item::as_table_like_mut).into_iter().flat_map(|luns| luns.iter_mut());
    luns.filter_map(|(_, lun)| lun.as_array_mut()).flat_map(Array::iter_mut).filter_map(Value::as_inline_table_mut)
}

/// Whether a volume or host is named in a LUN's choice, ahead of one that is for everybody else.
pub(super) fn falls_through(target: &dyn TableLike, kind: Kind, name: &str) -> bool {
    let luns = target.get("luns").and_then(Item::as_table_like).into_iter().flat_map(|luns| luns.iter());
    luns.filter_map(|(_, lun)| lun.as_array()).any(|choices| {
        let field = |choice: &Value, key| choice.as_inline_table()?.get(key).cloned();
        let names_it =
            |value: Value| value.as_array().map_or(is_name(&value, name), |all| all.iter().any(|it| is_name(it, name)));
        let mentions = |choice: &Value| match kind {
            Kind::Volume => field(choice, "volume").is_some_and(names_it),
            Kind::Host => field(choice, "allow").is_some_and(names_it),
            Kind::Port | Kind::Gateway | Kind::Target | Kind::Pool => false,
        };
        choices.iter().skip_while(|it| !mentions(it)).skip(1).any(|it| field(it, "allow").is_none())
    })
}

fn has_number(key: &str, number: Option<u16>) -> bool {
    number.is_none() || key.parse().ok() == number
}

fn choice_has_volume(choice: &Value, volume: &str) -> bool {
    is_name(choice.as_inline_table().and_then(|choice| choice.get("volume")).unwrap_or(choice), volume)
}

/// For a LUN that is not a list of choices.
fn has_volume(lun: &Item, volume: &str) -> bool {
    lun.as_value().or_else(|| lun.get("volume")?.as_value()).is_some_and(|choice| choice_has_volume(choice, volume))
}

/// Says whether there was any. `None` matches all.
pub(super) fn remove_luns(target: &mut dyn TableLike, volume: Option<&str>, number: Option<u16>) -> bool {
    let Some(luns) = target.get_mut("luns").and_then(Item::as_table_like_mut) else { return false };
    let mut emptied = Vec::new();
    let mut has_removed_choice = false;
    for (key, lun) in luns.iter_mut().filter(|(key, _)| has_number(key, number)) {
        let is_gone = match (volume, lun.as_array_mut()) {
            (None, _) => true,
            (Some(volume), Some(choices)) => {
                let before = choices.len();
                choices.retain(|choice| !choice_has_volume(choice, volume));
                has_removed_choice |= choices.len() < before;
                choices.is_empty()
            }
            (Some(volume), None) => has_volume(lun, volume),
        };
        if is_gone {
            emptied.push(key.get().to_owned());
        }
    }
    for key in &emptied {
        luns.remove(key);
    }
    has_removed_choice || !emptied.is_empty()
}
