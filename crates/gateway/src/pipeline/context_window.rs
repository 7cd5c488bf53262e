//! Lowers an output limit that the gateway adds, so that it fits the model's context window beside the prompt.
//!
//! Servers such as vLLM reject a request whose prompt and output limit together exceed the window, although they
//! accept the same request with no limit.

use std::time::Duration;

use spendstop_core::refusal::Refusal;
use spendstop_protocol::{ApiFamily, Billing, ParsedRequest};

use super::caller::Caller;
use super::estimate::EstimatedRequest;
use super::pricing::CostBound;
use super::token_count::count_input_tokens;

const COUNT_TIMEOUT: Duration = Duration::from_secs(2);
/// A count includes a safety margin, so a prompt that appears to fill the window usually leaves at least this many.
const MIN_OUTPUT_TOKENS: u64 = 256;
/// The assumed tokens of an image or a file, if the model's `image_tokens` is not known.
const DEFAULT_MEDIA_TOKENS: u64 = 4096;

/// Returns the context window if the gateway adds the output limit, and the byte bound does not prove that it fits.
pub fn find_exceeded_window(request: &ParsedRequest, cost_bound: &CostBound) -> Option<u64> {
    let adds_output_limit = request.billing == Billing::LimitedOutput && request.max_output_tokens.is_none();
    let window = cost_bound.estimate.model.context_window.filter(|_| adds_output_limit)?;
    let required_tokens = cost_bound.estimate.input_tokens.saturating_add(cost_bound.max_output_tokens());
    // Gemini limits input and output separately.
    (required_tokens > window && request.api_family() != ApiFamily::Gemini).then_some(window)
}

/// Lowers the output limit of `request` to what `window` leaves. Counts the prompt only if an estimate does not fit.
pub async fn fit_output_limit(caller: &Caller<'_>, request: &mut EstimatedRequest, window: u64) -> Result<(), Refusal> {
    let parsed = request.parsed.clone();
    let text_tokens = caller.blocking_queue().run_blocking(move || parsed.estimate_tokens()).await?;
    let cost_bound = &mut request.cost_bound;
    let byte_bound = cost_bound.estimate.input_tokens;
    let tokens_per_item = cost_bound.estimate.model.image_tokens.unwrap_or(DEFAULT_MEDIA_TOKENS);
    let estimated_tokens = text_tokens + request.parsed.media_item_count() * tokens_per_item;
    let mut available_tokens = estimate_available_tokens(window, estimated_tokens, byte_bound);
    if available_tokens >= cost_bound.max_output_tokens() {
        return Ok(());
    }
    let upstream = &caller.gateway.upstreams[request.upstream_index];
    // The copy keeps the count out of the hold, because the input can be of a kind that changes after counting.
    let mut counted_estimate = cost_bound.estimate.clone();
    _ = count_input_tokens(
        caller.blocking_queue(),
        &request.parsed,
        caller.headers,
        upstream,
        &mut counted_estimate,
        COUNT_TIMEOUT,
    )
    .await;
    if counted_estimate.input_tokens < byte_bound {
        available_tokens = window.saturating_sub(counted_estimate.input_tokens);
    }
    cost_bound.limit_output_to_window(available_tokens.max(MIN_OUTPUT_TOKENS));
    Ok(())
}

/// Estimates the output tokens that fit, for a model whose tokenizer can produce 50% more tokens than
/// `estimated_tokens`. If that margin would use most of the remainder, returns half of the remainder instead.
fn estimate_available_tokens(window: u64, estimated_tokens: u64, byte_bound: u64) -> u64 {
    let max_prompt_tokens = byte_bound.min(estimated_tokens + estimated_tokens / 2);
    window.saturating_sub(max_prompt_tokens).max(window.saturating_sub(estimated_tokens) / 2)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn estimate_leaves_a_margin_for_other_tokenizers() {
        assert_eq!(estimate_available_tokens(32_000, 1_000, 4_500), 30_500);
        assert_eq!(estimate_available_tokens(32_000, 1_000, 1_200), 30_800);
        assert_eq!(estimate_available_tokens(32_000, 24_000, 32_000), 4_000);
        assert_eq!(estimate_available_tokens(32_000, 40_000, 32_000), 0);
    }
}
