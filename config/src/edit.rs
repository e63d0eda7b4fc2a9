//! Edits of a config's text that keep its comments and layout. The reader then checks the result.

use std::collections::HashSet;

use serde_json::{Map, Value as Json};
use toml_edit::{Array, DocumentMut, InlineTable, Item, Table, TableLike, Value};

use super::access::LOCAL;
use super::encoding::normalise;
use super::error::{nearest, quoted};
use super::listen::{DEFAULT_NVME_URL, DEFAULT_URL};
use super::ports::DEFAULT_PORT_NAME;

type Result<T> = std::result::Result<T, String>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Volume,
    Target,
    Port,
    Host,
}

impl Kind {
    pub const ALL: [Self; 4] = [Self::Port, Self::Host, Self::Volume, Self::Target];

    pub fn section(self) -> &'static str {
        match self {
            Self::Volume => "volumes",
            Self::Target => "targets",
            Self::Port => "ports",
            Self::Host => "hosts",
        }
    }

    pub fn name(self) -> &'static str {
        self.section().trim_end_matches('s')
    }
}

fn to_toml(json: &Json) -> Value {
    match json {
        Json::Bool(flag) => (*flag).into(),
        Json::String(text) => text.into(),
        Json::Array(items) => items.iter().map(to_toml).collect::<Array>().into(),
        Json::Object(fields) => present(fields).collect::<InlineTable>().into(),
        Json::Null | Json::Number(_) => json.as_i64().map_or_else(|| json.to_string().into(), Value::from),
    }
}

fn present(fields: &Map<String, Json>) -> impl Iterator<Item = (&str, Value)> {
    fields.iter().filter(|(_, value)| !value.is_null()).map(|(key, value)| (key.as_str(), to_toml(value)))
}

fn to_table(settings: &Map<String, Json>) -> Table {
    let mut table: Table = present(settings).collect();
    if let Some(luns) = table.remove("luns") {
        let mut luns = luns.into_table().map_or_else(|other| other, Item::Table);
        if let Some(luns) = luns.as_table_mut() {
            luns.sort_values_by(|a, _, b, _| (a.len(), a).cmp(&(b.len(), b)));
        }
        table.insert("luns", luns);
    }
    table
}

/// A whole config, from the JSON of the same shape.
pub fn render(config: &Json) -> String {
    let mut document = Document { toml: DocumentMut::new(), crlf: false, drivers: Vec::new() };
    for (key, value) in
        config.as_object().into_iter().flatten().filter(|(_, value)| !value.is_object() && !value.is_null())
    {
        document.toml[key] = to_toml(value).into();
    }
    if let Some(secrets) = config["discovery"].as_object() {
        document.toml["discovery"] = to_table(secrets).into();
    }
    for kind in Kind::ALL {
        for (name, settings) in config[kind.section()].as_object().into_iter().flatten() {
            if let Some(settings) = settings.as_object() {
                document.insert(kind, name, to_table(settings));
            }
        }
    }
    document.text()
}

fn key_like(table: &dyn TableLike, name: &str) -> Option<String> {
    table.iter().map(|(key, _)| key).find(|key| key.eq_ignore_ascii_case(name)).map(str::to_owned)
}

fn is_name(value: &Value, name: &str) -> bool {
    let text = value.as_str().map_or_else(|| value.as_integer().map(|it| it.to_string()), |it| Some(it.into()));
    text.is_some_and(|text| text.trim().eq_ignore_ascii_case(name))
}

/// A single value counts as a list of one.
fn edit_list(item: Option<&mut Item>, edit: impl FnOnce(&mut Array)) {
    let Some(value) = item.and_then(Item::as_value_mut) else { return };
    let mut list = value.as_array().cloned().unwrap_or_else(|| Array::from_iter([value.clone().decorated("", "")]));
    let before = list.len();
    edit(&mut list);
    if list.len() != before {
        *list.decor_mut() = value.decor().clone();
        *value = list.into();
    }
}

