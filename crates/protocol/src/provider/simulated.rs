//! A simulated model for trying the gateway. It needs no network and is never billed.

use serde_json::{Value, json};

use crate::codec::sse::write_event;

pub const MODEL: &str = "simulated";
/// Fictitious prices, so that budgets are consumed as with a real model.
pub const PRICES: &str = "input = 3\noutput = 15\ncontext = 200_000\nmax_output = 64_000";

pub(crate) const ROUTES: [&str; 3] = ["/v1/chat/completions", "/v1/messages", "/v1/messages/count_tokens"];
const DEFAULT_OUTPUT: &str = "This is spendstop's simulated model. No provider was called and nothing was billed, but the call \
                      was held, metered and charged to your key like a real one.";

/// If a message starts with this prefix, the remainder becomes the output, so that examples can control it.
pub const ECHO_PREFIX: &str = "Say: ";

/// A complete response body, which can hold server-sent events.
pub struct SimulatedResponse {
    pub content_type: &'static str,
    pub body: Vec<u8>,
}

/// The result of one request. One word counts as an output token, and four bytes count as an input token.
struct Generation<'a> {
    model: Value,
    words: Vec<&'a str>,
    input_tokens: usize,
    is_truncated: bool,
}

/// Returns the response to a rewritten `request`.
pub fn generate_response(path: &str, request: &[u8]) -> SimulatedResponse {
    let body: Value = serde_json::from_slice(request).unwrap_or_default();
    let max_output_tokens = body["max_tokens"].as_u64().unwrap_or(u64::MAX) as usize;
    let texts = body["messages"].as_array().into_iter().flatten().map(|message| &message["content"]);
    let mut texts = texts.filter_map(|content| content.as_str().or(content[0]["text"].as_str()));
    let echoed_text = texts.rfind(|text| text.starts_with(ECHO_PREFIX)).map(|text| &text[ECHO_PREFIX.len()..]);
    let mut words: Vec<_> = echoed_text.unwrap_or(DEFAULT_OUTPUT).split_inclusive(' ').collect();
    let is_truncated = words.len() > max_output_tokens;
    words.truncate(max_output_tokens);
    let generation =
        Generation { model: body["model"].clone(), words, input_tokens: request.len().div_ceil(4), is_truncated };
    let choice_count = body["n"].as_u64().unwrap_or(1) as usize;
    let build_buffered = |response: Value| SimulatedResponse {
        content_type: "application/json",
        body: response.to_string().into_bytes(),
    };
    let build_streamed = |body| SimulatedResponse { content_type: "text/event-stream", body };
    match (path.rsplit('/').next(), body["stream"] == true) {
        (Some("count_tokens"), _) => build_buffered(json!({ "input_tokens": generation.input_tokens })),
        (Some("messages"), false) => build_buffered(generation.to_message()),
        (Some("messages"), true) => build_streamed(generation.to_message_events()),
        (_, false) => build_buffered(generation.to_completion(choice_count)),
        (_, true) => build_streamed(generation.to_completion_chunks(choice_count)),
    }
}

impl Generation<'_> {
    fn to_completion(&self, choice_count: usize) -> Value {
        let finish_reason = if self.is_truncated { "length" } else { "stop" };
        let message = json!({ "role": "assistant", "content": self.words.concat() });
        let build_choice = |index| json!({ "index": index, "message": message, "finish_reason": finish_reason });
        let output_tokens = self.words.len() * choice_count;
        json!({
            "id": "chatcmpl-simulated", "object": "chat.completion", "created": 0, "model": self.model,
            "choices": (0..choice_count).map(build_choice).collect::<Vec<_>>(),
            "usage": { "prompt_tokens": self.input_tokens, "completion_tokens": output_tokens, "total_tokens": self.input_tokens + output_tokens },
        })
    }

    fn to_completion_chunks(&self, choice_count: usize) -> Vec<u8> {
        let mut buffer = Vec::new();
        let mut chunk = self.to_completion(choice_count);
        chunk["object"] = "chat.completion.chunk".into();
        let usage = chunk["usage"].take();
        let finish_reason = chunk["choices"][0]["finish_reason"].take();
        let deltas = self.words.iter().map(|word| (json!({ "content": word }), Value::Null));
        let role_delta = (json!({ "role": "assistant" }), Value::Null);
        for (delta, finish_reason) in [role_delta].into_iter().chain(deltas).chain([(json!({}), finish_reason)]) {
            for index in 0..choice_count {
                chunk["choices"] = json!([{ "index": index, "delta": delta, "finish_reason": finish_reason }]);
                write_event(&mut buffer, None, &chunk);
            }
        }
        chunk["choices"] = json!([]);
        chunk["usage"] = usage;
        write_event(&mut buffer, None, &chunk);
        write_event(&mut buffer, None, "[DONE]");
        buffer
    }

    fn to_message(&self) -> Value {
        json!({
            "id": "msg_simulated", "type": "message", "role": "assistant", "model": self.model,
            "content": [{ "type": "text", "text": self.words.concat() }],
            "stop_reason": if self.is_truncated { "max_tokens" } else { "end_turn" }, "stop_sequence": null,
            "usage": { "input_tokens": self.input_tokens, "output_tokens": self.words.len() },
        })
    }

    fn to_message_events(&self) -> Vec<u8> {
        let mut message = self.to_message();
        let delta = json!({ "stop_reason": message["stop_reason"].take(), "stop_sequence": null });
        let usage = message["usage"].clone();
        message["content"] = json!([]);
        message["usage"]["output_tokens"] = 1.into();
        let mut events = vec![
            json!({ "type": "message_start", "message": message }),
            json!({ "type": "content_block_start", "index": 0, "content_block": { "type": "text", "text": "" } }),
        ];
        let build_delta = |word| json!({ "type": "content_block_delta", "index": 0, "delta": { "type": "text_delta", "text": word } });
        events.extend(self.words.iter().map(build_delta));
        events.push(json!({ "type": "content_block_stop", "index": 0 }));
        events.push(json!({ "type": "message_delta", "delta": delta, "usage": usage }));
        events.push(json!({ "type": "message_stop" }));
        let mut buffer = Vec::new();
        events.iter().for_each(|event| write_event(&mut buffer, event["type"].as_str(), event));
        buffer
    }
}
