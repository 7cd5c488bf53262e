//! Fair queueing for a saturated upstream, and load shedding when its queue is full.

use std::sync::Arc;
use std::time::Duration;

use serde_json::json;
use spendstop_core::limits::ScopeId;
use spendstop_store::Key;

use crate::fake_upstream::{FakeUpstream, UpstreamCall};
use crate::fixture::{CALL_COST, Fixture, PRIMARY, PendingCall};

const QUEUE_REFUSAL: (u16, Option<&str>) = (503, Some("queue"));

/// An upstream with `concurrency = 1`, whose permit is held by a call of the key `first`.
struct SaturatedUpstream {
    fixture: Fixture,
    upstream: Arc<FakeUpstream>,
    active_call: Option<UpstreamCall>,
}

impl SaturatedUpstream {
    /// Creates the keys `a`, `b` and `c`; `s` and `t` in one tenant; and `p` with `priority`.
    async fn start(queue_capacity: u64, policy: &str, priority: u64) -> Self {
        let tables = format!(
            "{PRIMARY}concurrency = 1\nqueue = {queue_capacity}\n[policies.urgent]\nextends = 'test'\npriority = {priority}"
        );
        let fixture = Fixture::start(policy, &tables).await;
        for name in ["first", "a", "b", "c"] {
            fixture.create_key(name, "test", None).await;
        }
        for name in ["s", "t"] {
            fixture.create_key(name, "test", Some("acme")).await;
        }
        fixture.create_key("p", "urgent", None).await;
        let upstream = fixture.upstream("primary");
        fixture.start_chat("first", json!({}));
        let active_call = Some(upstream.receive_call().await);
        Self { fixture, upstream, active_call }
    }

    /// Enqueues one call for each character of `key_names`, in order.
    async fn enqueue_calls(&self, key_names: &str) -> Vec<PendingCall> {
        let mut calls = Vec::new();
        for name in key_names.chars() {
            calls.push(self.fixture.start_chat(&name.to_string(), json!({})));
            self.fixture.run_until_idle().await;
        }
        calls
    }

    /// Completes `call_count` calls one at a time, and returns the names of the keys that got the permit next.
    async fn serve_calls(&mut self, call_count: usize) -> String {
        let mut key_names = String::new();
        for _ in 0..call_count {
            self.active_call.take().unwrap().respond_ok();
            let call = self.active_call.insert(self.upstream.receive_call().await);
            key_names += call.body["messages"][0]["content"].as_str().unwrap();
        }
        key_names
    }

    fn serve_all_calls(&mut self) {
        self.upstream.set_handler(UpstreamCall::respond_ok);
        self.active_call.take().unwrap().respond_ok();
    }

    fn count_waiting_calls(&self) -> u64 {
        self.fixture.handle.load().upstreams[0].queue.get_load().1
    }
}

#[tokio::test(start_paused = true)]
async fn keys_are_served_round_robin_regardless_of_queued_calls() {
    let mut saturated = SaturatedUpstream::start(100, "", 1).await;
    saturated.enqueue_calls("aaaabb").await;
    assert_eq!(saturated.serve_calls(6).await, "ababaa");
}

#[tokio::test(start_paused = true)]
async fn tenant_share_does_not_grow_with_key_count() {
    let mut saturated = SaturatedUpstream::start(100, "", 1).await;
    saturated.enqueue_calls("ssttaaa").await;
    assert_eq!(saturated.serve_calls(7).await, "satasat");
}

#[tokio::test(start_paused = true)]
async fn priority_weights_share_of_permits() {
    let mut saturated = SaturatedUpstream::start(100, "", 3).await;
    saturated.enqueue_calls("aaappppppp").await;
    assert_eq!(saturated.serve_calls(8).await.matches('p').count(), 6);
}

#[tokio::test(start_paused = true)]
async fn keys_with_one_call_at_a_time_do_not_starve_key_with_several() {
    for priority in [1, 10] {
        let mut saturated = SaturatedUpstream::start(100, "", priority).await;
        saturated.enqueue_calls("ppppabc").await;
        let mut service_order = saturated.serve_calls(1).await;
        for _ in 0..11 {
            let completed_key = service_order[service_order.len() - 1..].replace('p', "");
            service_order += &saturated.serve_calls(1).await;
            saturated.enqueue_calls(&completed_key).await;
        }
        assert!(service_order.matches('p').count() >= 3, "{service_order}");
    }
}

