//! Sizes and durations as people type them. Each error continues a sentence that starts with the value.

use std::time::Duration;

const SIZE_UNITS: [(&str, [&str; 2]); 6] = [
    ("KiB", ["kilo", "kibi"]),
    ("MiB", ["mega", "mebi"]),
    ("GiB", ["giga", "gibi"]),
    ("TiB", ["tera", "tebi"]),
    ("PiB", ["peta", "pebi"]),
    ("EiB", ["exa", "exbi"]),
];

const NOT_A_SIZE: &str = "is not a size; write a number and a unit, such as 512, 4KiB or 1.5GiB";
const NOT_A_DURATION: &str = "is not a duration; write a number and a unit, such as \"500ms\", \"10s\" or \"1m30s\"";

/// The exact size in the largest binary unit that divides it, such as `256 MiB` or `1536 KiB`.
pub fn format_size(bytes: u64) -> String {
    let mut count = bytes;
    let mut unit = "B";
    for (larger, _) in SIZE_UNITS {
        if count == 0 || !count.is_multiple_of(1024) {
            break;
        }
        count /= 1024;
        unit = larger;
    }
    format!("{count} {unit}")
}

/// To three or four digits, such as `1.5 GiB`, for a size that has been measured.
pub fn format_size_roughly(bytes: u64) -> String {
    let Some(power) = bytes.checked_ilog(1024).filter(|&power| power > 0) else { return format_size(bytes) };
    let (unit, _) = SIZE_UNITS[power as usize - 1];
    format!("{:.1} {unit}", bytes as f64 / 1024_u64.pow(power) as f64)
}

/// Every spelling of a unit is binary: `4k`, `4kB` and `4 KiB` are all 4096.
pub fn parse_size(text: &str) -> Result<u64, &'static str> {
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let unit_bytes = size_unit(&unit.to_ascii_lowercase()).ok_or(NOT_A_SIZE)?;
    scale(number, unit_bytes).map_err(|problem| match problem {
        BadNumber::Malformed => NOT_A_SIZE,
        BadNumber::Comma => "is ambiguous; write fractions with a point and thousands with no mark, as in 1.5 or 1500",
        BadNumber::Fraction => "is not a whole number of bytes; write it in a smaller unit",
        BadNumber::TooLarge => "is too large; write a size under 8 EiB",
    })
}

fn size_unit(unit: &str) -> Option<u64> {
    let prefix = ["bytes", "byte", "b"].iter().find_map(|suffix| unit.strip_suffix(suffix)).unwrap_or(unit);
    if prefix.is_empty() {
        return Some(1);
    }
    let position = SIZE_UNITS.iter().position(|(symbol, words)| {
        words.contains(&prefix) || [&symbol[..1], &symbol[..2]].iter().any(|short| short.eq_ignore_ascii_case(prefix))
    })?;
    Some(1024 << (10 * position))
}

/// One or more numbers, each with its unit. A bare number is refused: it could be seconds or milliseconds.
pub fn parse_duration(text: &str) -> Result<Duration, &'static str> {
    let mut total_us: u64 = 0;
    let mut rest = text;
    loop {
        let (number, after_number) = rest.split_at(rest.find(char::is_alphabetic).ok_or(NOT_A_DURATION)?);
        rest = after_number.trim_start_matches(char::is_alphabetic);
        let unit_us = match after_number[..after_number.len() - rest.len()].to_ascii_lowercase().as_str() {
            "ms" | "msec" | "msecs" | "millisecond" | "milliseconds" => 1_000,
            "s" | "sec" | "secs" | "second" | "seconds" => 1_000_000,
            "m" | "min" | "mins" | "minute" | "minutes" => 60_000_000,
            "h" | "hr" | "hrs" | "hour" | "hours" => 3_600_000_000,
            _ => return Err(NOT_A_DURATION),
        };
        total_us = total_us.saturating_add(scale(number, unit_us).map_err(|_| NOT_A_DURATION)?);
        if rest.is_empty() {
            return Ok(Duration::from_micros(total_us));
        }
    }
}

enum BadNumber {
    Malformed,
    /// `1,500` is one and a half in much of the world.
    Comma,
    Fraction,
    TooLarge,
}

/// Multiplies a decimal number by `unit`, exactly. The result fits a file offset.
fn scale(number: &str, unit: u64) -> Result<u64, BadNumber> {
    let number = number.trim();
    if number.matches(',').count() == 1 {
        return Err(BadNumber::Comma);
    }
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let groups: Vec<&str> =
        whole.split(|mark: char| matches!(mark, ',' | '_' | '\'') || mark.is_whitespace()).collect();
    let digits = groups.concat() + fraction;
    let is_in_thousands = groups.iter().skip(1).all(|group| group.len() == 3);
    if !is_in_thousands || digits.is_empty() || !digits.bytes().all(|byte| byte.is_ascii_digit()) {
        return Err(BadNumber::Malformed);
    }
    let scaled = digits.parse::<u128>().ok().and_then(|digits| digits.checked_mul(unit.into()));
    let divisor = u32::try_from(fraction.len()).ok().and_then(|places| 10u128.checked_pow(places));
    let scaled = scaled.ok_or(BadNumber::TooLarge)?;
    let divisor = divisor.ok_or(BadNumber::TooLarge)?;
    if !scaled.is_multiple_of(divisor) {
        return Err(BadNumber::Fraction);
    }
    i64::try_from(scaled / divisor).map(i64::unsigned_abs).map_err(|_| BadNumber::TooLarge)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_binary_however_they_are_spelt() {
        for text in ["4096", "4k", "4K", "4 KiB", "4kB", "4Ki", "4\u{a0}kilobytes", "4 096 bytes", "4_096B", "4.0k"] {
            assert_eq!(parse_size(text), Ok(4096), "{text}");
        }
        assert_eq!(parse_size("1.5 GB"), Ok(3 << 29));
        assert_eq!(parse_size(".5t"), Ok(1 << 39));
        assert_eq!(parse_size("1,048,576"), Ok(1 << 20));
    }

    #[test]
    fn doubtful_sizes_are_refused_with_their_cause() {
        for (text, cause) in [
            ("1,500 MiB", "ambiguous"),
            ("1,5G", "ambiguous"),
            ("0.3k", "whole number"),
            ("8EiB", "too large"),
            ("1 2M", "not a size"),
            ("-1M", "not a size"),
            ("1Gbit", "not a size"),
            ("1e9", "not a size"),
            ("MiB", "not a size"),
            ("", "not a size"),
        ] {
            assert!(parse_size(text).unwrap_err().contains(cause), "{text}");
        }
    }

    #[test]
    fn sizes_are_echoed_in_kib_form() {
        assert_eq!(
            [0, 512, 4096, 1536 << 10, 1 << 40].map(format_size),
            ["0 B", "512 B", "4 KiB", "1536 KiB", "1 TiB"]
        );
    }

    #[test]
    fn durations_need_a_unit_and_may_have_several() {
        for text in ["90s", "90 Seconds", "1.5min", "1m30s", "1 min 30 sec", "90000ms"] {
            assert_eq!(parse_duration(text), Ok(Duration::from_secs(90)), "{text}");
        }
        for text in ["90", "1m30", "s", "", "-1s", "1 day", "1,5s"] {
            assert!(parse_duration(text).is_err(), "{text}");
        }
    }

    proptest::proptest! {
        #[test]
        fn an_echoed_size_reads_back(count in 0u64..1 << 23, shift in 0..40) {
            assert_eq!(parse_size(&format_size(count << shift)), Ok(count << shift));
        }
    }
}
