//! A compact representation of a prompt: short hashes of its first and last words.

use xxhash_rust::xxh3::xxh3_64_with_seed;

/// A prompt's template is visible at its start and end. More words would only add hash collisions.
const HEAD_BYTES: usize = 128;
const TAIL_BYTES: usize = 48;
const HEAD_WORDS: usize = 30;
const MAX_WORDS: usize = HEAD_WORDS + TAIL_BYTES / 2;
/// The length of the prefix that distinguishes prompts of equal length.
const HASHED_PREFIX_BYTES: usize = 2048;
const TEMPLATE_WORDS: usize = 4;

const FNV_OFFSET_BASIS: u32 = 0x811c_9dc5;

/// The fixed-size summary of a prompt that the sweep detectors use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sketch {
    word_hashes: [u16; MAX_WORDS],
    word_count: u8,
    pub(super) prompt_hash: u32,
    pub(super) is_single_turn: bool,
}

/// The hashes of a prompt's first words and of its last words.
pub(super) type TemplateHashes = [Option<u32>; 2];

impl Sketch {
    /// Sketches a prompt in constant time. `turn_count` is the number of user messages in the request.
    pub fn from_prompt(last_user_message: &str, turn_count: u64) -> Self {
        let text = last_user_message.as_bytes();
        let prompt_hash = xxh3_64_with_seed(&text[..text.len().min(HASHED_PREFIX_BYTES)], text.len() as u64) as u32;
        let mut sketch =
            Self { word_hashes: [0; MAX_WORDS], word_count: 0, prompt_hash, is_single_turn: turn_count <= 1 };
        if text.len() <= HEAD_BYTES + TAIL_BYTES {
            sketch.append_words(text, MAX_WORDS);
        } else {
            sketch.append_words(&text[..HEAD_BYTES], HEAD_WORDS);
            sketch.append_words(&text[text.len() - TAIL_BYTES..], MAX_WORDS);
        }
        sketch
    }

    /// Hashes the words of `text`, ignoring case and treating all numbers as the same word.
    fn append_words(&mut self, text: &[u8], max_words: usize) {
        let mut hash = FNV_OFFSET_BASIS;
        let mut previous_byte = b' ';
        for &byte in text.iter().chain(b" ") {
            let normalized_byte = if byte.is_ascii_digit() { b'0' } else { byte.to_ascii_lowercase() };
            let is_separator = normalized_byte.is_ascii() && !normalized_byte.is_ascii_alphanumeric();
            // CJK characters start at this UTF-8 lead byte. Each of them counts as one word.
            if (is_separator || normalized_byte >= 0xe3) && hash != FNV_OFFSET_BASIS {
                if usize::from(self.word_count) == max_words {
                    return;
                }
                self.word_hashes[usize::from(self.word_count)] = (hash ^ hash >> 16) as u16;
                self.word_count += 1;
                hash = FNV_OFFSET_BASIS;
            }
            if !is_separator && [previous_byte, normalized_byte] != *b"00" {
                hash = update_fnv_hash(hash, normalized_byte.into());
            }
            previous_byte = normalized_byte;
        }
    }

    pub(super) fn word_hashes(&self) -> &[u16] {
        &self.word_hashes[..self.word_count.into()]
    }

    /// Iterates over the hashes of the words and the bigrams, including those with the start and the end of the text.
    pub(super) fn phrase_hashes(&self) -> impl Iterator<Item = u32> {
        let iter_words = || self.word_hashes().iter().map(|&word| u32::from(word));
        let pairs = [0].into_iter().chain(iter_words()).zip(iter_words().chain([0]));
        iter_words().chain(
            pairs.map(|(first_hash, second_hash)| (first_hash << 16 | second_hash).wrapping_mul(0x9e37_79b1) >> 16),
        )
    }

    /// Returns no hashes for a prompt that is too short to have both a fixed and a variable part.
    pub(super) fn template_hashes(&self) -> TemplateHashes {
        let words = Some(self.word_hashes()).filter(|words| words.len() >= 2 * TEMPLATE_WORDS).unwrap_or_default();
        let hash_template = |words: &[u16; TEMPLATE_WORDS]| {
            words.iter().fold(FNV_OFFSET_BASIS, |hash, &word| update_fnv_hash(hash, word))
        };
        [words.first_chunk().map(hash_template), words.last_chunk().map(hash_template)]
    }
}

fn update_fnv_hash(hash: u32, value: u16) -> u32 {
    (hash ^ u32::from(value)).wrapping_mul(0x0100_0193)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn hash_words(text: &str) -> Vec<u16> {
        Sketch::from_prompt(text, 1).word_hashes().to_vec()
    }

    #[test]
    fn word_hashes_ignore_case_punctuation_and_numeric_values() {
        assert_eq!(hash_words("Add 12 pears, then 7."), hash_words("add 9000 PEARS then 1"));
        assert_ne!(Sketch::from_prompt("add 1", 1).prompt_hash, Sketch::from_prompt("add 2", 1).prompt_hash);
    }

    #[test]
    fn splits_words_in_non_latin_scripts() {
        assert_eq!(hash_words("今天天氣").len(), 4);
        assert_eq!(hash_words("привет мир").len(), 2);
    }

    #[test]
    fn template_hashes_ignore_the_middle_of_a_long_prompt() {
        let build_sketch =
            |body: &str| Sketch::from_prompt(&format!("Solve this in steps: {body} Give only the answer."), 1);
        assert_eq!(build_sketch(&"a b ".repeat(500)).template_hashes(), build_sketch("why").template_hashes());
        assert_eq!(Sketch::from_prompt("", 1).template_hashes(), [None, None]);
    }
}
