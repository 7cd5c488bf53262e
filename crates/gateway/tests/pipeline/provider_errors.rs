//! Errors inside a response with a success status, and errors that a provider bills.

use serde_json::{Value, json};
use spendstop_core::money::Usd;

use crate::fake_upstream::UpstreamCall;
use crate::fixture::{BACKUP, CALL_COST, CHAT_PATH, Fixture, PRIMARY};

const OUTPUT_HOLD: Usd = Usd(10_000_000);

fn build_overload_error() -> Value {
    json!({ "error": { "type": "overloaded_error", "message": "Too busy" } })
}

fn respond_with_overload_event(call: UpstreamCall) {
    call.start_stream().send_event(build_overload_error());
}

#[tokio::test(start_paused = true)]
async fn error_before_any_output_is_relayed_and_free() {
    let failures: [fn(UpstreamCall); 2] =
        [respond_with_overload_event, |call| call.respond(200, &[], build_overload_error())];
    for fail_call in failures {
        let fixture = Fixture::start("", PRIMARY).await;
        fixture.upstream("primary").set_handler(fail_call);
        assert!(fixture.send_chat().await.body.contains("Too busy"));
        assert_eq!(fixture.list_outcomes().await, ["provider_error"]);
        assert_eq!(fixture.get_total_cost().await, Usd::ZERO);
    }
}

#[tokio::test(start_paused = true)]
async fn error_event_after_output_is_charged_as_upper_bound() {
    let fixture = Fixture::start("", PRIMARY).await;
    fixture.upstream("primary").set_handler(|call| {
        let stream = call.start_stream();
        stream.send_text("Hello");
        stream.send_event(build_overload_error());
    });
    fixture.send_chat().await;
    assert_eq!(fixture.list_outcomes().await, ["lost"]);
    assert!(fixture.get_total_cost().await > OUTPUT_HOLD);
}

#[tokio::test(start_paused = true)]
async fn error_event_before_output_is_charged_only_reported_input() {
    let fixture = Fixture::start("", &PRIMARY.replace("openai", "anthropic")).await;
    fixture.upstream("primary").set_handler(|call| {
        let stream = call.start_stream();
        stream.send_event(
            json!({ "type": "message_start", "message": { "usage": { "input_tokens": 7, "output_tokens": 1 } } }),
        );
        stream.send_event(json!({ "type": "error", "error": { "type": "overloaded_error" } }));
    });
    let body = json!({ "model": "model", "max_tokens": 500, "stream": true, "messages": [{ "role": "user", "content": "Hi" }] });
    fixture.start_request("app", "/v1/messages", &[], body).read_response().await;
    assert_eq!(fixture.get_total_cost().await, Usd(7_000));
}

#[tokio::test(start_paused = true)]
async fn error_event_that_follows_response_head_fails_over() {
    let fixture = Fixture::start("", &format!("{PRIMARY}{BACKUP}")).await;
    fixture.upstream("backup").set_handler(|call| call.start_stream().finish());
    let call = fixture.start_chat("app", json!({ "stream": true }));
    let stream = fixture.upstream("primary").receive_call().await.start_stream();
    fixture.run_until_idle().await;
    stream.send_event(build_overload_error());
    drop(stream);
    assert!(!call.read_response().await.body.contains("Too busy"));
    assert_eq!(fixture.get_total_cost().await, CALL_COST);
}

#[tokio::test(start_paused = true)]
async fn retries_after_free_error_events_are_not_a_loop() {
    let fixture = Fixture::start("run = { repeats = 2 }", &format!("{PRIMARY}breaker = false")).await;
    let body = json!({ "model": "model", "stream": true, "messages": [{ "role": "user", "content": "Hi" }] });
    for _ in 0..4 {
        let call = fixture.start_request("app", CHAT_PATH, &[("x-spendstop-run", "task")], body.clone());
        let stream = fixture.upstream("primary").receive_call().await.start_stream();
        fixture.run_until_idle().await;
        stream.send_event(build_overload_error());
        drop(stream);
        assert_eq!(call.read_response().await.get_status_and_guard(), (200, None));
    }
}

#[tokio::test(start_paused = true)]
async fn azure_bills_input_of_filtered_and_timed_out_requests_only() {
    for (status, code, is_billed) in
        [(400, "content_filter", true), (408, "Timeout", true), (400, "invalid_value", false)]
    {
        let fixture = Fixture::start("", &PRIMARY.replace("openai", "azure")).await;
        fixture
            .upstream("primary")
            .set_handler(move |call| call.respond(status, &[], json!({ "error": { "code": code } })));
        assert_eq!(fixture.send_chat().await.status, status);
        let charge = fixture.list_calls().await[0].result.charge;
        assert_eq!((charge.cost > Usd::ZERO, charge.output_tokens, charge.is_exact), (is_billed, 0, !is_billed));
    }
}

#[tokio::test(start_paused = true)]
async fn azure_content_filter_event_is_charged_its_input() {
    let fixture = Fixture::start("", &PRIMARY.replace("openai", "azure")).await;
    fixture
        .upstream("primary")
        .set_handler(|call| call.start_stream().send_event(json!({ "error": { "code": "content_filter" } })));
    fixture.send_chat().await;
    let charge = fixture.list_calls().await[0].result.charge;
    assert!(charge.input_tokens > 0 && charge.output_tokens == 0, "{charge:?}");
}
