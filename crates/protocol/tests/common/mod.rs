//! Helpers that the request and response tests share.

use spendstop_core::estimate::Estimate;
use spendstop_core::policy::Policy;
use spendstop_core::refusal::Refusal;
use spendstop_protocol::{Api, ParsedRequest, ProviderKind, RewriteOptions, RouteMatch};

pub fn parse_request(api: &'static dyn Api, body: impl Into<Vec<u8>>) -> Result<ParsedRequest, Refusal> {
    ParsedRequest::new(
        RouteMatch::new(api, if api.route().pattern.contains('{') { "m" } else { "" }),
        body.into().into(),
    )
}

pub fn with_rewrite_options<T>(
    kind: ProviderKind,
    max_output_tokens: u64,
    callback: impl FnOnce(&RewriteOptions) -> T,
) -> T {
    callback(&RewriteOptions {
        kind,
        max_output_tokens,
        policy: &Policy::default(),
        estimate: &Estimate::default(),
        is_in_batch: false,
        logit_bias: None,
        collect_output: false,
        rejected_fields: &[],
    })
}
