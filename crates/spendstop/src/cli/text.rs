//! Formatting of values and paragraphs for a terminal.

use std::io::{self, Write};

use serde_json::Value;

const LINE_WIDTH: usize = 100;

/// Word-wraps `text` after `prefix`, and indents continuation lines by the width of `prefix`.
pub fn print_paragraph(out: &mut impl Write, prefix: &str, text: &str) -> io::Result<()> {
    let indent = prefix.chars().count();
    let mut line = prefix.to_owned();
    for word in escape_control_characters(text).split(' ') {
        let width = line.chars().count();
        if width > indent && width + word.chars().count() > LINE_WIDTH {
            writeln!(out, "{}", line.trim_end())?;
            line = " ".repeat(indent);
        }
        line.extend([word, " "]);
    }
    writeln!(out, "{}", line.trim_end())
}

/// Formats a count with its noun, such as "1 key" or "2 keys".
pub fn format_count(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// Formats a JSON value for display: strings without quotes, null as empty, and array items separated by spaces.
pub fn format_value(value: &Value) -> String {
    match value {
        Value::Null => String::new(),
        Value::String(text) => text.clone(),
        Value::Array(items) => items.iter().map(format_value).collect::<Vec<_>>().join(" "),
        scalar_or_object => scalar_or_object.to_string(),
    }
}

/// Escapes control characters, so that names chosen by clients cannot inject terminal escape sequences.
pub fn escape_control_characters(text: &str) -> String {
    text.chars()
        .map(|character| if character.is_control() { character.escape_default().to_string() } else { character.into() })
        .collect()
}
