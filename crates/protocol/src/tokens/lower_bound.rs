//! A lower bound on the tokens in streamed text, for any tokenizer.
//!
//! It detects a stream that exceeds its output limit. Truncating a valid response is worse than truncating an
//! excessive one late, so it underestimates: it counts events, words and ideographs, which tokenizers rarely merge.

/// Weights are in twelfths of a token.
const TOKEN_WEIGHT: u64 = 12;
const IDEOGRAPH_WEIGHT: u64 = 6;
const CHARACTER_WEIGHT: u64 = 1;
/// Some proxies send one character in each event.
const SINGLE_CHARACTER_WEIGHT: u64 = 2;

/// A running lower bound on the output tokens of one stream.
#[derive(Clone, Copy, Debug, Default)]
pub struct TokenLowerBound {
    weight: u64,
    is_in_word: bool,
}

impl TokenLowerBound {
    pub fn token_count(&self) -> u64 {
        self.weight.div_ceil(TOKEN_WEIGHT)
    }

    /// Adds the JSON-escaped text of one event.
    pub fn add_text(&mut self, raw_text: &[u8]) {
        let mut word_count = 0;
        let mut alphanumeric_count = 0;
        let mut ideograph_count = 0;
        let mut remaining_bytes = raw_text;
        while let [byte, following_bytes @ ..] = remaining_bytes {
            let (length, is_word_character, is_ideograph) = match (byte, following_bytes) {
                (b'\\', [b'u', first_digit, ..]) => (6, true, matches!(first_digit.to_ascii_lowercase(), b'3'..=b'd')),
                (b'\\', _) => (2, false, false),
                (0xE3..=0xED, _) => (3, true, true),
                _ => (1, byte.is_ascii_alphanumeric() || !byte.is_ascii(), false),
            };
            ideograph_count += u64::from(is_ideograph);
            alphanumeric_count += u64::from(byte.is_ascii_alphanumeric());
            word_count += u64::from(is_word_character && !is_ideograph && !self.is_in_word);
            self.is_in_word = is_word_character;
            remaining_bytes = remaining_bytes.get(length..).unwrap_or_default();
        }
        let event_weight = match raw_text {
            [] => 0,
            [b' '] => CHARACTER_WEIGHT,
            [byte] if byte.is_ascii_alphabetic() => SINGLE_CHARACTER_WEIGHT,
            _ => TOKEN_WEIGHT,
        };
        let is_single_character = event_weight < TOKEN_WEIGHT;
        let text_weight =
            (word_count * TOKEN_WEIGHT).max(alphanumeric_count * CHARACTER_WEIGHT) + ideograph_count * IDEOGRAPH_WEIGHT;
        self.weight += if is_single_character { event_weight } else { event_weight.max(text_weight) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tokens::cache;

    const PROSE: &str = "The keeper of the lighthouse wrote every evening about ships, weather and his neighbours. ";
    const CHINESE: &str = "灯塔的看守人每天晚上都写下船只、天气和他的邻居们的事情。";
    const RUSSIAN: &str = "Смотритель маяка каждый вечер писал о кораблях, погоде и своих соседях. ";

    /// Returns the ratio of the lower bound to the o200k count of `text`.
    fn measure_ratio(text: &str, characters_per_event: usize) -> f64 {
        let text = text.repeat(20);
        let mut lower_bound = TokenLowerBound::default();
        for event in text.chars().collect::<Vec<_>>().chunks(characters_per_event) {
            lower_bound.add_text(String::from_iter(event).as_bytes());
        }
        lower_bound.token_count() as f64 / cache::tests::count_tokens(&text) as f64
    }

    #[test]
    fn bound_is_at_least_half_of_actual_count_for_multi_token_events() {
        for text in [PROSE, CHINESE, RUSSIAN] {
            assert!((0.5..=1.0).contains(&measure_ratio(text, 40)), "{}: {text}", measure_ratio(text, 40));
        }
    }

    #[test]
    fn single_character_events_stay_within_margin() {
        assert!(measure_ratio(PROSE, 1) < 1.25, "{}", measure_ratio(PROSE, 1));
    }
}
