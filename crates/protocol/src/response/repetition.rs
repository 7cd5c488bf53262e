//! Detects streamed output that only repeats itself.

/// A window counts as repetition if it consists of at least this many copies of one byte sequence.
const MIN_REPETITIONS: usize = 8;

/// Tests consecutive windows of a stream's text for exact periodicity, in linear time.
pub struct RepetitionDetector {
    window_bytes: usize,
    window: Vec<u8>,
}

impl RepetitionDetector {
    pub fn new(window_bytes: usize) -> Self {
        Self { window_bytes: window_bytes.max(MIN_REPETITIONS), window: Vec::new() }
    }

    /// Returns whether `text` completed a window that is periodic.
    pub fn add_text(&mut self, text: &[u8]) -> bool {
        self.window.extend_from_slice(text);
        if self.window.len() < self.window_bytes {
            return false;
        }
        // With period p, the window's prefix occurs again at offset p, and nowhere earlier.
        let max_period = self.window.len() / MIN_REPETITIONS;
        let prefix = &self.window[..self.window.len() - max_period];
        let period = memchr::memmem::find(&self.window[1..], prefix).map(|offset| offset + 1);
        let is_periodic =
            period.is_some_and(|period| self.window[period..] == self.window[..self.window.len() - period]);
        self.window.clear();
        is_periodic
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn is_detected(mut texts: impl Iterator<Item = String>) -> bool {
        let mut detector = RepetitionDetector::new(1024);
        texts.any(|text| detector.add_text(text.as_bytes()))
    }

    #[test]
    fn detects_repeated_sentence_after_normal_start() {
        let texts =
            (0..200).map(|index| if index < 30 { format!("Step {index}. ") } else { "I must try again. ".to_owned() });
        assert!(is_detected(texts));
    }

    #[test]
    fn allows_similar_lines_that_differ() {
        assert!(!is_detected((0..2000).map(|index| format!("row {index}: 0, 0, 0, 0\n"))));
    }
}
