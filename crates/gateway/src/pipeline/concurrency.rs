//! Refuses or queues a call that exceeds `concurrency` or `run.fanout`, as `on_concurrency_limit` selects.

use spendstop_core::admission;
use spendstop_core::policy::OnConcurrencyLimit;
use spendstop_core::refusal::Refusal;
use tokio::time::Instant;

use super::caller::Caller;
use crate::state::pending_bodies::{MAX_QUEUED_CALLS, PendingBodyPermit};
use crate::state::wait_queue::BudgetWaiter;

/// Why a call has no concurrency permit. Each variant has the index of the scope.
#[derive(Clone, Copy)]
pub enum PermitShortage {
    /// The ledger denied the permit.
    LimitReached(usize),
    /// An earlier call is queued for a permit, so the ledger was not asked.
    EarlierWaiter(usize),
}

/// Returns when the call should try again. `queue_permit` counts the call towards [`MAX_QUEUED_CALLS`].
pub async fn wait_for_permit(
    caller: &Caller<'_>,
    waiter: &mut BudgetWaiter,
    queue_permit: &mut Option<PendingBodyPermit>,
    shortage: PermitShortage,
    wait_deadline: Instant,
) -> Result<(), Refusal> {
    let policy = caller.policy();
    let (PermitShortage::LimitReached(scope_index) | PermitShortage::EarlierWaiter(scope_index)) = shortage;
    let scope = &waiter.scopes[scope_index];
    let refuse_with_detail = |detail: String| {
        let refusal = admission::build_concurrency_refusal(scope);
        Err(refusal.with_advice(&format!(" {detail}")))
    };
    if policy.on_concurrency_limit == OnConcurrencyLimit::Refuse {
        return Err(admission::build_concurrency_refusal(scope));
    }
    if Instant::now() >= wait_deadline {
        let setting = policy.describe_setting("wait");
        return refuse_with_detail(format!("This call waited {}; to wait longer, raise {setting}.", policy.wait));
    }
    if queue_permit.is_none() {
        let queued_bodies = &caller.gateway.shared.queued_bodies;
        *queue_permit = queued_bodies.try_acquire_permit(&caller.identity.rate_limit_key(), MAX_QUEUED_CALLS);
        if queue_permit.is_none() {
            return refuse_with_detail(format!("The key's queue of {MAX_QUEUED_CALLS} waiting calls is full."));
        }
    }
    let full_scope = matches!(shortage, PermitShortage::LimitReached(_)).then(|| scope.id.clone());
    waiter.wait_for_permit(full_scope.as_slice(), wait_deadline).await;
    Ok(())
}
