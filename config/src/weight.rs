//! What it would cost to read a config's text, found in one pass that builds nothing.

use toml_parser::Source;
use toml_parser::lexer::TokenKind;

use super::error::Place;
use super::{ConfigError, Result, encoding};

/// More than a config has with the most volumes, hosts and targets, and every key of each volume.
const MAX_KEYS_AND_VALUES: u64 = 500_000;
const MAX_MARKS: u64 = 2_000_000;
/// These were measured on the texts that take the most for their size.
const BYTES_PER_KEY_OR_VALUE: u64 = 800;
const BYTES_PER_TABLE_OR_LIST: u64 = 1600;
const BYTES_PER_MARK: u64 = 100;
const COPIES_OF_TEXT: u64 = 6;

/// Refuses a text that is past a limit. Otherwise gives about how many bytes reading it takes at most.
pub fn weigh(text: &str) -> Result<u64> {
    encoding::check_size(text.len())?;
    let mut values = 0;
    let mut containers = 0;
    let mut marks = 0;
    for token in Source::new(text).lex() {
        match token.kind() {
            TokenKind::LeftSquareBracket | TokenKind::LeftCurlyBracket => {
                values += 1;
                containers += 1;
            }
            TokenKind::Dot => {
                marks += 1;
                containers += 1;
            }
            TokenKind::Atom => values += 1,
            quoted if quoted.encoding().is_some() => values += 1,
            _ => marks += 1,
        }
        if values > MAX_KEYS_AND_VALUES || marks > MAX_MARKS {
            let message = format!(
                "a config holds at most {MAX_KEYS_AND_VALUES} keys and values, and {MAX_MARKS} spaces, line ends and \
                 other marks; check that this is the right file"
            );
            return Err(ConfigError::new(Place::Document, message));
        }
    }
    let parts = values * BYTES_PER_KEY_OR_VALUE + containers * BYTES_PER_TABLE_OR_LIST + marks * BYTES_PER_MARK;
    Ok(parts + text.len() as u64 * COPIES_OF_TEXT)
}
