//! Text and JSON output of replayed alerts.

use std::io::{self, Write};
use std::sync::Arc;

use serde_json::{Value, json};
use spendstop_core::window::to_timestamp;
use spendstop_detect::watch::{Finding, Subject};

use crate::cli::text::escape_control_characters;

/// An alert that opened during a replay.
pub struct Alert {
    pub subject: Subject,
    pub finding: Finding,
}

impl Alert {
    pub fn into_keys(self) -> impl Iterator<Item = Arc<str>> {
        let subject_key = if let Subject::Key(key) = self.subject { Some(key) } else { None };
        subject_key.into_iter().chain(self.finding.keys)
    }

    pub fn to_json(&self) -> Value {
        let (key, tenant) = match &self.subject {
            Subject::Key(key) => (Some(key), None),
            Subject::Tenant(tenant) => (None, Some(tenant)),
            Subject::Deployment => (None, None),
        };
        let Finding { signal, time, observed, baseline, message, reasons, keys } = &self.finding;
        json!({
            "time": to_timestamp(*time),
            "signal": signal,
            "key": key,
            "tenant": tenant,
            "seen": observed,
            "usual": baseline,
            "message": message,
            "reasons": reasons,
            "keys": keys,
        })
    }

    pub fn print(&self, out: &mut impl Write) -> io::Result<()> {
        let Finding { signal, time, message, reasons, keys, .. } = &self.finding;
        let keys = (!keys.is_empty()).then(|| format!("keys: {}", keys.join(", ")));
        let headline = format!("{:.0}  {}  {}: {message}", to_timestamp(*time), signal.name(), self.subject);
        let details = reasons.iter().chain(&keys).map(|reason| format!("    {reason}"));
        [headline].into_iter().chain(details).try_for_each(|line| writeln!(out, "{}", escape_control_characters(&line)))
    }
}
