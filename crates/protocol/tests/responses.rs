//! Tests for parsing buffered and streamed responses.

mod common;

use common::{parse_request, with_rewrite_options};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};
use spendstop_core::usage::{InputTokens, Usage};
use spendstop_protocol::{
    Api, CHAT, GEMINI, MESSAGES, ProviderKind, RESPONSES, ResponseParser, StreamParser, StreamState, parse_buffered,
};

const MAX_OUTPUT_TOKENS: u64 = 20;

fn create_parser(api: &'static dyn Api, kind: ProviderKind, extra_members: &str) -> Box<dyn ResponseParser> {
    let request = parse_request(api, format!(r#"{{"model":"m","messages":[],"contents":[]{extra_members}}}"#)).unwrap();
    with_rewrite_options(kind, MAX_OUTPUT_TOKENS, |options| api.create_response_parser(&request, options))
}

fn parse_chat_usage(kind: ProviderKind, extra_members: &str, usage: Value) -> Usage {
    let response = json!({ "choices": [{ "message": { "content": "Hi" }, "finish_reason": "stop" }], "usage": usage });
    parse_buffered(create_parser(CHAT, kind, extra_members), &response.to_string().into()).usage
}

/// Returns the events that the client receives, the final state and the usage.
fn relay_stream<'a>(
    parser: Box<dyn ResponseParser>,
    reads: impl IntoIterator<Item = &'a [u8]>,
) -> (String, StreamState, Usage) {
    let mut stream = StreamParser::new(parser, MAX_OUTPUT_TOKENS, 16);
    let mut relayed_events = Vec::new();
    let state = reads.into_iter().fold(StreamState::Open, |_, bytes| stream.feed(bytes, &mut relayed_events));
    if state == StreamState::OutputLimitExceeded {
        stream.write_truncation_events(5, &mut relayed_events);
    }
    (String::from_utf8(relayed_events).unwrap(), state, stream.usage())
}

fn format_event(event: Value) -> String {
    format!("data: {event}\n\n")
}

fn format_text_chunk(text: &str) -> String {
    format_event(
        json!({ "id": "c1", "choices": [{ "index": 0, "delta": { "content": text }, "finish_reason": null }] }),
    )
}

fn format_usage_chunk(output_tokens: u64) -> String {
    format_event(json!({ "choices": [], "usage": { "prompt_tokens": 5, "completion_tokens": output_tokens } }))
}

const DONE_EVENT: &str = "data: [DONE]\n\n";

#[test]
fn inconsistent_usage_takes_the_higher_count() {
    let parse_output_tokens = |usage| {
        let usage = parse_chat_usage(ProviderKind::OpenAi, "", usage);
        (usage.output, usage.is_ambiguous)
    };
    assert_eq!(
        parse_output_tokens(json!({ "prompt_tokens": 5, "completion_tokens": 7, "total_tokens": 12 })),
        (Some(7), false)
    );
    assert_eq!(
        parse_output_tokens(json!({ "prompt_tokens": 5, "completion_tokens": 7, "total_tokens": 20 })),
        (Some(15), true)
    );
    let usage_with_reasoning =
        json!({ "prompt_tokens": 5, "completion_tokens": 7, "completion_tokens_details": { "reasoning_tokens": 9 } });
    assert_eq!(parse_output_tokens(usage_with_reasoning), (Some(16), true));
    let usage_with_cache =
        json!({ "prompt_tokens": 5, "completion_tokens": 7, "prompt_tokens_details": { "cached_tokens": 8 } });
    assert_eq!(
        parse_chat_usage(ProviderKind::OpenAi, "", usage_with_cache).input,
        Some(InputTokens { uncached: 5, cache_read: 8, ..Default::default() })
    );
}

#[test]
fn ignores_zero_and_invalid_usage() {
    for usage in [
        json!({ "prompt_tokens": 0, "completion_tokens": 0 }),
        json!({ "prompt_tokens": -5, "completion_tokens": 1 }),
        json!(null),
    ] {
        let usage = parse_chat_usage(ProviderKind::OpenAi, "", usage);
        assert_eq!((usage.input, usage.output), (None, None));
    }
}

#[test]
fn sums_llama_cpp_usage_across_choices() {
    let usage =
        parse_chat_usage(ProviderKind::LlamaCpp, r#","n":2"#, json!({ "prompt_tokens": 5, "completion_tokens": 4 }));
    assert_eq!((usage.output, usage.is_ambiguous), (Some(4 + MAX_OUTPUT_TOKENS), true));
    let stream = [
        format_text_chunk("a b"),
        format_usage_chunk(4),
        format_text_chunk("c d"),
        format_usage_chunk(3),
        DONE_EVENT.into(),
    ]
    .concat();
    let (.., usage) = relay_stream(create_parser(CHAT, ProviderKind::LlamaCpp, r#","n":2"#), [stream.as_bytes()]);
    assert_eq!((usage.output, usage.is_ambiguous), (Some(7), false));
}

#[test]
fn usage_before_last_text_is_not_final() {
    let stream =
        [format_text_chunk("one"), format_usage_chunk(1), format_text_chunk(" two"), DONE_EVENT.into()].concat();
    let (.., usage) = relay_stream(create_parser(CHAT, ProviderKind::Vllm, ""), [stream.as_bytes()]);
    assert_eq!((usage.input.map(|input| input.total()), usage.output), (Some(5), None));
}

#[test]
fn removes_unrequested_logprobs_from_every_event() {
    let format_logprobs_event =
        |logprobs| format_event(json!({ "choices": [{ "delta": { "content": "Hi" }, "logprobs": logprobs }] }));
    let stream = [
        format_logprobs_event(json!(null)),
        format_logprobs_event(json!({ "content": [{ "logprob": -0.5 }] })).repeat(2),
    ]
    .concat();
    assert_eq!(
        relay_stream(create_parser(CHAT, ProviderKind::Vllm, ""), [stream.as_bytes()]).0,
        format_logprobs_event(json!(null)).repeat(3)
    );
}

#[test]
fn removes_non_finite_logprobs() {
    let format_logprobs_event = |logprobs| format!("data: {{\"choices\":[{{\"logprobs\":{logprobs}}}]}}\n\n");
    assert_eq!(
        relay_stream(
            create_parser(CHAT, ProviderKind::Vllm, ""),
            [format_logprobs_event("[-0.5,-Infinity,NaN]").as_bytes()]
        )
        .0,
        format_logprobs_event("null")
    );
}

#[test]
fn truncates_stream_between_output_limit_and_twice_the_limit() {
    for (words_per_event, event_count) in [(1, 100), (7, 20)] {
        let stream = format_text_chunk(&" word".repeat(words_per_event)).repeat(event_count);
        let (relayed_events, state, usage) =
            relay_stream(create_parser(CHAT, ProviderKind::Vllm, ""), [stream.as_bytes()]);
        assert!(
            state == StreamState::OutputLimitExceeded
                && (MAX_OUTPUT_TOKENS..=2 * MAX_OUTPUT_TOKENS)
                    .contains(&(relayed_events.matches(" word").count() as u64)),
            "{relayed_events}"
        );
        let truncation_event =
            format_event(json!({ "id": "c1", "choices": [{ "index": 0, "finish_reason": "length", "delta": {} }] }));
        assert!(relayed_events.ends_with(&(truncation_event + DONE_EVENT)), "{relayed_events}");
        assert_eq!(usage.observed_output_tokens, (words_per_event * event_count) as u64);
    }
}

#[test]
fn later_messages_usage_replaces_earlier_counts() {
    let cache_creation = json!({ "ephemeral_5m_input_tokens": 2, "ephemeral_1h_input_tokens": 6 });
    let initial_usage = json!({ "input_tokens": 5, "output_tokens": 1, "cache_creation_input_tokens": 8, "cache_creation": cache_creation });
    let start_event = format_event(json!({ "type": "message_start", "message": { "usage": initial_usage } }));
    let final_usage = json!({ "input_tokens": 9, "output_tokens": 4, "cache_creation_input_tokens": null });
    let delta_event =
        format_event(json!({ "type": "message_delta", "delta": { "stop_reason": "end_turn" }, "usage": final_usage }));
    let parse_usage =
        |stream: &str| relay_stream(create_parser(MESSAGES, ProviderKind::Anthropic, ""), [stream.as_bytes()]).2;
    let build_input = |uncached| Some(InputTokens { uncached, cache_read: 0, cache_write: 2, cache_write_long: 6 });
    assert_eq!((parse_usage(&start_event).input, parse_usage(&start_event).output), (build_input(5), None));
    let usage = parse_usage(&(start_event + &delta_event));
    assert_eq!((usage.input, usage.output), (build_input(9), Some(4)));
}

#[test]
fn parses_multiline_event_data() {
    let stream =
        "data: {\"choices\":[],\ndata: \"usage\":{\"prompt_tokens\":5,\"completion_tokens\":3}}\n\ndata: [DONE]\n\n";
    assert_eq!(relay_stream(create_parser(CHAT, ProviderKind::Vllm, ""), [stream.as_bytes()]).2.output, Some(3));
}

#[test]
fn responses_truncation_closes_open_item() {
    let created_event =
        format_event(json!({ "type": "response.created", "response": { "id": "r1", "status": "in_progress" } }));
    let item_added_event =
        format_event(json!({ "type": "response.output_item.added", "item": { "type": "message", "id": "m1" } }));
    let format_delta = |sequence_number: u64| {
        format_event(
            json!({ "type": "response.output_text.delta", "sequence_number": sequence_number, "delta": " word" }),
        )
    };
    let stream = [created_event, item_added_event].into_iter().chain((2..100).map(format_delta)).collect::<String>();
    let (relayed_events, ..) = relay_stream(create_parser(RESPONSES, ProviderKind::OpenAi, ""), [stream.as_bytes()]);
    let events: Vec<Value> =
        relayed_events.lines().filter_map(|line| serde_json::from_str(line.strip_prefix("data: ")?).ok()).collect();
    let [.., item_done_event, last_event] = &events[..] else { panic!("{relayed_events}") };
    assert_eq!(item_done_event["item"]["content"][0]["text"], " word".repeat(events.len() - 4));
    assert_eq!(
        (&last_event["sequence_number"], &last_event["response"]["output"][0]),
        (&json!(events.len() - 1), &item_done_event["item"])
    );
    assert_eq!(last_event["response"]["incomplete_details"]["reason"], "max_output_tokens");
}

#[test]
fn gemini_counts_thoughts_once_and_only_last_usage_is_final() {
    let format_chunk = |candidate_tokens: u64, total_tokens: u64, finish_reason: Option<&str>| {
        let candidate =
            json!({ "content": { "parts": [{ "text": "Hi" }] }, "finishReason": finish_reason, "avgLogprobs": -0.5 });
        let usage = json!({ "promptTokenCount": 5, "candidatesTokenCount": candidate_tokens, "thoughtsTokenCount": 7, "totalTokenCount": total_tokens });
        format_event(json!({ "candidates": [candidate], "usageMetadata": usage }))
    };
    let relay_gemini =
        |stream: String| relay_stream(create_parser(GEMINI, ProviderKind::Gemini, ""), [stream.as_bytes()]);
    assert_eq!(relay_gemini(format_chunk(1, 13, None)).2.output, None);
    assert_eq!(relay_gemini(format_chunk(1, 13, None) + &format_chunk(10, 22, Some("STOP"))).2.output, Some(17));
    let (relayed_events, _, usage) = relay_gemini(format_chunk(10, 15, Some("STOP")));
    assert!(usage.output == Some(10) && !relayed_events.contains("Logprobs"), "{relayed_events}");
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(5), ..ProptestConfig::default() })]

    #[test]
    fn relay_is_independent_of_read_size_and_text_content(
        texts in prop::collection::vec(prop::sample::select(vec!["Hi", "\"", "\\", "\n\n", "漢", r#""usage":{}"#, "[DONE]", ""]), 0..8),
        line_end in prop::sample::select(vec!["\n", "\r\n"]),
        read_size in 1..300_usize,
    ) {
        let text_events = texts.iter().map(|text| format_text_chunk(text) + ": ping\n").collect::<String>();
        let stream = [&text_events, &format_usage_chunk(9), DONE_EVENT].concat().replace('\n', line_end);
        let (relayed_events, state, usage) = relay_stream(create_parser(CHAT, ProviderKind::OpenAi, ""), stream.as_bytes().chunks(read_size));
        prop_assert_eq!(relayed_events, (text_events + DONE_EVENT).replace('\n', line_end));
        prop_assert_eq!((state, usage.output), (StreamState::Ended, Some(9)));
    }
}

#[test]
fn relays_gemini_error_sent_outside_an_event() {
    let mut stream = StreamParser::new(create_parser(GEMINI, ProviderKind::Gemini, ""), MAX_OUTPUT_TOKENS, 16);
    let mut relayed_events = Vec::new();
    let error = json!({ "error": { "code": 503, "message": "Overloaded.", "status": "UNAVAILABLE" } });
    stream.feed(format!("{error:#}\n").as_bytes(), &mut relayed_events);
    stream.finish(&mut relayed_events);
    assert!(stream.has_upstream_error());
    assert_eq!(String::from_utf8(relayed_events).unwrap(), format_event(error));
}
