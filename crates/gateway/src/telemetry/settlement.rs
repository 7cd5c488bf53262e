//! The event that every call produces exactly once.

use spendstop_core::ledger::QuotaStatus;
use spendstop_core::limits::Scope;
use spendstop_core::policy::Policy;
use spendstop_core::usage::Charge;
use spendstop_core::window::Millis;
use spendstop_detect::watch::{CallStatus, Sketch};
use spendstop_store::CallAttribution;

/// A call that has ended. Metrics, traces, anomaly detectors and budget alerts consume this and nothing else.
pub struct Settlement<'a> {
    pub attribution: &'a CallAttribution,
    /// `None` for another process's call whose policy is not known.
    pub policy: Option<&'a Policy>,
    pub charge: Charge,
    /// The outcome in the call log.
    pub outcome: &'static str,
    pub status: CallStatus,
    pub started_at: Millis,
    pub ended_at: Millis,
    pub scopes: &'a [Scope],
    /// The quotas of `scopes` after the call. Empty if the store was not queried or is unreachable.
    pub quota_statuses: &'a [QuotaStatus],
    pub prompt_sketch: Option<Sketch>,
}
