//! Scores whether the shingles that a query text shares with a response exceed chance and boilerplate.

use serde::Serialize;

/// How uniquely a match identifies its key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Confidence {
    /// Other keys were served the same text, or nearly all of the matching part.
    Low,
    /// Fewer than 25 matching shingles are exclusive to the key, which a stock sentence or a code idiom can cause.
    Medium,
    /// At least 25 nearby matching shingles are exclusive to the key: 28 consecutive words, or more with edits.
    High,
}

const HIGH_CONFIDENCE_SHINGLES: f64 = 25.0;
/// The minimum share of the shorter text. Replacing 20% of the words preserves about 40% of the shingles.
const MIN_SHARE: f64 = 0.15;
/// In a large store, many shingles of any text are common, so this mean weight suffices. Boilerplate weighs less.
const MIN_MEAN_WEIGHT: f64 = 0.5;
/// The minimum density of a passage that is a small part of both texts.
const MIN_DENSITY: f64 = 0.25;
/// The penalty per non-matching shingle in a passage, so that scattered phrases do not accumulate.
const MISS_PENALTY: f64 = 0.05;
/// The minimum number of matching shingles, regardless of the sampling rate of a long response.
pub const MIN_HITS: usize = 4;

/// The number of keys and responses in which one shingle occurred.
#[derive(Clone, Copy, Default)]
pub struct ShingleFrequency {
    keys: DistinctCounter,
    responses: DistinctCounter,
}

impl ShingleFrequency {
    pub fn record_occurrence(&mut self, key_hash: u32, response_digest: u32) {
        self.keys.insert(key_hash);
        self.responses.insert(response_digest);
    }

    /// Discounts a shingle only if it occurred both for several keys and in several responses.
    pub fn compute_weight(self) -> f64 {
        match self.keys.count().min(self.responses.count()) {
            0 | 1 => 1.0,
            2 => 0.25,
            3 => 0.1,
            4 => 0.05,
            _ => 0.0,
        }
    }
}

/// Counts distinct hashes, exactly up to two and approximately above that.
#[derive(Clone, Copy, Default)]
struct DistinctCounter {
    first_hash: u32,
    bitmap: u32,
}

impl DistinctCounter {
    fn insert(&mut self, hash: u32) {
        if self.bitmap == 0 {
            *self = Self { first_hash: hash, bitmap: 1 };
        } else if hash != self.first_hash {
            self.bitmap |= 2 << (hash % 31);
        }
    }

    fn count(self) -> u32 {
        self.bitmap.count_ones()
    }
}

/// The sizes of a response and a query text, in shingles.
#[derive(Clone, Copy)]
pub struct ShingleCounts {
    pub stored_count: usize,
    /// The fraction of the response's shingles that was stored.
    pub sampling_rate: f64,
    pub query_count: usize,
}

#[derive(Clone, Copy)]
pub struct MatchScore {
    pub confidence: Confidence,
    /// The number of matching shingles, with common shingles discounted.
    pub weight: f64,
    pub share: f64,
}

/// Scores `hits`, the position in the query and the weight of each matching shingle, in order.
///
/// Weights only decrease during a search, so a candidate that fails early can be discarded.
pub fn score_match(hits: impl Iterator<Item = (u32, f64)>, counts: ShingleCounts) -> Option<MatchScore> {
    let passage = find_best_passage(hits, counts.sampling_rate);
    let shorter_count =
        (counts.stored_count as f64).min(counts.query_count as f64 * counts.sampling_rate).max(passage.hit_count);
    let share = passage.hit_count / shorter_count;
    // Common shingles count neither for nor against a match.
    let compute_density = |miss_count: f64| passage.weight / (passage.weight + miss_count);
    let min_hits = MIN_HITS as f64 + 4.0 * counts.sampling_rate;
    let has_rare_overlap =
        passage.weight >= min_hits && compute_density(shorter_count - passage.hit_count) >= MIN_SHARE;
    let has_common_overlap =
        passage.hit_count >= min_hits && share >= MIN_SHARE && passage.weight >= MIN_MEAN_WEIGHT * passage.hit_count;
    let has_long_passage =
        passage.weight >= 16.0 + 24.0 * counts.sampling_rate && compute_density(passage.miss_count) >= MIN_DENSITY;
    let confidence = match passage.exclusive_count {
        exclusive_count if exclusive_count >= HIGH_CONFIDENCE_SHINGLES => Confidence::High,
        exclusive_count if exclusive_count >= passage.weight / 2.0 => Confidence::Medium,
        _ => Confidence::Low,
    };
    (has_rare_overlap || has_common_overlap || has_long_passage).then_some(MatchScore {
        confidence,
        weight: passage.weight,
        share,
    })
}

#[derive(Clone, Copy, Default)]
struct Passage {
    hit_count: f64,
    miss_count: f64,
    weight: f64,
    exclusive_count: f64,
}

impl Passage {
    fn compute_score(self) -> f64 {
        self.weight - MISS_PENALTY * self.miss_count
    }
}

fn find_best_passage(hits: impl Iterator<Item = (u32, f64)>, sampling_rate: f64) -> Passage {
    let mut best_passage = Passage::default();
    let mut current_passage = Passage::default();
    let mut next_position = 0;
    for (position, weight) in hits {
        current_passage.miss_count += f64::from(position.saturating_sub(next_position)) * sampling_rate;
        next_position = position + 1;
        if current_passage.compute_score() < 0.0 {
            current_passage = Passage::default();
        }
        current_passage.hit_count += 1.0;
        current_passage.weight += weight;
        current_passage.exclusive_count += weight.floor();
        if current_passage.compute_score() >= best_passage.compute_score() {
            best_passage = current_passage;
        }
    }
    best_passage
}
