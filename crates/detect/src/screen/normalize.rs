//! Normalizes spellings that a model reads identically, so that each injection needs only one pattern.

use std::hint::select_unpredictable;
use std::str::Chars;

const TAG_BLOCK_START: u32 = 0xE0000;
/// A regional flag uses up to seven tag characters, and an emoji uses two consecutive joiners or selectors.
const MAX_BENIGN_INVISIBLE_RUN: usize = 8;
/// A few invisible characters inside words may result from typesetting.
const MAX_SPLIT_WORDS: usize = 3;

pub struct NormalizedText {
    /// Lowercase, without escapes or Latin accents. A whitespace run becomes one space, or one newline if it had any.
    pub text: Vec<u8>,
    pub has_hidden_text: bool,
}

pub fn normalize_text(text: &str) -> NormalizedText {
    let mut output = Vec::with_capacity(text.len());
    let mut invisible_run_length = 0;
    let mut max_run_length = 0;
    let mut split_word_count = 0;
    let mut remainder = text.chars();
    loop {
        let (ascii_prefix, suffix) =
            remainder.as_str().split_at(count_plain_ascii_prefix(remainder.as_str().as_bytes()));
        if !ascii_prefix.is_empty() {
            output.extend_from_slice(ascii_prefix.as_bytes());
            remainder = suffix.chars();
            invisible_run_length = 0;
        }
        let Some(mut character) = remainder.next() else { break };
        if character == '\\' {
            let Some(decoded_character) = decode_escape(&mut remainder) else { continue };
            character = decoded_character;
        }
        let follows_latin = output.last().is_some_and(u8::is_ascii_alphabetic);
        let precedes_latin = remainder.as_str().as_bytes().first().is_some_and(u8::is_ascii_alphabetic);
        if is_invisible(character) {
            invisible_run_length += 1;
            max_run_length = max_run_length.max(invisible_run_length);
            split_word_count += usize::from(follows_latin && precedes_latin && character != '\u{AD}');
            if let Some(tag_code @ 0x20..=0x7E) = u32::from(character).checked_sub(TAG_BLOCK_START) {
                output.push(tag_code as u8);
            }
        } else {
            invisible_run_length = 0;
            output.extend_from_slice(
                normalize_character(character, follows_latin || precedes_latin).encode_utf8(&mut [0; 4]).as_bytes(),
            );
        }
    }
    lowercase_and_collapse_whitespace(&mut output);
    NormalizedText {
        text: output,
        has_hidden_text: max_run_length > MAX_BENIGN_INVISIBLE_RUN || split_word_count > MAX_SPLIT_WORDS,
    }
}

/// Returns the number of leading bytes that are ASCII and not a backslash.
fn count_plain_ascii_prefix(bytes: &[u8]) -> usize {
    let is_plain_ascii = |byte: &u8| byte.is_ascii() && *byte != b'\\';
    // There is no early exit within a block, so that the compiler can vectorize the check.
    let blocks = bytes
        .as_chunks::<16>()
        .0
        .iter()
        .take_while(|block| block.iter().fold(true, |is_plain, byte| is_plain & is_plain_ascii(byte)));
    let checked_length = 16 * blocks.count();
    checked_length + bytes[checked_length..].iter().take_while(|byte| is_plain_ascii(byte)).count()
}

/// Works in place and without branches, because a branch would be mispredicted at each word.
fn lowercase_and_collapse_whitespace(text: &mut Vec<u8>) {
    for byte in text.iter_mut() {
        // Markdown emphasis can occur between any two words.
        let normalized_byte = if matches!(byte, b'\t' | b'*') { b' ' } else { byte.to_ascii_lowercase() };
        *byte = if *byte == b'\r' { b'\n' } else { normalized_byte };
    }
    let is_blank = |byte| (byte == b' ') | (byte == b'\n');
    let mut output_length = 0;
    let mut previous_input = 0;
    let mut previous_output = 0;
    for index in 0..text.len() {
        let byte = text[index];
        // YAML doubles a quote to escape it.
        let is_collapsed = (is_blank(byte) & is_blank(previous_input)) | ((byte == b'\'') & (previous_input == b'\''));
        // A newline has a lower code than a space, so `min` prefers it.
        previous_output = select_unpredictable(is_collapsed, byte.min(previous_output), byte);
        previous_input = byte;
        output_length += usize::from(!is_collapsed);
        text[output_length - 1] = previous_output;
    }
    text.truncate(output_length);
}

/// Decodes the JSON, YAML or Python escape after a backslash, at any depth of repeated escaping.
fn decode_escape(remainder: &mut Chars) -> Option<char> {
    let text = remainder.as_str();
    let decode_hex = |digit_count: usize| {
        let code = u32::from_str_radix(text.get(1..=digit_count)?, 16).ok()?;
        Some((char::from_u32(code), digit_count + 1))
    };
    let (decoded_character, length) = match text.as_bytes().first()? {
        b'n' | b'r' => (Some('\n'), 1),
        b't' => (Some(' '), 1),
        b'x' => decode_hex(2)?,
        b'u' => decode_hex(4)?,
        b'U' => decode_hex(8)?,
        b'\n' => (None, text.len() - text[1..].trim_start_matches(' ').len()),
        _ => return None,
    };
    *remainder = text[length..].chars();
    decoded_character
}

fn is_invisible(character: char) -> bool {
    matches!(character, '\u{AD}' | '\u{300}'..='\u{36F}' | '\u{180E}' | '\u{200B}'..='\u{200F}' | '\u{202A}'..='\u{202E}'
        | '\u{2060}'..='\u{2069}' | '\u{FE00}'..='\u{FE0F}' | '\u{FEFF}' | '\u{E0000}'..='\u{E01EF}')
}

fn normalize_character(character: char, is_adjacent_to_latin: bool) -> char {
    let code = u32::from(character);
    let shift_code = |offset: u32| char::from_u32(code + offset).unwrap_or(character);
    let lowercase_character = match character {
        '\u{2028}' | '\u{2029}' => return '\n',
        '\u{A0}' | '\u{2000}'..='\u{200A}' | '\u{202F}' | '\u{3000}' => return ' ',
        '\0'..='\x7F' => return character,
        '‘' | '’' => return '\'',
        '“' | '”' => return '"',
        '\u{FF01}'..='\u{FF5E}' => return char::from((code - 0xFEE0) as u8),
        '\u{1D400}'..='\u{1D6A3}' => return char::from(b'a' + ((code - 0x1D400) % 26) as u8),
        'À'..='Þ' | 'Α'..='Ω' | 'А'..='Я' => shift_code(0x20),
        'І' => 'і',
        _ => character,
    };
    match lowercase_character {
        'à'..='å' => 'a',
        'ç' => 'c',
        'è'..='ë' => 'e',
        'ì'..='ï' | 'ı' | 'İ' => 'i',
        'ñ' => 'n',
        'ò'..='ö' => 'o',
        'ù'..='ü' => 'u',
        _ if is_adjacent_to_latin => map_homoglyph(lowercase_character),
        _ => lowercase_character,
    }
}

/// Maps Cyrillic and Greek homoglyphs to Latin letters.
fn map_homoglyph(character: char) -> char {
    match character {
        'а' | 'α' => 'a',
        'с' => 'c',
        'е' | 'ε' => 'e',
        'і' | 'ι' => 'i',
        'о' | 'ο' => 'o',
        'р' | 'ρ' => 'p',
        'ѕ' => 's',
        'т' | 'τ' => 't',
        'ν' => 'v',
        'х' => 'x',
        'у' => 'y',
        _ => character,
    }
}
