//! One call's concurrency permits and hold. A `Reservation` releases them exactly once, at the latest on drop.

use std::sync::Arc;

use spendstop_core::ledger::{ConcurrencyLimitError, QuotaStatuses};
use spendstop_core::usage::Charge;
use spendstop_core::window::Millis;

use crate::backend::{BackendReservation, FinalCharge};
use crate::{CallAttribution, CallRecord, Result};

/// The outcome that is logged for a reservation that is dropped after its request was sent.
const CANCELLED: &str = "cancelled";

/// One call's entry in the ledger. End it with [`Self::settle`], [`Self::void`] or [`Self::defer`].
///
/// If it is dropped instead, it is voided before [`Self::mark_sent`], and charged its full hold afterwards.
pub struct Reservation {
    backend: Box<dyn BackendReservation>,
    attribution: Arc<CallAttribution>,
    active_hold: Option<(Charge, Millis)>,
    state: ReservationState,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum ReservationState {
    Unsent,
    Sent,
    /// Settled, voided or deferred, so drop has nothing to release. Another process resumes a deferred reservation.
    Released,
}

/// The result of [`Reservation::hold`].
#[derive(Debug)]
pub enum ReserveResult {
    /// The hold was taken at the given time, and is durable.
    Held(QuotaStatuses, Millis),
    /// No hold was taken, but the call has its concurrency permits.
    InsufficientQuota(QuotaStatuses),
    /// The call has neither permits nor a hold.
    ConcurrencyLimited(ConcurrencyLimitError),
}

impl Reservation {
    pub(crate) fn new(backend: Box<dyn BackendReservation>, attribution: Arc<CallAttribution>) -> Self {
        Self { backend, attribution, active_hold: None, state: ReservationState::Unsent }
    }

    /// Wraps the reservation of a call that another process deferred.
    pub(crate) fn resume(backend: Box<dyn BackendReservation>, call: CallRecord) -> Self {
        Self {
            backend,
            attribution: call.attribution,
            active_hold: Some((call.result.charge, call.time_ms)),
            state: ReservationState::Released,
        }
    }

    /// Replaces the attribution before the hold is taken. `attribution` must have the same scopes.
    pub fn set_attribution(&mut self, attribution: Arc<CallAttribution>) {
        assert!(self.active_hold.is_none(), "the attribution is recorded with the hold");
        self.backend.set_attribution(attribution.clone());
        self.attribution = attribution;
    }

    pub fn attribution(&self) -> &Arc<CallAttribution> {
        &self.attribution
    }

    /// Returns the held amount and the admission time, or zeros if there is no hold.
    pub fn current_hold(&self) -> (Charge, Millis) {
        self.active_hold.unwrap_or((Charge::ZERO, 0))
    }

    /// Holds `worst_case` in every scope atomically. If `is_eligible` is false, as for a call that is behind others in
    /// a wait queue, it only acquires the permits and returns the quota statuses.
    pub async fn hold(&mut self, worst_case: Charge, is_eligible: bool) -> Result<ReserveResult> {
        assert!(self.active_hold.is_none(), "`hold` was called on a reservation that already has a hold");
        let result = self.backend.hold(worst_case, is_eligible).await?;
        if let ReserveResult::Held(_, admitted_at_ms) = result {
            self.active_hold = Some((worst_case, admitted_at_ms));
        }
        Ok(result)
    }

    /// Records that the provider may bill the call, so that dropping the reservation charges its hold.
    pub fn mark_sent(&mut self) {
        self.state = ReservationState::Sent;
    }

    /// Releases the call's permits and keeps its hold until it is settled, even across a restart.
    pub fn defer(&mut self, note: String) -> impl Future<Output = QuotaStatuses> + use<> {
        self.state = ReservationState::Released;
        let deferral = self.backend.defer(note);
        async { deferral.await.unwrap_or_default() }
    }

    /// Replaces the hold with `charge`, and returns the resulting quota statuses.
    ///
    /// If the store is unavailable, the statuses are empty and the charge is applied when the store recovers.
    pub fn settle(self, charge: Charge, outcome: &'static str) -> impl Future<Output = QuotaStatuses> {
        self.finish(Some((charge, outcome)))
    }

    /// Releases the permits and the hold without a charge. Use it only for a call that cannot have been billed.
    pub fn void(self) -> impl Future<Output = QuotaStatuses> {
        self.finish(None)
    }

    fn finish(mut self, final_charge: Option<FinalCharge>) -> impl Future<Output = QuotaStatuses> {
        self.state = ReservationState::Released;
        let statuses = self.backend.finish(final_charge);
        async { statuses.await.unwrap_or_default() }
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        match self.state {
            ReservationState::Unsent => drop(self.backend.finish(None)),
            ReservationState::Sent => drop(self.backend.finish(Some((self.current_hold().0, CANCELLED)))),
            ReservationState::Released => {}
        }
    }
}
