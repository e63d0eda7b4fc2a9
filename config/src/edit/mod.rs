//! Edits of a config's text that keep its comments and layout. The reader then checks the result.

mod luns;
mod sameness;

use serde_json::{Map, Value as Json};
use toml_edit::{Array, DocumentMut, InlineTable, Item, Table, TableLike, Value};

use self::luns::{choices, falls_through, remove_luns};
use self::sameness::has_settings;
use super::access::LOCAL;
use super::encoding::normalise;
use super::error::{nearest, quoted};
use super::listen::{DEFAULT_NVME_URL, DEFAULT_URL};
use super::ports::DEFAULT_PORT_NAME;

type Result<T> = std::result::Result<T, EditError>;

/// Each has one line, with the cause and the fix.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum EditError {
    #[error("{0}")]
    Exists(String),
    #[error("{0}")]
    NotFound(String),
    #[error("{0}")]
    InUse(String),
    #[error("{0}")]
    Invalid(String),
    /// What was to be removed is not there.
    #[error("{0}")]
    AlreadyGone(String),
}

impl EditError {
    pub fn exists(kind: Kind, name: &str) -> Self {
        Self::Exists(format!(
            "there is a {} {} already, with other settings; choose another name",
            kind.name(),
            quoted(name)
        ))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Volume,
    Target,
    Port,
    Host,
    Pool,
    Gateway,
}

impl Kind {
    pub const ALL: [Self; 6] = [Self::Port, Self::Host, Self::Pool, Self::Volume, Self::Target, Self::Gateway];

    pub fn section(self) -> &'static str {
        match self {
            Self::Volume => "volumes",
            Self::Target => "targets",
            Self::Port => "ports",
            Self::Host => "hosts",
            Self::Pool => "pools",
            Self::Gateway => "gateways",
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

#[derive(Clone)]
pub struct Document {
    toml: DocumentMut,
    crlf: bool,
    /// The keys that take a volume's size.
    drivers: Vec<&'static str>,
}

impl Document {
    pub fn parse(text: &str) -> Result<Self> {
        Ok(Self {
            toml: normalise(text).parse().map_err(|error| EditError::Invalid(format!("{error}")))?,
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
            EditError::NotFound(format!("there is no {kind} {}; {fix}", quoted(name)))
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

    /// Says whether it is new. One that is there with these very settings is left as it is.
    pub fn add(&mut self, kind: Kind, name: &str, settings: &Map<String, Json>) -> Result<bool> {
        if kind == Kind::Port && !self.toml.contains_key("listen") {
            self.spell_out_default_port();
        }
        let wanted = to_table(settings);
        if key_like(self.section(kind), name).is_none() {
            self.insert(kind, name, wanted);
            return Ok(true);
        }
        if has_settings(self.table(kind, name)?, &wanted) { Ok(false) } else { Err(EditError::exists(kind, name)) }
    }

    /// Makes a port one of a gateway's. The gateway is added if it is new.
    pub fn give_port(&mut self, gateway: &str, port: &str) -> Result<()> {
        if key_like(self.section(Kind::Gateway), gateway).is_none() {
            self.insert(Kind::Gateway, gateway, Table::new());
        }
        let ports = self.table(Kind::Gateway, gateway)?.entry("ports").or_insert(toml_edit::value(Array::new()));
        edit_list(Some(ports), |list| {
            if !list.iter().any(|entry| is_name(entry, port)) {
                list.push(port);
            }
        });
        Ok(())
    }

    fn remove_ports_of(&mut self, gateway: &str) -> Result<()> {
        let mut ports = Vec::new();
        edit_list(self.table(Kind::Gateway, gateway)?.get_mut("ports"), |list| {
            ports.extend(list.iter().filter_map(Value::as_str).map(|port| port.trim().to_owned()));
        });
        ports.iter().try_for_each(|port| self.remove(Kind::Port, port))
    }

    /// Says whether the target did not admit it yet.
    pub fn admit(&mut self, target: &str, host: &str) -> Result<bool> {
        let is_shadowed = key_like(self.section(Kind::Host), LOCAL).is_some();
        if is_shadowed && !self.table(Kind::Target, target)?.contains_key("allow") {
            return Err(EditError::Invalid(format!(
                "a host is named {LOCAL}, like what that target admits now; give the host another name"
            )));
        }
        // What a target without the key admits.
        let local = toml_edit::value(Array::from_iter([LOCAL]));
        let mut is_new = false;
        edit_list(Some(self.table(Kind::Target, target)?.entry("allow").or_insert(local)), |list| {
            is_new = !list.iter().any(|entry| is_name(entry, host));
            if is_new {
                list.push(host);
            }
        });
        Ok(is_new)
    }

    /// Puts a volume in a pool, and takes out the keys that its pool keeps from now on.
    pub fn move_to_pool(&mut self, volume: &str, pool: &str) -> Result<()> {
        let pool = self.key(Kind::Pool, pool)?;
        let table = self.table(Kind::Volume, volume)?;
        set(table, "pool", pool.into());
        if table.remove("file").is_some() {
            // Without a size, no empty volume is ever made in its place.
            for key in ["size", "format", "uuid"] {
                table.remove(key);
            }
        }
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
        let key = self.key(kind, name).map_err(|error| EditError::AlreadyGone(error.to_string()))?;
        if kind == Kind::Pool {
            self.check_pool_is_unused(name)?;
        }
        if kind == Kind::Gateway {
            self.remove_ports_of(name)?;
        }
        if let Some(Item::Table(removed)) = self.section(kind).remove(&key) {
            self.keep_comments_above(&removed);
        }
        if kind == Kind::Port && self.section(kind).is_empty() && !self.toml.contains_key("listen") {
            return Err(EditError::Invalid("this is the last port; add another first".into()));
        }
        let forget = |item: Option<&mut Item>| edit_list(item, |list| list.retain(|value| !is_name(value, name)));
        if kind == Kind::Port {
            for gateway in tables(self.toml.get_mut("gateways")) {
                forget(gateway.get_mut("ports"));
            }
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
                return Err(luns::falling_through());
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
                Kind::Volume => _ = remove_luns(target, Some(name), None),
                Kind::Target | Kind::Pool | Kind::Gateway => {}
            }
        }
        self.keep_emptied_tables();
        Ok(())
    }

    fn check_pool_is_unused(&mut self, pool: &str) -> Result<()> {
        let is_in_it = |volume: &Item| volume.get("pool").and_then(Item::as_value).is_some_and(|it| is_name(it, pool));
        match self.section(Kind::Volume).iter().find(|(_, volume)| is_in_it(volume)) {
            Some((volume, _)) => {
                Err(EditError::InUse(format!("volume {volume} is in pool {pool}; move or remove it first")))
            }
            None => Ok(()),
        }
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
