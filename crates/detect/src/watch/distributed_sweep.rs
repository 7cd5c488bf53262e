//! Detects a sweep that is distributed over several keys, which all start to use the same new prompt template.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use spendstop_core::window::Millis;

use super::DAY_MS;
use super::aggregator::PromptSample;
use super::finding::{Finding, Signal};
use super::profile::{PromptStats, set_bit};
use super::sweep::{IDLE_TIMEOUT_MS, SWEEP_REBASELINE_AFTER_MS, SweepDetector};

const MIN_KEYS: usize = 5;
const MIN_PROMPTS: f32 = 100.0;
const MAX_KEYS: usize = 50;
/// Applies separately to the pending pools and to the evaluated templates.
const MAX_TEMPLATES: usize = 128;
const TEMPLATE_TTL_MS: Millis = 30 * DAY_MS;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct DistributedSweepDetector {
    pending_pools: BTreeMap<u32, TemplatePool>,
    evaluated_templates: BTreeMap<u32, EvaluatedTemplate>,
}

/// The prompts of the keys that reuse one template.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
struct TemplatePool {
    started_at: Millis,
    last_used_at: Millis,
    keys: Vec<Arc<str>>,
    stats: PromptStats,
    /// One bit per prompt hash, so that keys that all send the same few prompts do not count as a sweep.
    prompt_hash_bits: [u64; 8],
    /// The number of uses by keys that do not reuse the template. Most uses of a common phrase are of this kind.
    incidental_use_count: f32,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
struct EvaluatedTemplate {
    last_used_at: Millis,
    open_since: Option<Millis>,
}

impl DistributedSweepDetector {
    /// Replaces each stored time that is later than `now`.
    pub fn rewind_to(&mut self, now: Millis) {
        for pool in self.pending_pools.values_mut() {
            pool.started_at = pool.started_at.min(now);
            pool.last_used_at = pool.last_used_at.min(now);
        }
        for template in self.evaluated_templates.values_mut() {
            template.last_used_at = template.last_used_at.min(now);
            template.open_since = template.open_since.map(|open_since| open_since.min(now));
        }
    }

    pub fn is_open(&self) -> bool {
        self.evaluated_templates.values().any(|template| template.open_since.is_some())
    }

    /// Returns a finding for each new sweep, even while the alert of another sweep is open.
    pub fn add_prompt(
        &mut self,
        prompt: &PromptSample,
        new_word_count: usize,
        deployment_detector: &SweepDetector,
    ) -> Option<Finding> {
        let templates = prompt.sketch.template_hashes();
        let mut finding = None;
        for (template, is_reused) in templates.into_iter().zip(prompt.reuses_template) {
            let Some(template) = template else { continue };
            if let Some(evaluated_template) = self.evaluated_templates.get_mut(&template) {
                evaluated_template.last_used_at = evaluated_template.last_used_at.max(prompt.time);
            } else if !is_reused {
                self.pending_pools.get_mut(&template).into_iter().for_each(|pool| pool.incidental_use_count += 1.0);
            } else if let Some(pool) = self.add_to_pool(template, prompt, new_word_count) {
                // The prefix template and the suffix template of a prompt belong to the same sweep.
                let mut related_templates = templates
                    .iter()
                    .flatten()
                    .filter_map(|related_template| self.evaluated_templates.get(related_template));
                let is_already_open = related_templates.any(|related_template| related_template.open_since.is_some());
                let is_sweep = !is_already_open
                    && pool.incidental_use_count < pool.stats.prompt_count
                    && deployment_detector.was_warm_before(pool.started_at);
                finding = finding.or(is_sweep.then(|| pool.into_finding(deployment_detector.baseline_stats())));
                evict_oldest_if_full(&mut self.evaluated_templates, |evaluated_template| {
                    evaluated_template.last_used_at
                });
                let open_since = is_sweep.then_some(prompt.time);
                self.evaluated_templates.insert(template, EvaluatedTemplate { last_used_at: prompt.time, open_since });
            }
        }
        finding
    }

    /// Adds `prompt` to the pool of `template`. Removes and returns the pool once it has enough keys and prompts.
    fn add_to_pool(&mut self, template: u32, prompt: &PromptSample, new_word_count: usize) -> Option<TemplatePool> {
        if !self.pending_pools.contains_key(&template) {
            evict_oldest_if_full(&mut self.pending_pools, |pool| pool.last_used_at);
        }
        let pool = self
            .pending_pools
            .entry(template)
            .or_insert_with(|| TemplatePool { started_at: prompt.time, ..TemplatePool::default() });
        pool.last_used_at = pool.last_used_at.max(prompt.time);
        if set_bit(&mut pool.prompt_hash_bits, prompt.sketch.prompt_hash as usize) {
            pool.stats.add_weighted(&PromptStats::from_prompt(prompt, new_word_count), 1.0);
        }
        if pool.keys.len() < MAX_KEYS && !pool.keys.contains(&prompt.key) {
            pool.keys.push(prompt.key.clone());
        }
        let is_full = pool.keys.len() >= MIN_KEYS && pool.stats.prompt_count >= MIN_PROMPTS;
        if is_full { self.pending_pools.remove(&template) } else { None }
    }

    /// Removes expired templates, including that of an idle sweep, so that it is detected again if it resumes.
    pub fn remove_expired(&mut self, now: Millis) {
        self.pending_pools.retain(|_, pool| now - pool.last_used_at < TEMPLATE_TTL_MS);
        self.evaluated_templates.retain(|_, evaluated_template| {
            evaluated_template
                .open_since
                .take_if(|opened_at| evaluated_template.last_used_at - *opened_at >= SWEEP_REBASELINE_AFTER_MS);
            now - evaluated_template.last_used_at
                < if evaluated_template.open_since.is_some() { IDLE_TIMEOUT_MS } else { TEMPLATE_TTL_MS }
        });
    }
}

/// Evicts the least recently used template if `templates` is full.
fn evict_oldest_if_full<T>(templates: &mut BTreeMap<u32, T>, get_last_used_at: fn(&T) -> Millis) {
    if templates.len() >= MAX_TEMPLATES
        && let Some((&oldest_hash, _)) = templates.iter().min_by_key(|(_, template)| get_last_used_at(template))
    {
        templates.remove(&oldest_hash);
    }
}

impl TemplatePool {
    fn into_finding(self, baseline: &PromptStats) -> Finding {
        let prompt_count = self.stats.prompt_count;
        let key_count = self.keys.len();
        let key_count = if key_count == MAX_KEYS { format!("{key_count} or more") } else { key_count.to_string() };
        let drift_reason = "drift: no key reused this prompt prefix or suffix when the baseline was learned";
        Finding {
            signal: Signal::Sweep,
            time: self.last_used_at,
            observed: prompt_count.into(),
            baseline: 0.0,
            message: format!("Observed {key_count} keys using one new template in {prompt_count} distinct prompts."),
            reasons: [drift_reason.to_owned()].into_iter().chain(self.stats.format_reasons(baseline)).collect(),
            keys: self.keys,
        }
    }
}
