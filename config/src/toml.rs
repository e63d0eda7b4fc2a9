//! From TOML text to a tree of nodes that know their lines.

use std::ops::Range;
use std::rc::Rc;

use toml_edit::{Document, Item, TableLike, TomlError};

use super::error::{Place, quoted};
use super::node::{Node, Value};
use super::{ConfigError, Result, encoding};

pub(super) fn parse(text: &str) -> Result<Node> {
    encoding::check_size(text.len())?;
    let text = encoding::normalise(text);
    let lines = Lines { breaks: text.match_indices('\n').map(|(offset, _)| offset).collect() };
    let document = Document::parse(text.as_str()).map_err(|error| lines.syntax_error(&text, &error))?;
    // A failed copy or export leaves such a file, which must not pass for a wish to serve nothing.
    if document.is_empty() {
        return Err(ConfigError::new(Place::Document, "the config is empty; add [volumes.NAME] and [targets.NAME]"));
    }
    Ok(Node::new("", Place::Document, lines.table(document.as_table(), Place::Document)?))
}

struct Lines {
    /// The offset of each line feed, so that finding a line does not rescan the text.
    breaks: Vec<usize>,
}

impl Lines {
    fn index(&self, offset: usize) -> usize {
        self.breaks.partition_point(|&line_end| line_end < offset)
    }

    fn place(&self, span: Option<Range<usize>>, outer: Place) -> Place {
        span.map_or(outer, |span| Place::Line(self.index(span.start) + 1))
    }

    fn table(&self, table: &dyn TableLike, outer: Place) -> Result<Value> {
        let entries = table.iter().map(|(key, item)| {
            let place = self.place(table.key(key).and_then(toml_edit::Key::span), outer);
            let key = Rc::from(key);
            match (item, item.as_table_like()) {
                (Item::Value(value), _) => self.value(key, value, place),
                (_, Some(table)) => Ok(Node::new(key, place, self.table(table, place)?)),
                _ => Err(ConfigError::new(
                    place,
                    format!("{} is in [[double brackets]]; give each table a name, as in [volumes.a]", quoted(&key)),
                )),
            }
        });
        entries.collect::<Result<_>>().map(Value::Table)
    }

    fn value(&self, key: Rc<str>, value: &toml_edit::Value, place: Place) -> Result<Node> {
        let value = match value {
            toml_edit::Value::String(text) if text.value().contains(char::REPLACEMENT_CHARACTER) => {
                return Err(ConfigError::new(place, "this line is not UTF-8 text; save the file as UTF-8"));
            }
            toml_edit::Value::String(text) => Value::Text(text.value().clone()),
            toml_edit::Value::Integer(number) => Value::Number(number.value().to_string()),
            toml_edit::Value::Float(number) => Value::Number(number.value().to_string()),
            toml_edit::Value::Boolean(flag) => Value::Text(flag.value().to_string()),
            toml_edit::Value::Datetime(date) => Value::Text(date.value().to_string()),
            toml_edit::Value::InlineTable(table) => self.table(table, place)?,
            toml_edit::Value::Array(items) => {
                let items = items.iter().map(|item| self.value(key.clone(), item, self.place(item.span(), place)));
                Value::List(items.collect::<Result<_>>()?)
            }
        };
        Ok(Node::new(key, place, value))
    }

    fn syntax_error(&self, text: &str, error: &TomlError) -> ConfigError {
        let span = error.span().unwrap_or_default();
        let line = text.split('\n').nth(self.index(span.start)).unwrap_or_default();
        let cause = error.message().trim().replace('\n', ", ");
        let fix = syntax_fix(&cause, line, text.get(span).unwrap_or_default());
        ConfigError::new(self.place(error.span(), Place::Document), format!("not valid TOML ({cause}); {fix}"))
    }
}

fn syntax_fix(cause: &str, line: &str, culprit: &str) -> &'static str {
    if line.contains(['\0', char::REPLACEMENT_CHARACTER]) {
        "save the file as UTF-8 text"
    } else if line.contains(['“', '”', '„', '‘', '’']) {
        "use straight quotes (\")"
    } else if line.contains(|character: char| character.is_whitespace() && !character.is_ascii()) {
        "replace the no-break or wide spaces on this line with plain ones"
    } else if cause.contains("duplicate") {
        "remove or rename one of the two"
    } else if ["true", "false"].iter().any(|word| culprit.eq_ignore_ascii_case(word)) {
        "write true and false in lower case"
    } else if line.trim_start().starts_with("```") {
        "remove the ``` lines, which belong to Markdown"
    } else if line.trim_start().starts_with([';', '/']) {
        "start comments with #"
    } else if line.contains('\\') {
        "put text that holds backslashes in single quotes"
    } else {
        "write key = \"value\", with text and sizes in quotes and every bracket closed"
    }
}
