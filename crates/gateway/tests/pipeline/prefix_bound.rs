//! The reported token count of a conversation's prefix lowers the holds of the requests that extend it.

use std::time::Duration;

use serde_json::{Value, json};

use crate::fixture::{CHAT_PATH, Fixture, PRIMARY};

const ANTHROPIC: &str = "[upstreams.primary]\nkind = 'anthropic'\nurl = 'http://primary'\nmodels = ['*']\n";
const MESSAGES_PATH: &str = "/v1/messages";
const RESPONSES_PATH: &str = "/v1/responses";
const TEXT_BYTES: u64 = 60_000;
const REPORTED_TOKENS: u64 = 12_000;
/// [`REPORTED_TOKENS`] with its margin.
const PREFIX_BOUND: u64 = 12_632;
/// Covers the instructions that the provider adds, and the JSON around the new messages.
const MAX_OVERHEAD_TOKENS: u64 = 2_000;

fn build_message(role: &str, content: impl Into<Value>) -> Value {
    json!({ "role": role, "content": content.into() })
}

fn build_request(fields: Value) -> Value {
    let text = "word ".repeat(TEXT_BYTES as usize / 5);
    with_fields(json!({ "model": "model", "max_tokens": 100, "messages": [build_message("user", text)] }), fields)
}

fn with_fields(mut body: Value, fields: Value) -> Value {
    body.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    body
}

fn with_messages(mut body: Value, messages: impl IntoIterator<Item = Value>) -> Value {
    body["messages"].as_array_mut().unwrap().extend(messages);
    body
}

fn with_next_turn(body: Value) -> Value {
    with_messages(body, [build_message("assistant", "Done."), build_message("user", "Continue.")])
}

/// Completes a call whose usage has `token_count` input tokens, all but 10 of them cached.
async fn report_count(fixture: &Fixture, path: &str, body: &Value, token_count: u64) {
    let call = fixture.start_request("app", path, &[], body.clone());
    let cached_count = token_count - 10;
    let response = match path {
        CHAT_PATH => json!({ "choices": [], "usage": {
            "prompt_tokens": token_count, "completion_tokens": 5, "prompt_tokens_details": { "cached_tokens": cached_count },
        } }),
        MESSAGES_PATH => json!({ "type": "message", "content": [], "stop_reason": "end_turn", "usage": {
            "input_tokens": 10, "cache_read_input_tokens": cached_count, "output_tokens": 5,
        } }),
        _ => json!({ "object": "response", "status": "completed", "output": [], "usage": {
            "input_tokens": token_count, "output_tokens": 5,
        } }),
    };
    fixture.upstream("primary").receive_call().await.respond(200, &[], response);
    assert_eq!(call.read_response().await.status, 200);
}

/// Returns the input tokens of the stored hold, which a crash would charge.
async fn get_held_tokens(fixture: &Fixture, key: &str, path: &str, headers: &[(&str, &str)], body: &Value) -> u64 {
    let call = fixture.start_request(key, path, headers, body.clone());
    let upstream_call = fixture.upstream("primary").receive_call().await;
    let held_tokens = fixture.list_calls().await.last().unwrap().result.charge.input_tokens;
    upstream_call.respond_error(400);
    call.read_response().await;
    held_tokens
}

async fn assert_new_tokens(fixture: &Fixture, path: &str, body: &Value, new_tokens: u64) {
    let held_tokens = get_held_tokens(fixture, "app", path, &[], body).await;
    let expected = PREFIX_BOUND + new_tokens..PREFIX_BOUND + new_tokens + MAX_OVERHEAD_TOKENS;
    assert!(expected.contains(&held_tokens), "{held_tokens} is not in {expected:?}");
}

async fn assert_byte_bound(fixture: &Fixture, path: &str, body: &Value) {
    let held_tokens = get_held_tokens(fixture, "app", path, &[], body).await;
    assert!(held_tokens >= TEXT_BYTES, "{held_tokens} is below the byte bound");
}

