//! Extracts a plan from a model's output, and validates it against the plan's JSON Schema.

use serde::Serialize;
use serde::de::IgnoredAny;
use serde_json::Value;
use spendstop_core::refusal::quote_name;
use spendstop_protocol::ModelOutput;

use crate::settings::Plan;

pub const MAX_PLAN_BYTES: usize = 1 << 20;
/// Under a recursive `anyOf`, the work of listing errors is exponential in depth. Deeper plans get one generic error.
const MAX_DEPTH_FOR_ERROR_DETAILS: usize = 8;
const MAX_ERRORS: usize = 20;
const MAX_ERROR_CHARS: usize = 300;

/// One entry of `error.faults` in a `plan` refusal.
#[derive(Clone, Debug, Serialize)]
pub struct ValidationError {
    /// A JSON pointer into the plan.
    pub pointer: String,
    pub message: String,
}

impl ValidationError {
    pub fn new(pointer: &str, message: impl ToString) -> Self {
        let truncate = |text: &str| text.chars().take(MAX_ERROR_CHARS).collect();
        Self { pointer: truncate(pointer), message: truncate(&message.to_string()) }
    }
}

pub fn format_errors(errors: &[ValidationError], separator: &str) -> String {
    let format_error = |ValidationError { pointer, message }: &ValidationError| match pointer.as_str() {
        "" => message.clone(),
        _ => format!("at {}, {message}", quote_name(pointer)),
    };
    errors.iter().map(format_error).collect::<Vec<_>>().join(separator)
}

pub fn count_output_bytes(output: &ModelOutput) -> usize {
    output.texts.values().chain(output.tool_arguments.values()).map(String::len).sum()
}

/// Returns the plan's item count. Every JSON document in `output` must be valid, because a caller may act on any.
pub fn validate_plan(plan: &Plan, output: &ModelOutput) -> Result<u64, Vec<ValidationError>> {
    let build_root_error = |message: &str| vec![ValidationError::new("", message)];
    if count_output_bytes(output) > MAX_PLAN_BYTES {
        return Err(build_root_error("it is larger than 1 MiB"));
    }
    let tool_arguments =
        output.tool_arguments.values().map(|arguments| if arguments.is_empty() { "{}" } else { arguments });
    let mut item_count = None;
    let mut errors = Vec::new();
    for raw_json in output.texts.values().flat_map(|text| extract_json(text)).chain(tool_arguments) {
        let value: Value =
            serde_json::from_str(raw_json).map_err(|error| build_root_error(&format!("it is not JSON: {error}")))?;
        if measure_depth(&value) <= MAX_DEPTH_FOR_ERROR_DETAILS {
            // `masked` omits the invalid value, because model output must not appear in an error.
            let schema_errors = plan.schema.iter_errors(&value).take(MAX_ERRORS - errors.len());
            errors.extend(
                schema_errors.map(|error| ValidationError::new(error.instance_path().as_str(), error.masked())),
            );
        } else if !plan.schema.is_valid(&value) {
            return Err(build_root_error("it does not match the schema"));
        }
        *item_count.get_or_insert(0) += count_items(plan, &value);
    }
    match item_count {
        None => Err(build_root_error("there is no JSON by itself, in a code fence or in a tool call")),
        Some(item_count) if errors.is_empty() => Ok(item_count),
        Some(_) => Err(errors),
    }
}

fn measure_depth(value: &Value) -> usize {
    match value {
        Value::Array(items) => 1 + items.iter().map(measure_depth).max().unwrap_or(0),
        Value::Object(members) => 1 + members.values().map(measure_depth).max().unwrap_or(0),
        _ => 0,
    }
}

/// Returns all of `text` if it looks like JSON, and otherwise the contents of each code fence that does.
fn extract_json(text: &str) -> Vec<&str> {
    let looks_like_json = |text: &&str| text.starts_with(['{', '[']);
    let text = text.trim_start_matches('\u{feff}').trim();
    if looks_like_json(&text) && (!text.contains("```") || serde_json::from_str::<IgnoredAny>(text).is_ok()) {
        return vec![text];
    }
    let mut remaining_text = text;
    let mut documents = Vec::new();
    while let Some((_, fenced_text)) = remaining_text.split_once("```") {
        let content = fenced_text
            .trim_start_matches('`')
            .trim_start_matches(|character: char| character.is_alphanumeric() || character == ' ')
            .trim_start();
        // A JSON string may itself contain a fence, so the search for the closing fence starts after the value.
        let mut values = serde_json::Deserializer::from_str(content).into_iter::<IgnoredAny>();
        let is_valid_json = looks_like_json(&content) && values.next().is_some_and(|value| value.is_ok());
        let search_start = if is_valid_json { values.byte_offset() } else { 0 };
        let end = content[search_start..].find("```").map_or(content.len(), |offset| search_start + offset);
        documents.extend(Some(&content[..end]).filter(looks_like_json));
        remaining_text = content[end..].trim_start_matches('`');
    }
    documents
}

fn count_items(plan: &Plan, value: &Value) -> u64 {
    let get_length = |value: &Value| value.as_array().map_or(0, |items| items.len() as u64);
    match (&plan.items_pointer, value) {
        (Some(pointer), _) => value.pointer(pointer).map_or(0, get_length),
        (None, Value::Object(members)) => members.values().map(get_length).sum(),
        (None, _) => get_length(value),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn extracts_bare_json_and_json_in_each_code_fence() {
        assert_eq!(extract_json(" {\"a\": \"```\"}\n"), ["{\"a\": \"```\"}"]);
        assert_eq!(
            extract_json("So:\r\n```JSON\r\n[\"```\"]\r\n```\nand ```sh\nls\n``` or ```[2]```"),
            ["[\"```\"]\r\n", "[2]"]
        );
        assert_eq!(extract_json("```json\n{\"cut\": "), ["{\"cut\":"]);
        assert!(extract_json("Sure! {\"a\": 1}").is_empty());
    }
}
