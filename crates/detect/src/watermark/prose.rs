//! Separates prose from code and data before a text is tested for a watermark.

/// Returns `text` without code and data, whose entropy is too low to carry a watermark.
///
/// The retained text is unchanged, so that it tokenizes as the model generated it.
pub fn extract_prose(text: &str) -> String {
    let mut prose = String::with_capacity(text.len());
    let mut open_fence: Option<&str> = None;
    for line in text.split_inclusive('\n') {
        match (open_fence, parse_fence(line)) {
            (Some(opening_fence), Some(closing_fence))
                if closing_fence.starts_with(opening_fence) && closing_fence == line.trim() =>
            {
                open_fence = None
            }
            (Some(_), _) => {}
            (None, Some(opening_fence)) => open_fence = Some(opening_fence),
            (None, None) => {
                let line_start = prose.len();
                prose.extend(strip_inline_code(line));
                if is_code_or_data(&prose[line_start..]) {
                    prose.truncate(line_start);
                }
            }
        }
    }
    prose
}

/// Returns the backticks or tildes with which `line` opens or closes a code block.
fn parse_fence(line: &str) -> Option<&str> {
    let line = line.trim_start();
    let marker = line.chars().next().filter(|marker| matches!(marker, '`' | '~'))?;
    let (fence, remainder) = line.split_at(line.len() - line.trim_start_matches(marker).len());
    (fence.len() >= 3 && !remainder.contains(marker)).then_some(fence)
}

fn strip_inline_code(line: &str) -> impl Iterator<Item = &str> {
    let last_index = line.matches('`').count();
    // The text after an unmatched backtick is retained.
    line.split('`').enumerate().filter(move |(index, _)| index % 2 == 0 || *index == last_index).map(|(_, part)| part)
}

fn is_code_or_data(line: &str) -> bool {
    let line = line.trim();
    let is_json_member = line.starts_with('"') && line.contains("\":");
    let is_json_value = ["{", "[{", "[\"", "[["].iter().any(|prefix| line.starts_with(prefix));
    let symbol_count = line.bytes().filter(|byte| b"{}[]<>=|\\_".contains(byte)).count();
    let has_no_letters = !line.is_empty() && !line.contains(char::is_alphabetic);
    let is_statement = line.ends_with(");");
    is_json_member || is_json_value || has_no_letters || is_statement || symbol_count * 25 > line.len()
}
