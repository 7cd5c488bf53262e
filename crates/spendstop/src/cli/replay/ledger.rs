//! Quota balances and concurrency permits, driven by the log's timestamps.

use std::sync::Arc;

use foldhash::HashMap;
use spendstop_core::amounts::{Amounts, Resource};
use spendstop_core::ledger::{Ledger, QuotaStatuses};
use spendstop_core::limits::{Scope, ScopeId};
use spendstop_core::policy::OnConcurrencyLimit;
use spendstop_core::refusal::Guard;
use spendstop_core::window::{Calendar, Millis};
use spendstop_detect::watch::CallStatus;
use spendstop_gateway::settings::Settings;

use super::timeline::Burst;
use super::timer_queue::TimerQueue;

/// An in-memory ledger that admits calls in bulk.
pub struct ReplayLedger {
    ledger: Ledger,
    calendar: Calendar,
    in_flight_counts: HashMap<ScopeId, u64>,
    /// The number of permits that a scope releases at each scheduled time.
    permit_releases: TimerQueue<(ScopeId, u64)>,
}

impl ReplayLedger {
    pub fn new(settings: &Settings) -> Self {
        let calendar = Calendar::new(settings.time_zone.clone());
        Self {
            ledger: Ledger::default(),
            calendar,
            in_flight_counts: HashMap::default(),
            permit_releases: TimerQueue::new(),
        }
    }

    /// Charges as many of the burst's calls as the limits allow, and returns that count. For each guard that refuses
    /// calls, `on_refusal` receives the refused count, the guard and the settings table that has the limit.
    pub fn admit_burst(&mut self, burst: &Burst, mut on_refusal: impl FnMut(u64, Guard, &str)) -> u64 {
        let group = burst.group;
        let caller = &burst.group.caller;
        if group.status == CallStatus::Refused {
            return 0;
        }
        if let Some(guard) = group.refusing_guard {
            on_refusal(burst.call_count, guard, &caller.policy.limits.settings_table);
            return 0;
        }
        let scopes_with_user = group
            .user_scope
            .as_ref()
            .map(|user_scope| [user_scope].into_iter().chain(&*caller.scopes).cloned().collect());
        let scopes: &Arc<[Scope]> = scopes_with_user.as_ref().unwrap_or(&caller.scopes);
        let mut admitted_count = burst.call_count;
        let mut apply_limit = |max_calls: u64, guard, scope: &Scope| {
            if max_calls < admitted_count {
                on_refusal(admitted_count - max_calls, guard, &scope.limits.settings_table);
                admitted_count = max_calls;
            }
        };
        self.advance_to(burst.start_ms);
        // A call that waits for a permit is assumed to get one.
        let refuses_excess_calls = caller.policy.on_concurrency_limit == OnConcurrencyLimit::Refuse;
        let limited_scopes = scopes.iter().filter_map(|scope| Some((scope, scope.limits.concurrency?)));
        for (scope, max_concurrency) in limited_scopes.filter(|_| refuses_excess_calls) {
            let free_permit_count = max_concurrency.saturating_sub(self.in_flight_count(&scope.id));
            apply_limit(
                scale_by_ratio(burst.call_count, free_permit_count, estimate_concurrency(burst)),
                Guard::Concurrency,
                scope,
            );
        }
        let amounts_per_call = group.amounts_per_call();
        let mut quota_statuses = self.get_quota_statuses(scopes, burst.start_ms);
        // As in the gateway, an exhausted budget is reported before any other quota.
        quota_statuses.sort_by_key(|quota_status| quota_status.quota.resource != Resource::Spend);
        for quota_status in quota_statuses {
            let max_calls = quota_status
                .available_amount()
                .checked_div(amounts_per_call[quota_status.quota.resource])
                .unwrap_or(u64::MAX);
            apply_limit(
                max_calls,
                Guard::from_resource(quota_status.quota.resource),
                &scopes[quota_status.scope_index],
            );
        }
        self.charge_calls(scopes, burst, admitted_count);
        admitted_count
    }

    /// Releases the permits of the calls that have completed by `now_ms`.
    pub fn advance_to(&mut self, now_ms: Millis) {
        while let Some((scope_id, permit_count)) = self.permit_releases.pop_due(now_ms) {
            match self.in_flight_counts.get_mut(&scope_id) {
                Some(in_flight_count) if *in_flight_count > permit_count => *in_flight_count -= permit_count,
                _ => drop(self.in_flight_counts.remove(&scope_id)),
            }
        }
        // Acquiring a permit for no scopes makes the ledger evict end users whose windows have expired.
        let _ = self.ledger.acquire_concurrency_permit(&[], now_ms);
    }

    /// Charges `call_count` of the burst's calls without checking the limits.
    pub fn charge_calls(&mut self, scopes: &[Scope], burst: &Burst, call_count: u64) {
        if call_count == 0 {
            return;
        }
        let amounts_per_call = burst.group.amounts_per_call();
        let expiries = self.calendar.compute_expiries(burst.start_ms);
        let total_amounts = Amounts {
            requests: call_count,
            tokens: amounts_per_call.tokens.saturating_mul(call_count),
            spend: amounts_per_call.spend.saturating_mul(call_count),
        };
        let permit_count = estimate_concurrency(burst);
        let latency_ms = burst.group.latency_ms as Millis;
        // Calls that share a permit sequentially keep it until the next burst starts.
        let release_ms = burst.start_ms + if permit_count < burst.call_count { burst.duration_ms } else { latency_ms };
        for Scope { id, limits } in scopes {
            self.ledger.settle_hold(
                id,
                &limits.limited_windows().mask_expiries(&expiries),
                Amounts::default(),
                total_amounts,
                burst.start_ms,
            );
            if limits.concurrency.is_some() && latency_ms > 0 {
                let permit_count = scale_by_ratio(permit_count, call_count, burst.call_count).max(1);
                let in_flight_count = self.in_flight_counts.entry(id.clone()).or_default();
                *in_flight_count = in_flight_count.saturating_add(permit_count);
                self.permit_releases.schedule(release_ms, (id.clone(), permit_count));
            }
        }
    }

    pub fn get_quota_statuses(&mut self, scopes: &[Scope], now_ms: Millis) -> QuotaStatuses {
        self.ledger.get_quota_statuses(scopes, &Amounts::default(), now_ms)
    }

    pub fn in_flight_count(&self, scope_id: &ScopeId) -> u64 {
        self.in_flight_counts.get(scope_id).copied().unwrap_or(0)
    }
}

/// Estimates how many of the burst's calls are in flight at the same time.
fn estimate_concurrency(burst: &Burst) -> u64 {
    let total_latency_ms = u128::from(burst.group.latency_ms) * u128::from(burst.call_count);
    total_latency_ms.div_ceil(burst.duration_ms.max(1) as u128).clamp(1, burst.call_count.into()) as u64
}

/// Returns `amount * numerator / denominator`, limited to `amount`.
fn scale_by_ratio(amount: u64, numerator: u64, denominator: u64) -> u64 {
    if numerator >= denominator {
        amount
    } else {
        (u128::from(amount) * u128::from(numerator) / u128::from(denominator)) as u64
    }
}
