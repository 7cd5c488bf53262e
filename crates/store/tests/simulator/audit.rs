//! Checks the store's final state against the calls that the simulation made.

use std::collections::HashMap;
use std::sync::Arc;

use spendstop_core::amounts::Amounts;
use spendstop_core::ledger::QuotaStatus;
use spendstop_core::limits::{Limits, Scope, ScopeId};
use spendstop_core::usage::Charge;
use spendstop_core::window::{Millis, Window};
use spendstop_store::{CallAttribution, CallQuery, CallRecord, ReserveResult, Store, UsageQuery};

use crate::EventCounts;
use crate::bill::Bill;
use crate::settings::{Settings, iter_scope_ids};

/// A hold that the store confirmed.
#[derive(Debug)]
pub struct ExpectedHold {
    pub attribution: Arc<CallAttribution>,
    pub admitted_at_ms: Millis,
    pub held_nanos: u64,
    pub billed_nanos: u64,
    /// `None` if the call is never sent.
    pub charge: Option<Charge>,
    /// Whether the store has confirmed the settlement. If not, a crash may have left the call charged its hold.
    pub is_confirmed: bool,
}

#[derive(Default)]
pub struct Audit {
    pub holds: Vec<ExpectedHold>,
    /// Hold requests with no response, by attribution and amount. Each may be in the log, charged its hold or nothing.
    pub unacknowledged_counts: HashMap<(Arc<CallAttribution>, u64), usize>,
}

/// Checks that spent plus held covers the bill, which must be true at all times. `statuses` are those of `scopes`.
pub fn assert_bill_is_covered(bill: &Bill, scopes: &[Scope], statuses: &[QuotaStatus]) {
    for status in statuses.iter().filter(|status| status.quota.window == Window::Total) {
        let scope = &scopes[status.scope_index].id;
        let billed_amount = bill.get_total(scope, status.quota.resource);
        assert!(
            billed_amount <= status.spent + status.held,
            "{scope} is billed {billed_amount}, which exceeds its ledger: {status:?}"
        );
    }
}

async fn read_full_log(store: &Store) -> Vec<CallRecord> {
    let mut calls = Vec::new();
    let mut after = None;
    loop {
        let page = store.list_calls(CallQuery { after, limit: Some(u32::MAX), ..CallQuery::default() }).await.unwrap();
        calls.extend(page.calls);
        after = page.next;
        if after.is_none() {
            return calls;
        }
    }
}

impl Audit {
    /// Call it when no call is open.
    pub async fn assert_final_state(&self, store: &Store, settings: &Settings, events: &mut EventCounts) {
        let log = read_full_log(store).await;
        self.assert_each_hold_ended_once(&log, events);
        assert_ledger_equals_log(store, &settings.all_scopes(), &log).await;
        for attribution in settings.attributions() {
            assert_no_permit_leaked(store, attribution).await;
        }
    }

    /// Calls are matched by attribution, time and hold. The few that are equal in all three are checked as a group.
    fn assert_each_hold_ended_once(&self, log: &[CallRecord], events: &mut EventCounts) {
        let mut groups = HashMap::<_, (Vec<_>, Vec<_>)>::new();
        self.holds.iter().for_each(|hold| {
            groups.entry((&hold.attribution, hold.admitted_at_ms, hold.held_nanos)).or_default().0.push(hold)
        });
        log.iter().for_each(|call| {
            groups.entry((&call.attribution, call.time_ms, call.held_cost.0)).or_default().1.push(call)
        });
        for ((attribution, _, held_nanos), (holds, mut calls)) in groups {
            let orphaned_calls = calls.iter().filter(|call| call.result.outcome == "gateway_died");
            orphaned_calls.for_each(|_| events.increment("charged for a dead gateway"));
            let unacknowledged_count =
                self.unacknowledged_counts.get(&(attribution.clone(), held_nanos)).copied().unwrap_or(0);
            assert!(calls.len() <= holds.len() + unacknowledged_count, "{holds:?} ended more than once: {calls:?}");
            calls.retain(|call| call.result.outcome != "not_sent");
            assert!(calls.len() >= holds.iter().flat_map(|hold| hold.charge).count(), "{holds:?} is not in the log");
            let sum_holds =
                |get_amount: fn(&ExpectedHold) -> u64| holds.iter().map(|hold| get_amount(hold)).sum::<u64>();
            let recorded_nanos: u64 = calls.iter().map(|call| call.result.charge.cost.0).sum();
            assert!(
                sum_holds(|hold| hold.billed_nanos) <= recorded_nanos,
                "{holds:?} is billed more than was recorded: {calls:?}"
            );
            let max_nanos = sum_holds(|hold| if hold.is_confirmed { hold.cost() } else { hold.held_nanos })
                + held_nanos * unacknowledged_count as u64;
            let expected_range = sum_holds(ExpectedHold::cost)..=max_nanos;
            assert!(expected_range.contains(&recorded_nanos), "{holds:?} is recorded wrongly: {calls:?}");
        }
    }
}

impl ExpectedHold {
    fn cost(&self) -> u64 {
        self.charge.map_or(0, |charge| charge.cost.0)
    }
}

async fn assert_ledger_equals_log(store: &Store, scopes: &Arc<[Scope]>, log: &[CallRecord]) {
    let mut logged_amounts = HashMap::<_, Amounts>::new();
    for call in log.iter().filter(|call| call.result.outcome != "not_sent") {
        iter_scope_ids(&call.attribution)
            .for_each(|scope| *logged_amounts.entry(scope).or_default() += call.result.charge.to_amounts());
    }
    for status in store.get_quota_statuses(scopes.clone()).await.unwrap() {
        let scope = &scopes[status.scope_index].id;
        assert_eq!(status.held, 0, "{scope} has a hold that never ended");
        if status.quota.window == Window::Total {
            let logged_amount = logged_amounts.get(scope).map_or(0, |amounts| amounts[status.quota.resource]);
            assert_eq!(status.spent, logged_amount, "the ledger of {scope} differs from the log");
        }
    }
    let usage = store.get_usage(&UsageQuery::default()).await.unwrap().remove(0).1;
    let deployment_amounts = logged_amounts[&ScopeId::Deployment];
    assert_eq!(
        (usage.requests, usage.spent_usd),
        (deployment_amounts.requests, deployment_amounts.spend),
        "the report differs from the log"
    );
}

async fn assert_no_permit_leaked(store: &Store, attribution: &Arc<CallAttribution>) {
    let limits = Arc::new(Limits { concurrency: Some(1), ..Limits::default() });
    let scopes = iter_scope_ids(attribution).map(|id| Scope { id, limits: limits.clone() }).collect();
    let result = store.new_reservation(scopes, attribution.clone()).hold(Charge::ZERO, false).await.unwrap();
    assert!(
        matches!(result, ReserveResult::InsufficientQuota(_)),
        "a concurrency permit of {attribution:?} has leaked: {result:?}"
    );
}
