//! Traces a text to the key that it was served to, by searching a small fingerprint of each response.

mod evidence;
mod search;
mod shingles;

use std::hash::Hasher;

use foldhash::{HashSet, HashSetExt};
use siphasher::sip::SipHasher13;
use siphasher::sip128::{self, Hasher128};

pub use evidence::Confidence;
pub use search::{Match, Search};
use shingles::for_each_shingle;

/// The secret from which the fingerprint and watermark keys are derived.
pub type Secret = [u8; 32];

const FORMAT_VERSION: u8 = 1;
/// Unrelated responses share entire sentences that have fewer shingles than this.
const MIN_SHINGLES: usize = 12;
/// Keeps a fingerprint under 2 KB.
const MAX_SHINGLES: usize = 500;

/// The stored form of one response: an unordered set of keyed hashes of its shingles (word n-grams).
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Fingerprint {
    /// Equal for responses that consist of the same words.
    digest: u32,
    /// The highest rank of any stored shingle.
    max_rank: u32,
    tags: Vec<u32>,
}

impl Fingerprint {
    /// Fingerprints `response`, excluding the shingles of `prompt_texts`. Returns `None` if too few remain.
    pub fn from_response<'a>(
        secret: &Secret,
        response: &str,
        prompt_texts: impl Iterator<Item = &'a str>,
    ) -> Option<Self> {
        let hasher = ShingleHasher::new(secret);
        let mut shingles = HashSet::with_capacity((response.len() / 5).min(MAX_SHINGLES));
        let digest = hasher.hash_text(response, |shingle| _ = shingles.insert(shingle));
        for text in prompt_texts {
            if shingles.len() < MIN_SHINGLES {
                break;
            }
            for_each_shingle(text, hasher.seed, |shingle| _ = shingles.remove(&shingle));
        }
        if shingles.len() < MIN_SHINGLES {
            return None;
        }
        let mut ranked_tags: Vec<_> =
            shingles.into_iter().map(|shingle| hasher.compute_rank_and_tag(shingle)).collect();
        let mut max_rank = u32::MAX;
        if ranked_tags.len() > MAX_SHINGLES {
            // The rank is keyed, so an attacker cannot predict which words of a long response are sampled.
            max_rank = ranked_tags.select_nth_unstable(MAX_SHINGLES - 1).1.0;
            ranked_tags.truncate(MAX_SHINGLES);
        }
        let mut tags: Vec<_> = ranked_tags.into_iter().map(|(_, tag)| tag).collect();
        tags.sort_unstable();
        Some(Self { digest: digest as u32, max_rank, tags })
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        let numbers = [&self.digest, &self.max_rank].into_iter().chain(&self.tags);
        [FORMAT_VERSION].into_iter().chain(numbers.flat_map(|number| number.to_le_bytes())).collect()
    }

    /// Returns `None` for another format version or an invalid length.
    pub fn from_bytes(bytes: &[u8]) -> Option<Self> {
        let ([digest, max_rank, tags @ ..], []) = bytes.strip_prefix(&[FORMAT_VERSION])?.as_chunks() else {
            return None;
        };
        (MIN_SHINGLES..=MAX_SHINGLES).contains(&tags.len()).then(|| Self {
            digest: u32::from_le_bytes(*digest),
            max_rank: u32::from_le_bytes(*max_rank),
            tags: tags.iter().copied().map(u32::from_le_bytes).collect(),
        })
    }

    /// Returns the fraction of the response's shingles that was stored.
    fn sampling_rate(&self) -> f64 {
        (f64::from(self.max_rank) + 1.0) / (f64::from(u32::MAX) + 1.0)
    }
}

/// Derives a key for `purpose` and `name` that reveals nothing about `secret` or other derived keys.
pub(crate) fn derive_key(secret: &Secret, purpose: &str, name: &str) -> [u8; 16] {
    let halves = secret.as_chunks::<16>().0;
    let mut hasher = sip128::SipHasher24::new_with_key(&halves[0]);
    for part in [&halves[1], purpose.as_bytes(), name.as_bytes()] {
        hasher.write(part);
    }
    hasher.finish128().as_bytes()
}

/// Prompts, which may be long, use only the fast hash. Stored values also pass through the keyed hash.
struct ShingleHasher {
    seed: u64,
    keyed_hasher: SipHasher13,
}

impl ShingleHasher {
    fn new(secret: &Secret) -> Self {
        let keyed_hasher = SipHasher13::new_with_key(&derive_key(secret, "fingerprint", ""));
        Self { seed: keyed_hasher.hash(b"seed"), keyed_hasher }
    }

    /// Calls `visit` for each shingle, and returns a digest of all shingles.
    fn hash_text(&self, text: &str, mut visit: impl FnMut(u64)) -> u64 {
        let mut digest = self.keyed_hasher;
        for_each_shingle(text, self.seed, |shingle| {
            digest.write(&shingle.to_le_bytes());
            visit(shingle);
        });
        digest.finish()
    }

    fn compute_rank_and_tag(&self, shingle: u64) -> (u32, u32) {
        let hash = self.keyed_hasher.hash(&shingle.to_le_bytes());
        ((hash >> 32) as u32, hash as u32)
    }
}
