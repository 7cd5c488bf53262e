//! Caches an identity provider's JSON Web Key Set.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use jsonwebtoken::DecodingKey;
use jsonwebtoken::jwk::{AlgorithmParameters, Jwk, PublicKeyUse};
use parking_lot::Mutex;
use serde_json::Value;
use spendstop_core::refusal::{Guard, Refusal};
use tokio::time::{Instant, timeout};

use crate::http_client;
use crate::settings::{IssuerSettings, JwksSource};

/// A key that the provider has withdrawn is accepted for at most this long.
pub const REFRESH_INTERVAL: Duration = Duration::from_mins(5);
/// While the provider is unreachable, its last keys are used up to this age.
const MAX_STALE_AGE: Duration = Duration::from_hours(1);
/// Limits the fetches that tokens with unknown key IDs can cause.
const MIN_FETCH_INTERVAL: Duration = Duration::from_secs(1);
const FETCH_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_KEY_SET_BYTES: u64 = 1 << 20;

#[derive(Default)]
pub struct JwksCache {
    key_set: Mutex<Option<KeySet>>,
    /// Locked for the duration of a fetch.
    last_fetch_at: tokio::sync::Mutex<Option<Instant>>,
}

#[derive(Clone)]
pub struct KeySet {
    /// Each key with its `kid`.
    pub keys: Arc<[(Option<String>, DecodingKey)]>,
    pub fetched_at: Instant,
}

impl JwksCache {
    /// Fetches the keys again if they are older than [`REFRESH_INTERVAL`] or fail `is_sufficient`, and then calls
    /// `on_refresh`.
    pub async fn get_keys(
        &self,
        issuer: &IssuerSettings,
        is_sufficient: impl Fn(&KeySet) -> bool,
        on_refresh: impl FnOnce(),
    ) -> Result<KeySet, Refusal> {
        if let Some(key_set) = self.get_cached(REFRESH_INTERVAL).filter(&is_sufficient) {
            return Ok(key_set);
        }
        let fetch_lock = match self.get_cached(MAX_STALE_AGE).filter(&is_sufficient) {
            // One request waits for the fetch, and the others continue with the stale keys.
            Some(_) => self.last_fetch_at.try_lock().ok(),
            None => Some(self.last_fetch_at.lock().await),
        };
        if let Some(mut last_fetch_at) = fetch_lock
            && last_fetch_at.is_none_or(|instant| instant.elapsed() >= MIN_FETCH_INTERVAL)
        {
            // Also set before the fetch, in case this request is cancelled during it.
            *last_fetch_at = Some(Instant::now());
            match timeout(FETCH_TIMEOUT, fetch_key_set(&issuer.jwks)).await.map_err(Into::into).flatten() {
                Ok(key_set) => {
                    *self.key_set.lock() = Some(key_set);
                    on_refresh();
                }
                Err(error) => tracing::warn!(identity = %issuer.name, "cannot fetch the JWKS: {error:#}"),
            }
            *last_fetch_at = Some(Instant::now());
        }
        self.get_cached(MAX_STALE_AGE)
            .ok_or_else(|| Guard::Store.refuse(format!("The keys of [identity.{}] cannot be fetched.", issuer.name)))
    }

    fn get_cached(&self, max_age: Duration) -> Option<KeySet> {
        self.key_set.lock().clone().filter(|key_set| key_set.fetched_at.elapsed() < max_age)
    }
}

async fn fetch_key_set(source: &JwksSource) -> anyhow::Result<KeySet> {
    let document: Value = serde_json::from_slice(&match source {
        JwksSource::Url(url) => http_client::download(url, MAX_KEY_SET_BYTES).await?,
        JwksSource::File(path) => std::fs::read(path)?.into(),
    })?;
    let entries = document["keys"].as_array().context("the document is not a JSON Web Key Set")?;
    // Keys of unsupported types are skipped.
    let keys = entries.iter().filter_map(|entry| serde_json::from_value::<Jwk>(entry.clone()).ok()).filter(|key| {
        let is_symmetric = matches!(key.algorithm, AlgorithmParameters::OctetKey(_));
        !is_symmetric && key.common.public_key_use != Some(PublicKeyUse::Encryption)
    });
    let keys = keys.filter_map(|key| Some((key.common.key_id.clone(), DecodingKey::from_jwk(&key).ok()?)));
    Ok(KeySet { keys: keys.collect(), fetched_at: Instant::now() })
}
