//! Five minutes of each kind of outage cost at most the calls in flight plus 10% of a $50 budget, and then service
//! resumes without an operator.

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use serde_json::json;
use spendstop_core::money::Usd;
use tokio::time::{Instant, sleep};

use crate::fake_upstream::UpstreamCall;
use crate::fixture::{Fixture, PRIMARY};

const AGENT_COUNT: usize = 4;
const OUTAGE_START: Duration = Duration::from_secs(20);
const OUTAGE_END: Duration = Duration::from_secs(320);
/// The longest pause is five minutes, a client may then wait one more, and eight trials must succeed.
const RECOVERY_TIMEOUT: Duration = Duration::from_mins(8);
const TIME_STEP: Duration = Duration::from_secs(2);
const CALL_DURATION: Duration = Duration::from_secs(4);
const ALLOWED_EXTRA_LOSS: Usd = Usd::from_dollars(5);
const MODEL_LIST_PATH: &str = "/v1/models";
const SHARED_KEY: [&str; AGENT_COUNT] = ["app"; AGENT_COUNT];
const SEPARATE_KEYS: [&str; AGENT_COUNT] = ["app", "second", "third", "fourth"];

#[derive(Clone, Copy, Debug, PartialEq)]
enum Outage {
    /// An error event after the first output, so the call is charged an upper bound.
    ErrorEvents,
    /// The model list fails too.
    Total502,
    Generation502,
    Alternating502,
    Random502,
    CutStreams,
}

/// Starts a gateway on which a call to the model `large` holds a little over `held_cents`.
async fn start_fixture(held_cents: u64) -> Fixture {
    let model = format!("[models.large]\ninput = 1\noutput = {}\ncontext = 200000\n", held_cents * 10);
    let fixture = Fixture::start("", &format!("{model}{PRIMARY}")).await;
    for key in &SEPARATE_KEYS[1..] {
        fixture.create_key(key, "test", None).await;
    }
    fixture
}

async fn serve_call(call: UpstreamCall, outage: Option<Outage>, call_index: u64) {
    if call.path == MODEL_LIST_PATH {
        return call.respond(if outage == Some(Outage::Total502) { 502 } else { 200 }, &[], "{}");
    }
    let is_random_failure = (call_index + 1).pow(2).wrapping_mul(0x9E37_79B9_7F4A_7C15) >> 63 == 0;
    match outage {
        Some(Outage::Total502 | Outage::Generation502) => return call.respond_error(502),
        Some(Outage::Alternating502) if call_index.is_multiple_of(2) => return call.respond_error(502),
        Some(Outage::Random502) if is_random_failure => return call.respond_error(502),
        _ => {}
    }
    let stream = call.start_stream();
    stream.send_text("Hello");
    sleep(CALL_DURATION).await;
    match outage {
        Some(Outage::ErrorEvents) => stream.send_event(json!({ "error": { "type": "server_error", "message": "-" } })),
        Some(Outage::CutStreams) => drop(stream),
        _ => stream.finish(),
    }
}

/// Calls forever. It retries every error, and follows `Retry-After`.
async fn run_agent(fixture: &Fixture, key: &str, success_count: &Cell<u32>) {
    for step in 0..u32::MAX {
        let messages = json!([{ "role": "user", "content": format!("Step {step}") }]);
        let call = fixture.start_chat(key, json!({ "model": "large", "stream": true, "messages": messages }));
        let response = call.read_response().await;
        let is_success = response.status == 200 && !response.body.contains("\"error\"");
        success_count.set(if is_success { success_count.get() + 1 } else { 0 });
        let retry_seconds = response.get_header("retry-after").map_or(1, |seconds| seconds.parse().unwrap());
        sleep(Duration::from_secs(retry_seconds)).await;
    }
}

