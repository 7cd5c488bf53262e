//! The text and the tool arguments that a model generated.
//!
//! A parser records an event's output as [`OutputDeltas`], which hold only spans. They are applied to the
//! [`ModelOutput`] only if the event is relayed, so that the output equals what the client received.

use std::collections::BTreeMap;

use serde_json::Value;

use crate::codec::json::{self, Span};

/// What a model generated, without its reasoning.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ModelOutput {
    /// The text of each choice, by choice index.
    pub texts: BTreeMap<u64, String>,
    /// The arguments of each tool call, by choice index and call index.
    pub tool_arguments: BTreeMap<(u64, u64), String>,
}

/// One change to a [`ModelOutput`].
#[derive(Clone, Debug)]
pub(crate) struct OutputDelta {
    kind: DeltaKind,
    choice_index: u64,
    call_index: u64,
    /// The span of a JSON value, including a string's quotes. It is empty if the value is absent.
    pub value: Span,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum DeltaKind {
    AppendText,
    /// Creates the tool call if necessary. A string is appended to its arguments, and an object replaces them.
    AppendArguments,
    /// Like `AppendArguments`, but ignored if the call does not exist, as for a hosted tool.
    ContinueArguments,
    /// Like `AppendArguments`, but discards the call's earlier arguments.
    ReplaceArguments,
    /// Like `AppendArguments`, for an API that has no call index. The next unused index is assigned.
    AddToolCall,
    /// Discards all earlier output, because the following deltas repeat it.
    Reset,
}

/// The deltas of one event. When output is not collected, every method is a no-op and nothing is allocated.
#[derive(Debug, Default)]
pub(crate) struct OutputDeltas {
    is_enabled: bool,
    entries: Vec<OutputDelta>,
}

impl ModelOutput {
    /// Joins the texts, and then the tool arguments, with line breaks.
    pub fn to_text(&self) -> String {
        self.texts.values().chain(self.tool_arguments.values()).map(String::as_str).collect::<Vec<_>>().join("\n")
    }

    /// Applies the `deltas` that were recorded while parsing `data`.
    pub(crate) fn apply_deltas(&mut self, deltas: &OutputDeltas, data: &[u8]) {
        deltas.entries.iter().for_each(|delta| self.apply_delta(delta, &data[delta.value.clone()]));
    }

    /// Applies `delta` with `value` as its JSON value.
    pub(crate) fn apply_delta(&mut self, delta: &OutputDelta, value: &[u8]) {
        let call_key = (delta.choice_index, delta.call_index);
        let destination = match delta.kind {
            DeltaKind::Reset => return *self = Self::default(),
            DeltaKind::AppendText => Some(self.texts.entry(delta.choice_index).or_default()),
            DeltaKind::AppendArguments => Some(self.tool_arguments.entry(call_key).or_default()),
            DeltaKind::ContinueArguments => self.tool_arguments.get_mut(&call_key),
            DeltaKind::ReplaceArguments => {
                self.tool_arguments.remove(&call_key);
                Some(self.tool_arguments.entry(call_key).or_default())
            }
            DeltaKind::AddToolCall => {
                let call_index = self.tool_arguments.len() as u64;
                Some(self.tool_arguments.entry((delta.choice_index, call_index)).or_default())
            }
        };
        let Some(destination) = destination else { return };
        match value {
            b"" | b"null" => {}
            [b'"', ..] => destination.push_str(&json::decode_string(value, &(1..value.len() - 1))),
            _ => *destination = normalize_json(value),
        }
    }
}

/// Removes whitespace and unnecessary escapes, so that a fingerprint does not depend on the provider's serializer.
fn normalize_json(json: &[u8]) -> String {
    serde_json::from_slice::<Value>(json)
        .map_or_else(|_| String::from_utf8_lossy(json).into(), |value| value.to_string())
}

impl OutputDeltas {
    pub fn new(is_enabled: bool) -> Self {
        Self { is_enabled, entries: Vec::new() }
    }

    pub fn is_enabled(&self) -> bool {
        self.is_enabled
    }

    pub fn as_slice(&self) -> &[OutputDelta] {
        &self.entries
    }

    pub fn len(&self) -> usize {
        self.entries.len()
    }

    /// Adds a delta for choice 0.
    pub fn push(&mut self, kind: DeltaKind, call_index: u64, value: Span) {
        if self.is_enabled {
            self.entries.push(OutputDelta { kind, choice_index: 0, call_index, value });
        }
    }

    pub fn truncate(&mut self, length: usize) {
        self.entries.truncate(length);
    }

    /// Sets the choice index of the deltas from `first_delta` on. An object's `index` can follow its content.
    pub fn set_choice_index(&mut self, first_delta: usize, choice_index: u64) {
        self.entries[first_delta..].iter_mut().for_each(|delta| delta.choice_index = choice_index);
    }

    /// Sets the call index of the deltas from `first_delta` on.
    pub fn set_call_index(&mut self, first_delta: usize, call_index: u64) {
        self.entries[first_delta..].iter_mut().for_each(|delta| delta.call_index = call_index);
    }
}
