//! One call's concurrency permits and hold in the in-memory ledger.

use std::sync::Arc;

use spendstop_core::amounts::Amounts;
use spendstop_core::ledger::QuotaStatuses;
use spendstop_core::limits::Scope;
use spendstop_core::usage::Charge;
use spendstop_core::window::{Expiries, Millis};

use super::state::{LedgerState, SharedState};
use super::watchdog::stall_error;
use super::writer::PendingWrite;
use crate::backend::{BackendReservation, FinalCharge, HoldFuture, StoreFuture, ready_future};
use crate::scopes::ScopeList;
use crate::{CallAttribution, CallRecord, CallResult, ReserveResult, Result};

pub struct SqliteReservation {
    shared: Arc<SharedState>,
    /// The scopes with their limits. Empty for a resumed reservation, whose limits are not stored.
    scopes: Arc<[Scope]>,
    scope_list: ScopeList,
    attribution: Arc<CallAttribution>,
    /// True from the call's first hold attempt until it finishes or is deferred.
    has_permit: bool,
    hold: Option<Hold>,
}

struct Hold {
    call_id: i64,
    admitted_at_ms: Millis,
    expiries: Expiries,
    amounts: Amounts,
}

impl SqliteReservation {
    pub fn new(shared: Arc<SharedState>, scopes: Arc<[Scope]>, attribution: Arc<CallAttribution>) -> Self {
        let scope_list = ScopeList::new(&scopes, &attribution);
        Self { shared, scopes, scope_list, attribution, has_permit: false, hold: None }
    }

    /// Restores the hold of a call that an earlier process deferred.
    pub fn resume(shared: &Arc<SharedState>, call: &CallRecord) -> Result<Self> {
        let (mut state, now) = shared.load_and_lock(&call.scopes)?;
        let expiries = state.calendar.compute_expiries(call.time_ms);
        let amounts = call.result.charge.to_amounts();
        for (scope, windows) in call.scopes.iter() {
            state.ledger.restore_hold(scope, &windows.mask_expiries(&expiries), amounts, now);
        }
        Ok(Self {
            shared: shared.clone(),
            scopes: Arc::default(),
            scope_list: call.scopes.clone(),
            attribution: call.attribution.clone(),
            has_permit: false,
            hold: Some(Hold { call_id: call.id, admitted_at_ms: call.time_ms, expiries, amounts }),
        })
    }
}

fn release_permit(
    has_permit: &mut bool,
    scopes: &[Scope],
    state: &mut LedgerState,
    now: Millis,
) -> StoreFuture<QuotaStatuses> {
    if std::mem::take(has_permit) {
        state.ledger.release_concurrency_permit(scopes, now);
    }
    ready_future(Ok(state.ledger.get_quota_statuses(scopes, &Amounts::default(), now)))
}

impl BackendReservation for SqliteReservation {
    fn set_attribution(&mut self, attribution: Arc<CallAttribution>) {
        self.attribution = attribution;
    }

    fn hold(&mut self, worst_case: Charge, is_eligible: bool) -> HoldFuture<'_> {
        let Self { shared, scopes, scope_list, attribution, has_permit, hold } = self;
        Box::pin(async move {
            let amounts = worst_case.to_amounts();
            let mut sync = None;
            let try_hold = |state: &mut LedgerState, now| {
                if state.is_stalled {
                    return Err(stall_error());
                }
                if !*has_permit && let Err(error) = state.ledger.acquire_concurrency_permit(scopes, now) {
                    return Ok(ReserveResult::ConcurrencyLimited(error));
                }
                *has_permit = true;
                if !is_eligible {
                    return Ok(ReserveResult::InsufficientQuota(
                        state.ledger.get_quota_statuses(scopes, &amounts, now),
                    ));
                }
                let expiries = state.calendar.compute_expiries(now);
                let (is_held, statuses) = state.ledger.try_hold(scopes, amounts, &expiries, now);
                if !is_held {
                    return Ok(ReserveResult::InsufficientQuota(statuses));
                }
                state.last_call_id += 1;
                let call_id = state.last_call_id;
                let call = CallRecord::new_admitted(call_id, now, attribution.clone(), scope_list.clone(), worst_case);
                state.pending_writes.push(PendingWrite::InsertCall(call));
                *hold = Some(Hold { call_id, admitted_at_ms: now, expiries, amounts });
                sync = Some(shared.request_sync(state));
                Ok(ReserveResult::Held(statuses, now))
            };
            let result = shared.with_scopes_loaded(scopes, try_hold).await??;
            if let Some(sync) = sync {
                sync.await?;
            }
            Ok(result)
        })
    }

    fn defer(&mut self, note: String) -> StoreFuture<QuotaStatuses> {
        let (mut state, now) = self.shared.lock();
        if let Some(hold) = &self.hold {
            self.shared.enqueue_write(&mut state, PendingWrite::DeferCall(hold.call_id, note));
        }
        release_permit(&mut self.has_permit, &self.scopes, &mut state, now)
    }

    fn finish(&mut self, final_charge: Option<FinalCharge>) -> StoreFuture<QuotaStatuses> {
        let (mut state, now) = self.shared.lock();
        if let Some(hold) = self.hold.take() {
            let amounts = final_charge.map_or(Amounts::default(), |(charge, _)| charge.to_amounts());
            // A scope with a hold is never evicted, so all of these are loaded.
            state.touch_scopes(&self.scope_list);
            for (scope, windows) in self.scope_list.iter() {
                state.ledger.settle_hold(scope, &windows.mask_expiries(&hold.expiries), hold.amounts, amounts, now);
            }
            let latency_ms = Some((now - hold.admitted_at_ms).unsigned_abs());
            let write = final_charge.map_or(PendingWrite::VoidCall(hold.call_id), |(charge, outcome)| {
                PendingWrite::FinishCall(hold.call_id, CallResult { charge, outcome: outcome.into(), latency_ms })
            });
            self.shared.enqueue_write(&mut state, write);
        }
        release_permit(&mut self.has_permit, &self.scopes, &mut state, now)
    }
}
