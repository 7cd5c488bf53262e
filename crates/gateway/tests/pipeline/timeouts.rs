//! The policy's timeouts, and keep-alive events.

use std::time::Duration;

use serde_json::json;

use crate::fixture::{CALL_COST, Fixture, PRIMARY};

#[tokio::test(start_paused = true)]
async fn call_times_out_at_policy_timeout_and_is_charged_its_hold() {
    let fixture = Fixture::start("timeout = '10m'", PRIMARY).await;
    let call = fixture.start_chat("app", json!({}));
    let _upstream_call = fixture.upstream("primary").receive_call().await;
    fixture.advance_time(Duration::from_secs(599)).await;
    assert!(!call.has_response());

    fixture.advance_time(Duration::from_secs(2)).await;
    assert_eq!(call.read_response().await.get_status_and_guard(), (504, Some("timeout")));
    let calls = fixture.list_calls().await;
    assert_eq!((&*calls[0].result.outcome, calls[0].result.charge.cost), ("timeout", calls[0].held_cost));
}

#[tokio::test(start_paused = true)]
async fn stream_that_exceeds_timeout_ends_with_error_event() {
    let fixture = Fixture::start("timeout = '10m'", PRIMARY).await;
    let call = fixture.start_chat("app", json!({ "stream": true }));
    let stream = fixture.upstream("primary").receive_call().await.start_stream();
    stream.send_text("Hello");
    fixture.advance_time(Duration::from_mins(11)).await;
    let response = call.read_response().await;
    assert!(response.body.contains("Hello") && response.body.contains(r#""guard":"timeout""#), "{}", response.body);
    assert_eq!(fixture.list_outcomes().await, ["timeout"]);
}

#[tokio::test(start_paused = true)]
async fn silent_stream_gets_keep_alive_events() {
    let fixture = Fixture::start("", PRIMARY).await;
    let call = fixture.start_chat("app", json!({ "stream": true }));
    let stream = fixture.upstream("primary").receive_call().await.start_stream();
    stream.send_text("Hello");
    let response = tokio::spawn(call.read_response());
    for _ in 0..3 {
        fixture.advance_time(Duration::from_secs(10)).await;
    }
    stream.finish();
    assert!(response.await.unwrap().body.matches(": keep-alive").count() >= 2);
    assert_eq!(fixture.get_total_cost().await, CALL_COST);
}

#[tokio::test(start_paused = true)]
async fn call_waits_for_held_budget_and_is_served_when_it_is_released() {
    let fixture = Fixture::start("spend = { total = 0.015 }", PRIMARY).await;
    let upstream = fixture.upstream("primary");
    let _first_call = fixture.start_chat("app", json!({}));
    let first_upstream_call = upstream.receive_call().await;
    let second_call = fixture.start_chat("app", json!({}));
    fixture.advance_time(Duration::from_secs(60)).await;
    assert_eq!(upstream.request_count(), 1);

    first_upstream_call.respond_ok();
    upstream.receive_call().await.respond_ok();
    assert_eq!(second_call.read_response().await.get_status_and_guard(), (200, None));
}

#[tokio::test(start_paused = true)]
async fn wait_for_held_budget_ends_at_policy_wait() {
    let fixture = Fixture::start("spend = { total = 0.015 }\nwait = '1m'", PRIMARY).await;
    let _first_call = fixture.start_chat("app", json!({}));
    let _first_upstream_call = fixture.upstream("primary").receive_call().await;
    let second_call = fixture.start_chat("app", json!({}));
    fixture.advance_time(Duration::from_secs(59)).await;
    assert!(!second_call.has_response());

    fixture.advance_time(Duration::from_secs(2)).await;
    assert_eq!(second_call.read_response().await.get_status_and_guard(), (429, Some("held")));
}

#[tokio::test(start_paused = true)]
async fn first_token_timeout_applies_before_and_after_response_head() {
    for has_head in [false, true] {
        let fixture = Fixture::start("first_token_timeout = '1m'", PRIMARY).await;
        let response = tokio::spawn(fixture.start_chat("app", json!({ "stream": true })).read_response());
        let mut upstream_call = Some(fixture.upstream("primary").receive_call().await);
        let stream = upstream_call.take_if(|_| has_head).map(|call| call.start_stream());
        stream.iter().for_each(|stream| stream.send_text(""));
        fixture.advance_time(Duration::from_secs(59)).await;
        assert!(!response.is_finished());

        fixture.advance_time(Duration::from_secs(2)).await;
        assert!(response.await.unwrap().body.contains("`first_token_timeout`"));
        assert_eq!(fixture.list_outcomes().await, ["timeout"]);
    }
}

#[tokio::test(start_paused = true)]
async fn idle_timeout_restarts_with_each_chunk() {
    let fixture = Fixture::start("first_token_timeout = '10s'\nidle_timeout = '1m'", PRIMARY).await;
    let response = tokio::spawn(fixture.start_chat("app", json!({ "stream": true })).read_response());
    let stream = fixture.upstream("primary").receive_call().await.start_stream();
    for _ in 0..3 {
        stream.send_text("Hello");
        fixture.advance_time(Duration::from_secs(59)).await;
        assert!(!response.is_finished());
    }
    fixture.advance_time(Duration::from_secs(2)).await;
    assert!(response.await.unwrap().body.contains("`idle_timeout`"));
}
