//! Lowers a request's input bound if the provider has reported the token count of a prefix of its conversation.

use std::sync::Arc;

use spendstop_core::refusal::Refusal;
use spendstop_protocol::{ApiFamily, ParsedRequest, PromptDigest};

use super::caller::Caller;
use super::pricing::CostBound;

/// Hashing a body of this size takes well under a millisecond.
const MAX_INLINE_HASH_BYTES: u64 = 1 << 20;
/// A forwarded header whose name ends in one of these can change how the provider renders a prompt.
const FEATURE_HEADER_SUFFIXES: [&str; 2] = ["-beta", "-version"];

/// Lowers `cost_bound` if a prefix is known. Returns the digest under which the request's own count can be recorded.
pub async fn apply_prefix_bound(
    caller: &Caller<'_>,
    request: &Arc<ParsedRequest>,
    upstream_index: usize,
    cost_bound: &mut CostBound,
) -> Result<Option<Box<PromptDigest>>, Refusal> {
    let upstream = &caller.gateway.settings.upstreams[upstream_index];
    let kind = upstream.kind;
    let estimate = &mut cost_bound.estimate;
    let feature_headers = caller.headers.iter().filter(|(name, _)| {
        FEATURE_HEADER_SUFFIXES.iter().any(|suffix| name.as_str().ends_with(suffix))
            && ApiFamily::is_forwarded_request_header(name)
    });
    // The key and the end user are in the scope, because the size of a hold reveals whether a prefix is known.
    let scope = (
        caller.attribution.key.clone(),
        caller.attribution.user.clone(),
        upstream.name.clone(),
        upstream.url.clone(),
        estimate.model_name.clone(),
        feature_headers.map(|(name, value)| (name.clone(), value.clone())).collect::<Vec<_>>(),
    );
    let shared_request = request.clone();
    let is_slow = request.body_bytes() > MAX_INLINE_HASH_BYTES;
    let hashing = caller.blocking_queue().run_blocking_if(is_slow, move || shared_request.hash_prefixes(kind, scope));
    let Some(prefixes) = hashing.await? else { return Ok(None) };
    if let Some((prefix, prefix_tokens)) = caller.gateway.shared.prefix_counts.find_longest_prefix(&prefixes) {
        let input_tokens = request.bound_input_by_prefix(&prefixes, prefix, prefix_tokens, kind, &estimate.model);
        estimate.input_tokens = estimate.input_tokens.min(input_tokens);
    }
    Ok(Some(Box::new(prefixes.to_prompt_digest(request))))
}
