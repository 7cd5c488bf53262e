//! Failover between the upstreams of one model. A call fails over only if it cannot have been billed.

use std::time::Duration;

use serde_json::json;

use crate::fake_upstream::UpstreamCall;
use crate::fixture::{BACKUP, CALL_COST, Fixture, PRIMARY};

/// `primary_settings` and `backup_settings` extend the two upstreams' tables. The backup serves every call.
async fn start_with_backup(policy: &str, primary_settings: &str, backup_settings: &str) -> Fixture {
    let fixture = Fixture::start(policy, &format!("{PRIMARY}{primary_settings}\n{BACKUP}{backup_settings}")).await;
    fixture.upstream("backup").set_handler(UpstreamCall::respond_ok);
    fixture
}

fn get_request_counts(fixture: &Fixture) -> [usize; 2] {
    ["primary", "backup"].map(|host| fixture.upstream(host).request_count())
}

fn set_rate_limited(fixture: &Fixture, host: &str, header_name: &'static str, value: &'static str) {
    fixture.upstream(host).set_handler(move |call| call.respond(429, &[(header_name, value)], "{}"));
}

async fn assert_calls_succeed(fixture: &Fixture, call_count: usize) {
    for _ in 0..call_count {
        assert_eq!(fixture.send_chat().await.get_status_and_guard(), (200, None));
    }
}

#[tokio::test(start_paused = true)]
async fn healthy_first_upstream_serves_every_call() {
    let fixture = start_with_backup("", "", "").await;
    fixture.upstream("primary").set_handler(UpstreamCall::respond_ok);
    assert_calls_succeed(&fixture, 3).await;
    assert_eq!(get_request_counts(&fixture), [3, 0]);
}

#[tokio::test(start_paused = true)]
async fn unbilled_error_fails_over_and_counts_as_one_call() {
    for status in [401, 429, 500, 503, 529] {
        let fixture = start_with_backup("requests = { total = 1 }", "", "").await;
        fixture.upstream("primary").set_handler(move |call| call.respond_error(status));
        assert_calls_succeed(&fixture, 1).await;
        assert_eq!(get_request_counts(&fixture), [1, 1]);
        let calls = fixture.list_calls().await;
        assert_eq!((calls.len(), calls[0].attribution.upstream.as_deref()), (1, Some("backup")));
        assert_eq!(fixture.get_total_cost().await, CALL_COST);
    }
}

