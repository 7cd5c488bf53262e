//! A green-list watermark: a tenant's responses favor a secret half of the vocabulary, which a binomial test detects.

mod prose;

use std::fmt::Write;

use foldhash::HashSet;
use serde::Serialize;
use siphasher::sip::SipHasher24;
use statrs::distribution::{Binomial, DiscreteCDF};

pub use self::prose::extract_prose;
use crate::fingerprint::{Secret, derive_key};

/// The bias added to the logit of a green token.
pub const DEFAULT_STRENGTH: f32 = 2.0;
/// The highest p-value at which a watermark is detected, when one list is tested.
pub const SIGNIFICANCE_LEVEL: f64 = 1e-4;

/// Texts whose tokens end a clause or a line. Biasing them would change the length of responses.
pub const NEUTRAL_TEXTS: [&str; 8] = ["\n", "\n\n", ".", ",", "!", "?", ":", ";"];

/// Selects green tokens by a keyed hash of the token ID, so it is independent of the model.
#[derive(Clone)]
pub struct GreenList {
    hasher: SipHasher24,
}

impl GreenList {
    pub fn new(secret: &Secret, tenant: &str) -> Self {
        Self { hasher: SipHasher24::new_with_key(&derive_key(secret, "watermark", tenant)) }
    }

    pub fn contains(&self, token: u32) -> bool {
        (self.hasher.hash(&(token / 64).to_le_bytes()) >> (token % 64)) & 1 == 1
    }

    /// Formats the `logit_bias` of a request as JSON pairs, because llama.cpp parses an object in quadratic time.
    ///
    /// `neutral_tokens`, the end-of-response tokens and those of [`NEUTRAL_TEXTS`], receive the average bias whether or
    /// not they are green. `strength` must be finite.
    pub fn format_logit_bias(&self, vocabulary_size: u32, strength: f32, neutral_tokens: &[u32]) -> String {
        // The logarithm of the mean of 1 and e^strength, in a form that cannot overflow.
        let neutral_bias = strength.max(0.0) + f32::midpoint(1.0, (-strength.abs()).exp()).ln();
        let green_bias = strength.to_string();
        let neutral_bias = format!("{neutral_bias:.2}");
        let mut json = String::from("[");
        for token in 0..vocabulary_size {
            let bias = if neutral_tokens.contains(&token) {
                Some(&neutral_bias)
            } else {
                self.contains(token).then_some(&green_bias)
            };
            if let Some(bias) = bias {
                let separator = if json.len() > 1 { "," } else { "" };
                _ = write!(json, "{separator}[{token},{bias}]");
            }
        }
        json + "]"
    }
}

/// The distinct tokens of a set of texts. A repeated token has the same hash, so it is not independent evidence.
#[derive(Clone, Debug, Default)]
pub struct TokenPool {
    tokens: HashSet<u32>,
}

/// The result of testing a token pool against one green list.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Evidence {
    #[serde(rename = "distinct")]
    pub distinct_count: u64,
    #[serde(rename = "green")]
    pub green_count: u64,
    /// The number of standard deviations by which `green_count` exceeds half of `distinct_count`.
    #[serde(rename = "z")]
    pub z_score: f64,
    /// The probability of at least `green_count` green tokens in a text that was generated without this list.
    pub p_value: f64,
}

impl TokenPool {
    pub fn add_tokens(&mut self, tokens: impl Iterator<Item = u32>) {
        self.tokens.extend(tokens);
    }

    pub fn compute_evidence(&self, green_list: &GreenList) -> Evidence {
        let distinct_count = self.tokens.len() as u64;
        let green_count = self.tokens.iter().filter(|token| green_list.contains(**token)).count() as u64;
        let z_score = (2.0 * green_count as f64 - distinct_count as f64) / (distinct_count.max(1) as f64).sqrt();
        let distribution = Binomial::new(0.5, distinct_count).expect("0.5 is a valid probability");
        let p_value = green_count.checked_sub(1).map_or(1.0, |threshold| distribution.sf(threshold));
        Evidence { distinct_count, green_count, z_score, p_value }
    }
}

impl Evidence {
    /// Returns whether the watermark is detected, with a Bonferroni correction for `tested_list_count` lists.
    pub fn is_significant(&self, tested_list_count: usize) -> bool {
        self.p_value * tested_list_count.max(1) as f64 <= SIGNIFICANCE_LEVEL
    }
}
