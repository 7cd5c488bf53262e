//! The call log and its rollups. Admitted calls enter the log through their reservations.

use std::sync::Arc;

use spendstop_core::money::Usd;
use spendstop_core::window::Millis;

use super::StoreFuture;
use crate::rollups::RollupRow;
use crate::{CallAttribution, CallPage, CallQuery, CallRecord, CallResult};

/// Refusals are logged without backpressure, so any beyond this queue length are dropped.
pub const MAX_PENDING_REFUSALS: usize = 10_000;

/// Stores calls and the rollups that are computed from them.
pub trait CallLogBackend {
    fn log_refusal(&self, attribution: Arc<CallAttribution>, result: CallResult);

    /// Returns one page of the calls that match `query` and were admitted or refused at `since_ms` or later.
    fn list_calls(&self, query: CallQuery, since_ms: Millis) -> StoreFuture<CallPage>;

    /// Replaces a finished call's cost in the log, the rollups and the ledger atomically. Returns the previous record,
    /// or `None` if the call is unknown, refused or in flight.
    fn correct_cost(&self, call_id: i64, cost: Usd, is_exact: bool) -> StoreFuture<Option<CallRecord>>;

    /// Returns the rows of the named rollups whose names start with `prefix`, and the calls that no rollup includes yet.
    fn read_rollups(&self, rollup_names: Vec<String>, prefix: String)
    -> StoreFuture<(Vec<RollupRow>, Vec<CallRecord>)>;
}
