//! A statistical profile of a set of prompts: the frequency of each phrase, and aggregate call statistics.

use serde::{Deserialize, Serialize};

use super::aggregator::PromptSample;
use super::finding::{divide_or_zero, format_number, format_percent};

/// The number of phrase counters. It is small enough that no text can be recovered from them.
const BUCKET_COUNT: usize = 2048;
/// Sampling noise gives most buckets some evidence, so only the excess over this threshold counts.
const NOISE_THRESHOLD: f64 = 4.0;
/// The minimum weight of a prompt's evidence, so that fabricated earlier turns cannot hide a sweep.
const MIN_EVIDENCE_WEIGHT: f64 = 0.4;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Profile<Count> {
    phrase_counts: Vec<Count>,
    pub stats: PromptStats,
}

/// Sums over a set of prompts.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct PromptStats {
    pub prompt_count: f32,
    new_word_count: f32,
    templated_count: f32,
    single_turn_count: f32,
    input_tokens: f32,
    output_tokens: f32,
}

/// The distance of a set of prompts from a baseline.
#[derive(Clone, Copy, Debug, Default)]
pub struct Drift {
    /// The sum of the log-likelihood ratios of the phrases that became more frequent, in excess of the noise threshold.
    pub score: f64,
    pub phrase_count: usize,
}

impl<Count: Clone + Default> Default for Profile<Count> {
    fn default() -> Self {
        Self { phrase_counts: vec![Count::default(); BUCKET_COUNT], stats: PromptStats::default() }
    }
}

impl Profile<u8> {
    pub fn add_prompt(&mut self, prompt: &PromptSample, new_word_count: usize) {
        let mut counted_buckets = [0_u64; BUCKET_COUNT / 64];
        for bucket in prompt.sketch.phrase_hashes().map(|phrase| phrase as usize % BUCKET_COUNT) {
            if let Some(count) = self.phrase_counts.get_mut(bucket).filter(|_| set_bit(&mut counted_buckets, bucket)) {
                *count = count.saturating_add(1);
            }
        }
        self.stats.add_weighted(&PromptStats::from_prompt(prompt, new_word_count), 1.0);
    }
}

impl Profile<u16> {
    pub fn merge_block(&mut self, block: &Profile<u8>) {
        for (count, block_count) in self.phrase_counts.iter_mut().zip(&block.phrase_counts) {
            *count = count.saturating_add((*block_count).into());
        }
        self.stats.add_weighted(&block.stats, 1.0);
    }

    pub fn halve_counts(&mut self) {
        self.phrase_counts.iter_mut().for_each(|count| *count = count.div_ceil(2));
        self.stats.add_weighted(&self.stats.clone(), -0.5);
    }

    /// Computes the drift from `baseline`. A phrase counts only if its frequency grew by more than `tolerance` times.
    pub fn compute_drift(&self, baseline: &Self, tolerance: f64) -> Drift {
        let prompt_count = f64::from(self.stats.prompt_count);
        let baseline_prompt_count = f64::from(baseline.stats.prompt_count);
        // The turns of one conversation are correlated, so the evidence scales with the number of conversations.
        let weight = divide_or_zero(self.stats.single_turn_count, prompt_count).max(MIN_EVIDENCE_WEIGHT);
        let mut drift = Drift::default();
        for (&count, &baseline_count) in self.phrase_counts.iter().zip(&baseline.phrase_counts) {
            let count = f64::from(count);
            let baseline_count = f64::from(baseline_count) * tolerance;
            // Skip the logarithms for buckets that are close to their expected count, which most are.
            if count - baseline_count * prompt_count / baseline_prompt_count < 2.0 {
                continue;
            }
            let pooled_likelihood =
                compute_log_likelihood(count + baseline_count, prompt_count + baseline_prompt_count);
            let evidence = weight
                * (compute_log_likelihood(count, prompt_count)
                    + compute_log_likelihood(baseline_count, baseline_prompt_count)
                    - pooled_likelihood);
            if evidence > NOISE_THRESHOLD {
                drift = Drift { score: drift.score + evidence - NOISE_THRESHOLD, phrase_count: drift.phrase_count + 1 };
            }
        }
        drift
    }
}

/// Returns the binomial log-likelihood of `success_count` in `trial_count` at the maximum-likelihood rate.
fn compute_log_likelihood(success_count: f64, trial_count: f64) -> f64 {
    [success_count, trial_count - success_count]
        .into_iter()
        .filter(|&count| count > 0.0)
        .map(|count| count * (count / trial_count).ln())
        .sum()
}

impl PromptStats {
    pub fn from_prompt(prompt: &PromptSample, new_word_count: usize) -> Self {
        Self {
            prompt_count: 1.0,
            new_word_count: new_word_count as f32,
            templated_count: prompt.reuses_template.contains(&true).into(),
            single_turn_count: prompt.sketch.is_single_turn.into(),
            input_tokens: prompt.input_tokens,
            output_tokens: prompt.output_tokens,
        }
    }

    pub fn add_weighted(&mut self, other: &Self, weight: f32) {
        self.prompt_count += weight * other.prompt_count;
        self.new_word_count += weight * other.new_word_count;
        self.templated_count += weight * other.templated_count;
        self.single_turn_count += weight * other.single_turn_count;
        self.input_tokens += weight * other.input_tokens;
        self.output_tokens += weight * other.output_tokens;
    }

    /// Returns the mean number of words per prompt that the subject had not used recently.
    pub fn new_words_per_prompt(&self) -> f64 {
        divide_or_zero(self.new_word_count, self.prompt_count)
    }

    pub fn template_share(&self) -> f64 {
        divide_or_zero(self.templated_count, self.prompt_count)
    }

    /// Formats the statistics that let an operator distinguish model extraction from a change of topic.
    pub fn format_reasons(&self, baseline: &Self) -> impl Iterator<Item = String> {
        let format_reason = |name: &str, unit: &str, format_value: fn(f64) -> String, get_value: fn(&Self) -> f64| {
            format!("{name}: {} {unit}, baseline {}", format_value(get_value(self)), format_value(get_value(baseline)))
        };
        let size_reason = format_reason("output to input", "to 1", format_number, |stats| {
            divide_or_zero(stats.output_tokens, stats.input_tokens)
        });
        [
            format_reason("novelty", "new words per prompt", format_number, Self::new_words_per_prompt),
            format_reason("template share", "of prompts", format_percent, Self::template_share),
            format_reason("single turns", "of prompts", format_percent, |stats| {
                divide_or_zero(stats.single_turn_count, stats.prompt_count)
            }),
        ]
        .into_iter()
        .chain((self.input_tokens > 0.0).then_some(size_reason))
    }
}

/// Sets the bit at `index`, modulo the length of `bits`. Returns whether it was clear.
pub fn set_bit(bits: &mut [u64], index: usize) -> bool {
    let word = &mut bits[index / 64 % bits.len()];
    let bit = 1 << (index % 64);
    let was_clear = *word & bit == 0;
    *word |= bit;
    was_clear
}