#[tokio::test(start_paused = true)]
async fn only_suffix_is_bounded_by_bytes_until_count_expires() {
    let fixture = Fixture::start("", PRIMARY).await;
    let first_body = build_request(json!({}));
    let next_body = with_messages(first_body.clone(), [build_message("assistant", "x".repeat(5_000))]);
    assert_byte_bound(&fixture, CHAT_PATH, &next_body).await;
    report_count(&fixture, CHAT_PATH, &first_body, REPORTED_TOKENS).await;
    assert_new_tokens(&fixture, CHAT_PATH, &with_fields(next_body.clone(), json!({ "max_tokens": 200 })), 5_000).await;
    fixture.advance_time(Duration::from_hours(1)).await;
    assert_byte_bound(&fixture, CHAT_PATH, &next_body).await;
}

#[tokio::test(start_paused = true)]
async fn count_is_not_reused_if_caller_or_prompt_differs() {
    let fixture = Fixture::start("", ANTHROPIC).await;
    fixture.create_key("other", "test", None).await;
    let first_body = build_request(json!({ "system": "Be brief." }));
    report_count(&fixture, MESSAGES_PATH, &first_body, REPORTED_TOKENS).await;
    let next_body = with_next_turn(first_body);
    assert_new_tokens(&fixture, MESSAGES_PATH, &next_body, 0).await;
    for fields in [
        json!({ "system": "Be exact." }),
        json!({ "tools": [{ "name": "read", "input_schema": {} }] }),
        json!({ "thinking": { "type": "adaptive" } }),
        json!({ "messages": [build_message("user", "wore ".repeat(TEXT_BYTES as usize / 5))] }),
    ] {
        assert_byte_bound(&fixture, MESSAGES_PATH, &with_fields(next_body.clone(), fields)).await;
    }
    for (key, headers) in
        [("other", vec![]), ("app", vec![("anthropic-beta", "feature")]), ("app", vec![("x-spendstop-user", "ann")])]
    {
        assert!(get_held_tokens(&fixture, key, MESSAGES_PATH, &headers, &next_body).await >= TEXT_BYTES);
    }
    fixture.reload("", &ANTHROPIC.replace("http://primary", "http://primary:8080"));
    assert_byte_bound(&fixture, MESSAGES_PATH, &next_body).await;
}

#[tokio::test(start_paused = true)]
async fn count_that_may_omit_input_is_not_reused() {
    let clear_tool_uses = json!({ "context_management": { "edits": [{ "type": "clear_tool_uses_20250919" }] } });
    let vllm = PRIMARY.replace("'openai'", "'vllm'");
    for (tables, path, fields, token_count) in [
        (PRIMARY, CHAT_PATH, json!({}), 100),
        (PRIMARY, CHAT_PATH, json!({ "truncate_prompt": true }), REPORTED_TOKENS),
        (vllm.as_str(), CHAT_PATH, json!({}), REPORTED_TOKENS),
        (ANTHROPIC, MESSAGES_PATH, clear_tool_uses, REPORTED_TOKENS),
    ] {
        let fixture = Fixture::start("", tables).await;
        let first_body = build_request(fields);
        report_count(&fixture, path, &first_body, token_count).await;
        assert_byte_bound(&fixture, path, &with_next_turn(first_body)).await;
    }
}

#[tokio::test(start_paused = true)]
async fn responses_count_is_reused_unless_truncation_is_enabled() {
    let fixture = Fixture::start("", PRIMARY).await;
    let first_body = build_request(json!({}));
    let next_body = with_next_turn(first_body.clone());
    let to_responses =
        |body: &Value, truncation| json!({ "model": "model", "input": body["messages"], "truncation": truncation });
    for truncation in ["disabled", "auto"] {
        report_count(&fixture, RESPONSES_PATH, &to_responses(&first_body, truncation), REPORTED_TOKENS).await;
    }
    assert_new_tokens(&fixture, RESPONSES_PATH, &to_responses(&next_body, "disabled"), 0).await;
    assert_byte_bound(&fixture, RESPONSES_PATH, &to_responses(&next_body, "auto")).await;
}

