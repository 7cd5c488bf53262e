//! Stores keyed hashes of responses, and searches them.

use std::sync::Arc;

use spendstop_core::window::Millis;
use spendstop_detect::fingerprint::{Fingerprint, Match, Search};
use spendstop_protocol::ParsedRequest;
use spendstop_store::{Record, Result, ScanQuery, Store, run_blocking};

use super::secret::{ProvenanceSecret, get_or_create_secret};
use crate::secret::{generate_ordered_id, parse_id_timestamp};
use crate::settings::Settings;

const SCAN_PAGE_SIZE: usize = 2_000;

/// Its ID is a time-ordered ID, a slash, and the key's name.
struct FingerprintRecord(Fingerprint);

impl Record for FingerprintRecord {
    const KIND: &'static str = "print";

    fn encode(&self) -> Vec<u8> {
        self.0.to_bytes()
    }

    fn decode(bytes: &[u8]) -> Option<Self> {
        Fingerprint::from_bytes(bytes).map(Self)
    }
}

/// Stores the fingerprint of `output_text`, excluding the passages that also occur in the request's prompt.
pub(crate) async fn record_fingerprint(
    settings: &Settings,
    store: &Store,
    secret: &ProvenanceSecret,
    key: &str,
    request: Arc<ParsedRequest>,
    output_text: String,
) -> Result<()> {
    let secret = secret.get_secret(store).await?;
    let fingerprint = run_blocking(move || {
        let prompt_texts: Vec<_> = request.prompt_texts().collect();
        Ok(Fingerprint::from_response(&secret, &output_text, prompt_texts.iter().map(|text| &**text)))
    });
    if let Some(fingerprint) = fingerprint.await? {
        let now = store.now();
        let id = format!("{}/{key}", generate_ordered_id(now));
        store.put_record(id, &FingerprintRecord(fingerprint), now + settings.fingerprint_retention.as_millis());
    }
    Ok(())
}

/// Compares all `texts` in one scan of the fingerprints. Also returns the number of fingerprints scanned.
pub async fn search_fingerprints(
    store: &Store,
    retention_ms: Millis,
    texts: Arc<Vec<String>>,
) -> Result<(Vec<Match>, usize)> {
    let secret = get_or_create_secret(store).await?;
    let mut search = run_blocking(move || Ok(Search::new(&secret, &texts))).await?;
    let oldest_id = generate_ordered_id((store.now() - retention_ms).max(0));
    let mut query = ScanQuery { limit: SCAN_PAGE_SIZE, after: Some(oldest_id), ..ScanQuery::default() };
    let mut scanned_count = 0;
    loop {
        let page = store.scan_records::<FingerprintRecord>(query.clone()).await?;
        let Some((last_id, _)) = page.last() else {
            return Ok((run_blocking(|| Ok(search.into_matches())).await?, scanned_count));
        };
        query.after = Some(last_id.clone());
        scanned_count += page.len();
        search = run_blocking(move || {
            for (id, FingerprintRecord(fingerprint)) in &page {
                let key = id.split_once('/').map_or("", |(_, key)| key);
                search.compare_fingerprint(key, parse_id_timestamp(id), fingerprint);
            }
            Ok(search)
        })
        .await?;
    }
}
