//! The audit log, which records the actor, subject and reason of each runtime change.

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use spendstop_core::window::{DAY_MS, Millis, to_timestamp};
use spendstop_store::{Document, Store};

use crate::secret::{self, redact_secrets};
use crate::settings::redact_key_patterns;

const RETENTION_MS: Millis = 400 * DAY_MS;
const MAX_REASON_CHARS: usize = 1_000;

/// One change in the audit log.
#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema)]
pub struct AuditEntry {
    #[schemars(with = "spendstop_core::window::TimeSchema")]
    pub time: Timestamp,
    /// `admin API`, `command line` or `detector`.
    #[serde(rename = "by")]
    pub actor: String,
    pub action: String,
    pub subject: String,
    pub detail: Option<String>,
    pub reason: Option<String>,
}

impl Document for AuditEntry {
    const KIND: &'static str = "audit";
}

impl AuditEntry {
    /// Sets `time` to the current time, masks secrets, stores the entry, and waits until it is durable.
    pub async fn save(self, store: &Store) -> spendstop_store::Result<()> {
        let now = store.now();
        // A reason is free text, so it can also have a provider's key or a JWT. Truncating it first could hide one.
        let sanitize_reason =
            |reason: &str| redact_key_patterns(&redact_secrets(reason)).chars().take(MAX_REASON_CHARS).collect();
        let entry = Self {
            time: to_timestamp(now),
            subject: redact_secrets(&self.subject),
            detail: self.detail.as_deref().map(redact_secrets),
            reason: self.reason.as_deref().map(sanitize_reason),
            ..self
        };
        store.put_record(secret::generate_ordered_id(now), &entry, now + RETENTION_MS);
        store.flush().await
    }
}
