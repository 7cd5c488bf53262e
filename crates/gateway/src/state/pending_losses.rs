//! The upper bounds of failed calls that have not been added to the stored daily totals yet.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use spendstop_core::money::Usd;

/// By upstream. An entry exists while one task is writing that upstream's total, so a burst of failures is batched.
#[derive(Default)]
pub struct PendingLosses(Mutex<HashMap<Arc<str>, Usd>>);

impl PendingLosses {
    /// Returns `true` if the caller must start the task that calls [`Self::take_loss`] until it returns `None`.
    pub fn add_loss(&self, upstream: &Arc<str>, loss: Usd) -> bool {
        let mut losses = self.0.lock();
        let is_new_entry = !losses.contains_key(upstream);
        let pending_loss = losses.entry(upstream.clone()).or_default();
        *pending_loss = pending_loss.saturating_add(loss);
        is_new_entry
    }

    pub fn take_loss(&self, upstream: &str) -> Option<Usd> {
        let mut losses = self.0.lock();
        let loss = losses.get_mut(upstream).map(std::mem::take).filter(|loss| *loss > Usd::ZERO);
        if loss.is_none() {
            losses.remove(upstream);
        }
        loss
    }
}
