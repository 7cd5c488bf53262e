//! Batches, whose holds stay open until the provider reports their results.

use std::time::Duration;

use serde_json::{Value, json};
use spendstop_core::money::Usd;

use crate::fake_upstream::UpstreamCall;
use crate::fixture::{Fixture, TestResponse};

const ANTHROPIC: &str = "[upstreams.claude]\nkind = 'anthropic'\nurl = 'http://primary'\nmodels = ['*']\n";
const MAX_POLL_DELAY: Duration = Duration::from_secs(30);

fn respond_with_status(call: UpstreamCall, status: &str) {
    call.respond(200, &[], json!({ "id": "msgbatch_1", "type": "message_batch", "processing_status": status }));
}

fn respond_as_running(call: UpstreamCall) {
    respond_with_status(call, "in_progress");
}

/// The batch's one item used 1,000 output tokens, which is its whole output limit.
fn respond_as_ended(call: UpstreamCall) {
    if !call.path.ends_with("/results") {
        return respond_with_status(call, "ended");
    }
    let message = json!({ "type": "message", "content": [], "usage": { "input_tokens": 10, "output_tokens": 1000 } });
    call.respond(200, &[], json!({ "custom_id": "item", "result": { "type": "succeeded", "message": message } }));
}

async fn create_batch(fixture: &Fixture, extra_fields: Value) -> TestResponse {
    let params = json!({ "model": "model", "max_tokens": 1000, "messages": [{ "role": "user", "content": "Hello" }] });
    let mut body = json!({ "requests": [{ "custom_id": "item", "params": params }] });
    body.as_object_mut().unwrap().extend(extra_fields.as_object().unwrap().clone());
    fixture.start_request("app", "/v1/messages/batches", &[], body).read_response().await
}

#[tokio::test(start_paused = true)]
async fn batch_settlement_raises_budget_alert() {
    let fixture = Fixture::start("spend = { total = 0.012 }", ANTHROPIC).await;
    fixture.upstream("primary").set_handler(respond_as_running);
    assert_eq!(create_batch(&fixture, json!({})).await.status, 200);
    fixture.advance_time(MAX_POLL_DELAY).await;
    assert!(fixture.list_alert_signals().await.is_empty());

    fixture.upstream("primary").set_handler(respond_as_ended);
    fixture.advance_time(MAX_POLL_DELAY).await;
    assert_eq!(fixture.get_total_cost().await, Usd(10_010_000));
    assert_eq!(fixture.list_alert_signals().await, ["budget"]);
}

#[tokio::test(start_paused = true)]
async fn poller_uses_upstream_url_of_reloaded_settings() {
    let fixture = Fixture::start("", ANTHROPIC).await;
    fixture.upstream("primary").set_handler(respond_as_running);
    fixture.upstream("relocated").set_handler(respond_as_ended);
    create_batch(&fixture, json!({})).await;
    fixture.reload("", &ANTHROPIC.replace("primary", "relocated"));
    fixture.advance_time(MAX_POLL_DELAY).await;
    assert_eq!(fixture.list_outcomes().await, ["ok"]);
}

#[tokio::test(start_paused = true)]
async fn running_batch_does_not_block_its_unknown_field() {
    let fixture = Fixture::start("wait = '0s'", ANTHROPIC).await;
    fixture.upstream("primary").set_handler(respond_as_running);
    for _ in 0..2 {
        assert_eq!(create_batch(&fixture, json!({ "new_field": 1 })).await.get_status_and_guard(), (200, None));
    }
}

#[tokio::test(start_paused = true)]
async fn batch_with_no_result_after_three_days_is_charged_its_hold() {
    let fixture = Fixture::start("", ANTHROPIC).await;
    fixture.upstream("primary").set_handler(respond_as_running);
    create_batch(&fixture, json!({})).await;
    fixture.advance_time(Duration::from_hours(71)).await;
    assert_eq!(fixture.list_outcomes().await, ["in_flight"]);

    fixture.advance_time(Duration::from_hours(2)).await;
    let calls = fixture.list_calls().await;
    assert_eq!((&*calls[0].result.outcome, calls[0].result.charge.cost), ("lost", calls[0].held_cost));
}
