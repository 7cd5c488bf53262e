//! Removes the tools that a policy does not allow, and wraps tool results as data.

use spendstop_core::policy::Policy;
use spendstop_core::refusal::Refusal;
use spendstop_protocol::{ClientKind, ParsedRequest};

/// Removes a hosted tool that `client` adds to every request, unless the policy allows it, and returns its name.
/// Refusing the tool would refuse every call from that client.
pub fn remove_implicit_tool(
    policy: &Policy,
    client: ClientKind,
    request: &mut ParsedRequest,
) -> Result<Option<&'static str>, Refusal> {
    let tool = client.implicit_hosted_tool().filter(|tool| !policy.hosted_tools.contains_key(*tool));
    let Some(rewritten) = tool.and_then(|tool| request.without_hosted_tool(tool)) else { return Ok(None) };
    *request = rewritten?;
    Ok(tool)
}

/// Whether [`apply_tool_rules`] can change a request under this policy.
pub fn has_tool_rules(policy: &Policy) -> bool {
    policy.tools.is_some() || policy.handoff.wraps_tool_results()
}

/// Applies the policy's `tools` and `handoff.wrap`. Returns the names of the removed tools.
pub fn apply_tool_rules(policy: &Policy, request: &mut ParsedRequest) -> Result<Vec<String>, Refusal> {
    let removed_tools = policy.tools.as_ref().map(|allowed_tools| request.retain_tools(allowed_tools)).transpose()?;
    if let Some(rewritten) = policy.handoff.wraps_tool_results().then(|| request.with_tool_results_wrapped()).flatten()
    {
        *request = rewritten?;
    }
    Ok(removed_tools.unwrap_or_default())
}
