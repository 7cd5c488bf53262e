//! Splits a text into overlapping shingles of about four words, ignoring case, punctuation and spacing.

use xxhash_rust::xxh3::xxh3_64_with_seed;

/// A shingle ends at each word, and extends backwards until it has this weight. Longer shingles would rarely survive
/// an edit, and nearly all shorter ones are common.
const SHINGLE_WEIGHT: u8 = 4 * WORD_WEIGHT;
const WORD_WEIGHT: u8 = 6;
/// Digits and single-letter identifiers carry little information.
const SINGLE_CHARACTER_WEIGHT: u8 = 3;
const IDEOGRAPH_WEIGHT: u8 = 4;
const SYLLABLE_WEIGHT: u8 = 3;
const UNSPACED_LETTER_WEIGHT: u8 = 2;
const MAX_WORDS_PER_SHINGLE: usize = (SHINGLE_WEIGHT / UNSPACED_LETTER_WEIGHT) as usize;

/// Calls `visit` with a fast hash of each shingle, in order. The hash is not cryptographic, so it must not be stored.
pub fn for_each_shingle(text: &str, seed: u64, mut visit: impl FnMut(u64)) {
    const RING_CAPACITY: usize = MAX_WORDS_PER_SHINGLE.next_power_of_two();
    let mut recent_words = [(0, 0); RING_CAPACITY];
    let mut word_count = 0;
    for_each_word(text, |word, weight| {
        recent_words[word_count % RING_CAPACITY] = (xxh3_64_with_seed(word.as_bytes(), seed), weight);
        word_count += 1;
        let mut shingle = 0_u64;
        let mut total_weight = 0;
        for index in (0..word_count).rev() {
            let (word_hash, weight) = recent_words[index % RING_CAPACITY];
            shingle = (shingle.rotate_left(23) ^ word_hash).wrapping_mul(0x9e37_79b9_7f4a_7c15);
            total_weight += weight;
            if total_weight >= SHINGLE_WEIGHT {
                return visit(shingle);
            }
        }
    });
}

fn for_each_word(text: &str, mut visit: impl FnMut(&str, u8)) {
    let mut word = String::new();
    for character in text.chars().chain([' ']) {
        match classify_character(character) {
            CharacterClass::Ascii(ascii_character) => word.push(ascii_character.to_ascii_lowercase()),
            // Convert to uppercase first, so that ß equals SS and both lowercase sigmas are equal.
            CharacterClass::Letter => word.extend(character.to_uppercase().flat_map(char::to_lowercase)),
            CharacterClass::Ignored => {}
            class @ (CharacterClass::Separator | CharacterClass::Unspaced(_)) => {
                if !word.is_empty() {
                    visit(&word, if word.len() == 1 { SINGLE_CHARACTER_WEIGHT } else { WORD_WEIGHT });
                    word.clear();
                }
                if let CharacterClass::Unspaced(weight) = class {
                    visit(character.encode_utf8(&mut [0; 4]), weight);
                }
            }
        }
    }
}

enum CharacterClass {
    Ascii(char),
    Letter,
    /// A character of a script without spaces, which counts as one word of this weight.
    Unspaced(u8),
    /// A character that neither belongs to a word nor ends it.
    Ignored,
    Separator,
}

fn classify_character(character: char) -> CharacterClass {
    match character {
        'a'..='z' | 'A'..='Z' | '0'..='9' => CharacterClass::Ascii(character),
        // If underscores separated words, a single identifier in code could form an entire shingle.
        '\'' | '_' => CharacterClass::Ignored,
        '\0'..='\x7f' => CharacterClass::Separator,
        // Apostrophes, combining accents and invisible characters.
        '’' | 'ʼ' | '\u{ad}' | '\u{300}'..='\u{36f}' | '\u{200b}'..='\u{200f}' | '\u{2060}'..='\u{2064}' => {
            CharacterClass::Ignored
        }
        '\u{fe00}'..='\u{fe0f}' | '\u{feff}' | '\u{e0000}'..='\u{e01ef}' => CharacterClass::Ignored,
        // The full-width forms of ASCII.
        '！'..='～' => classify_character(char::from((u32::from(character) - 0xfee0) as u8)),
        _ if !character.is_alphanumeric() => CharacterClass::Separator,
        '\u{3400}'..='\u{9fff}' | '\u{f900}'..='\u{faff}' | '\u{20000}'..='\u{3ffff}' => {
            CharacterClass::Unspaced(IDEOGRAPH_WEIGHT)
        }
        // Kana.
        '\u{3040}'..='\u{30ff}' => CharacterClass::Unspaced(SYLLABLE_WEIGHT),
        // Thai and Lao, Burmese, Khmer.
        '\u{e00}'..='\u{eff}' | '\u{1000}'..='\u{109f}' | '\u{1780}'..='\u{17ff}' => {
            CharacterClass::Unspaced(UNSPACED_LETTER_WEIGHT)
        }
        _ => CharacterClass::Letter,
    }
}