fn tables(item: Option<&mut Item>) -> impl Iterator<Item = &mut dyn TableLike> {
    let entries = item.and_then(Item::as_table_like_mut).into_iter().flat_map(|table| table.iter_mut());
    entries.filter_map(|(_, item)| item.as_table_like_mut())
}

fn prefix(table: &Table) -> &str {
    table.decor().prefix().and_then(|prefix| prefix.as_str()).unwrap_or("")
}

fn first_after(table: &mut Table, position: isize) -> Option<&mut Table> {
    if !table.is_implicit() && !table.is_dotted() && table.position().is_some_and(|its| its > position) {
        return Some(table);
    }
    let inner = table.iter_mut().filter_map(|(_, item)| first_after(item.as_table_mut()?, position));
    inner.min_by_key(|table| table.position())
}

pub struct Document {
    toml: DocumentMut,
    crlf: bool,
    /// The keys that take a volume's size.
    drivers: Vec<&'static str>,
}

impl Document {
    pub fn parse(text: &str) -> Result<Self> {
        Ok(Self {
            toml: normalise(text).parse().map_err(|error| format!("{error}"))?,
            crlf: text.contains("\r\n"),
            drivers: vec!["ram", "null"],
        })
    }

    /// See [`crate::Overrides::drivers`].
    pub fn add_drivers(&mut self, drivers: &[&'static str]) {
        self.drivers.extend(drivers);
    }

    pub fn text(&self) -> String {
        self.toml.to_string().replace('\n', if self.crlf { "\r\n" } else { "\n" })
    }

    fn section(&mut self, kind: Kind) -> &mut dyn TableLike {
        let mut empty = Table::new();
        empty.set_implicit(true);
        let section = self.toml.entry(kind.section()).or_insert(empty.into());
        section.as_table_like_mut().expect("the text is that of a valid config")
    }

    fn insert(&mut self, kind: Kind, name: &str, table: Table) {
        self.section(kind).insert(name, table.into());
    }

    /// Gives the port that `listen` or the defaults stand for a table, before that is changed or gets company.
    fn spell_out_default_port(&mut self) {
        let defaults = || toml_edit::value(Array::from_iter([DEFAULT_URL, DEFAULT_NVME_URL]));
        let mut port = Table::new();
        if let Some((key, listen)) = self.toml.remove_entry("listen") {
            port.insert_formatted(&key, listen);
        } else if self.section(Kind::Port).is_empty() {
            port.insert("listen", defaults());
        } else {
            return;
        }
        self.insert(Kind::Port, DEFAULT_PORT_NAME, port);
    }

    fn key(&mut self, kind: Kind, name: &str) -> Result<String> {
        if kind == Kind::Port && name.eq_ignore_ascii_case(DEFAULT_PORT_NAME) {
            self.spell_out_default_port();
        }
        let section = self.section(kind);
        let kind = kind.name();
        key_like(section, name).ok_or_else(|| {
            let fix = nearest(name, section.iter().map(|(key, _)| key));
            let fix =
                fix.map_or(format!("see `tiderace {kind} list`"), |name| format!("the nearest is {}", quoted(name)));
            format!("there is no {kind} {}; {fix}", quoted(name))
        })
    }

    fn table(&mut self, kind: Kind, name: &str) -> Result<&mut dyn TableLike> {
        let key = self.key(kind, name)?;
        Ok(self
            .section(kind)
            .get_mut(&key)
            .and_then(Item::as_table_like_mut)
            .expect("the text is that of a valid config"))
    }

    pub fn add(&mut self, kind: Kind, name: &str, settings: &Map<String, Json>) -> Result<()> {
        if kind == Kind::Port && !self.toml.contains_key("listen") {
            self.spell_out_default_port();
        }
        if key_like(self.section(kind), name).is_some() {
            return Err(format!("there is a {} {} already; choose another name", kind.name(), quoted(name)));
        }
        self.insert(kind, name, to_table(settings));
        Ok(())
    }

    /// `None` is the lowest number that is free.
    pub fn add_lun(&mut self, target: &str, number: Option<u16>, volume: &str) -> Result<()> {
        let luns = self.table(Kind::Target, target)?.entry("luns").or_insert(toml_edit::value(InlineTable::new()));
        let luns = luns.as_table_like_mut().ok_or(format!("the luns of target {} must be a table", quoted(target)))?;
        let taken: HashSet<u16> = luns.iter().filter_map(|(key, _)| key.parse().ok()).collect();
        let is_free = |number: &u16| !taken.contains(number);
        let free = match number {
            Some(number) if is_free(&number) => Some(number),
            Some(_) => None,
            None => (0..u16::MAX).find(is_free),
        };
        let number = free.ok_or(format!("target {} has that LUN already; choose another", quoted(target)))?;
        luns.insert(&number.to_string(), toml_edit::value(volume));
        Ok(())
    }

    pub fn admit(&mut self, target: &str, host: &str) -> Result<()> {
        let is_shadowed = key_like(self.section(Kind::Host), LOCAL).is_some();
        if is_shadowed && !self.table(Kind::Target, target)?.contains_key("allow") {
            return Err(format!(
                "a host is named {LOCAL}, like what that target admits now; give the host another name"
            ));
        }
        // What a target without the key admits.
        let local = toml_edit::value(Array::from_iter([LOCAL]));
        edit_list(Some(self.table(Kind::Target, target)?.entry("allow").or_insert(local)), |list| list.push(host));
        Ok(())
    }

    pub fn resize(&mut self, volume: &str, size: &Json) -> Result<()> {
        let drivers = self.drivers.clone();
        let table = self.table(Kind::Volume, volume)?;
        let key = drivers.into_iter().find(|key| table.contains_key(key));
        set(table, key.unwrap_or("size"), to_toml(size));
        Ok(())
    }

    pub fn drain(&mut self, kind: Kind, name: &str, is_on: bool) -> Result<()> {
        let table = self.table(kind, name)?;
        if is_on {
            set(table, "drain", true.into());
        } else {
            table.remove("drain");
            self.keep_emptied_tables();
        }
        Ok(())
    }

    /// With every mention of it.
    pub fn remove(&mut self, kind: Kind, name: &str) -> Result<()> {
        let key = self.key(kind, name)?;
        if let Some(Item::Table(removed)) = self.section(kind).remove(&key) {
            self.keep_comments_above(&removed);
        }
        if kind == Kind::Port && self.section(kind).is_empty() && !self.toml.contains_key("listen") {
            return Err("this is the last port; add another first".into());
        }
        let forget = |item: Option<&mut Item>| edit_list(item, |list| list.retain(|value| !is_name(value, name)));
        if kind == Kind::Port {
            for volume in tables(self.toml.get_mut("volumes")) {
                if let Some(paths) = volume.get_mut("paths").and_then(Item::as_table_like_mut)
                    && let Some(key) = key_like(paths, name)
                {
                    paths.remove(&key);
                }
            }
        }
        for target in tables(self.toml.get_mut("targets")) {
            if falls_through(target, kind, name) {
                return Err(
                    "hosts would then find another volume under the same LUN; edit that LUN, and apply the file".into(),
                );
            }
            match kind {
                Kind::Port => forget(target.get_mut("ports")),
                Kind::Host => {
                    forget(target.get_mut("allow"));
                    for lun in tables(target.get_mut("luns")) {
                        forget(lun.get_mut("allow"));
                    }
                    for lun in choices(target) {
                        forget(TableLike::get_mut(lun, "allow"));
                    }
                }
                Kind::Volume => remove_luns(target, name),
                Kind::Target => {}
            }
        }
        self.keep_emptied_tables();
        Ok(())
    }

    /// A table without a header or braces of its own is written only through its keys, and would go with the last.
    fn keep_emptied_tables(&mut self) {
        for kind in Kind::ALL {
            let section = self.toml.get_mut(kind.section()).and_then(Item::as_table_like_mut);
            for (mut key, item) in section.into_iter().flat_map(|it| it.iter_mut()).filter(|(_, it)| !is_written(it)) {
                match item {
                    Item::Table(table) if !table.is_dotted() => table.set_implicit(false),
                    _ => {
                        key.fmt();
                        *item = toml_edit::value(InlineTable::new());
                    }
                }
            }
        }
    }

    /// Comments that a blank line parts from a table's header are not about that table.
    fn keep_comments_above(&mut self, removed: &Table) {
        let Some((kept, _)) = prefix(removed).rsplit_once("\n\n").filter(|(kept, _)| kept.contains('#')) else {
            return;
        };
        match first_after(self.toml.as_table_mut(), removed.position().unwrap_or(isize::MAX)) {
            Some(next) => {
                let both = format!("{kept}\n\n{}", prefix(next).trim_start());
                next.decor_mut().set_prefix(both);
            }
            None => {
                let both = format!("{kept}\n{}", self.toml.trailing().as_str().unwrap_or(""));
                self.toml.set_trailing(both);
            }
        }
    }
}

fn is_written(item: &Item) -> bool {
    let Some(table) = item.as_table_like() else { return true };
    let stands_alone = !table.is_dotted() && !item.as_table().is_some_and(Table::is_implicit);
    stands_alone || table.iter().any(|(_, inner)| is_written(inner))
}

/// Keeps the comment that is behind the old value.
fn set(table: &mut dyn TableLike, key: &str, mut value: Value) {
    match table.get_mut(key).and_then(Item::as_value_mut) {
        Some(old) => {
            *value.decor_mut() = old.decor().clone();
            *old = value;
        }
        None => {
            table.insert(key, value.into());
        }
    }
}

/// The tables in those of a target's LUNs that have several volumes.
fn choices(target: &mut dyn TableLike) -> impl Iterator<Item = &mut InlineTable> {
    let luns = target.get_mut("luns").and_then(Item::as_table_like_mut).into_iter().flat_map(|luns| luns.iter_mut());
    luns.filter_map(|(_, lun)| lun.as_array_mut()).flat_map(Array::iter_mut).filter_map(Value::as_inline_table_mut)
}

/// Whether a volume or host is named in a LUN's choice, ahead of one that is for everybody else.
fn falls_through(target: &dyn TableLike, kind: Kind, name: &str) -> bool {
    let luns = target.get("luns").and_then(Item::as_table_like).into_iter().flat_map(|luns| luns.iter());
    luns.filter_map(|(_, lun)| lun.as_array()).any(|choices| {
        let field = |choice: &Value, key| choice.as_inline_table()?.get(key).cloned();
        let names_it =
            |value: Value| value.as_array().map_or(is_name(&value, name), |all| all.iter().any(|it| is_name(it, name)));
        let mentions = |choice: &Value| match kind {
            Kind::Volume => field(choice, "volume").is_some_and(names_it),
            Kind::Host => field(choice, "allow").is_some_and(names_it),
            Kind::Port | Kind::Target => false,
        };
        choices.iter().skip_while(|it| !mentions(it)).skip(1).any(|it| field(it, "allow").is_none())
    })
}

fn remove_luns(target: &mut dyn TableLike, volume: &str) {
    let Some(luns) = target.get_mut("luns").and_then(Item::as_table_like_mut) else { return };
    let is_its = |lun: &Value| is_name(lun.as_inline_table().and_then(|lun| lun.get("volume")).unwrap_or(lun), volume);
    let mut emptied = Vec::new();
    for (key, lun) in luns.iter_mut() {
        let is_gone = match lun.as_array_mut() {
            Some(choices) => {
                choices.retain(|choice| !is_its(choice));
                choices.is_empty()
            }
            None => lun.as_value().or_else(|| lun.get("volume")?.as_value()).is_some_and(is_its),
        };
        if is_gone {
            emptied.push(key.get().to_owned());
        }
    }
    for key in &emptied {
        luns.remove(key);
    }
}
