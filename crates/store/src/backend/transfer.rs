//! Bulk export and import, for backups and for migration between stores.

use std::path::PathBuf;

use spendstop_core::amounts::Amounts;
use spendstop_core::limits::ScopeId;
use spendstop_core::window::{Millis, Window};
use tokio::sync::mpsc;

use super::StoreFuture;
use crate::records::RawRecord;
use crate::rollups::RollupRow;
use crate::{CallRecord, Result, StoreError};

/// One unit of a store's data, in a form that every backend can import.
pub enum TransferItem {
    Record(RawRecord),
    Rollup(RollupRow),
    /// What a scope has spent in the bucket of a window that expires at the given time.
    Bucket(ScopeId, Window, Millis, Amounts),
    /// Calls are sent in order of ID. A call that is in flight was deferred, and has a note.
    Call(CallRecord, Option<String>),
}

/// Copies or replaces all of a store's data.
pub trait TransferBackend {
    /// Sends all data to `sender`, in chunks.
    fn export_items(&self, sender: mpsc::Sender<Vec<TransferItem>>) -> StoreFuture<()>;

    fn import_items(&self, items: Vec<TransferItem>) -> StoreFuture<()>;

    /// Deletes all data except the migration state and the store's identity.
    fn erase_data(&self) -> StoreFuture<()>;

    /// Writes a consistent snapshot to a new file at `path`.
    fn write_backup(&self, path: PathBuf) -> StoreFuture<()>;
}

/// Sends one chunk of an export from a blocking thread.
pub fn send_chunk(sender: &mpsc::Sender<Vec<TransferItem>>, items: Vec<TransferItem>) -> Result<()> {
    sender.blocking_send(items).map_err(|_| StoreError::Failed("the migration was aborted".to_owned()))
}
