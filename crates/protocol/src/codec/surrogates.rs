//! Repairs unpaired UTF-16 surrogate escapes, which JavaScript writes for a string that was cut inside an emoji.

/// The length of `\uXXXX`.
const ESCAPE_BYTES: usize = 6;

/// Returns `json` with each unpaired surrogate escape replaced by `\ufffd`, or `None` if it has none or is not UTF-8.
pub fn replace_unpaired_surrogates(json: &[u8]) -> Option<Vec<u8>> {
    simdutf8::basic::from_utf8(json).ok()?;
    let read_code_unit = |index: usize| {
        let digits = json.get(index..index + ESCAPE_BYTES)?.strip_prefix(br"\u")?;
        u16::from_str_radix(str::from_utf8(digits).ok()?, 16).ok()
    };
    let mut repaired_json = None;
    let mut index = 0;
    while let Some(offset) = json.get(index..).and_then(|suffix| memchr::memchr(b'\\', suffix)) {
        index += offset;
        index += match read_code_unit(index) {
            Some(0xD800..=0xDBFF) if matches!(read_code_unit(index + ESCAPE_BYTES), Some(0xDC00..=0xDFFF)) => {
                2 * ESCAPE_BYTES
            }
            Some(0xD800..=0xDFFF) => {
                repaired_json.get_or_insert_with(|| json.to_vec())[index..][..ESCAPE_BYTES].copy_from_slice(br"\ufffd");
                ESCAPE_BYTES
            }
            // The escaped character is skipped, because it can be a backslash.
            _ => 2,
        };
    }
    repaired_json
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn replaces_only_unpaired_surrogates() {
        for (json, expected) in [
            (r#""a\ud83d""#, Some(r#""a\ufffd""#)),
            (r#""\uDE00\ud83d\ud83d\ude00\ud83d\n""#, Some(r#""\ufffd\ufffd\ud83d\ude00\ufffd\n""#)),
            (r#""\ud83d\ude00 \\ud83d \u0041""#, None),
            (r"\ud8\", None),
        ] {
            assert_eq!(replace_unpaired_surrogates(json.as_bytes()).as_deref(), expected.map(str::as_bytes), "{json}");
        }
    }
}
