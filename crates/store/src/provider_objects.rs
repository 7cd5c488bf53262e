//! The owner and token count of each object that is stored at a provider, such as a response or a file.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use spendstop_core::window::Millis;

use crate::records::{Document, RawRecord};
use crate::{Result, Store};

/// What the gateway records about an object that is stored at a provider.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub struct ProviderObjectRecord {
    pub key: Arc<str>,
    pub user: Option<String>,
    pub upstream: Arc<str>,
    /// The model whose tokenizer produced `tokens`. `None` if `tokens` is an upper bound for every model.
    pub model: Option<Arc<str>>,
    /// Which earlier reasoning `tokens` includes. `None` if the model's default applied.
    pub reasoning_context: Option<String>,
    /// The input tokens that a reference to the object adds to a call. `None` if only the provider knows.
    pub tokens: Option<u64>,
    /// Stored as a separate record, so that an update of `tokens` does not overwrite it.
    #[serde(skip)]
    pub note: Option<String>,
}

#[derive(Deserialize, Serialize)]
struct ProviderObjectNote(String);

impl Document for ProviderObjectRecord {
    const KIND: &'static str = "stored";
}

impl Document for ProviderObjectNote {
    const KIND: &'static str = "note";
}

impl Store {
    /// Queues the record for the next sync. If another key already owns `id`, that key's record is kept.
    pub fn put_provider_object(&self, id: String, mut object: ProviderObjectRecord, expires_at_ms: Millis) {
        if let Some(note) = object.note.take() {
            self.put_record(format!("{}/{id}", object.key), &ProviderObjectNote(note), expires_at_ms);
        }
        self.backend.put_record(RawRecord {
            owner: Some(object.key.clone()),
            ..RawRecord::new(id, Some(&object), expires_at_ms)
        });
    }

    /// Returns one entry for each of `ids`, in the same order. Only objects that `key` owns include their notes.
    pub async fn get_provider_objects(&self, key: &str, ids: Vec<String>) -> Result<Vec<Option<ProviderObjectRecord>>> {
        let notes = self.get_records::<ProviderObjectNote>(ids.iter().map(|id| format!("{key}/{id}")).collect());
        let (objects, notes) = tokio::try_join!(self.get_records::<ProviderObjectRecord>(ids), notes)?;
        let attach_note = |(object, note): (Option<_>, Option<ProviderObjectNote>)| {
            Some(ProviderObjectRecord { note: note.map(|note| note.0), ..object? })
        };
        Ok(objects.into_iter().zip(notes).map(attach_note).collect())
    }
}