#[tokio::test(start_paused = true)]
async fn possibly_billed_call_does_not_fail_over() {
    let failures: [fn(UpstreamCall); 5] = [
        |call| call.respond_error(502),
        |call| call.respond_error(504),
        |call| call.respond_error(524),
        drop,
        |call| call.start_stream().send_text("Hello"),
    ];
    for fail_call in failures {
        let fixture = start_with_backup("", "", "").await;
        fixture.upstream("primary").set_handler(fail_call);
        let response = fixture.start_chat("app", json!({ "stream": true })).read_response().await;
        assert!(response.body.contains(r#""guard":"upstream""#), "{}", response.body);
        assert_eq!(get_request_counts(&fixture), [1, 0]);
        assert_eq!(fixture.list_outcomes().await, ["lost"]);
    }
}

#[tokio::test(start_paused = true)]
async fn timed_out_call_does_not_fail_over() {
    let fixture = start_with_backup("timeout = '1m'", "", "").await;
    let call = fixture.start_chat("app", json!({}));
    let _upstream_call = fixture.upstream("primary").receive_call().await;
    fixture.advance_time(Duration::from_secs(61)).await;
    assert_eq!(call.read_response().await.get_status_and_guard(), (504, Some("timeout")));
    assert_eq!(get_request_counts(&fixture), [1, 0]);
}

#[tokio::test(start_paused = true)]
async fn bad_request_does_not_fail_over() {
    let fixture = start_with_backup("", "", "").await;
    fixture.upstream("primary").set_handler(|call| call.respond_error(400));
    assert_eq!(fixture.send_chat().await.get_status_and_guard(), (400, None));
    assert_eq!(get_request_counts(&fixture), [1, 0]);
}

#[tokio::test(start_paused = true)]
async fn returns_last_error_when_all_upstreams_fail() {
    let fixture = start_with_backup("", "", "").await;
    fixture.upstream("primary").set_handler(|call| call.respond_error(500));
    fixture.upstream("backup").set_handler(|call| call.respond_error(503));
    let response = fixture.send_chat().await;
    assert_eq!(response.get_status_and_guard(), (503, None));
    assert_eq!(response.body, r#"{"error":{"message":"scripted failure"}}"#);
    assert_eq!((get_request_counts(&fixture), fixture.get_total_cost().await.0), ([1, 1], 0));
}

#[tokio::test(start_paused = true)]
async fn upstream_is_skipped_until_retry_after_elapses() {
    for (header_name, value) in [("retry-after", "60"), ("retry-after-ms", "60000")] {
        let fixture = start_with_backup("", "", "").await;
        set_rate_limited(&fixture, "primary", header_name, value);
        assert_calls_succeed(&fixture, 2).await;
        fixture.advance_time(Duration::from_secs(59)).await;
        assert_calls_succeed(&fixture, 1).await;
        assert_eq!(get_request_counts(&fixture), [1, 3]);

        fixture.advance_time(Duration::from_secs(2)).await;
        assert_calls_succeed(&fixture, 1).await;
        assert_eq!(get_request_counts(&fixture), [2, 4]);
    }
}

#[tokio::test(start_paused = true)]
async fn retry_after_applies_to_one_model_and_its_aliases() {
    let models = "[models.other]\nlike = 'model'\naliases = ['other-alias']";
    let fixture = start_with_backup("", "", models).await;
    set_rate_limited(&fixture, "primary", "retry-after", "60");
    for model in ["other-alias", "other-alias", "model"] {
        fixture.start_chat("app", json!({ "model": model })).read_response().await;
    }
    assert_eq!(get_request_counts(&fixture), [2, 3]);
}

#[tokio::test(start_paused = true)]
async fn invalid_retry_after_is_ignored() {
    for value in ["-5", "soon", "NaN", "1e400", "0"] {
        let fixture = start_with_backup("", "", "").await;
        set_rate_limited(&fixture, "primary", "retry-after", value);
        assert_calls_succeed(&fixture, 1).await;
        fixture.advance_time(Duration::from_millis(1)).await;
        assert_calls_succeed(&fixture, 1).await;
        assert_eq!(get_request_counts(&fixture), [2, 2], "{value}");
    }
}

#[tokio::test(start_paused = true)]
async fn returns_shortest_retry_after_when_all_upstreams_are_in_backoff() {
    let fixture = start_with_backup("", "", "").await;
    set_rate_limited(&fixture, "primary", "retry-after", "50");
    set_rate_limited(&fixture, "backup", "retry-after", "100");
    assert_eq!(fixture.send_chat().await.get_status_and_guard(), (429, None));
    let response = fixture.send_chat().await;
    assert_eq!(
        (response.get_status_and_guard(), response.get_header("retry-after")),
        ((503, Some("queue")), Some("50"))
    );
    assert_eq!(get_request_counts(&fixture), [1, 1]);
}

#[tokio::test(start_paused = true)]
async fn open_breaker_routes_calls_to_next_upstream() {
    let fixture = start_with_backup("", "breaker = { failures = 2, cooldown = '1h' }", "").await;
    fixture.upstream("primary").set_handler(|call| call.respond_error(500));
    assert_calls_succeed(&fixture, 5).await;
    assert_eq!(get_request_counts(&fixture), [2, 5]);
}

#[tokio::test(start_paused = true)]
async fn call_fails_over_instead_of_waiting_for_permit_or_held_upstream_budget() {
    for primary_settings in ["concurrency = 1", "spend = { total = 0.018 }"] {
        let fixture = start_with_backup("", primary_settings, "").await;
        let _first_call = fixture.start_chat("app", json!({}));
        let _first_upstream_call = fixture.upstream("primary").receive_call().await;
        assert_calls_succeed(&fixture, 1).await;
        assert_eq!(get_request_counts(&fixture), [1, 1]);
    }
}

#[tokio::test(start_paused = true)]
async fn transient_failure_stays_retryable_when_backup_has_no_budget() {
    let fixture = start_with_backup("", "", "spend = { total = 0.0001 }").await;
    fixture.upstream("primary").set_handler(|call| call.respond_error(503));
    let response = fixture.send_chat().await;
    assert_eq!((response.status, response.get_header("x-should-retry")), (502, None));
}
