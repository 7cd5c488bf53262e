//! Finds the keys that received a text, or any text of a data set.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use spendstop_core::window::to_timestamp;
use spendstop_detect::fingerprint::{Confidence, Match};
use spendstop_gateway::provenance::fingerprints;
use spendstop_gateway::provenance::watermark::{self, WatermarkResult};
use unicode_normalization::UnicodeNormalization;

use super::error::{ApiError, HandlerResult};
use super::extract::JsonBody;
use super::state::AdminState;

/// The maximum number of texts in one provenance query.
pub const MAX_PROVENANCE_TEXTS: usize = 100_000;

/// The texts to search for.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ProvenanceQuery {
    text: Option<String>,
    #[serde(default)]
    texts: Vec<String>,
}

/// The fingerprint matches and watermark results for the query's texts.
#[derive(Serialize, JsonSchema)]
pub struct ProvenanceReport {
    /// One entry per key, strongest match first.
    matches: Vec<KeyMatch>,
    /// The number of fingerprints searched.
    #[serde(rename = "fingerprints")]
    fingerprint_count: usize,
    /// The watermarks detected in the concatenated texts or, if there is none, the highest-scoring candidate.
    watermarks: Vec<WatermarkResult>,
    /// The error that prevented watermark detection.
    watermark_error: Option<String>,
}

#[derive(Serialize, JsonSchema)]
struct KeyMatch {
    key: String,
    /// The number of query texts that this key received.
    #[serde(rename = "texts")]
    text_count: usize,
    #[schemars(with = "spendstop_core::window::TimeSchema")]
    #[serde(rename = "first_served")]
    first_served_at: Timestamp,
    #[schemars(with = "spendstop_core::window::TimeSchema")]
    #[serde(rename = "last_served")]
    last_served_at: Timestamp,
    /// The fraction of the shorter text that also occurs in the longer text, for the strongest match.
    #[serde(rename = "share")]
    overlap_ratio: f64,
    /// `high`, `medium` or `low`.
    #[schemars(with = "String")]
    confidence: Confidence,
    #[serde(rename = "best")]
    best_matches: Vec<TextMatch>,
}

#[derive(Serialize, JsonSchema)]
struct TextMatch {
    /// The zero-based index of the text in the query.
    #[serde(rename = "text")]
    text_index: usize,
    #[schemars(with = "spendstop_core::window::TimeSchema")]
    #[serde(rename = "served")]
    served_at: Timestamp,
    #[serde(rename = "share")]
    overlap_ratio: f64,
}

pub async fn trace_provenance(
    State(admin): State<Arc<AdminState>>,
    JsonBody(query): JsonBody<ProvenanceQuery>,
) -> HandlerResult<Json<ProvenanceReport>> {
    let texts = Arc::new(query.text.into_iter().chain(query.texts).map(normalize_to_nfc).collect::<Vec<_>>());
    if !(1..=MAX_PROVENANCE_TEXTS).contains(&texts.len()) {
        return Err(ApiError::bad_request(format!("set `text`, or `texts` with 1 to {MAX_PROVENANCE_TEXTS} entries")));
    }
    let (matches, fingerprint_count) = fingerprints::search_fingerprints(
        &admin.store,
        admin.get_settings().fingerprint_retention.as_millis(),
        texts.clone(),
    )
    .await?;
    let (watermarks, watermark_error) =
        match watermark::detect_watermarks(&admin.get_settings(), &admin.store, &texts).await {
            Ok(watermarks) => (watermarks, None),
            Err(error) => (Vec::new(), Some(format!("{error:#}"))),
        };
    Ok(Json(ProvenanceReport {
        matches: matches.into_iter().map(to_key_match).collect(),
        fingerprint_count,
        watermarks,
        watermark_error,
    }))
}

/// Models emit precomposed characters (NFC), but some file systems and editors decompose them.
fn normalize_to_nfc(text: String) -> String {
    if text.is_ascii() { text } else { text.nfc().collect() }
}

fn to_key_match(search_match: Match) -> KeyMatch {
    let best_matches = search_match
        .top_examples
        .into_iter()
        .map(|(text_index, served_at, overlap_ratio)| TextMatch {
            text_index,
            served_at: to_timestamp(served_at),
            overlap_ratio,
        })
        .collect();
    KeyMatch {
        key: search_match.key,
        text_count: search_match.text_count,
        first_served_at: to_timestamp(search_match.first_served_at),
        last_served_at: to_timestamp(search_match.last_served_at),
        overlap_ratio: search_match.share,
        confidence: search_match.confidence,
        best_matches,
    }
}
