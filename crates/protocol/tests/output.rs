//! Tests the collection of the model's output by the response parsers.

mod common;

use common::{parse_request, with_rewrite_options};
use serde_json::{Value, json};
use spendstop_protocol::{
    Api, CHAT, GEMINI, MESSAGES, ModelOutput, ProviderKind, RESPONSES, ResponseParser, RewriteOptions, StreamParser,
    StreamState, parse_buffered,
};

fn create_parser(api: &'static dyn Api, collect_output: bool) -> Box<dyn ResponseParser> {
    let request = parse_request(api, r#"{"model":"m","messages":[],"contents":[]}"#).unwrap();
    with_rewrite_options(ProviderKind::Compatible, 1000, |options| {
        api.create_response_parser(&request, &RewriteOptions { collect_output, ..*options })
    })
}

fn format_events(events: &[Value]) -> String {
    events.iter().map(|data| format!("data: {data}\n\n")).collect()
}

fn build_output(texts: &[(u64, &str)], tool_arguments: &[((u64, u64), &str)]) -> ModelOutput {
    ModelOutput {
        texts: texts.iter().map(|&(choice_index, text)| (choice_index, text.into())).collect(),
        tool_arguments: tool_arguments.iter().map(|&(call_key, arguments)| (call_key, arguments.into())).collect(),
    }
}

fn assert_buffered_output(api: &'static dyn Api, response: Value, expected: &ModelOutput) {
    let body = response.to_string().into();
    assert_eq!(parse_buffered(create_parser(api, true), &body).output.as_ref(), Some(expected));
    assert_eq!(parse_buffered(create_parser(api, false), &body).output, None);
    assert_eq!(ModelOutput::parse(api, &body), *expected);
}

/// Reads of one byte bypass the event template, and a single read uses it.
fn assert_stream_output(api: &'static dyn Api, events: &[Value], expected: &ModelOutput) {
    let body = format_events(events);
    for read_size in [1, body.len()] {
        for collect_output in [true, false] {
            let mut stream = StreamParser::new(create_parser(api, collect_output), 1000, 16);
            body.as_bytes().chunks(read_size).for_each(|bytes| _ = stream.feed(bytes, &mut Vec::new()));
            assert_eq!(stream.take_output().as_ref(), collect_output.then_some(expected));
        }
    }
    assert_eq!(ModelOutput::parse(api, body.as_bytes()), *expected);
    assert_eq!(ModelOutput::parse(api, &serde_json::to_vec_pretty(events).unwrap()), *expected);
}

fn build_chat_chunk(choice_index: u64, delta: Value) -> Value {
    json!({ "choices": [{ "delta": delta, "index": choice_index }] })
}

#[test]
fn collects_chat_output_by_choice_and_call_without_reasoning() {
    let expected = build_output(&[(0, "Hi \"é\"\n"), (1, "Bye")], &[((1, 0), r#"{"a":1}"#), ((1, 1), "")]);
    let tool_calls =
        json!([{ "function": { "name": "f", "arguments": "{\"a\":1}" } }, { "function": { "name": "g" } }]);
    let response = json!({ "choices": [
        { "message": { "reasoning": "Hmm", "content": "Hi \"é\"\n" } },
        { "message": { "content": "Bye", "tool_calls": tool_calls } },
    ] });
    assert_buffered_output(CHAT, response, &expected);

    let build_call_chunk = |call_index, function| {
        build_chat_chunk(1, json!({ "tool_calls": [{ "function": function, "index": call_index }] }))
    };
    let mut events = Vec::new();
    events.extend(["Hm", "m"].map(|text| build_chat_chunk(0, json!({ "reasoning": text }))));
    events.extend(["Hi", " \"é\"", "\n"].map(|text| build_chat_chunk(0, json!({ "content": text }))));
    events.extend(["B", "ye"].map(|text| build_chat_chunk(1, json!({ "content": text }))));
    events.push(build_call_chunk(0, json!({ "name": "f" })));
    events.extend(["{\"a\"", ":1", "}"].map(|text| build_call_chunk(0, json!({ "arguments": text }))));
    events.push(build_call_chunk(1, json!({ "name": "g" })));
    assert_stream_output(CHAT, &events, &expected);
}

#[test]
fn collects_messages_output_without_thinking_or_hosted_tool_input() {
    let expected = build_output(&[(0, "Hi there")], &[((0, 3), r#"{"a":"é"}"#)]);
    let response = json!({ "type": "message", "content": [
        { "type": "thinking", "thinking": "Hmm" },
        { "type": "text", "text": "Hi there" },
        { "type": "server_tool_use", "input": { "query": "q" } },
        { "input": { "a": "é" }, "type": "tool_use" },
    ] });
    assert_buffered_output(MESSAGES, response, &expected);

    let mut events = Vec::new();
    for (block_index, block, delta_key, texts) in [
        (0, json!({ "type": "thinking" }), "thinking", ["Hm", "m"]),
        (1, json!({ "type": "text", "text": "" }), "text", ["Hi", " there"]),
        (2, json!({ "type": "server_tool_use", "input": {} }), "partial_json", ["{", "}"]),
        (3, json!({ "type": "tool_use", "input": {} }), "partial_json", ["{\"a\":", "\"é\"}"]),
    ] {
        events.push(json!({ "type": "content_block_start", "content_block": block, "index": block_index }));
        let build_delta =
            |text| json!({ "type": "content_block_delta", "delta": { delta_key: text }, "index": block_index });
        events.extend(texts.map(build_delta));
    }
    assert_stream_output(MESSAGES, &events, &expected);
}

#[test]
fn collects_responses_output_once_although_events_repeat_it() {
    let expected = build_output(&[(0, "Hi there")], &[((0, 2), r#"{"a":1}"#)]);
    let reasoning = json!({ "type": "reasoning", "content": [{ "text": "Hmm" }] });
    let message = json!({ "content": [{ "text": "Hi there" }], "type": "message" });
    let build_call = |arguments| json!({ "type": "function_call", "call_id": "c", "arguments": arguments });
    let response = json!({ "output": [reasoning, message, build_call("{\"a\":1}")] });
    assert_buffered_output(RESPONSES, response.clone(), &expected);

    let build_delta = |event_type, index, text| json!({ "type": event_type, "output_index": index, "delta": text });
    let mut events = vec![build_delta("response.reasoning_text.delta", 0, "Hmm")];
    events.extend(["Hi", " there"].map(|text| build_delta("response.output_text.delta", 1, text)));
    events.push(json!({ "type": "response.content_part.done", "part": { "text": "Hi there" } }));
    events.push(json!({ "type": "response.output_item.done", "output_index": 1, "item": message }));
    events.push(json!({ "type": "response.output_item.added", "output_index": 2, "item": build_call("") }));
    events.extend(["{\"a\"", ":1}"].map(|text| build_delta("response.function_call_arguments.delta", 2, text)));
    for next_event in [
        json!({ "type": "response.output_item.done", "output_index": 2, "item": build_call("{\"a\":1}") }),
        json!({ "type": "response.in_progress", "response": { "output": [] } }),
        json!({ "type": "response.completed", "response": response }),
    ] {
        assert_stream_output(RESPONSES, &events, &expected);
        events.push(next_event);
    }
    assert_stream_output(RESPONSES, &events, &expected);
}

#[test]
fn collects_gemini_output_without_thoughts() {
    let expected = build_output(&[(0, "Hi there")], &[((0, 0), r#"{"a":1}"#), ((0, 1), "")]);
    let build_response = |parts: &[Value]| json!({ "candidates": [{ "content": { "parts": parts } }] });
    let parts = [
        json!({ "text": "Hm", "thought": true }),
        json!({ "text": "m", "thought": true }),
        json!({ "text": "Hi" }),
        json!({ "text": " there" }),
        json!({ "functionCall": { "name": "f", "args": { "a": 1 } } }),
        json!({ "functionCall": { "name": "g" } }),
    ];
    assert_buffered_output(GEMINI, build_response(&parts), &expected);
    assert_stream_output(GEMINI, &parts.map(|part| build_response(&[part])), &expected);
}

#[test]
fn excludes_text_after_the_output_limit() {
    let body = format_events(&[build_chat_chunk(0, json!({ "content": " word" }))]).repeat(100);
    let mut stream = StreamParser::new(create_parser(CHAT, true), 20, 16);
    let mut relayed_events = Vec::new();
    assert_eq!(stream.feed(body.as_bytes(), &mut relayed_events), StreamState::OutputLimitExceeded);
    assert_eq!(stream.take_output().unwrap(), ModelOutput::parse(CHAT, &relayed_events));
}

#[test]
fn excludes_events_after_the_tool_call_limit() {
    let text_chunk = build_chat_chunk(0, json!({ "content": "a" }));
    let call_chunk = build_chat_chunk(0, json!({ "tool_calls": [{ "function": { "name": "f", "arguments": "{}" } }] }));
    let mut stream = StreamParser::new(create_parser(CHAT, true), 20, 0);
    stream.feed(format_events(&[text_chunk.clone(), call_chunk, text_chunk]).as_bytes(), &mut Vec::new());
    assert_eq!(stream.take_output().unwrap(), build_output(&[(0, "a")], &[]));
}
