//! The framing of a response that is relayed without parsing.

use super::StreamCodec;

/// Passes bytes of any content type through unchanged.
pub struct RawCodec;

impl StreamCodec for RawCodec {
    fn accepts_content_type(&self, _: &[u8]) -> bool {
        true
    }

    fn has_events(&self) -> bool {
        false
    }
}
