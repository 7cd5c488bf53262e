//! What a client is told when the store fails.

use spendstop_core::refusal::{Guard, Refusal};

use crate::StoreError;

/// The error's own text names hosts and files, so it goes only to the operator's log.
impl From<StoreError> for Refusal {
    fn from(error: StoreError) -> Self {
        let state = if let StoreError::Unreachable(_) = error { "unreachable" } else { "unusable" };
        Guard::Store.refuse(format!("The ledger store is {state}, so the request was rejected. See the gateway log."))
    }
}
