//! A counting-only implementation of OpenAI's o200k tokenizer. Its table is loaded on first use.
//!
//! The available libraries either take quadratic time or add 30 MB of tables. The tests compare it with tiktoken.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::sync::LazyLock;

use foldhash::HashMap;
use regex_automata::meta::Regex;
use regex_automata::{Anchored, Input};

/// A longer word is split into parts. That bounds memory use and the time per byte, so counting takes linear time.
const MAX_PART_BYTES: usize = 64 << 10;
const OFFSET_BITS: u32 = MAX_PART_BYTES.ilog2() + 1;
/// Added for each split. It exceeds the number of tokens that a split can save.
const TOKENS_PER_SPLIT: u64 = 8;

static RANKS: LazyLock<HashMap<&[u8], u32>> = LazyLock::new(|| {
    let mut table = &include_bytes!(concat!(env!("OUT_DIR"), "/o200k"))[..];
    let tokens = std::iter::from_fn(|| table.split_off_first().and_then(|&length| table.split_off(..length.into())));
    tokens.zip(0..).collect::<Vec<_>>().into_iter().collect()
});

/// The pre-tokenization pattern of o200k, from OpenAI's tiktoken.
static WORD_PATTERN: LazyLock<Regex> = LazyLock::new(|| {
    let uppercase = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]";
    let lowercase = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]";
    let prefix = r"[^\r\n\p{L}\p{N}]?";
    let contraction = "(?i:'(?:[stmd]|re|ve|ll))?";
    let word_pattern =
        format!("{prefix}{uppercase}*{lowercase}+{contraction}|{prefix}{uppercase}+{lowercase}*{contraction}");
    let non_word_pattern = r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+";
    Regex::new(&format!("{word_pattern}|{non_word_pattern}")).expect("the pattern is a constant")
});

/// Returns the byte count and the token count of each word.
pub fn count_tokens_by_word(text: &str) -> impl Iterator<Item = (u64, u64)> {
    let parts = split_words(text).flat_map(|word| word.as_bytes().chunks(MAX_PART_BYTES));
    // A run of one character, which is the slowest input to merge, splits into identical parts.
    let mut previous_part: &[u8] = &[];
    let mut previous_token_count = 0;
    parts.map(move |part| {
        if part.len() < MAX_PART_BYTES {
            return (part.len() as u64, count_word_tokens(part));
        }
        if part != previous_part {
            previous_part = part;
            previous_token_count = count_word_tokens(part) + TOKENS_PER_SPLIT;
        }
        (part.len() as u64, previous_token_count)
    })
}

fn split_words(mut text: &str) -> impl Iterator<Item = &str> {
    std::iter::from_fn(move || {
        let mut end = WORD_PATTERN.search_half(&Input::new(text).anchored(Anchored::Yes))?.offset();
        // The last of several spaces belongs to the following word.
        if let Some((last_offset, character)) = text[..end].char_indices().next_back()
            && (character.is_whitespace() && !matches!(character, '\r' | '\n') && last_offset > 0 && end < text.len())
        {
            end = last_offset;
        }
        let (word, remaining_text) = text.split_at(end);
        text = remaining_text;
        Some(word)
    })
}

/// Byte-pair encoding: merges the adjacent pair with the lowest rank until no pair forms a token.
fn count_word_tokens(word: &[u8]) -> u64 {
    if RANKS.contains_key(word) {
        return 1;
    }
    // A pair is packed into one integer that sorts by rank and then by offset, which keeps the heap small.
    let find_pair = |start: usize, end: usize| {
        let rank = u64::from(*RANKS.get(&word[start..end])?);
        Some(Reverse((rank << (2 * OFFSET_BITS)) | ((start as u64) << OFFSET_BITS) | end as u64))
    };
    let unpack_offset = |bits: u64| (bits & ((1 << OFFSET_BITS) - 1)) as usize;
    let mut pairs: BinaryHeap<_> = (2..=word.len()).filter_map(|end| find_pair(end - 2, end)).collect();
    // A linked list by offset. At the start of each symbol, it holds the previous symbol's start and this symbol's end.
    let mut symbols: Vec<_> = (0..word.len()).map(|start| Some((start.checked_sub(1), start + 1))).collect();
    let mut token_count = word.len() as u64;
    while let Some(Reverse(pair)) = pairs.pop() {
        let start = unpack_offset(pair >> OFFSET_BITS);
        let end = unpack_offset(pair);
        let Some((previous_start, middle)) = symbols[start] else { continue };
        if symbols
            .get_mut(middle)
            .and_then(|next_symbol| next_symbol.take_if(|(_, next_end)| *next_end == end))
            .is_none()
        {
            continue;
        }
        symbols[start] = Some((previous_start, end));
        token_count -= 1;
        pairs.extend(previous_start.and_then(|previous_start| find_pair(previous_start, end)));
        if let Some(Some((previous_start, next_end))) = symbols.get_mut(end) {
            *previous_start = Some(start);
            pairs.extend(find_pair(start, *next_end));
        }
    }
    token_count
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn count_with_both_tokenizers(text: &str) -> [u64; 2] {
        [
            count_tokens_by_word(text).map(|(_, tokens)| tokens).sum(),
            tiktoken_rs::o200k_base_singleton().count_ordinary(text) as u64,
        ]
    }

    #[test]
    fn counts_source_code_exactly_and_never_undercounts_long_words() {
        let [actual, expected] = count_with_both_tokenizers(include_str!("bounds.rs"));
        assert_eq!(actual, expected);
        for word in ["a", "漢字", "=-"] {
            let [actual, expected] = count_with_both_tokenizers(&word.repeat(MAX_PART_BYTES / word.len() + 99));
            assert!((expected..expected + 20).contains(&actual), "{word}: {actual} and {expected}");
        }
    }

    #[test]
    fn repeated_parts_have_equal_counts() {
        let count_parts = |text: &str| count_tokens_by_word(text).collect::<Vec<_>>();
        let space_part = " ".repeat(MAX_PART_BYTES);
        let tab_part = "\t".repeat(MAX_PART_BYTES);
        let expected = [count_parts(&space_part).repeat(32), count_parts(&tab_part)].concat();
        assert_eq!(count_parts(&(space_part.repeat(32) + &tab_part)), expected);
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 4000, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]
        #[test]
        fn count_matches_tiktoken(
            text in "([ \t\r\n\u{a0}\u{2003}\u{85}]{1,3}|[aAzZ'sStT]{1,3}|[a-h]{1,30}|'ll|[0-9/.{]{1,4}|[\u{301}漢字ǅʰé🙂]|\\PC){0,12}",
        ) {
            let [actual, expected] = count_with_both_tokenizers(&text);
            prop_assert_eq!(actual, expected);
        }
    }
}
