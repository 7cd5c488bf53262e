//! Runs the real admission and settlement code under every kind of fault, and checks it against an independent bill.
//!
//! `SIMULATOR_CALLS` is the number of calls that each store must admit, and `SIMULATOR_SEED` is the seed of the first
//! simulation. A seed fixes the random choices, but not the progress of a store's threads when a fault is injected.

mod audit;
mod bill;
mod call;
#[allow(dead_code, reason = "the contract tests use the other helpers")]
#[path = "../fixture/mod.rs"]
mod fixture;
mod node;
mod settings;
mod simulation;

use std::collections::BTreeMap;

use crate::fixture::StoreFixture;
use crate::simulation::Simulation;

/// Each simulation starts with an empty store, and ends with an audit of every call.
const CALLS_PER_SIMULATION: u64 = 8_000;

/// How often each event occurred.
#[derive(Debug, Default)]
pub struct EventCounts(BTreeMap<&'static str, u64>);

impl EventCounts {
    pub fn increment(&mut self, event: &'static str) {
        *self.0.entry(event).or_default() += 1;
    }

    pub fn count(&self, event: &str) -> u64 {
        self.0.get(event).copied().unwrap_or(0)
    }
}

fn read_env_u64(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |text| text.parse().unwrap_or_else(|error| panic!("{name}: {error}")))
}

async fn run_simulations(create_fixture: fn() -> StoreFixture) {
    let target_call_count = read_env_u64("SIMULATOR_CALLS", 5_000);
    let mut seed = read_env_u64("SIMULATOR_SEED", 1);
    let mut events = EventCounts::default();
    while events.count("admitted") < target_call_count {
        let admitted_count = events.count("admitted");
        println!("seed {seed}, after {admitted_count} calls");
        Simulation::new(create_fixture(), seed, &mut events)
            .await
            .run(target_call_count.min(admitted_count + CALLS_PER_SIMULATION))
            .await;
        seed += 1;
    }
    println!("{events:#?}");
}

#[tokio::test]
async fn single_gateway_on_sqlite_stays_within_limits() {
    run_simulations(StoreFixture::sqlite).await;
}

#[tokio::test]
async fn three_gateways_on_valkey_stay_within_limits() {
    run_simulations(StoreFixture::valkey).await;
}
