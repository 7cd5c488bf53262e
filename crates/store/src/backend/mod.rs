//! The traits that a storage backend implements, one for each concern.
//!
//! A write is queued when its method is called, whether or not the returned future is awaited, and writes take effect
//! in the order in which they were queued. A read observes every write that was queued before it.

mod call_log;
mod cluster;
mod ledger;
mod records;
mod transfer;

use std::pin::Pin;

use spendstop_core::window::{Calendar, Millis};

pub use self::call_log::{CallLogBackend, MAX_PENDING_REFUSALS};
pub use self::cluster::{ClusterBackend, NodeInfo};
pub use self::ledger::{BackendReservation, FinalCharge, HoldFuture, LedgerBackend, MAX_RECOVERED_CALLS};
pub use self::records::RecordBackend;
pub use self::transfer::{TransferBackend, TransferItem, send_chunk};
use crate::{Result, StoreError};

pub type StoreFuture<T> = Pin<Box<dyn Future<Output = Result<T>> + Send>>;

/// A complete backend: the five storage traits, and the clock and lifecycle that they share.
pub trait Backend:
    LedgerBackend + RecordBackend + CallLogBackend + TransferBackend + ClusterBackend + Send + Sync
{
    /// Returns the store's time, which never decreases.
    fn now(&self) -> Millis;

    /// Returns the calendar of the ledger's day, week and month windows.
    fn calendar(&self) -> Calendar;

    /// Returns the error that currently prevents writes, if any.
    fn current_error(&self) -> Option<StoreError>;

    /// Resolves when every queued write is durable.
    fn flush(&self) -> StoreFuture<()>;

    /// Flushes for the last time. A shared backend also releases this node's holds for adoption.
    fn close(&self) -> StoreFuture<()> {
        self.flush()
    }
}

pub fn ready_future<T: Send + 'static>(result: Result<T>) -> StoreFuture<T> {
    Box::pin(std::future::ready(result))
}

/// Runs `task` on the blocking thread pool, so that it does not stall an event loop.
pub async fn run_blocking<T: Send + 'static>(task: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    tokio::task::spawn_blocking(task).await.map_err(|error| StoreError::Failed(error.to_string()))?
}

pub fn closed_error() -> StoreError {
    StoreError::Failed("the store is closed".to_owned())
}
