//! Every way in which a call can end reaches the ledger, the metrics and the budget alerts exactly once.

use serde_json::json;
use spendstop_core::money::Usd;
use tempfile::TempDir;

use crate::fake_upstream::UpstreamCall;
use crate::fixture::{CALL_COST, Fixture, PRIMARY};

const SPEND_METRIC: &str = "spendstop_spend_dollars_total";
/// One hold with the default output limit is over 80% of this.
const SMALL_BUDGET: &str = "spend = { total = 0.012 }";

async fn assert_metrics_match_log(fixture: &Fixture) {
    let logged_cost = fixture.get_total_cost().await.to_float();
    assert!((fixture.get_metric(SPEND_METRIC).await - logged_cost).abs() < 1e-9);
    assert_eq!(fixture.get_metric("spendstop_calls_total").await, fixture.list_calls().await.len() as f64);
}

#[tokio::test(start_paused = true)]
async fn served_call_is_charged_its_reported_usage() {
    let fixture = Fixture::start("", PRIMARY).await;
    fixture.upstream("primary").set_handler(UpstreamCall::respond_ok);
    let response = fixture.send_chat().await;
    assert_eq!(response.get_status_and_guard(), (200, None));
    assert_eq!(response.get_header("x-spendstop-cost-usd"), Some(&*CALL_COST.to_string()));
    assert_eq!(fixture.get_total_cost().await, CALL_COST);
    assert_metrics_match_log(&fixture).await;
}

#[tokio::test(start_paused = true)]
async fn refused_call_is_logged_and_counted_once() {
    let fixture = Fixture::start("models = ['other']", PRIMARY).await;
    assert_eq!(fixture.send_chat().await.get_status_and_guard(), (403, Some("models")));
    assert_eq!(fixture.list_outcomes().await, ["models"]);
    assert_eq!(fixture.get_metric("spendstop_refusals_total").await, 1.0);
}

#[tokio::test(start_paused = true)]
async fn call_cancelled_before_first_byte_reaches_metrics_and_alerts() {
    let fixture = Fixture::start(&format!("on_disconnect = 'cancel'\n{SMALL_BUDGET}"), PRIMARY).await;
    let call = fixture.start_chat("app", json!({}));
    let _upstream_call = fixture.upstream("primary").receive_call().await;
    call.disconnect();
    let calls = fixture.list_calls().await;
    assert_eq!((&*calls[0].result.outcome, calls[0].result.charge.cost), ("cancelled", calls[0].held_cost));
    assert_metrics_match_log(&fixture).await;
    assert_eq!(fixture.list_alert_signals().await, ["budget"]);
}

#[tokio::test(start_paused = true)]
async fn call_outlives_disconnect_by_default_and_is_charged_exactly() {
    let fixture = Fixture::start("", PRIMARY).await;
    let call = fixture.start_chat("app", json!({}));
    let upstream_call = fixture.upstream("primary").receive_call().await;
    call.disconnect();
    fixture.run_until_idle().await;
    upstream_call.respond_ok();
    assert_eq!(fixture.get_total_cost().await, CALL_COST);
    assert_metrics_match_log(&fixture).await;
}

#[tokio::test(start_paused = true)]
async fn stream_is_read_to_its_end_after_client_disconnects() {
    let fixture = Fixture::start("", PRIMARY).await;
    let call = fixture.start_chat("app", json!({ "stream": true }));
    let stream = fixture.upstream("primary").receive_call().await.start_stream();
    stream.send_text("Hello");
    drop(call.read_head().await);
    stream.finish();
    assert_eq!(fixture.list_outcomes().await, ["caller_left"]);
    assert_eq!(fixture.get_total_cost().await, CALL_COST);
}

#[tokio::test(start_paused = true)]
async fn lost_connection_is_charged_as_upper_bound() {
    let fixture = Fixture::start("", PRIMARY).await;
    fixture.upstream("primary").set_handler(drop);
    let response = fixture.send_chat().await;
    assert_eq!(response.get_status_and_guard(), (502, Some("upstream")));
    assert_eq!(response.get_header("x-spendstop-exact"), Some("false"));
    assert!(fixture.get_total_cost().await > Usd(10_000_000));
    assert_metrics_match_log(&fixture).await;
}

#[tokio::test(start_paused = true)]
async fn hold_of_crashed_gateway_reaches_metrics_and_alerts() {
    let crashed_fixture = Fixture::start(SMALL_BUDGET, PRIMARY).await;
    let _call = crashed_fixture.start_chat("app", json!({}));
    let _upstream_call = crashed_fixture.upstream("primary").receive_call().await;
    // A copy of the files of a running gateway is what a crash leaves behind.
    let directory = TempDir::new().unwrap();
    std::fs::create_dir(directory.path().join("data")).unwrap();
    for name in ["data/books.sqlite", "data/books.sqlite-wal"] {
        std::fs::copy(crashed_fixture.directory.path().join(name), directory.path().join(name)).unwrap();
    }
    let fixture = Fixture::start_in(directory, SMALL_BUDGET, PRIMARY).await;
    assert_eq!(fixture.list_outcomes().await, ["gateway_died"]);
    assert_metrics_match_log(&fixture).await;
    assert_eq!(fixture.list_alert_signals().await, ["budget"]);
}
