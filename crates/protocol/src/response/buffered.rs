//! Parses a response whose body is complete in memory.

use bytes::Bytes;
use spendstop_core::estimate::Estimate;
use spendstop_core::policy::{Logprobs, Policy};
use spendstop_core::usage::Usage;

use super::{ParsedEvent, ResponseParser, ResponseProgress, drop_zero_usage};
use crate::codec::json_array;
use crate::{Api, ModelOutput, ParsedRequest, ProviderKind, RewriteOptions, RouteMatch, SplicedBody, StreamParser};

/// An output limit that no response reaches.
const UNLIMITED_OUTPUT_TOKENS: u64 = u32::MAX as u64;

/// The result of parsing a response that was not streamed.
pub struct BufferedResponse {
    /// The body to send to the client.
    pub body: SplicedBody,
    pub usage: Usage,
    /// Its `error_status` is set if the body is an error. Some routers send one with status 200.
    pub progress: ResponseProgress,
    pub tool_call_count: u64,
    /// `None` unless [`RewriteOptions::collect_output`] was set and the API generates text.
    pub output: Option<ModelOutput>,
}

/// Parses `body` once for its usage, its output and the edits that the policy requires.
pub fn parse_buffered(mut parser: Box<dyn ResponseParser>, body: &Bytes) -> BufferedResponse {
    let collects_output = parser.collects_output();
    let mut event = ParsedEvent::new(true, collects_output);
    let parse_result = parser.parse(body, &mut event);
    let usage = match parse_result {
        Ok(_) => drop_zero_usage(&*parser, event.has_text().into()),
        Err(_) => Usage::default(),
    };
    let mut progress = ResponseProgress::default();
    if let Ok(kind) = parse_result {
        progress.record_event(&event, kind, body);
    }
    let output = match parse_result {
        _ if !collects_output => None,
        Ok(_) => {
            let mut output = ModelOutput::default();
            output.apply_deltas(&event.deltas, body);
            Some(output)
        }
        // The body can be a stream with another content type, which the client may still read.
        Err(_) => parse_stream_output(parser, body),
    };
    BufferedResponse { body: event.splice.apply(body), usage, progress, tool_call_count: event.tool_call_count, output }
}

/// Returns the output in `body`, which holds server-sent events or a JSON array of their data.
fn parse_stream_output(parser: Box<dyn ResponseParser>, body: &[u8]) -> Option<ModelOutput> {
    let mut stream = StreamParser::new(parser, UNLIMITED_OUTPUT_TOKENS, u64::MAX);
    let mut discarded_events = Vec::new();
    stream.feed(json_array::convert_to_events(body).as_deref().unwrap_or(body), &mut discarded_events);
    stream.finish(&mut discarded_events);
    stream.take_output()
}

impl ModelOutput {
    /// Runs the response parser of `api` on `body`, for a caller that does not have the request. `body` is a JSON
    /// response, server-sent events, or a JSON array of the events' data.
    pub fn parse(api: &'static dyn Api, body: &[u8]) -> Self {
        let request =
            ParsedRequest { route_match: RouteMatch::new(api, ""), choice_count: 1, ..ParsedRequest::default() };
        let mut policy = Policy::default();
        policy.logprobs = Logprobs::On;
        let options = RewriteOptions {
            kind: ProviderKind::Compatible,
            max_output_tokens: UNLIMITED_OUTPUT_TOKENS,
            policy: &policy,
            estimate: &Estimate::default(),
            is_in_batch: false,
            logit_bias: None,
            collect_output: true,
            rejected_fields: &[],
        };
        let parser = api.create_response_parser(&request, &options);
        parse_buffered(parser, &Bytes::copy_from_slice(body)).output.unwrap_or_default()
    }
}
