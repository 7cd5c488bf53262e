//! Mutations that keep JSON well formed, which byte-level mutations rarely do.

use std::ops::Range;
use std::path::Path;

use serde::de::IgnoredAny;

use super::Rng;

const REPLACEMENT_VALUES: [&str; 20] = [
    "null",
    "true",
    "false",
    "0",
    "1",
    "-1",
    "2.0",
    "0.5",
    "1e3",
    "1e999",
    "4294967295",
    "9223372036854775807",
    "\"\"",
    "\"a b c d e f\"",
    r#""\ud83d\ude00\n漢""#,
    r#""\x""#,
    "[]",
    "[null]",
    "{}",
    "{ }",
];

pub fn load_seeds(directory: impl AsRef<Path>) -> Vec<Vec<u8>> {
    let mut paths: Vec<_> = std::fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path()).collect();
    paths.sort();
    paths.into_iter().map(|path| std::fs::read(path).unwrap()).collect()
}

pub fn mutate(input: &mut Vec<u8>, seeds: &[Vec<u8>], rng: &mut Rng) {
    let donor = if rng.next_index(2) == 0 { input.clone() } else { rng.choose(seeds) };
    let input_member = choose_member(input, rng);
    let donor_member = choose_member(&donor, rng);
    let Some((key, value)) = input_member else { return };
    let Some((donor_key, donor_value)) = donor_member else { return };
    let (span, replacement) = match rng.next_index(11) {
        0 => (value, rng.choose(&REPLACEMENT_VALUES).into()),
        1 => (value, donor[donor_value].to_vec()),
        2 => (key, donor[donor_key].to_vec()),
        3 | 4 => (key.start..key.start, [&donor[donor_key.start..donor_value.end], b","].concat()),
        5 if input.get(value.end) == Some(&b',') => (key.start..value.end + 1, Vec::new()),
        6 if input[value.start] == b'[' => (value.start + 1..value.start + 1, [&donor[donor_value], b", "].concat()),
        7 => {
            let character = input[key.start + 1];
            let key_variants = [format!("\\u{character:04x}").into_bytes(), vec![character.to_ascii_uppercase()]];
            (key.start + 1..key.start + 2, rng.choose(&key_variants))
        }
        // Repeating an event with one value changed exercises the event template.
        8 | 9 => {
            let start =
                input[..key.start].windows(2).rposition(|pair| pair == b"\n\n").map_or(key.start, |index| index + 2);
            let Some(length) = input[value.end..].windows(2).position(|pair| pair == b"\n\n") else { return };
            let end = value.end + length + 2;
            let candidate_values = [rng.choose(&REPLACEMENT_VALUES).as_bytes(), &input[value.clone()]];
            let new_value = rng.choose(&candidate_values);
            (end..end, [&input[start..value.start], new_value, &input[value.end..end]].concat())
        }
        _ => {
            let end = input.iter().position(|&byte| byte == b'\n').unwrap_or(0);
            let start = input[..end].iter().position(|&byte| byte == b' ').unwrap_or(end);
            (start..end, format!(" {}", rng.next_index(10_000)).into())
        }
    };
    input.splice(span, replacement);
}

/// Returns the spans of a random member's key, including its quotes, and of its value.
fn choose_member(text: &[u8], rng: &mut Rng) -> Option<(Range<usize>, Range<usize>)> {
    let search_start = rng.next_index(text.len().max(1));
    let colon_index =
        (search_start..text.len()).chain(0..search_start).find(|&offset| text[offset..].starts_with(b"\":"))? + 1;
    let key = text[..colon_index - 1].iter().rposition(|&byte| byte == b'"')?..colon_index;
    let mut values = serde_json::Deserializer::from_slice(&text[colon_index + 1..]).into_iter::<IgnoredAny>();
    values.next()?.ok()?;
    Some((key, colon_index + 1..colon_index + 1 + values.byte_offset()))
}
