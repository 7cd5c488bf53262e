//! The ledger: each scope's concurrency permits, holds and charges.

use std::pin::Pin;
use std::sync::Arc;

use spendstop_core::ledger::QuotaStatuses;
use spendstop_core::limits::Scope;
use spendstop_core::usage::Charge;

use super::StoreFuture;
use crate::{CallAttribution, CallRecord, Reservation, ReserveResult, Result};

/// Bounds the list behind `take_recovered_calls`, in case nothing reads it.
pub const MAX_RECOVERED_CALLS: usize = 10_000;

pub type HoldFuture<'a> = Pin<Box<dyn Future<Output = Result<ReserveResult>> + Send + 'a>>;

/// The final charge of a call, and its outcome for the call log.
pub type FinalCharge = (Charge, &'static str);

/// Keeps the balances of scopes.
///
/// An implementation must not match on the kind of a scope, or derive a call's scopes from its attribution. It stores
/// the reservation's [`ScopeList`](crate::scopes::ScopeList), and uses that list for every later settlement, crash
/// recovery and correction.
pub trait LedgerBackend {
    /// Creates a reservation that has no permit and no hold yet.
    fn new_reservation(&self, scopes: Arc<[Scope]>, attribution: Arc<CallAttribution>) -> Box<dyn BackendReservation>;

    fn get_quota_statuses(&self, scopes: Arc<[Scope]>) -> StoreFuture<QuotaStatuses>;

    /// Returns the reservations that a terminated process deferred, with their notes, each one once.
    fn take_deferred(&self) -> Vec<(Reservation, String)>;

    /// Returns the calls whose holds this process charged on behalf of a dead one, each one once.
    fn take_recovered_calls(&self) -> Vec<CallRecord>;
}

/// One call's concurrency permits and hold. Each method returns the quota statuses that follow its change.
pub trait BackendReservation: Send + Sync {
    /// Replaces the attribution that the next `hold` records.
    fn set_attribution(&mut self, attribution: Arc<CallAttribution>);
    /// Acquires the call's permits if it has none, and then holds `worst_case` if `is_eligible`.
    ///
    /// Unlike other writes, this one may start only when its future is polled.
    fn hold(&mut self, worst_case: Charge, is_eligible: bool) -> HoldFuture<'_>;

    /// Releases the permits, and keeps the hold open even after this process exits.
    fn defer(&mut self, note: String) -> StoreFuture<QuotaStatuses>;

    /// Releases the permits and the hold. Without a `final_charge`, the call is neither charged nor logged.
    fn finish(&mut self, final_charge: Option<FinalCharge>) -> StoreFuture<QuotaStatuses>;
}
