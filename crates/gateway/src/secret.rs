//! Generates and hashes secrets, and generates random IDs.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering};

use sha2::{Digest, Sha256};
use spendstop_core::window::Millis;
use spendstop_store::KeyHash;

pub const KEY_PREFIX: &str = "ssk-";
/// A run key consists of this prefix, the run ID and a secret.
pub const RUN_KEY_PREFIX: &str = "ssr-";
const SECRET_BYTES: usize = 24;

/// Generates 192 random bits. `prefix` lets people and secret scanners identify the kind of secret.
pub fn generate_secret(prefix: &str) -> String {
    let mut random_bytes = [0; SECRET_BYTES];
    getrandom::fill(&mut random_bytes).expect("the OS random number generator is available");
    format!("{prefix}{}", hex::encode(random_bytes))
}

/// Masks each secret from [`generate_secret`] in `text` with `*`, with or without its prefix.
pub fn redact_secrets(text: &str) -> String {
    let mut redacted_text = String::with_capacity(text.len());
    let is_delimiter = |character: char| !character.is_ascii_hexdigit();
    for segment in text.split_inclusive(is_delimiter) {
        let digit_count = segment.trim_end_matches(is_delimiter).len();
        // After the prefix, a secret is recognizable even if it is truncated or followed by more digits.
        let is_secret =
            digit_count == 2 * SECRET_BYTES || (digit_count >= SECRET_BYTES && redacted_text.ends_with(KEY_PREFIX));
        let masked_length = if is_secret { digit_count } else { 0 };
        redacted_text.extend(std::iter::repeat_n('*', masked_length));
        redacted_text.push_str(&segment[masked_length..]);
    }
    redacted_text
}

pub fn random_u64() -> u64 {
    getrandom::u64().expect("the OS random number generator is available")
}

/// Generates an ID that sorts by timestamp and then, within one process, by sequence number.
pub fn generate_ordered_id(now: Millis) -> String {
    static NEXT_SEQUENCE_NUMBER: LazyLock<AtomicU64> = LazyLock::new(|| (random_u64() >> 1).into());
    format!("{now:011x}{:016x}", NEXT_SEQUENCE_NUMBER.fetch_add(1, Ordering::Relaxed))
}

/// Returns the timestamp of an ID from [`generate_ordered_id`], or 0 if `id` is malformed.
pub fn parse_id_timestamp(id: &str) -> Millis {
    id.get(..11).and_then(|hex_timestamp| Millis::from_str_radix(hex_timestamp, 16).ok()).unwrap_or_default()
}

/// A fast hash suffices because secrets are random. Comparing hashes does not leak the secret through timing.
pub fn hash_secret(secret: &str) -> KeyHash {
    Sha256::digest(secret).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn redacts_generated_secrets() {
        let mask = "*".repeat(2 * SECRET_BYTES);
        for prefix in [KEY_PREFIX, "ssr-0123abcd-", ""] {
            let text = format!("leaked «{}», twice", generate_secret(prefix));
            assert_eq!(redact_secrets(&text), format!("leaked «{prefix}{mask}», twice"));
        }
        assert_eq!(redact_secrets(&format!("{}a", generate_secret(KEY_PREFIX))), format!("{KEY_PREFIX}{mask}*"));
    }

    #[test]
    fn keeps_ids_and_digests() {
        let text = format!("alert {} of ssk-dev, {}", generate_ordered_id(0), hex::encode(hash_secret("")));
        assert_eq!(redact_secrets(&text), text);
    }
}
