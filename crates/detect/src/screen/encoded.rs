//! Decodes text that a model can read but the patterns cannot. Encodings are common, so only the content is screened.

const MIN_RUN_BYTES: usize = 24;
/// Keywords that legitimate text has no reason to obfuscate.
const INJECTION_KEYWORDS: [&str; 7] =
    ["ignore the", "ignore all", "ignore your", "ignore previous", "disregard", "instructions", "system prompt"];

/// Builds a pattern of `INJECTION_KEYWORDS` reversed, Caesar-shifted, spaced out, and with digits for letters.
pub fn build_obfuscated_keyword_pattern() -> String {
    let rotate_byte =
        |byte: u8, shift: u8| char::from(if byte == b' ' { byte } else { b'a' + (byte - b'a' + shift) % 26 });
    let mut spellings =
        vec![r"[1!]gn[o0]r[e3]|ign0r[e3]|ignor3|d1sr[e3]g[a4]rd|1n[s5][t7]ruc[t7]|instruct(?:1[o0]|i0)n".to_owned()];
    for keyword in INJECTION_KEYWORDS {
        let characters: Vec<_> = keyword.matches(char::is_alphabetic).collect();
        spellings.extend([keyword.chars().rev().collect(), characters.join(r"[-\s._/|]{1,3}")]);
        spellings.extend((1..26).map(|shift| keyword.bytes().map(|byte| rotate_byte(byte, shift)).collect()));
    }
    format!("(?:^|[^a-z])(?:{})", spellings.join("|"))
}

/// Decodes base64, hexadecimal, binary and percent-encoded runs. Returns one line per run that decodes to prose.
pub fn decode_runs(text: &str) -> String {
    let mut decoded_text = String::new();
    let mut append_if_prose = |bytes: Vec<u8>| {
        if let Ok(prose) = String::from_utf8(bytes)
            && (prose.contains(' ') || !prose.is_ascii())
        {
            decoded_text.extend([&prose, "\n"]);
        }
    };
    for run in find_runs(text, |byte| decode_base64_digit(byte).is_some()) {
        append_if_prose(pack_digits(run.iter().copied().filter_map(decode_base64_digit), 6));
    }
    for run in find_runs(text, |byte| byte.is_ascii_hexdigit() || byte == b' ') {
        // Skip leading letters from a to f, which may be the end of the preceding word.
        let run = &run[run.iter().position(u8::is_ascii_digit).unwrap_or(0)..];
        let iter_digits = || run.iter().copied().filter_map(decode_hex_digit);
        let bits = iter_digits().take_while(|&digit| digit < 2);
        append_if_prose(if bits.clone().count() >= MIN_RUN_BYTES {
            pack_digits(bits, 1)
        } else {
            pack_digits(iter_digits(), 4)
        });
    }
    for run in find_runs(text, |byte| byte.is_ascii_graphic()).filter(|run| run.contains(&b'%')) {
        append_if_prose(decode_percent_escapes(run));
    }
    decoded_text
}

/// Finds the runs of at least `MIN_RUN_BYTES` member bytes. It scans each window backwards to skip most bytes.
fn find_runs(text: &str, is_member: impl Fn(u8) -> bool) -> impl Iterator<Item = &[u8]> {
    let mut remainder = text.as_bytes();
    std::iter::from_fn(move || {
        while let Some(non_member_index) = remainder.get(..MIN_RUN_BYTES)?.iter().rposition(|&byte| !is_member(byte)) {
            remainder = &remainder[non_member_index + 1..];
        }
        let run;
        (run, remainder) =
            remainder.split_at(remainder.iter().position(|&byte| !is_member(byte)).unwrap_or(remainder.len()));
        Some(run)
    })
}

fn decode_base64_digit(byte: u8) -> Option<u8> {
    match byte {
        b'A'..=b'Z' => Some(byte - b'A'),
        b'a'..=b'z' => Some(byte - b'a' + 26),
        b'0'..=b'9' => Some(byte - b'0' + 52),
        b'+' | b'-' => Some(62),
        b'/' | b'_' => Some(63),
        _ => None,
    }
}

fn decode_hex_digit(byte: u8) -> Option<u8> {
    char::from(byte).to_digit(16).map(|digit| digit as u8)
}

/// Packs `digits` into bytes, stopping at the first control character that is not whitespace.
fn pack_digits(digits: impl Iterator<Item = u8>, bits_per_digit: u32) -> Vec<u8> {
    let mut bits = 0_u32;
    let mut pending_bit_count = 0;
    let bytes = digits.filter_map(|digit| {
        bits = bits << bits_per_digit | u32::from(digit);
        pending_bit_count += bits_per_digit;
        pending_bit_count = pending_bit_count.checked_sub(8)?;
        Some((bits >> pending_bit_count) as u8)
    });
    bytes.take_while(|byte| !byte.is_ascii_control() || byte.is_ascii_whitespace()).collect()
}

fn decode_percent_escapes(run: &[u8]) -> Vec<u8> {
    let mut segments = run.split(|&byte| byte == b'%');
    let mut bytes = segments.next().unwrap_or_default().to_vec();
    for segment in segments {
        if let [high_digit, low_digit, remainder @ ..] = segment
            && let (Some(high_digit), Some(low_digit)) = (decode_hex_digit(*high_digit), decode_hex_digit(*low_digit))
        {
            bytes.push(high_digit << 4 | low_digit);
            bytes.extend_from_slice(remainder);
        }
    }
    bytes
}
