//! Makes a user's or a peer's text safe to show in a log, an error or a terminal.

use std::borrow::Cow;

/// Escapes whatever could start a new line, drive a terminal, or hide or reorder the text around it.
///
/// Backslashes are left alone, so escaping twice changes nothing.
pub fn printable(text: &str) -> Cow<'_, str> {
    if !text.contains(needs_escape) {
        return Cow::Borrowed(text);
    }
    let mut escaped = String::with_capacity(text.len());
    for character in text.chars() {
        if needs_escape(character) {
            escaped.extend(character.escape_default());
        } else {
            escaped.push(character);
        }
    }
    Cow::Owned(escaped)
}

/// [`printable`] for a path, which need not be UTF-8.
pub fn printable_path(path: &std::path::Path) -> String {
    printable(&path.to_string_lossy()).into_owned()
}

fn needs_escape(character: char) -> bool {
    // Direction marks, zero-width characters, line separators, overrides, isolates and the byte-order mark.
    character.is_control()
        || matches!(
            character,
            '\u{61c}' | '\u{200b}'..='\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2060}'..='\u{2069}' | '\u{feff}'
        )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ordinary_text_is_borrowed() {
        assert!(matches!(printable("größe \"日本\" a\\b"), Cow::Borrowed(_)));
    }

    #[test]
    fn control_and_bidi_characters_are_escaped() {
        assert_eq!(printable("a\nb\x1b[2J\u{9b}\u{202e}\u{2066}"), r"a\nb\u{1b}[2J\u{9b}\u{202e}\u{2066}");
    }

    proptest::proptest! {
        #[test]
        fn escaping_twice_changes_nothing(characters: Vec<char>) {
            let once = printable(&String::from_iter(characters)).into_owned();
            assert_eq!(printable(&once), once);
        }
    }
}