/// Returns the number of calls that were charged an upper bound.
async fn check_outage(outage: Outage, keys: [&str; AGENT_COUNT], held_cents: u64) -> usize {
    let fixture = start_fixture(held_cents).await;
    let started_at = Instant::now();
    let mut call_index = 0;
    fixture.upstream("primary").set_handler(move |call| {
        call_index += u64::from(call.path != MODEL_LIST_PATH);
        let is_in_outage = (OUTAGE_START..OUTAGE_END).contains(&started_at.elapsed());
        tokio::spawn(serve_call(call, is_in_outage.then_some(outage), call_index));
    });
    let success_counts: [Cell<u32>; AGENT_COUNT] = Default::default();
    let start_agent = |index: usize| run_agent(&fixture, keys[index], &success_counts[index]);
    let context = format!("{outage:?} with keys {keys:?} and holds of {held_cents} cents");
    let advance_until_recovery = async {
        while started_at.elapsed() < OUTAGE_END {
            fixture.advance_time(TIME_STEP).await;
        }
        success_counts.iter().for_each(|count| count.set(0));
        while success_counts.iter().any(|count| count.get() < 3) {
            assert!(started_at.elapsed() < OUTAGE_END + RECOVERY_TIMEOUT, "{context}: service did not resume");
            fixture.advance_time(TIME_STEP).await;
        }
    };
    tokio::select! {
        _ = async { tokio::join!(start_agent(0), start_agent(1), start_agent(2), start_agent(3)) } => unreachable!(),
        () = advance_until_recovery => {}
    }
    let calls = fixture.list_calls().await;
    let lost_calls = calls.iter().filter(|call| call.result.outcome == "lost");
    let losses: Vec<_> = lost_calls.map(|call| call.result.charge.cost.0).collect();
    let total_loss = Usd(losses.iter().sum());
    let max_loss = Usd(losses[0] * AGENT_COUNT as u64 + ALLOWED_EXTRA_LOSS.0);
    println!("{context}: lost ${total_loss} of ${max_loss}, resumed after {:?}", started_at.elapsed() - OUTAGE_END);
    assert!(total_loss <= max_loss, "{context}: lost ${total_loss}, which exceeds ${max_loss}");
    assert!(fixture.list_alert_signals().await.contains(&"upper_bounds".to_owned()), "{context}");
    losses.len()
}

async fn check_outage_for_each_workload(outage: Outage) {
    for (keys, held_cents) in [(SHARED_KEY, 30), (SHARED_KEY, 200), (SEPARATE_KEYS, 80), (SEPARATE_KEYS, 130)] {
        check_outage(outage, keys, held_cents).await;
    }
}

#[tokio::test(start_paused = true)]
async fn error_events_after_output_have_bounded_cost() {
    check_outage_for_each_workload(Outage::ErrorEvents).await;
}

#[tokio::test(start_paused = true)]
async fn bad_gateway_on_every_call_has_bounded_cost_although_probes_pass() {
    check_outage_for_each_workload(Outage::Generation502).await;
}

#[tokio::test(start_paused = true)]
async fn bad_gateway_on_half_of_the_calls_has_bounded_cost() {
    check_outage_for_each_workload(Outage::Alternating502).await;
    check_outage_for_each_workload(Outage::Random502).await;
}

#[tokio::test(start_paused = true)]
async fn cut_streams_have_bounded_cost() {
    check_outage_for_each_workload(Outage::CutStreams).await;
}

#[tokio::test(start_paused = true)]
async fn no_paid_trial_is_sent_while_the_free_probe_fails() {
    assert!(check_outage(Outage::Total502, SHARED_KEY, 130).await <= AGENT_COUNT);
}

#[tokio::test(start_paused = true)]
async fn one_keys_failures_pause_only_that_key() {
    let fixture = start_fixture(130).await;
    let failure_count = Arc::new(AtomicUsize::new(0));
    let handler_failure_count = failure_count.clone();
    fixture.upstream("primary").set_handler(move |call| {
        if call.body["model"] != "large" {
            return call.respond_ok();
        }
        handler_failure_count.fetch_add(1, Ordering::Relaxed);
        call.respond_error(504);
    });
    for _ in 0..30 {
        fixture.start_chat("second", json!({ "model": "large" })).read_response().await;
        assert_eq!(fixture.send_chat().await.status, 200);
        fixture.advance_time(Duration::from_secs(10)).await;
    }
    assert_eq!(failure_count.load(Ordering::Relaxed), 3);
}
