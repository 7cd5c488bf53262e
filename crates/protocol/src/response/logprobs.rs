//! Limits log-probabilities in responses. Exact values make model extraction far cheaper than text alone does.

use jiter::Peek;
use memchr::memmem;
use serde_json::Value;
use spendstop_core::policy::{Logprobs, RoundedLogprobs};
use spendstop_core::refusal::{Guard, Refusal};
use spendstop_core::usage::Usage;

use crate::ApiFamily;
use crate::codec::json::{Reader, Result};
use crate::codec::splice::Splice;
use crate::response::{EventKind, ParsedEvent, ResponseParser};

/// The request fields that enable a plain list of log-probabilities. The others steer sampling or reveal more.
pub(crate) const PLAIN_LOGPROBS_FIELDS: [&str; 3] = ["logprobs", "top_logprobs", "responseLogprobs"];

/// The keys that lead to log-probabilities in a stored response, one of its stream events or a list of items.
const CONTAINER_KEYS: [&[u8]; 6] = [b"response", b"output", b"data", b"item", b"content", b"part"];
/// The deepest path of objects and arrays: event, response, output, item, content, part.
const MAX_CONTAINER_DEPTH: u8 = 6;

/// Limits log-probabilities in a response that is retrieved from the provider. Retrieval is unbilled, so it reports
/// no usage.
pub(crate) struct StoredLogprobsFilter(pub Logprobs);

impl StoredLogprobsFilter {
    fn filter_value(&self, reader: &mut Reader, depth: u8, event: &mut ParsedEvent) -> Result<()> {
        match reader.peek()? {
            Peek::Array if depth < MAX_CONTAINER_DEPTH => {
                reader.read_array(|reader| self.filter_value(reader, depth + 1, event))
            }
            Peek::Object if depth < MAX_CONTAINER_DEPTH => reader.read_members(|reader, key| match key {
                b"logprobs" => event.limit_logprobs(reader, self.0, "[]"),
                _ if CONTAINER_KEYS.contains(&key) => self.filter_value(reader, depth + 1, event),
                _ => reader.skip_value().map(drop),
            }),
            _ => reader.skip_value().map(drop),
        }
    }
}

impl ResponseParser for StoredLogprobsFilter {
    fn parse(&mut self, data: &[u8], event: &mut ParsedEvent) -> Result<EventKind> {
        let filter_result = self.filter_value(&mut Reader::for_response(data), 0, event);
        filter_result.map(|()| EventKind::Other).or_else(|error| redact_unparsable(error, data, self.0, event))
    }

    fn usage(&self) -> Usage {
        Usage::default()
    }
}

/// Handles `data` that failed to parse. Log-probabilities cannot be removed from it, so if it contains any that
/// `policy` restricts, it is replaced by an error. Otherwise `error` is returned.
#[cold]
pub(crate) fn redact_unparsable(
    error: Refusal,
    data: &[u8],
    policy: Logprobs,
    event: &mut ParsedEvent,
) -> Result<EventKind> {
    let has_logprobs = |key_start: usize| {
        let after_key = &data[key_start + "logprob".len()..];
        let value = after_key.strip_prefix(b"s").unwrap_or(after_key).strip_prefix(b"\"");
        let value = value.and_then(|bytes| bytes.trim_ascii_start().strip_prefix(b":")).map(<[u8]>::trim_ascii_start);
        value.is_some_and(|bytes| !bytes.starts_with(b"null") && !bytes.starts_with(b"[]") && !bytes.starts_with(b"0,"))
    };
    if policy == Logprobs::On || !memmem::find_iter(data, "logprob").any(has_logprobs) {
        return Err(error);
    }
    let refusal = Guard::Upstream
        .refuse("The upstream response contains log-probabilities and cannot be parsed, so it is withheld.");
    // This failure is the gateway's own, and the provider bills the response.
    event.starts_output = true;
    event.deltas.truncate(0);
    event.splice = Splice::default();
    event.splice.replace(0..data.len(), ApiFamily::OpenAi.build_error_body(&refusal).to_string());
    Ok(EventKind::Failure)
}

/// Keeps the `rounding.top` most probable tokens at each position, and rounds every floating-point number.
pub(crate) fn round_logprobs(value: &mut Value, rounding: RoundedLogprobs) {
    let max_tokens = rounding.top.0 as usize;
    match value {
        Value::Number(number) if number.is_f64() => {
            let scale = 10_f64.powi(rounding.decimals.0 as i32);
            *value = number.as_f64().map(|logprob| (logprob * scale).round() / scale).into();
        }
        Value::Array(items) => items.iter_mut().for_each(|item| round_logprobs(item, rounding)),
        Value::Object(members) => {
            let is_single_position = members.contains_key("token");
            for (name, member) in members {
                match (&**name, &mut *member) {
                    ("top_logprobs", Value::Array(positions)) if !is_single_position => {
                        positions
                            .iter_mut()
                            .filter_map(Value::as_object_mut)
                            .for_each(|tokens| retain_top_tokens(tokens, max_tokens));
                    }
                    ("top_logprobs" | "candidates", Value::Array(candidates)) => candidates.truncate(max_tokens),
                    _ => {}
                }
                round_logprobs(member, rounding);
            }
        }
        _ => {}
    }
}

/// Truncates the map from token to log-probability that the Completions API returns for each position.
fn retain_top_tokens(tokens: &mut serde_json::Map<String, Value>, max_tokens: usize) {
    let mut entries: Vec<_> = std::mem::take(tokens).into_iter().collect();
    entries.sort_by(|(_, left), (_, right)| {
        right.as_f64().unwrap_or(f64::MIN).total_cmp(&left.as_f64().unwrap_or(f64::MIN))
    });
    tokens.extend(entries.into_iter().take(max_tokens));
}

#[cfg(test)]
mod tests {
    use serde_json::json;
    use spendstop_core::setting::Count;

    use super::*;

    #[test]
    fn keeps_and_rounds_top_tokens_in_each_api_format() {
        let first_token = json!({ "token": "a", "logprob": -0.123, "bytes": [97] });
        let second_token = json!({ "token": "b", "logprob": -2.0 });
        let rounded_token = json!({ "token": "a", "logprob": -0.1, "bytes": [97] });
        for (mut logprobs, expected) in [
            (
                json!([{ "token": "a", "top_logprobs": [first_token, second_token] }]),
                json!([{ "token": "a", "top_logprobs": [rounded_token] }]),
            ),
            (json!({ "top_logprobs": [{ "b": -2.0, "a": -0.26 }] }), json!({ "top_logprobs": [{ "a": -0.3 }] })),
            (
                json!({ "topCandidates": [{ "candidates": [first_token, second_token] }] }),
                json!({ "topCandidates": [{ "candidates": [rounded_token] }] }),
            ),
        ] {
            round_logprobs(&mut logprobs, RoundedLogprobs { top: Count(1), decimals: Count(1) });
            assert_eq!(logprobs, expected);
        }
    }
}
