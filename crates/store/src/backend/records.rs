//! Records: opaque values that are addressed by kind and ID, and that expire.

use super::StoreFuture;
use crate::records::{RawRecord, ScanQuery};

/// Stores records. It applies each committed record with `is_broadcast` to the `RecordCache` of every node.
pub trait RecordBackend {
    /// Writes `record` as soon as the store is available. It never shortens the lifetime of an existing record, and
    /// never replaces one that has a different owner.
    fn put_record(&self, record: RawRecord);

    /// Writes or deletes `record` if the stored value equals `expected`, and returns whether it did.
    fn compare_and_swap_record(&self, record: RawRecord, expected: Option<Vec<u8>>) -> StoreFuture<bool>;

    /// Returns one value for each of `ids`, in the same order.
    fn get_records(&self, kind: &'static str, ids: Vec<String>) -> StoreFuture<Vec<Option<Vec<u8>>>>;

    /// Returns the ID and value of each record that `query` selects.
    fn scan_records(&self, kind: &'static str, query: ScanQuery) -> StoreFuture<Vec<(String, Vec<u8>)>>;
}
