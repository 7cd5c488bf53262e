//! Parses one line of a call log, which other programs may have written. No error message contains prompt text.

use std::borrow::Cow;

use anyhow::{Result, anyhow, bail};
use jiff::Timestamp;
use serde::Deserialize;
use spendstop_core::money::Usd;
use spendstop_core::refusal::quote_name;
use spendstop_core::window::Millis;
use spendstop_detect::watch::Sketch;

use super::raw_field::RawField;

const MAX_SECONDS: f64 = 366.0 * 86_400.0;
const MAX_DOLLARS: f64 = 1e9;

/// A parsed line, which describes `call_count` identical calls.
#[derive(Debug, Default)]
pub struct LogLine<'a> {
    pub time_ms: Millis,
    pub key: Cow<'a, str>,
    pub tenant: Option<Cow<'a, str>>,
    pub user: Option<Cow<'a, str>>,
    pub upstream: Option<Cow<'a, str>>,
    pub policy: Option<Cow<'a, str>>,
    pub model: Option<Cow<'a, str>>,
    pub outcome: Option<Cow<'a, str>>,
    pub input_tokens: u64,
    pub output_tokens: u64,
    pub cost: Option<Usd>,
    pub latency_ms: u64,
    pub call_count: u64,
    pub duration_ms: Millis,
    pub request: RequestSummary,
}

/// The properties of a line's `request` body that limits and detectors use.
#[derive(Clone, Copy, Debug, Default)]
pub struct RequestSummary {
    pub body_bytes: u64,
    pub turn_count: u64,
    pub prompt_sketch: Option<Sketch>,
}

#[derive(Default, Deserialize)]
#[serde(default, bound(deserialize = "'de: 'a"))]
struct RawLine<'a> {
    time: RawField<'a>,
    key: RawField<'a>,
    tenant: RawField<'a>,
    user: RawField<'a>,
    upstream: RawField<'a>,
    policy: RawField<'a>,
    model: RawField<'a>,
    outcome: RawField<'a>,
    input_tokens: RawField<'a>,
    output_tokens: RawField<'a>,
    cost_usd: RawField<'a>,
    latency_ms: RawField<'a>,
    count: RawField<'a>,
    seconds: RawField<'a>,
    request: RawField<'a>,
}

#[derive(Deserialize)]
struct ChatRequestBody<'a> {
    #[serde(borrow, default)]
    model: RawField<'a>,
    #[serde(default)]
    messages: Vec<Message<'a>>,
}

#[derive(Deserialize)]
struct Message<'a> {
    #[serde(borrow)]
    role: Cow<'a, str>,
    #[serde(default)]
    content: RawField<'a>,
}

#[derive(Deserialize)]
struct ContentPart<'a> {
    #[serde(borrow, default)]
    text: RawField<'a>,
}

impl<'a> LogLine<'a> {
    pub fn parse(text: &'a str) -> Result<Self> {
        if !text.starts_with('{') {
            bail!("the line is not a JSON object; a call log has one object per line");
        }
        let raw_line: RawLine = serde_json::from_str(text).map_err(|error| {
            let cause = error.to_string();
            let cause = cause.rsplit_once(" at line ").map_or(&*cause, |(cause, _)| cause);
            anyhow!("the line is not one complete JSON object: {cause} at column {}", error.column())
        })?;
        let time = raw_line.time.parse_text("time")?.ok_or_else(|| anyhow!("missing field `time`"))?;
        let cost = raw_line.cost_usd.parse_number("cost_usd", MAX_DOLLARS)?;
        let mut line = Self {
            time_ms: parse_timestamp_ms(&time)?,
            key: raw_line.key.parse_text("key")?.ok_or_else(|| anyhow!("missing field `key`"))?,
            tenant: raw_line.tenant.parse_text("tenant")?,
            user: raw_line.user.parse_text("user")?,
            upstream: raw_line.upstream.parse_text("upstream")?,
            policy: raw_line.policy.parse_text("policy")?,
            model: raw_line.model.parse_text("model")?,
            outcome: raw_line.outcome.parse_text("outcome")?,
            input_tokens: raw_line.input_tokens.parse_integer("input_tokens")?.unwrap_or(0),
            output_tokens: raw_line.output_tokens.parse_integer("output_tokens")?.unwrap_or(0),
            cost: cost.map(Usd::from_float),
            latency_ms: raw_line.latency_ms.parse_number("latency_ms", MAX_SECONDS * 1e3)?.unwrap_or(0.0).round()
                as u64,
            call_count: raw_line.count.parse_integer("count")?.unwrap_or(1),
            duration_ms: (raw_line.seconds.parse_number("seconds", MAX_SECONDS)?.unwrap_or(0.0) * 1e3).round()
                as Millis,
            request: RequestSummary::default(),
        };
        if let Some(body) = raw_line.request.0 {
            let malformed_body_error =
                || anyhow!("`request` is not a Chat Completions body, an object with a list of `messages`");
            line.parse_request(body.get()).ok_or_else(malformed_body_error)?;
        }
        Ok(line)
    }

    fn parse_request(&mut self, text: &'a str) -> Option<()> {
        let body: ChatRequestBody = serde_json::from_str(text).ok()?;
        self.model = self.model.take().or(body.model.parse_text("model").ok()?);
        let iter_user_messages = || body.messages.iter().filter(|message| message.role == "user");
        let turn_count = iter_user_messages().count() as u64;
        let prompt = match iter_user_messages().next_back().and_then(|last_message| last_message.content.0) {
            Some(parts) if parts.get().starts_with('[') => {
                let parts: Vec<ContentPart> = serde_json::from_str(parts.get()).ok()?;
                let texts: Vec<_> = parts.iter().filter_map(|part| part.text.parse_text("text").ok()?).collect();
                Some(texts.join("\n").into())
            }
            content => RawField(content).parse_text("content").ok()?,
        };
        let prompt = prompt.filter(|prompt| !prompt.is_empty()).map(|prompt| Sketch::from_prompt(&prompt, turn_count));
        self.request = RequestSummary { body_bytes: text.len() as u64, turn_count, prompt_sketch: prompt };
        Some(())
    }
}

fn parse_timestamp_ms(text: &str) -> Result<Millis> {
    let to_parse_error = |_| {
        anyhow!(
            "`time` is {}; expected a timestamp with a UTC offset, such as 2027-01-31T09:30:00Z or …+08:00",
            quote_name(text)
        )
    };
    text.parse().map(Timestamp::as_millisecond).map_err(to_parse_error)
}
