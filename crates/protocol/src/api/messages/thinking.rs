//! Adjusts the thinking budget, and selects the context edits that depend on thinking.

use serde_json::{Value, json};

use crate::ParsedRequest;
use crate::codec::json::{Reader, Result, Span};
use crate::codec::splice::MemberChanges;
use crate::request::MIN_ANTHROPIC_THINKING_BUDGET;
use crate::request::rewrite::RequestRewriter;

/// Consumes a `thinking` object, and sets `budget` from its `budget_tokens`.
pub fn read_budget(reader: &mut Reader, budget: &mut Option<u64>) -> Result<()> {
    reader.read_object(|reader, key| match key {
        "budget_tokens" => reader.read_integer().map(|tokens| *budget = tokens.try_into().ok()),
        _ => reader.skip_unknown_value().map(drop),
    })?;
    Ok(())
}

/// Reduces a `budget` that reaches `max_output_tokens` to three quarters of that limit, and returns the new budget.
/// If the minimum budget does not fit, changes nothing, so that the provider rejects the request.
pub fn clamp_budget(
    rewriter: &mut RequestRewriter,
    (thinking_span, budget): (Span, u64),
    max_output_tokens: u64,
) -> Option<u64> {
    let reduced_budget = (max_output_tokens * 3 / 4).max(MIN_ANTHROPIC_THINKING_BUDGET);
    if budget < max_output_tokens || reduced_budget >= max_output_tokens {
        return None;
    }
    rewriter.edit_object(&thinking_span, MemberChanges::default().set("budget_tokens", reduced_budget));
    Some(reduced_budget)
}

/// Returns the `context_management` for a count request. It has only the `clear_thinking` edits, which can retain
/// more thinking than the default. Other edits only remove content, and could apply to the count but not the call.
pub fn build_count_edits(request: &ParsedRequest) -> Option<Value> {
    let context_management: Value =
        serde_json::from_slice(&request.body[request.find_field("context_management")?]).ok()?;
    let is_thinking_edit =
        |edit: &&Value| edit["type"].as_str().is_some_and(|edit_type| edit_type.starts_with("clear_thinking"));
    let thinking_edits: Vec<_> = context_management["edits"].as_array()?.iter().filter(is_thinking_edit).collect();
    (!thinking_edits.is_empty()).then(|| json!({ "edits": thinking_edits }))
}
