//! Anomaly detection against each subject's baseline: surges, slow spend increases, failures and sweeps.
//!
//! Each process adds its calls to a [`SampleAggregator`], and periodically drains one [`SampleBatch`] per [`Subject`].
//! A subject's [`History`] ingests the batches of all processes, and reports which alerts open and close.

mod aggregator;
mod baseline;
mod distributed_sweep;
mod failures;
mod finding;
mod history;
mod profile;
mod rules;
mod sketch;
mod slow_spend;
mod subject;
mod surge;
mod sweep;

use spendstop_core::window::Millis;

pub use self::aggregator::{CallSample, CallStatus, SampleAggregator, SampleBatch};
pub use self::finding::{AlertChange, Finding, Signal};
pub use self::history::{History, HistoryDecodeError};
pub use self::sketch::Sketch;
pub use self::subject::Subject;

/// The length of the slots in which usage is evaluated. Slots are aligned to the Unix epoch.
pub const SLOT_MS: Millis = 600_000;
/// How long a slot accepts other nodes' batches after its end. Late samples count toward the next slot.
pub const GRACE_PERIOD_MS: Millis = 90_000;

const HOUR_MS: Millis = 3_600_000;
const DAY_MS: Millis = 24 * HOUR_MS;
/// A usage alert closes after this duration, and its level becomes the new baseline.
const REBASELINE_AFTER_MS: Millis = DAY_MS;
