//! Providers that reject a field that the gateway adds, report usage elsewhere, or return no usable answer.

use serde_json::{Value, json};
use spendstop_core::money::Usd;

use crate::fixture::{CALL_COST, Fixture, PRIMARY};

/// Starts a `compatible` upstream that rejects requests with `field`, and returns the body that it accepts.
async fn send_to_strict_upstream(policy: &str, field: &str, overrides: Value) -> Value {
    let fixture = Fixture::start(policy, &PRIMARY.replace("openai", "compatible")).await;
    let upstream = fixture.upstream("primary");
    let call = fixture.start_chat("app", overrides);
    let first_call = upstream.receive_call().await;
    assert!(first_call.body.get(field).is_some());
    first_call.respond(
        422,
        &[],
        json!({ "error": { "message": format!("{field} is not permitted; the limit is max_completion_tokens") } }),
    );
    let second_call = upstream.receive_call().await;
    let accepted_body = second_call.body.clone();
    second_call.respond_ok();
    assert_eq!(call.read_response().await.status, 200);
    assert_eq!((fixture.list_calls().await.len(), fixture.get_total_cost().await), (1, CALL_COST));
    assert!(accepted_body.get(field).is_none());
    accepted_body
}

#[tokio::test(start_paused = true)]
async fn request_is_resent_without_rejected_added_field_and_keeps_its_limit() {
    assert_eq!(send_to_strict_upstream("", "stream_options", json!({ "stream": true })).await["max_tokens"], 1000);
    assert_eq!(send_to_strict_upstream("stop = ['END']", "stop", json!({})).await["max_tokens"], 1000);
    assert_eq!(send_to_strict_upstream("", "max_tokens", json!({})).await["max_completion_tokens"], 1000);
}

#[tokio::test(start_paused = true)]
async fn request_is_resent_at_most_once_and_only_for_added_fields() {
    for (message, expected_request_count) in [("stream_options is not permitted", 2), ("temperature is too high", 1)] {
        let fixture = Fixture::start("", &PRIMARY.replace("openai", "compatible")).await;
        fixture.upstream("primary").set_handler(move |call| call.respond(400, &[], json!({ "error": message })));
        let response = fixture.start_chat("app", json!({ "stream": true })).read_response().await;
        assert!(response.status == 400 && response.body.contains(message));
        assert_eq!(fixture.upstream("primary").request_count(), expected_request_count);
        assert_eq!(fixture.get_total_cost().await, Usd::ZERO);
    }
}

#[tokio::test(start_paused = true)]
async fn usage_inside_last_choice_or_vendor_object_is_charged_exactly() {
    let usage = json!({ "prompt_tokens": 10, "completion_tokens": 5 });
    for last_chunk in [
        json!({ "choices": [{ "index": 0, "delta": {}, "finish_reason": "stop", "usage": usage }] }),
        json!({ "choices": [{ "index": 0, "delta": {}, "finish_reason": "stop" }], "x_groq": { "usage": usage } }),
    ] {
        let fixture = Fixture::start("", PRIMARY).await;
        fixture.upstream("primary").set_handler(move |call| {
            let stream = call.start_stream();
            stream.send_text("Hello");
            stream.send_event(last_chunk.clone());
        });
        fixture.start_chat("app", json!({ "stream": true })).read_response().await;
        assert_eq!(fixture.get_total_cost().await, CALL_COST);
    }
}

#[tokio::test(start_paused = true)]
async fn response_truncated_before_answer_is_an_error_only_under_policy_limit() {
    let usage = json!({ "prompt_tokens": 10, "completion_tokens": 5 });
    for (content, max_tokens, expected) in
        [("", 5000, (422, Some("output_tokens"))), ("", 500, (200, None)), ("A", 5000, (200, None))]
    {
        let fixture = Fixture::start("", PRIMARY).await;
        let choice = json!({ "message": { "content": content, "reasoning": "Hmm" }, "finish_reason": "length" });
        let body = json!({ "choices": [choice], "usage": usage });
        fixture.upstream("primary").set_handler(move |call| call.respond(200, &[], &body));
        let response = fixture.start_chat("app", json!({ "max_tokens": max_tokens })).read_response().await;
        assert_eq!(response.get_status_and_guard(), expected);
        assert_eq!(fixture.get_total_cost().await, CALL_COST);
    }
}

#[tokio::test(start_paused = true)]
async fn stream_truncated_before_answer_ends_with_error_event_in_place_of_done() {
    for (texts, has_error) in [(["", ""], true), (["", "Answer"], false)] {
        let fixture = Fixture::start("", PRIMARY).await;
        fixture.upstream("primary").set_handler(move |call| {
            let stream = call.start_stream();
            texts.into_iter().for_each(|text| stream.send_text(text));
            stream.send_event(json!({ "choices": [{ "index": 0, "delta": {}, "finish_reason": "length" }] }));
            stream.send_raw("data: [DONE]\n\n");
        });
        let body = fixture.start_chat("app", json!({ "stream": true })).read_response().await.body;
        assert_eq!((body.contains(r#""guard":"output_tokens""#), body.contains("[DONE]")), (has_error, !has_error));
    }
}

#[tokio::test(start_paused = true)]
async fn repeating_stream_is_ended_only_if_policy_says_so() {
    for (policy, expected_outcome) in [("repeated_output = '1KiB'", "repetition"), ("", "ok")] {
        let fixture = Fixture::start(policy, PRIMARY).await;
        fixture.upstream("primary").set_handler(|call| {
            let stream = call.start_stream();
            (0..150).for_each(|_| stream.send_text("I must try again. "));
            stream.finish();
        });
        let body = fixture.start_chat("app", json!({ "stream": true })).read_response().await.body;
        assert_eq!(body.contains(r#""guard":"loop""#), !policy.is_empty());
        assert_eq!(fixture.list_outcomes().await, [expected_outcome]);
    }
}
