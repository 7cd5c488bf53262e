//! The framing of Gemini's streams without `alt=sse`: one JSON array with an element for each event.

use serde_json::value::RawValue;

use super::StreamCodec;
use super::sse::{self, SseCodec};

/// Encodes the upstream's server-sent events as a JSON array.
#[derive(Default)]
pub struct JsonArrayCodec {
    has_opened_array: bool,
}

impl StreamCodec for JsonArrayCodec {
    fn accepts_content_type(&self, content_type: &[u8]) -> bool {
        SseCodec.accepts_content_type(content_type)
    }

    fn client_content_type(&self) -> Option<&'static str> {
        Some("application/json")
    }

    fn encode(&mut self, events: Vec<u8>, is_last: bool) -> Vec<u8> {
        let mut array_bytes = Vec::with_capacity(events.len());
        for data_span in sse::find_data_lines(&events) {
            let needs_separator = std::mem::replace(&mut self.has_opened_array, true);
            array_bytes.extend_from_slice(if needs_separator { b",\r\n" } else { b"[" });
            array_bytes.extend_from_slice(&events[data_span]);
        }
        if is_last {
            array_bytes.extend_from_slice(if self.has_opened_array { b"]" } else { b"[]" });
        } else if array_bytes.is_empty() && !events.is_empty() {
            // A keep-alive has no data, so it is sent as whitespace.
            array_bytes.push(b'\n');
        }
        array_bytes
    }
}

/// Converts a complete JSON array to one server-sent event for each element. Returns `None` for any other `body`.
pub fn convert_to_events(body: &[u8]) -> Option<Vec<u8>> {
    let elements: Vec<&RawValue> = serde_json::from_slice(body).ok()?;
    let mut events = Vec::with_capacity(body.len());
    for element in elements {
        // JSON allows a line break only between tokens, so replacing it changes no value.
        sse::write_event(&mut events, None, element.get().replace(['\r', '\n'], " "));
    }
    Some(events)
}