#[tokio::test(start_paused = true)]
async fn moved_cache_marker_and_changed_billing_header_still_match() {
    let fixture = Fixture::start("", ANTHROPIC).await;
    let build_body = |checksum: &str, block: Value| {
        let system = json!([{ "type": "text", "text": format!("x-anthropic-billing-header: cch={checksum};") }]);
        let edits = json!({ "edits": [{ "type": "clear_thinking_20251015", "keep": "all" }] });
        let body = build_request(json!({ "system": system, "context_management": edits }));
        with_messages(body, [build_message("assistant", "Yes?"), build_message("user", json!([block]))])
    };
    let marker = json!({ "type": "ephemeral" });
    for (text, marked_block) in [
        ("a", json!({ "type": "text", "text": "a", "cache_control": marker })),
        ("b", json!({ "cache_control": marker, "type": "text", "text": "b" })),
    ] {
        report_count(&fixture, MESSAGES_PATH, &build_body("11111", marked_block), REPORTED_TOKENS).await;
        let next_body = with_next_turn(build_body("22222", json!({ "type": "text", "text": text })));
        assert_new_tokens(&fixture, MESSAGES_PATH, &next_body, 0).await;
    }
}

#[tokio::test(start_paused = true)]
async fn earlier_reasoning_is_bounded_again_in_new_turn() {
    let fixture = Fixture::start("", ANTHROPIC).await;
    let build_tool_step = |id: &str, signature_bytes: usize| {
        let thinking = json!({ "type": "thinking", "thinking": "", "signature": "s".repeat(signature_bytes) });
        let tool_use = json!({ "type": "tool_use", "id": id, "name": id, "input": {} });
        let tool_result = json!({ "type": "tool_result", "tool_use_id": id, "content": id });
        [build_message("assistant", json!([thinking, tool_use])), build_message("user", json!([tool_result]))]
    };
    let first_body = with_messages(build_request(json!({})), build_tool_step("first", 10_000));
    report_count(&fixture, MESSAGES_PATH, &first_body, REPORTED_TOKENS).await;
    let same_turn_body = with_messages(first_body.clone(), build_tool_step("second", 2_000));
    assert_new_tokens(&fixture, MESSAGES_PATH, &same_turn_body, 4_000).await;
    assert_new_tokens(&fixture, MESSAGES_PATH, &with_next_turn(first_body), 20_000).await;
}

#[tokio::test(start_paused = true)]
async fn deferred_tools_are_bounded_in_every_request() {
    let fixture = Fixture::start("", ANTHROPIC).await;
    let tool = json!({ "name": "read", "description": "d".repeat(10_000), "input_schema": {}, "defer_loading": true });
    let first_body = build_request(json!({ "tools": [tool] }));
    report_count(&fixture, MESSAGES_PATH, &first_body, REPORTED_TOKENS).await;
    assert_new_tokens(&fixture, MESSAGES_PATH, &with_next_turn(first_body), 20_000).await;
}

#[tokio::test(start_paused = true)]
async fn new_and_remote_images_are_bounded_but_earlier_inline_image_is_not() {
    const INLINE_URL: &str = "data:image/png;base64,iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg==";
    const IMAGE_TOKENS: u64 = 36_000;
    let fixture = Fixture::start("", PRIMARY).await;
    let build_image = |url| build_message("user", json!([{ "type": "image_url", "image_url": { "url": url } }]));
    for (url, repeated_tokens) in [(INLINE_URL, 0), ("http://images.invalid/a.png", IMAGE_TOKENS)] {
        let first_body = with_messages(build_request(json!({})), [build_image(url)]);
        report_count(&fixture, CHAT_PATH, &first_body, REPORTED_TOKENS).await;
        let next_body = with_messages(first_body, [build_image(INLINE_URL)]);
        assert_new_tokens(&fixture, CHAT_PATH, &next_body, repeated_tokens + IMAGE_TOKENS).await;
    }
}
