//! Calls that wait for a concurrency permit or for the holds of other calls.

use std::time::Duration;

use serde_json::json;

use crate::fake_upstream::UpstreamCall;
use crate::fixture::{CHAT_PATH, Fixture, PRIMARY, PendingCall};

const CONCURRENCY_REFUSAL: (u16, Option<&str>) = (429, Some("concurrency"));

/// Starts a call with the key `app`, and returns when it is in flight or waiting.
async fn start_call(fixture: &Fixture, prompt: &str, headers: &[(&str, &str)]) -> PendingCall {
    let body = json!({ "model": "model", "messages": [{ "role": "user", "content": prompt }] });
    let call = fixture.start_request("app", CHAT_PATH, headers, body);
    fixture.run_until_idle().await;
    call
}

/// Returns the next call that reaches the upstream, which must have `expected_prompt`.
async fn expect_call(fixture: &Fixture, expected_prompt: &str) -> UpstreamCall {
    let call = fixture.upstream("primary").receive_call().await;
    assert_eq!(call.body["messages"][0]["content"], expected_prompt);
    call
}

#[tokio::test(start_paused = true)]
async fn serves_calls_over_each_concurrency_limit_in_arrival_order() {
    let shared_limit = format!("{PRIMARY}[limits]\nconcurrency = 1");
    for (policy, tables) in [
        ("concurrency = 1", PRIMARY),
        ("run.fanout = 1", PRIMARY),
        ("user.concurrency = 1", PRIMARY),
        ("", &shared_limit),
    ] {
        let fixture = Fixture::start(policy, tables).await;
        let mut calls = Vec::new();
        for prompt in ["0", "1", "2", "3"] {
            calls.push(start_call(&fixture, prompt, &[("x-spendstop-run", "task")]).await);
        }
        for (index, call) in calls.into_iter().enumerate() {
            let upstream_call = expect_call(&fixture, &index.to_string()).await;
            fixture.run_until_idle().await;
            assert_eq!(fixture.upstream("primary").request_count(), index + 1, "{policy}");
            upstream_call.respond_ok();
            let response = call.read_response().await;
            assert_eq!((response.status, response.get_header("x-spendstop-warning")), (200, None));
        }
    }
}

#[tokio::test(start_paused = true)]
async fn refuses_at_once_in_refuse_mode() {
    let fixture = Fixture::start("concurrency = 1\non_concurrency_limit = 'refuse'", PRIMARY).await;
    start_call(&fixture, "first", &[]).await;
    assert_eq!(fixture.send_chat().await.get_status_and_guard(), CONCURRENCY_REFUSAL);
}

#[tokio::test(start_paused = true)]
async fn refuses_every_queued_call_after_wait() {
    let fixture = Fixture::start("concurrency = 1\nwait = '10s'", PRIMARY).await;
    start_call(&fixture, "first", &[]).await;
    let calls = [start_call(&fixture, "a", &[]).await, start_call(&fixture, "b", &[]).await];
    fixture.advance_time(Duration::from_secs(9)).await;
    assert!(!calls.iter().any(PendingCall::has_response));
    fixture.advance_time(Duration::from_secs(1)).await;
    for call in calls {
        let response = call.read_response().await;
        assert_eq!(response.get_status_and_guard(), CONCURRENCY_REFUSAL);
        assert!(response.body.contains("`wait` in [policies.test]"), "{}", response.body);
    }
}

#[tokio::test(start_paused = true)]
async fn disconnected_call_leaves_the_queue() {
    let fixture = Fixture::start("concurrency = 1", PRIMARY).await;
    start_call(&fixture, "first", &[]).await;
    let disconnected_call = start_call(&fixture, "disconnected", &[]).await;
    start_call(&fixture, "last", &[]).await;
    disconnected_call.disconnect();
    fixture.run_until_idle().await;
    expect_call(&fixture, "first").await.respond_ok();
    expect_call(&fixture, "last").await;
}

#[tokio::test(start_paused = true)]
async fn full_queue_of_one_user_refuses_its_calls_and_does_not_block_other_users() {
    let fixture = Fixture::start("user.concurrency = 1", PRIMARY).await;
    start_call(&fixture, "first", &[("x-spendstop-user", "ann")]).await;
    let queued_calls: Vec<_> = (0..256).map(|_| fixture.start_chat("app", json!({ "user": "ann" }))).collect();
    fixture.run_until_idle().await;
    let response = fixture.start_chat("app", json!({ "user": "ann" })).read_response().await;
    assert_eq!(response.get_status_and_guard(), CONCURRENCY_REFUSAL);
    assert!(response.body.contains("queue of 256") && !queued_calls.iter().any(PendingCall::has_response));
    start_call(&fixture, "other", &[("x-spendstop-user", "bob")]).await;
    assert_eq!(fixture.upstream("primary").request_count(), 2);
}

#[tokio::test(start_paused = true)]
async fn call_that_waited_for_holds_gets_a_warning() {
    // The budget covers one hold, so the second call waits for budget and the third for a permit and then budget.
    let fixture = Fixture::start("spend = { day = 0.015 }\nconcurrency = 2", PRIMARY).await;
    let mut calls = Vec::new();
    for prompt in ["0", "1", "2"] {
        calls.push(start_call(&fixture, prompt, &[]).await);
    }
    let expected_warnings = [None, Some("held"), Some("held")];
    for (index, call) in calls.into_iter().enumerate() {
        let upstream_call = expect_call(&fixture, &index.to_string()).await;
        fixture.run_until_idle().await;
        upstream_call.respond_ok();
        assert_eq!(call.read_response().await.get_header("x-spendstop-warning"), expected_warnings[index]);
    }
    let records = fixture.list_calls().await;
    let warnings: Vec<_> = records.iter().map(|record| record.attribution.warning.as_deref()).collect();
    assert_eq!(warnings, expected_warnings);
}

#[tokio::test(start_paused = true)]
async fn held_refusal_names_the_remedy() {
    let fixture = Fixture::start("spend = { day = 0.015 }\nwait = '0s'", PRIMARY).await;
    start_call(&fixture, "first", &[]).await;
    let response = fixture.send_chat().await;
    assert_eq!(response.get_status_and_guard(), (429, Some("held")));
    assert!(response.body.contains("lower `max_tokens`, or lower `output_tokens` in [policies.test]"));
}
