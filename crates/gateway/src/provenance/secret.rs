//! The secret that keys both fingerprints and watermarks.

use serde::{Deserialize, Serialize};
use spendstop_core::window::NEVER;
use spendstop_detect::fingerprint::Secret;
use spendstop_store::{Document, Result, Store};
use tokio::sync::OnceCell;

use crate::secret::{generate_secret, hash_secret};

/// Kept in the store, so that all nodes use the same secret.
#[derive(Deserialize, Serialize)]
struct SecretRecord(#[serde(with = "hex")] Secret);

impl Document for SecretRecord {
    const KIND: &'static str = "secret";
}

/// Caches the secret for the request path.
#[derive(Default)]
pub struct ProvenanceSecret(OnceCell<Secret>);

impl ProvenanceSecret {
    pub async fn get_secret(&self, store: &Store) -> Result<Secret> {
        self.0.get_or_try_init(|| get_or_create_secret(store)).await.copied()
    }
}

pub async fn get_or_create_secret(store: &Store) -> Result<Secret> {
    let create_record = || SecretRecord(hash_secret(&generate_secret("")));
    store.update_record("provenance", NEVER, |record| Ok(record.get_or_insert_with(create_record).0)).await
}
