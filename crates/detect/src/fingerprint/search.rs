//! Searches for any number of query texts in one pass over the stored fingerprints.

use std::cmp::Ordering;
use std::collections::hash_map::Entry;

use foldhash::{HashMap, HashMapExt, HashSet, HashSetExt};
use spendstop_core::window::Millis;
use xxhash_rust::xxh3::xxh3_64;

use super::evidence::{Confidence, MIN_HITS, MatchScore, ShingleCounts, ShingleFrequency, score_match};
use super::{Fingerprint, Secret, ShingleHasher};

/// Bounds the work per fingerprint when the queries share a template.
const MAX_QUERIES_PER_SHINGLE: usize = 32;
/// A response that was served verbatim to more keys is a stock answer, and identifies no key.
const MAX_KEYS_PER_RESPONSE: usize = 16;
const MAX_EXAMPLES: usize = 10;

/// A key that was served some of the query texts.
#[derive(Clone, Debug, PartialEq)]
pub struct Match {
    pub key: String,
    /// The number of query texts that matched.
    pub text_count: usize,
    pub first_served_at: Millis,
    pub last_served_at: Millis,
    /// The fraction of the shorter text's shingles that both texts contain, in the best match.
    pub share: f64,
    /// The confidence of the best match.
    pub confidence: Confidence,
    /// The query index, the time first served and the share of each of the strongest matches.
    pub top_examples: Vec<(usize, Millis, f64)>,
}

/// An inverted index of the query texts, with the candidate responses found so far.
pub struct Search {
    queries: Vec<Query>,
    /// Sorted, so that the postings of each shingle are contiguous.
    postings: Vec<Posting>,
    shingle_index_by_tag: HashMap<u32, u32>,
    shingles: Vec<Shingle>,
}

struct Query {
    index: usize,
    copy_count: usize,
    shingle_count: usize,
    /// Indexed by response digest.
    candidates: HashMap<u32, Candidate>,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Posting {
    tag: u32,
    query_index: u32,
    position: u32,
}

struct Shingle {
    first_posting_index: u32,
    frequency: ShingleFrequency,
}

/// A response that matches so far. Subsequent fingerprints may show that its shingles are common.
struct Candidate {
    /// The position in the query and the shingle index of each hit.
    hits: Vec<(u32, u32)>,
    shingle_counts: ShingleCounts,
    recipients: Vec<Recipient>,
}

struct Recipient {
    key: String,
    first_served_at: Millis,
    last_served_at: Millis,
}

impl Search {
    pub fn new(secret: &Secret, texts: &[String]) -> Self {
        let hasher = ShingleHasher::new(secret);
        let mut queries = Vec::<Query>::new();
        let mut postings = Vec::new();
        let mut query_index_by_digest = HashMap::<u64, usize>::new();
        for (index, text) in texts.iter().enumerate() {
            let query_index = queries.len() as u32;
            let first_new_posting = postings.len();
            let mut unique_shingles = HashSet::with_capacity(text.len() / 6);
            let digest = hasher.hash_text(text, |shingle| {
                if unique_shingles.insert(shingle) {
                    postings.push(Posting {
                        tag: hasher.compute_rank_and_tag(shingle).1,
                        query_index,
                        position: unique_shingles.len() as u32 - 1,
                    });
                }
            });
            match query_index_by_digest.entry(digest) {
                Entry::Occupied(entry) => {
                    queries[*entry.get()].copy_count += 1;
                    postings.truncate(first_new_posting);
                }
                Entry::Vacant(entry) => {
                    entry.insert(queries.len());
                    queries.push(Query {
                        index,
                        copy_count: 1,
                        shingle_count: unique_shingles.len(),
                        candidates: HashMap::new(),
                    });
                }
            }
        }
        postings.sort_unstable();
        let group_by_tag = || postings.chunk_by(|left, right| left.tag == right.tag);
        let shingle_count = group_by_tag().count();
        let mut shingle_index_by_tag = HashMap::with_capacity(shingle_count);
        let mut shingles = Vec::with_capacity(shingle_count);
        let mut first_posting_index = 0;
        for group in group_by_tag() {
            shingle_index_by_tag.insert(group[0].tag, shingles.len() as u32);
            shingles.push(Shingle { first_posting_index, frequency: ShingleFrequency::default() });
            first_posting_index += group.len() as u32;
        }
        Self { queries, postings, shingle_index_by_tag, shingles }
    }

    /// Compares one stored fingerprint with the queries. Call it once per fingerprint, in any order.
    pub fn compare_fingerprint(&mut self, key: &str, time: Millis, fingerprint: &Fingerprint) {
        let key_hash = xxh3_64(key.as_bytes()) as u32;
        let mut hits = Vec::new();
        for tag in &fingerprint.tags {
            let Some(&shingle_index) = self.shingle_index_by_tag.get(tag) else { continue };
            let shingle = &mut self.shingles[shingle_index as usize];
            shingle.frequency.record_occurrence(key_hash, fingerprint.digest);
            let postings =
                self.postings[shingle.first_posting_index as usize..].iter().take_while(|posting| posting.tag == *tag);
            hits.extend(
                postings
                    .take(MAX_QUERIES_PER_SHINGLE)
                    .map(|posting| (posting.query_index, posting.position, shingle_index)),
            );
        }
        hits.sort_unstable();
        for hits in hits.chunk_by(|left, right| left.0 == right.0).filter(|hits| hits.len() >= MIN_HITS) {
            let query = &mut self.queries[hits[0].0 as usize];
            let candidate = Candidate {
                hits: hits.iter().map(|&(_, position, shingle_index)| (position, shingle_index)).collect(),
                shingle_counts: ShingleCounts {
                    stored_count: fingerprint.tags.len(),
                    sampling_rate: fingerprint.sampling_rate(),
                    query_count: query.shingle_count,
                },
                recipients: Vec::new(),
            };
            if candidate.compute_score(&self.shingles).is_some() {
                query.candidates.entry(fingerprint.digest).or_insert(candidate).add_recipient(key, time);
                query.drop_weak_candidates(&self.shingles);
            }
        }
    }

