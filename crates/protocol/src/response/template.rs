//! The fast path for a stream event that differs from the previous one only inside some strings and numbers.
//!
//! Nearly every event of a stream repeats the previous event with different text. Comparing bytes is ten times
//! faster than parsing and equally reliable, because equal bytes around well-formed strings have the same structure.

use smallvec::SmallVec;

use super::ParsedEvent;
use super::output::OutputDelta;
use crate::codec::json::Span;

/// A parsed text event, with placeholders for the values that can vary. An empty template matches nothing.
#[derive(Debug, Default)]
pub struct EventTemplate {
    event: Vec<u8>,
    /// Sorted by position in `event`.
    placeholders: SmallVec<Placeholder, 2>,
    /// How a matching event's text changes the output. `None` if it is reasoning, or if output is not collected.
    delta: Option<OutputDelta>,
}

/// A number, or the content of a string.
#[derive(Debug)]
struct Placeholder {
    span: Span,
    is_text: bool,
}

impl EventTemplate {
    pub fn clear(&mut self) {
        self.event.clear();
        self.placeholders.clear();
    }

    /// Makes `event` the template, if its only effect is to add one text. `parsed_event` is the result of parsing
    /// the event's data, which begins at `data_start`.
    pub fn set_event(&mut self, event: &[u8], data_start: usize, parsed_event: &ParsedEvent) {
        let ([text], 0) = (&parsed_event.texts[..], parsed_event.tool_call_count) else { return };
        self.delta = match parsed_event.deltas.as_slice() {
            [] => None,
            [delta] if delta.value == (text.start - 1..text.end + 1) => Some(delta.clone()),
            _ => return,
        };
        let to_placeholder =
            |span: &Span, is_text| Placeholder { span: data_start + span.start..data_start + span.end, is_text };
        let other_placeholders = parsed_event.variable_spans.iter().map(|span| to_placeholder(span, false));
        self.placeholders = other_placeholders.chain([to_placeholder(text, true)]).collect();
        self.placeholders.sort_by_key(|placeholder| placeholder.span.start);
        event.clone_into(&mut self.event);
    }

    pub fn delta(&self) -> Option<&OutputDelta> {
        self.delta.as_ref()
    }

    /// If `bytes` starts with a matching event, returns the event's length and the span of its text.
    pub fn match_prefix(&self, bytes: &[u8]) -> Option<(usize, Span)> {
        let mut offset = 0;
        let mut literal_start = 0;
        let mut text_span = None;
        let skip_literal =
            |offset: usize, literal: &[u8]| bytes[offset..].starts_with(literal).then_some(offset + literal.len());
        for Placeholder { span, is_text } in &self.placeholders {
            let value_start = skip_literal(offset, &self.event[literal_start..span.start])?;
            let is_string = self.event[span.start - 1] == b'"';
            offset =
                if is_string { find_string_end(bytes, value_start)? } else { find_number_end(bytes, value_start)? };
            literal_start = span.end;
            if *is_text {
                text_span = Some(value_start..offset);
            }
        }
        Some((skip_literal(offset, &self.event[literal_start..])?, text_span?))
    }
}

fn find_number_end(bytes: &[u8], start: usize) -> Option<usize> {
    let digit_count = bytes[start..].iter().take_while(|byte| byte.is_ascii_digit()).count();
    (digit_count == 1 || (digit_count > 1 && bytes[start] != b'0')).then_some(start + digit_count)
}

/// Returns the index of a string's closing quote. Returns `None` if the string is malformed or has a surrogate
/// escape, which only the full parser validates.
fn find_string_end(bytes: &[u8], mut offset: usize) -> Option<usize> {
    loop {
        match bytes.get(offset)? {
            b'"' => return Some(offset),
            b'\\' => match &bytes[offset + 1..] {
                [b'"' | b'\\' | b'/' | b'b' | b'f' | b'n' | b'r' | b't', ..] => offset += 2,
                [b'u', b'd' | b'D', b'8'..=b'f', ..] => return None,
                [b'u', digits @ ..] if digits.get(..4)?.iter().all(u8::is_ascii_hexdigit) => offset += 6,
                _ => return None,
            },
            ..b' ' => return None,
            _ => offset += 1,
        }
    }
}
