//! Reads the texts to trace from a plain text file or a JSON or CSV dataset.

use std::path::Path;

use anyhow::bail;
use regex::{Captures, Regex};
use serde_json::Value;

/// A first CSV row or a JSON field shorter than this is treated as a header or metadata; it is too short to match.
const MAX_HEADER_BYTES: usize = 120;

/// Returns one text per record: all of its strings joined, because any field may contain a copied response.
pub fn read_texts(path: &Path) -> anyhow::Result<Vec<String>> {
    let text = match path.as_os_str() == "-" {
        true => std::io::read_to_string(std::io::stdin())?,
        false => std::fs::read_to_string(path)?,
    };
    let text = text.trim_start_matches('\u{feff}');
    let extension = path.extension().unwrap_or_default().to_string_lossy().to_lowercase();
    match &*extension {
        "jsonl" | "ndjson" | "json" => Ok(parse_json_records(text)?),
        "csv" | "tsv" => {
            let header = text.lines().find(|line| !line.trim().is_empty()).unwrap_or_default();
            let separator =
                b";\t,".iter().max_by_key(|&&separator| header.bytes().filter(|&byte| byte == separator).count());
            let mut reader = csv::ReaderBuilder::new();
            let reader = reader
                .delimiter(*separator.unwrap_or(&b','))
                .has_headers(false)
                .flexible(true)
                .from_reader(text.as_bytes());
            let records =
                reader.into_records().map(|record| record.map(|fields| fields.iter().collect::<Vec<_>>().join("\n")));
            let mut records = records.collect::<Result<Vec<_>, _>>()?;
            records.drain(
                ..usize::from(records.first().is_some_and(|first_record| first_record.len() < MAX_HEADER_BYTES)),
            );
            Ok(records)
        }
        _ if text.contains('\0') => bail!("the file is not UTF-8 text"),
        _ => {
            let records = text.trim_start().starts_with(['{', '[']).then(|| parse_json_records(text).ok());
            Ok(records.flatten().unwrap_or_else(|| vec![text.to_owned()]))
        }
    }
}

/// Parses JSON Lines, an array of records, or an object that contains exactly one array of records.
fn parse_json_records(text: &str) -> serde_json::Result<Vec<String>> {
    // Python writes NaN, Infinity and unpaired surrogates, which JSON parsers reject. All surrogate escapes are
    // replaced, because losing an emoji does not affect matching.
    let invalid_json_pattern =
        Regex::new(r"\\\\|(?i:\\ud[89a-f][0-9a-f]{2})|: (?:NaN|-?Infinity)\b").expect("the pattern is valid");
    let text = invalid_json_pattern.replace_all(text, |captures: &Captures| match &captures[0] {
        r"\\" => r"\\",
        number if number.starts_with(':') => ": null",
        _ => "_",
    });
    let records = serde_json::Deserializer::from_str(&text).into_iter().collect::<Result<Vec<Value>, _>>()?;
    let record_array = match &records[..] {
        [Value::Object(members)] => {
            let mut arrays = members.values().filter_map(Value::as_array);
            arrays.next().filter(|_| {
                arrays.next().is_none()
                    && members
                        .values()
                        .all(|member| member.is_array() || concatenate_strings(member).len() < MAX_HEADER_BYTES)
            })
        }
        [record] => record.as_array(),
        _ => None,
    };
    Ok(record_array.unwrap_or(&records).iter().map(concatenate_strings).collect())
}

fn concatenate_strings(value: &Value) -> String {
    match value {
        Value::String(text) => text.clone(),
        Value::Array(items) => items.iter().map(concatenate_strings).collect::<Vec<_>>().join("\n"),
        Value::Object(members) => members.values().map(concatenate_strings).collect::<Vec<_>>().join("\n"),
        _ => String::new(),
    }
}
