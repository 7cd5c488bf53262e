//! Helpers that make calls and read their totals in whole dollars.

use std::sync::Arc;

use spendstop_core::amounts::Resource;
use spendstop_core::ledger::QuotaStatuses;
use spendstop_core::limits::{Limits, Quota, Scope, ScopeId};
use spendstop_core::money::{NANOS_PER_DOLLAR, Usd};
use spendstop_core::usage::Charge;
use spendstop_core::window::Window;
use spendstop_store::{
    CallAttribution, CallQuery, CallRecord, CallResult, Reservation, ReserveResult, Store, UsageQuery,
};

/// A call's attribution, and its scopes with their limits.
#[derive(Clone)]
pub struct Client {
    pub attribution: CallAttribution,
    pub scopes: Vec<Scope>,
}

pub fn dollars(dollars: u64) -> Charge {
    Charge { cost: Usd::from_dollars(dollars), ..Charge::ZERO }
}

pub fn quota_limits(resource: Resource, window: Window, limit: u64) -> Limits {
    Limits { quotas: vec![Quota { resource, window, limit }], ..Limits::default() }
}

pub fn budget_limits(windows: &[Window], dollars: u64) -> Limits {
    let build_quota = |&window| Quota { resource: Resource::Spend, window, limit: Usd::from_dollars(dollars).0 };
    Limits { quotas: windows.iter().map(build_quota).collect(), ..Limits::default() }
}

/// Returns a client of key `a`, which may spend $10 a minute, $10 a day and $10 in total.
pub fn default_client() -> Client {
    Client::for_key("a").with_limits("key", budget_limits(&[Window::Minute, Window::Day, Window::Total], 10))
}

impl Client {
    pub fn new(attribution: CallAttribution) -> Self {
        let scopes = attribution.non_run_scope_ids().map(|id| Scope { id, limits: Arc::default() }).collect();
        Self { attribution, scopes }
    }

    pub fn for_key(key: &str) -> Self {
        Self::new(CallAttribution { key: key.into(), ..CallAttribution::default() })
    }

    pub fn with_limits(mut self, kind: &str, limits: Limits) -> Self {
        self.scopes.iter_mut().find(|scope| scope.id.to_parts().0 == kind).unwrap().limits = limits.into();
        self
    }

    pub fn for_user(mut self, user: &str, limits: Limits) -> Self {
        self.attribution.user = Some(user.into());
        self.attribution.user_windows = Some(limits.limited_windows());
        self.scopes
            .insert(0, Scope { id: ScopeId::for_user(&self.attribution.key, Some(user)), limits: limits.into() });
        self
    }

    /// Adds the run `id` and its ancestors as scopes, each with `limits`.
    pub fn in_run(mut self, id: &str, limits: Limits) -> Self {
        self.attribution.run = Some(id.into());
        self.attribution.run_id = Some(id.into());
        for id in spendstop_core::run::iter_chain_ids(id) {
            self.scopes.insert(0, Scope { id: ScopeId::Run(id.into()), limits: limits.clone().into() });
        }
        self
    }

    pub fn new_reservation(&self, store: &Store) -> Reservation {
        store.new_reservation(self.scopes.clone().into(), self.attribution.clone().into())
    }

    pub async fn try_hold(&self, store: &Store, worst_case: Charge) -> (ReserveResult, Reservation) {
        let mut reservation = self.new_reservation(store);
        (reservation.hold(worst_case, true).await.unwrap(), reservation)
    }

    pub async fn hold(&self, store: &Store, worst_case_dollars: u64) -> Option<Reservation> {
        let (result, reservation) = self.try_hold(store, dollars(worst_case_dollars)).await;
        matches!(result, ReserveResult::Held(..)).then_some(reservation)
    }

    pub async fn charge(&self, store: &Store, charge: Charge) {
        let (result, reservation) = self.try_hold(store, charge).await;
        assert!(matches!(result, ReserveResult::Held(..)), "{result:?}");
        reservation.settle(charge, "ok").await;
    }

    pub async fn spend(&self, store: &Store, cost_dollars: u64) {
        self.charge(store, dollars(cost_dollars)).await;
    }

    pub async fn get_statuses(&self, store: &Store) -> QuotaStatuses {
        store.get_quota_statuses(self.scopes.clone().into()).await.unwrap()
    }

    /// Returns the dollars spent in each quota.
    pub async fn get_spent_dollars(&self, store: &Store) -> Vec<u64> {
        self.get_statuses(store).await.iter().map(|status| status.spent / NANOS_PER_DOLLAR).collect()
    }

    pub async fn get_held_dollars(&self, store: &Store) -> Vec<u64> {
        self.get_statuses(store).await.iter().map(|status| status.held / NANOS_PER_DOLLAR).collect()
    }
}

pub fn log_refusal(store: &Store, client: &Client, guard: &'static str) {
    let result = CallResult { charge: Charge::ZERO, outcome: guard.into(), latency_ms: None };
    store.log_refusal(client.attribution.clone().into(), result);
}

/// Returns the dollars that `default_client` has spent in the minute, the day and in total, and then the total of the
/// usage report.
pub async fn get_spent_totals(store: &Store) -> Vec<u64> {
    let report = store.get_usage(&UsageQuery::default()).await.unwrap();
    let reported_dollars = report.iter().map(|(_, row)| row.spent_usd.0).sum::<u64>() / NANOS_PER_DOLLAR;
    [default_client().get_spent_dollars(store).await, vec![reported_dollars]].concat()
}

pub async fn read_log(store: &Store) -> Vec<CallRecord> {
    store.list_calls(CallQuery { limit: Some(u32::MAX), ..CallQuery::default() }).await.unwrap().calls
}

pub async fn read_outcomes(store: &Store) -> Vec<String> {
    read_log(store).await.into_iter().map(|call| call.result.outcome.into()).collect()
}