    /// Returns one match per key, best first.
    pub fn into_matches(self) -> Vec<Match> {
        let mut candidates_by_key = HashMap::<&str, Vec<ScoredCandidate>>::new();
        for query in &self.queries {
            for candidate in
                query.candidates.values().filter(|candidate| candidate.recipients.len() <= MAX_KEYS_PER_RESPONSE)
            {
                let Some(mut score) = candidate.compute_score(&self.shingles) else { continue };
                if candidate.recipients.len() > 1 {
                    score.confidence = Confidence::Low;
                }
                for recipient in &candidate.recipients {
                    candidates_by_key.entry(&recipient.key).or_default().push(ScoredCandidate {
                        query,
                        recipient,
                        score,
                    });
                }
            }
        }
        let mut matches: Vec<_> = candidates_by_key.into_values().map(summarize_candidates).collect();
        matches.sort_by(|(left, left_weight), (right, right_weight)| {
            (right.confidence.cmp(&left.confidence).then(right_weight.total_cmp(left_weight)))
                .then_with(|| (left.first_served_at, &left.key).cmp(&(right.first_served_at, &right.key)))
        });
        matches.into_iter().map(|(key_match, _)| key_match).collect()
    }
}

impl Query {
    fn drop_weak_candidates(&mut self, shingles: &[Shingle]) {
        // A long query may contain many responses.
        let max_candidates = 8 + self.shingle_count / 16;
        if self.candidates.len() < 2 * max_candidates {
            return;
        }
        let attach_weight = |(digest, candidate): (u32, Candidate)| {
            Some((candidate.compute_score(shingles)?.weight, digest, candidate))
        };
        let mut weighted_candidates: Vec<_> = self.candidates.drain().filter_map(attach_weight).collect();
        weighted_candidates.sort_unstable_by(|left, right| right.0.total_cmp(&left.0).then(left.1.cmp(&right.1)));
        self.candidates.extend(
            weighted_candidates.into_iter().take(max_candidates).map(|(_, digest, candidate)| (digest, candidate)),
        );
    }
}

impl Candidate {
    fn compute_score(&self, shingles: &[Shingle]) -> Option<MatchScore> {
        score_match(
            self.hits.iter().map(|&(position, shingle_index)| {
                (position, shingles[shingle_index as usize].frequency.compute_weight())
            }),
            self.shingle_counts,
        )
    }

    fn add_recipient(&mut self, key: &str, time: Millis) {
        if let Some(recipient) = self.recipients.iter_mut().find(|recipient| recipient.key == key) {
            recipient.first_served_at = recipient.first_served_at.min(time);
            recipient.last_served_at = recipient.last_served_at.max(time);
        } else if self.recipients.len() <= MAX_KEYS_PER_RESPONSE {
            self.recipients.push(Recipient { key: key.to_owned(), first_served_at: time, last_served_at: time });
        }
    }
}

struct ScoredCandidate<'a> {
    query: &'a Query,
    recipient: &'a Recipient,
    score: MatchScore,
}

impl ScoredCandidate<'_> {
    fn cmp_best_first(&self, other: &Self) -> Ordering {
        (other.score.confidence.cmp(&self.score.confidence))
            .then(other.score.weight.total_cmp(&self.score.weight))
            .then(
                (self.recipient.first_served_at, self.query.index)
                    .cmp(&(other.recipient.first_served_at, other.query.index)),
            )
    }
}

/// Merges the candidates of one key into a match, and returns it with their total weight.
fn summarize_candidates(mut candidates: Vec<ScoredCandidate>) -> (Match, f64) {
    candidates.sort_by(ScoredCandidate::cmp_best_first);
    let ScoredCandidate { recipient, score, .. } = candidates[0];
    let mut key_match = Match {
        key: recipient.key.clone(),
        text_count: 0,
        first_served_at: recipient.first_served_at,
        last_served_at: recipient.last_served_at,
        share: score.share,
        confidence: score.confidence,
        top_examples: Vec::new(),
    };
    let mut counted_queries = HashSet::new();
    let mut weight = 0.0;
    for ScoredCandidate { query, recipient, score } in candidates {
        key_match.first_served_at = key_match.first_served_at.min(recipient.first_served_at);
        key_match.last_served_at = key_match.last_served_at.max(recipient.last_served_at);
        if counted_queries.insert(query.index) {
            key_match.text_count += query.copy_count;
            weight += score.weight;
            if key_match.top_examples.len() < MAX_EXAMPLES {
                key_match.top_examples.push((query.index, recipient.first_served_at, score.share));
            }
        }
    }
    (key_match, weight)
}
