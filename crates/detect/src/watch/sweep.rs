//! Detects a sweep: many distinct prompts that differ from the key's baseline, or from its peers' if it has none.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};
use spendstop_core::window::Millis;

use super::aggregator::PromptSample;
use super::baseline::push_bounded;
use super::finding::{Finding, Signal, format_number};
use super::profile::{Drift, Profile, PromptStats, set_bit};
use super::{DAY_MS, HOUR_MS};

/// When a block is full, the last `WINDOW_BLOCKS` blocks are evaluated, and the oldest then enters the baseline.
const PROMPTS_PER_BLOCK: f32 = 50.0;
const WINDOW_BLOCKS: usize = 3;
const WARM_UP_PROMPTS: f32 = 200.0;
/// At this number of prompts, the baseline's counts are halved.
const MAX_BASELINE_PROMPTS: f32 = 4000.0;
/// A prompt that equals one of this number of preceding prompts is ignored as a duplicate.
const DEDUPLICATION_WINDOW: usize = 32;

const MIN_DRIFT_SCORE: f64 = 25.0;
/// The factor by which a key with changing topics must exceed its own normal drift.
const BASELINE_MULTIPLIER: f64 = 2.0;
/// The decay of `max_baseline_score` per block.
const SCORE_DECAY_FACTOR: f64 = 0.98;
/// Keys differ much more from each other than from their own baselines.
const PEER_TOLERANCE: f64 = 4.0;
/// A new key that merely differs from its peers is a new application. A sweep also has a broad vocabulary, or it
/// uses a template.
const MIN_NEW_WORDS_PER_PROMPT: f64 = 3.0;
const MIN_TEMPLATE_SHARE: f64 = 0.5;

/// The timeouts are long because a slow extraction pauses for hours and lasts for days.
pub const IDLE_TIMEOUT_MS: Millis = DAY_MS;
pub const SWEEP_REBASELINE_AFTER_MS: Millis = 7 * DAY_MS;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct SweepDetector {
    started_at: Millis,
    last_prompt_at: Millis,
    /// The time at which `baseline` reached `WARM_UP_PROMPTS`.
    warm_since: Option<Millis>,
    baseline: Profile<u16>,
    /// The recent blocks, oldest first, each with the score of the window that ended with it.
    blocks: VecDeque<(Profile<u8>, f64)>,
    max_baseline_score: f64,
    recent_prompt_hashes: VecDeque<u32>,
    /// One bit per recently used word hash.
    vocabulary_bits: [[u64; 32]; 3],
    next_eviction_offset: u8,
    open_since: Option<Millis>,
}

impl SweepDetector {
    pub fn new(started_at: Millis) -> Self {
        Self { started_at, ..Self::default() }
    }

    pub fn is_open(&self) -> bool {
        self.open_since.is_some()
    }

    /// Replaces each stored time that is later than `now`.
    pub fn rewind_to(&mut self, now: Millis) {
        self.open_since = self.open_since.map(|open_since| open_since.min(now));
        self.started_at = self.started_at.min(now);
        self.last_prompt_at = self.last_prompt_at.min(now);
        self.warm_since = self.warm_since.map(|warm_since| warm_since.min(now));
    }

    pub fn is_warm(&self) -> bool {
        self.warm_since.is_some()
    }

    /// Returns whether the baseline was warm at least an hour before `time`, so that traffic which starts together
    /// with the gateway does not count as new.
    pub fn was_warm_before(&self, time: Millis) -> bool {
        self.warm_since.is_some_and(|warm_since| time - warm_since >= HOUR_MS)
    }

    pub fn baseline_stats(&self) -> &PromptStats {
        &self.baseline.stats
    }

    /// Returns the number of new words in `prompt`, or `None` if it is a duplicate.
    pub fn add_prompt(&mut self, prompt: &PromptSample) -> Option<usize> {
        self.last_prompt_at = self.last_prompt_at.max(prompt.time);
        if self.recent_prompt_hashes.contains(&prompt.sketch.prompt_hash) {
            return None;
        }
        push_bounded(&mut self.recent_prompt_hashes, DEDUPLICATION_WINDOW, prompt.sketch.prompt_hash);
        if self.blocks.is_empty() || self.is_block_full() {
            self.start_block();
        }
        let vocabulary = self.vocabulary_bits.as_flattened_mut();
        let new_word_count =
            prompt.sketch.word_hashes().iter().filter(|&&word| set_bit(vocabulary, word.into())).count();
        self.blocks.back_mut()?.0.add_prompt(prompt, new_word_count);
        Some(new_word_count)
    }

