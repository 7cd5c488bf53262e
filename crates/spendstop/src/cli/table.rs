//! Plain-text tables for a terminal.

use std::io::{self, Write};

use comfy_table::{CellAlignment, Table, presets};
use serde_json::Value;

use super::text::{escape_control_characters, format_value};

const COLUMN_GAP: u16 = 2;

/// Prints `rows` without borders. The first `text_column_count` columns are left-aligned, and the numeric columns
/// after them are right-aligned. Control characters are escaped, so each row is exactly one line.
pub fn print_table(out: &mut impl Write, text_column_count: usize, rows: &[Vec<String>]) -> io::Result<()> {
    let mut table = Table::new();
    table.load_style(presets::NOTHING);
    table.add_rows(rows.iter().map(|row| row.iter().map(|cell| escape_control_characters(cell))));
    for (index, column) in table.column_iter_mut().enumerate() {
        column.set_padding((0, COLUMN_GAP));
        column.set_cell_alignment(if index < text_column_count { CellAlignment::Left } else { CellAlignment::Right });
    }
    table.lines().try_for_each(|line| writeln!(out, "{}", line.trim_end()))
}

/// Prints one row per element of the array `objects`, with a column for each field in `columns`.
pub fn print_objects(out: &mut impl Write, columns: &[&str], objects: &Value) -> io::Result<()> {
    let mut rows = vec![columns.iter().map(|column| column.to_uppercase().replace('_', " ")).collect()];
    let format_object = |object: &Value| columns.iter().map(|column| format_value(&object[column])).collect();
    rows.extend(objects.as_array().into_iter().flatten().map(format_object));
    print_table(out, columns.len(), &rows)
}

/// Converts cells of mixed types to a row.
pub fn format_row<const N: usize>(cells: [&dyn ToString; N]) -> Vec<String> {
    cells.map(ToString::to_string).into()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn render_lines<const N: usize>(text_column_count: usize, rows: &[[&str; N]]) -> Vec<String> {
        let rows: Vec<_> = rows.iter().map(|row| row.map(String::from).to_vec()).collect();
        let mut output = Vec::new();
        print_table(&mut output, text_column_count, &rows).unwrap();
        String::from_utf8(output).unwrap().lines().map(String::from).collect()
    }

    #[test]
    fn aligns_text_left_and_numbers_right_without_borders() {
        let lines = render_lines(2, &[["  KEY", "POLICY", "CALLS"], ["  support", "chat", "7"], ["  a", "", ""]]);
        assert_eq!(lines, ["  KEY      POLICY  CALLS", "  support  chat        7", "  a"]);
    }

    #[test]
    fn aligns_wide_and_combining_characters_by_display_width() {
        let family_emoji = "👨\u{200d}👩\u{200d}👧";
        let rows = [["abcdef", "1234"], ["日本語", "十"], ["🚀", "1"], ["e\u{301}", "1"], [family_emoji, "1"]];
        let expected_lines = [
            "abcdef  1234",
            "日本語    十",
            "🚀         1",
            "e\u{301}          1",
            &format!("{family_emoji}         1"),
        ];
        assert_eq!(render_lines(1, &rows), expected_lines);
    }

    #[test]
    fn escapes_control_characters_before_measuring_cells() {
        let lines = render_lines(1, &[["\x1b[2J", "1"], ["a\nb\r\t", "2"], ["\u{9b}\0", "3"]]);
        assert_eq!(lines, [r"\u{1b}[2J    1", r"a\nb\r\t     2", r"\u{9b}\u{0}  3"]);
    }

    #[test]
    fn does_not_wrap_or_truncate_long_cells() {
        let long_name = "word ".repeat(200) + "end";
        assert_eq!(render_lines(1, &[[&long_name, "1"]]), [format!("{long_name}  1")]);
    }

    #[test]
    fn prints_objects_under_uppercase_field_names() {
        let objects = json!([{ "name": "app", "banned_fields": ["a", "b"] }, { "name": "other" }]);
        let mut output = Vec::new();
        print_objects(&mut output, &["name", "banned_fields"], &objects).unwrap();
        assert_eq!(String::from_utf8(output).unwrap(), "NAME   BANNED FIELDS\napp    a b\nother\n");
    }
}