#[tokio::test(start_paused = true)]
async fn call_over_queue_capacity_is_shed_with_retry_hint_and_uses_no_quota() {
    let mut saturated = SaturatedUpstream::start(2, "requests = { total = 4 }", 1).await;
    let queued_calls = saturated.enqueue_calls("aa").await;
    for call in saturated.enqueue_calls("aaaaa").await {
        let response = call.read_response().await;
        assert_eq!(response.get_status_and_guard(), QUEUE_REFUSAL);
        assert_eq!((response.get_header("retry-after"), response.get_header("x-should-retry")), (Some("1"), None));
        assert!(response.body.contains("[upstreams.primary]"));
    }
    saturated.serve_all_calls();
    let mut statuses = Vec::new();
    for call in queued_calls {
        statuses.push(call.read_response().await.status);
    }
    for call in saturated.enqueue_calls("aaa").await {
        statuses.push(call.read_response().await.status);
    }
    assert_eq!(statuses, [200, 200, 200, 200, 429]);
    assert_eq!(saturated.fixture.get_total_cost().await, CALL_COST.saturating_mul(5));
}

#[tokio::test(start_paused = true)]
async fn full_queue_sheds_newest_call_of_flooding_key_for_another_key() {
    let mut saturated = SaturatedUpstream::start(3, "", 1).await;
    let calls = saturated.enqueue_calls("aaab").await;
    saturated.serve_all_calls();
    let mut statuses = Vec::new();
    for call in calls {
        statuses.push(call.read_response().await.status);
    }
    assert_eq!(statuses, [200, 200, 503, 200]);
    assert_eq!(saturated.fixture.list_outcomes().await, ["ok", "ok", "ok", "ok", "queue"]);
}

#[tokio::test(start_paused = true)]
async fn saturated_upstream_without_queue_sheds_immediately() {
    let saturated = SaturatedUpstream::start(0, "", 1).await;
    assert_eq!(saturated.fixture.send_chat().await.get_status_and_guard(), QUEUE_REFUSAL);
}

#[tokio::test(start_paused = true)]
async fn queue_wait_is_limited_by_policy_and_releases_hold() {
    let saturated = SaturatedUpstream::start(100, "wait = '1m'", 1).await;
    let call = saturated.fixture.start_chat("a", json!({}));
    saturated.fixture.advance_time(Duration::from_secs(59)).await;
    assert!(!call.has_response());

    saturated.fixture.advance_time(Duration::from_secs(2)).await;
    let response = call.read_response().await;
    assert_eq!(response.get_status_and_guard(), QUEUE_REFUSAL);
    assert!(response.body.contains("`wait`"));
    assert_eq!(saturated.count_waiting_calls(), 0);
    assert_eq!(saturated.fixture.list_outcomes().await, ["in_flight", "queue"]);
}

#[tokio::test(start_paused = true)]
async fn queued_call_is_not_sent_after_key_is_frozen() {
    let mut saturated = SaturatedUpstream::start(100, "", 1).await;
    let call = saturated.enqueue_calls("a").await.remove(0);
    let store = &saturated.fixture.store;
    store.update_control(&ScopeId::Key("a".into()), |control| control.frozen_at = Some(store.now())).await.unwrap();
    saturated.serve_all_calls();
    assert_eq!(call.read_response().await.get_status_and_guard(), (403, Some("frozen")));
    assert_eq!(saturated.upstream.request_count(), 1);
}

#[tokio::test(start_paused = true)]
async fn queued_call_is_not_sent_after_key_is_revoked() {
    let mut saturated = SaturatedUpstream::start(100, "", 1).await;
    let call = saturated.enqueue_calls("a").await.remove(0);
    let store = &saturated.fixture.store;
    let key = Key::clone(&store.get_key_by_name("a").unwrap());
    saturated.fixture.save_key(Key { revoked_at_ms: Some(store.now()), ..key }).await;
    saturated.serve_all_calls();
    assert_eq!(call.read_response().await.get_status_and_guard(), (401, Some("auth")));
    assert_eq!(saturated.upstream.request_count(), 1);
}

#[tokio::test(start_paused = true)]
async fn reload_that_raises_concurrency_serves_queued_calls() {
    let saturated = SaturatedUpstream::start(100, "", 1).await;
    saturated.enqueue_calls("aaa").await;
    saturated.fixture.reload("", &format!("{PRIMARY}concurrency = 3"));
    saturated.fixture.run_until_idle().await;
    assert_eq!((saturated.upstream.request_count(), saturated.count_waiting_calls()), (3, 1));
}