    fn is_block_full(&self) -> bool {
        self.blocks.back().is_some_and(|(block, _)| block.stats.prompt_count >= PROMPTS_PER_BLOCK)
    }

    fn start_block(&mut self) {
        let Some((oldest_block, score)) = push_bounded(&mut self.blocks, WINDOW_BLOCKS, Default::default()) else {
            return;
        };
        // Evict a sixteenth of the vocabulary per block, so that the rate of new words stays steady.
        let vocabulary = self.vocabulary_bits.as_flattened_mut();
        vocabulary.iter_mut().skip(self.next_eviction_offset.into()).step_by(16).for_each(|bits| *bits = 0);
        self.next_eviction_offset = (self.next_eviction_offset + 1) % 16;
        if self.is_open() {
            return;
        }
        self.max_baseline_score = score.max(self.max_baseline_score * SCORE_DECAY_FACTOR);
        self.baseline.merge_block(&oldest_block);
        if self.baseline.stats.prompt_count >= WARM_UP_PROMPTS {
            self.warm_since.get_or_insert(self.last_prompt_at);
        }
        if self.baseline.stats.prompt_count >= MAX_BASELINE_PROMPTS {
            self.baseline.halve_counts();
        }
    }

    /// Call this after each added prompt. Returns a finding if it opens an alert.
    pub fn evaluate_window<'a>(&mut self, mut peers: impl Iterator<Item = &'a Self>) -> Option<Finding> {
        if !self.is_block_full() {
            return None;
        }
        if self.open_since.is_some_and(|opened_at| self.last_prompt_at - opened_at >= SWEEP_REBASELINE_AFTER_MS) {
            // Use a start time before that of any peer, so that the new warm-up is not compared with peers.
            *self = Self::new(Millis::MIN / 2);
            return None;
        }
        let mut window = Profile::<u16>::default();
        self.blocks.iter().for_each(|(block, _)| window.merge_block(block));
        let (baseline, tolerance, baseline_name) = match self.is_warm() {
            true => (&self.baseline, 1.0, "its own baseline"),
            false => (
                &peers.find(|peer| peer.was_warm_before(self.started_at))?.baseline,
                PEER_TOLERANCE,
                "other keys' prompts",
            ),
        };
        let drift = window.compute_drift(baseline, tolerance);
        let threshold = self.score_threshold();
        let is_broad = window.stats.new_words_per_prompt() >= MIN_NEW_WORDS_PER_PROMPT
            || window.stats.template_share() >= MIN_TEMPLATE_SHARE;
        // In a key's first block nearly every word is new.
        let is_credible = self.is_warm() || (is_broad && self.blocks.len() > 1);
        let should_open = !self.is_open() && drift.score > threshold && is_credible;
        let finding = should_open.then(|| self.build_finding(drift, &window.stats, &baseline.stats, baseline_name));
        if should_open {
            self.open_since = Some(self.last_prompt_at);
        } else if self.is_open() && drift.score < threshold / 2.0 {
            self.close_alert();
        } else if self.is_warm() {
            self.blocks.back_mut()?.1 = drift.score;
        }
        finding
    }

    /// Returns the highest score that opens no alert.
    fn score_threshold(&self) -> f64 {
        MIN_DRIFT_SCORE.max(BASELINE_MULTIPLIER * self.max_baseline_score)
    }

    pub fn close_if_idle(&mut self, now: Millis) {
        if self.is_open() && now - self.last_prompt_at >= IDLE_TIMEOUT_MS {
            self.close_alert();
        }
    }

    /// Closes the alert and discards its prompts, so that they never enter the baseline.
    fn close_alert(&mut self) {
        self.open_since = None;
        self.blocks.clear();
    }

    fn build_finding(
        &self,
        drift: Drift,
        observed: &PromptStats,
        baseline: &PromptStats,
        baseline_name: &str,
    ) -> Finding {
        let drift_reason =
            format!("drift: {} words and word pairs are far more common than in {baseline_name}", drift.phrase_count);
        Finding {
            signal: Signal::Sweep,
            time: self.last_prompt_at,
            observed: drift.score,
            baseline: self.score_threshold(),
            message: format!(
                "Observed {} distinct prompts that differ from {baseline_name}: \
                 a drift of {}, against a threshold of {}.",
                observed.prompt_count,
                format_number(drift.score),
                format_number(self.score_threshold()),
            ),
            reasons: [drift_reason].into_iter().chain(observed.format_reasons(baseline)).collect(),
            keys: Vec::new(),
        }
    }
}
