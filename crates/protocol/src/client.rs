//! Special cases for clients that need them to work without changes.

use http::{HeaderMap, HeaderValue};

use crate::ParsedRequest;
use crate::codec::json::Result;
use crate::codec::splice::Splice;

/// The client program that sent a request, if it needs special handling.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ClientKind {
    Codex,
    Other,
}

/// The header values that identify the run that a request belongs to.
#[derive(Debug, Default)]
pub struct SessionHeaders<'a> {
    pub session_id: Option<&'a HeaderValue>,
    /// The ID of a sub-agent in the session.
    pub agent_id: Option<&'a HeaderValue>,
    /// The ID of the sub-agent that started `agent_id`.
    pub parent_agent_id: Option<&'a HeaderValue>,
}

impl<'a> SessionHeaders<'a> {
    /// Reads `x-spendstop-run`, which takes precedence, and the headers of Claude Code and Codex.
    pub fn from_headers(headers: &'a HeaderMap) -> Self {
        let mut run_header = None;
        let mut session = Self::default();
        for (name, value) in headers.iter().filter(|(_, value)| !value.is_empty()) {
            *match name.as_str() {
                "x-spendstop-run" => &mut run_header,
                "x-claude-code-session-id" | "session-id" | "session_id" => &mut session.session_id,
                "x-claude-code-agent-id" | "thread-id" => &mut session.agent_id,
                "x-claude-code-parent-agent-id" | "x-codex-parent-thread-id" => &mut session.parent_agent_id,
                _ => continue,
            } = Some(value);
        }
        // The ID of Codex's main thread equals the session ID.
        let is_sub_agent = |id: &&HeaderValue| Some(*id) != session.session_id;
        Self {
            session_id: run_header.or(session.session_id),
            agent_id: session.agent_id.filter(is_sub_agent),
            parent_agent_id: session.parent_agent_id.filter(is_sub_agent),
        }
    }
}

impl ClientKind {
    pub fn from_headers(headers: &HeaderMap) -> Self {
        let is_codex = headers.get("originator").is_some_and(|name| name.as_bytes().starts_with(b"codex"));
        if is_codex { Self::Codex } else { Self::Other }
    }

    /// Whether refusals must use status 400. Codex retries a 402 and hides the message of a final 429, but it stops
    /// at a 400 and prints the body.
    pub fn requires_bad_request_status(self) -> bool {
        self == Self::Codex
    }

    /// A hosted tool that the client declares in every request, even if the user did not enable it.
    pub fn implicit_hosted_tool(self) -> Option<&'static str> {
        (self == Self::Codex).then_some("web_search")
    }
}

impl ParsedRequest {
    /// Returns the request without the hosted tool `family`, or `None` if it does not declare that tool.
    pub fn without_hosted_tool(&self, family: &str) -> Option<Result<Self>> {
        let tool_span = &self.hosted_tools.iter().find(|tool| tool.family == family && !tool.span.is_empty())?.span;
        let preceding_bytes = self.body[..tool_span.start].trim_ascii_end();
        let following_bytes = self.body[tool_span.end..].trim_ascii_start();
        let span_with_comma = match (preceding_bytes.last(), following_bytes.first()) {
            (Some(b','), _) => preceding_bytes.len() - 1..tool_span.end,
            (_, Some(b',')) => tool_span.start..self.body.len() - following_bytes.len() + 1,
            _ => tool_span.clone(),
        };
        let mut splice = Splice::default();
        splice.replace(span_with_comma, "");
        Some(self.with_splice(splice))
    }
}
