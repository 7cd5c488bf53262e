//! Measures the CPU time per call of a shared store's server that syncs every write. It needs an idle machine:
//!
//! `cargo test --release -p spendstop-store --test server_cost -- --ignored --nocapture`

#[allow(dead_code, reason = "the contract tests use the other helpers")]
mod fixture;

use std::sync::Arc;

use spendstop_core::amounts::Resource;
use spendstop_core::limits::{Limits, Quota, Scope, ScopeId};
use spendstop_core::money::Usd;
use spendstop_core::usage::Charge;
use spendstop_core::window::Window;
use spendstop_store::{CallAttribution, Options, ReserveResult, Store};
use tokio::task::JoinSet;

use crate::fixture::{Server, StoreFixture};

const CONCURRENCY: usize = 64;
const CALL_COUNT: usize = 64_000;
const TARGET_MICROSECONDS: f64 = 40.0;

fn read_cpu_seconds(server: &Server) -> f64 {
    let info: String = server.query(&["INFO", "cpu"]);
    let fields = info.lines().filter_map(|line| line.split_once(':'));
    let cpu_fields = fields.filter(|(name, _)| matches!(*name, "used_cpu_sys" | "used_cpu_user"));
    cpu_fields.map(|(_, seconds)| seconds.parse::<f64>().unwrap()).sum()
}

/// Returns keys that share one policy, with a rate limit, two budgets and a concurrency limit.
fn build_clients(key_count: usize) -> Vec<(Arc<[Scope]>, Arc<CallAttribution>)> {
    let quotas =
        [(Resource::Requests, Window::Minute), (Resource::Spend, Window::Day), (Resource::Spend, Window::Month)];
    let quotas = quotas.map(|(resource, window)| Quota { resource, window, limit: Usd::from_dollars(1_000).0 }).into();
    let key_limits = Arc::new(Limits { quotas, concurrency: Some(100), ..Limits::default() });
    let no_limits = Arc::new(Limits::default());
    let get_limits = |id: &ScopeId| if let ScopeId::Key(_) = id { key_limits.clone() } else { no_limits.clone() };
    let build_client = |key_index| {
        let upstream = Some("openai".into());
        let model = Some("gpt-5-mini".into());
        let attribution =
            CallAttribution { key: format!("key-{key_index}").into(), upstream, model, ..CallAttribution::default() };
        (attribution.non_run_scope_ids().map(|id| Scope { limits: get_limits(&id), id }).collect(), attribution.into())
    };
    (0..key_count).map(build_client).collect()
}

async fn measure_microseconds_per_call(key_count: usize) -> f64 {
    let fixture = StoreFixture::valkey();
    let location = format!("redis://127.0.0.1:{}", fixture.server().port()).parse().unwrap();
    let store =
        Store::open(fixture.data_dir.path(), Options { location, clock: None, ..fixture.options() }).await.unwrap();
    let shared = Arc::new((store, build_clients(key_count)));
    let mut tasks = JoinSet::new();
    let initial_cpu_seconds = read_cpu_seconds(fixture.server());
    for (task_index, shared) in std::iter::repeat_n(shared, CONCURRENCY).enumerate() {
        tasks.spawn(async move {
            let (store, clients) = &*shared;
            for (scopes, attribution) in
                (task_index..CALL_COUNT).step_by(CONCURRENCY).map(|call_index| clients[call_index % key_count].clone())
            {
                let mut reservation = store.new_reservation(scopes, attribution);
                let charge = Charge::from_upper_bound(Usd(1_234_567));
                assert!(matches!(
                    reservation.hold(charge.saturating_add(charge), true).await,
                    Ok(ReserveResult::Held(..))
                ));
                reservation.settle(charge, "ok").await;
            }
        });
    }
    tasks.join_all().await;
    (read_cpu_seconds(fixture.server()) - initial_cpu_seconds) * 1e6 / CALL_COUNT as f64
}

#[tokio::test]
#[ignore = "a measurement"]
async fn hold_and_settlement_stay_within_server_cpu_target() {
    let single_key_microseconds = measure_microseconds_per_call(1).await;
    let many_keys_microseconds = measure_microseconds_per_call(1_000).await;
    println!("{single_key_microseconds:.1} µs a call on one key, and {many_keys_microseconds:.1} µs on 1,000 keys");
    assert!(single_key_microseconds.max(many_keys_microseconds) <= TARGET_MICROSECONDS);
}
