//! One call's handle to its permits and hold. Each method queues a command for the worker.

use std::sync::Arc;

use spendstop_core::ledger::QuotaStatuses;
use spendstop_core::limits::Scope;
use spendstop_core::usage::Charge;
use spendstop_core::window::WindowSet;

use super::command::{Command, ReservationChange};
use super::command_queue::{CommandQueue, response_channel};
use super::stored_call::StoredCall;
use crate::backend::{BackendReservation, FinalCharge, HoldFuture, StoreFuture};
use crate::scopes::ScopeList;
use crate::{CallAttribution, CallRecord};

pub struct ValkeyReservation {
    queue: Arc<CommandQueue>,
    id: u64,
    /// Empty for a resumed reservation, whose limits are not stored.
    scopes: Arc<[Scope]>,
    attribution: Arc<CallAttribution>,
    /// Until a hold is queued there is nothing to release, so calls that are refused during an outage queue nothing.
    has_queued_hold: bool,
}

impl ValkeyReservation {
    pub fn new(queue: Arc<CommandQueue>, id: u64, scopes: Arc<[Scope]>, attribution: Arc<CallAttribution>) -> Self {
        Self { queue, id, scopes, attribution, has_queued_hold: false }
    }

    /// Creates the handle of a deferred call that this node has adopted.
    pub fn resume(queue: Arc<CommandQueue>, call: &StoredCall) -> Self {
        let attribution = call.attribution.clone();
        Self { queue, id: call.reservation_id, scopes: Arc::default(), attribution, has_queued_hold: true }
    }

    /// A sliding window is counted only where it has a quota, because each one costs CPU time on the server.
    fn build_hold_record(&self, worst_case: Charge) -> StoredCall {
        let select_windows = |scope: &Scope| {
            WindowSet(scope.tracked_windows().0 & (scope.limits.limited_windows().0 | WindowSet::DAY_AND_LONGER.0))
        };
        let windows = self.scopes.iter().map(select_windows).collect();
        let scope_list = ScopeList::new(&self.scopes, &self.attribution);
        let call = CallRecord::new_admitted(0, 0, self.attribution.clone(), scope_list, worst_case);
        StoredCall { has_permit: true, ..StoredCall::new(self.id, call, windows) }
    }

    fn submit_change(&self, change: ReservationChange) -> StoreFuture<QuotaStatuses> {
        let change = self.has_queued_hold.then_some((self.id, change));
        self.queue.request(|sender| Command::GetStatuses { change, scopes: self.scopes.clone(), sender })
    }
}

impl BackendReservation for ValkeyReservation {
    fn set_attribution(&mut self, attribution: Arc<CallAttribution>) {
        self.attribution = attribution;
    }

    fn hold(&mut self, worst_case: Charge, is_eligible: bool) -> HoldFuture<'_> {
        let call = self.build_hold_record(worst_case);
        let (sender, response) = response_channel();
        let command = Command::Hold { call, scopes: self.scopes.clone(), is_eligible, sender };
        self.has_queued_hold |= self.queue.enqueue(command);
        response
    }

    fn defer(&mut self, note: String) -> StoreFuture<QuotaStatuses> {
        self.submit_change(ReservationChange::Defer(note))
    }

    fn finish(&mut self, final_charge: Option<FinalCharge>) -> StoreFuture<QuotaStatuses> {
        self.submit_change(ReservationChange::Finish(final_charge, self.queue.now()))
    }
}
