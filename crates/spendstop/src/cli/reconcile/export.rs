//! Parses the cost CSV of the OpenAI or Anthropic console, including a copy that a spreadsheet has re-saved.

use std::path::Path;

use anyhow::{Context, bail, ensure};
use csv::{ReaderBuilder, StringRecord, Trim};

use super::bill::{self, LineItem, Provider};
use super::cells::{self, Cell, LocaleArgs};

const SEPARATORS: [u8; 4] = *b",;\t|";
const CURRENCY_COLUMN: &str = "amountcurrency";

/// A console's column names, in lowercase and with only letters.
struct ColumnLayout {
    provider: Provider,
    /// Candidate columns, in order of preference.
    date_columns: &'static [&'static str],
    amount_column: &'static str,
    subaccount_columns: &'static [&'static str],
}

const LAYOUTS: [ColumnLayout; 2] = [
    ColumnLayout {
        provider: Provider::OpenAi,
        date_columns: &["starttime", "starttimeiso"],
        amount_column: "amountvalue",
        subaccount_columns: &["projectid", "projectname"],
    },
    ColumnLayout {
        provider: Provider::Anthropic,
        date_columns: &["usagedateutc"],
        amount_column: "costusd",
        subaccount_columns: &["workspace", "workspaceid"],
    },
];

struct CostExport {
    layout: &'static ColumnLayout,
    separator: u8,
    header: Vec<String>,
    rows: Vec<StringRecord>,
}

pub fn read_export(file: &Path, locale: LocaleArgs) -> anyhow::Result<(Provider, Vec<LineItem>)> {
    let export =
        CostExport::parse(&String::from_utf8_lossy(&std::fs::read(file)?).replace("\r\n", "\n").replace('\r', "\n"))?;
    let rows: Vec<_> = export.rows.iter().filter(|row| export.is_cost_row(row)).collect();
    for row in &rows {
        export.validate_row(row).with_context(|| format!("line {}", get_line_number(row)))?;
    }
    let collect_column = |get_text: for<'a> fn(&CostExport, &'a StringRecord) -> &'a str| -> Vec<_> {
        rows.iter().map(|row| Cell { line_number: get_line_number(row), text: get_text(&export, row) }).collect()
    };
    let days = cells::parse_dates(&collect_column(CostExport::get_date_text), locale.date_order)?;
    let amounts =
        cells::parse_amounts(&collect_column(CostExport::get_amount_text), locale.decimal_mark, export.separator)?;
    let build_line_item = |((row, day), amount_nanos)| {
        let subaccount_identifiers =
            export.get_values(row, export.layout.subaccount_columns).map(str::to_owned).collect();
        LineItem { day, subaccount_identifiers, amount_nanos }
    };
    Ok((export.layout.provider, rows.iter().copied().zip(days).zip(amounts).map(build_line_item).collect()))
}

impl CostExport {
    /// Detects the separator that yields a row with a console's column names. Rows above that header are ignored.
    fn parse(text: &str) -> anyhow::Result<Self> {
        for separator in SEPARATORS {
            let mut reader = ReaderBuilder::new();
            reader.delimiter(separator).has_headers(false).flexible(true).trim(Trim::All);
            let mut rows = reader.from_reader(text.as_bytes()).into_records();
            while let Some(row) = rows.next() {
                let header = normalize_column_names(&row?);
                let count_columns = |name: &str| header.iter().filter(|column| *column == name).count();
                let Some(layout) =
                    LAYOUTS.iter().find(|layout| layout.date_columns.iter().any(|name| count_columns(name) > 0))
                else {
                    continue;
                };
                let provider = layout.provider;
                return match count_columns(layout.amount_column) {
                    0 => bail!("the {provider} export has no cost column; export costs instead of usage"),
                    1 => Ok(Self { layout, separator, rows: rows.collect::<Result<_, _>>()?, header }),
                    _ => bail!("the file has more than one cost column; keep only one"),
                };
            }
        }
        bail!(
            "no row has OpenAI's columns (start_time, amount_value) or Anthropic's (usage_date_utc, cost_usd); \
             expected a console cost export, saved as CSV in UTF-8"
        )
    }

    /// Returns the non-empty values of `columns`.
    fn get_values<'a>(&self, row: &'a StringRecord, columns: &[&str]) -> impl Iterator<Item = &'a str> {
        let values = columns.iter().filter_map(|name| row.get(self.header.iter().position(|column| column == name)?));
        values.filter(|text| !text.is_empty())
    }

    fn get_amount_text<'a>(&self, row: &'a StringRecord) -> &'a str {
        match self.get_values(row, &[self.layout.amount_column]).next() {
            Some("-" | "--") => "0",
            text => text.unwrap_or_default(),
        }
    }

    /// Unix seconds are never ambiguous, but a spreadsheet may have rounded them to 1.79E+09.
    fn get_date_text<'a>(&self, row: &'a StringRecord) -> &'a str {
        let values: Vec<_> = self.get_values(row, self.layout.date_columns).collect();
        values
            .iter()
            .find(|text| cells::parse_unix_midnight(text).is_some())
            .or(values.last())
            .copied()
            .unwrap_or_default()
    }

    /// Returns false for an empty row, a comment, a total, or a repeated header.
    fn is_cost_row(&self, row: &StringRecord) -> bool {
        let names = normalize_column_names(row);
        let day = self.get_date_text(row);
        let is_total_row =
            names.iter().any(|name| ["total", "totals", "grandtotal", "subtotal", "sum"].contains(&&**name));
        let is_comment_row = self.get_amount_text(row).is_empty() && !cells::is_date(day);
        cells::is_date(day) || !(is_total_row || is_comment_row || names == self.header)
    }

    fn validate_row(&self, row: &StringRecord) -> anyhow::Result<()> {
        let has_no_extra_cells = row.iter().skip(self.header.len()).all(str::is_empty);
        ensure!(has_no_extra_cells, "the row has more cells than the header; an amount with a comma needs quotes");
        // A day without spend has only a date. Any other missing amount would understate the bill.
        let is_charged = self
            .get_values(row, self.layout.subaccount_columns)
            .chain(self.get_values(row, &[CURRENCY_COLUMN]))
            .next()
            .is_some();
        ensure!(!is_charged || !self.get_amount_text(row).is_empty(), "the cost is missing");
        self.get_values(row, &[CURRENCY_COLUMN]).try_for_each(bill::check_currency)
    }
}

fn normalize_column_names(row: &StringRecord) -> Vec<String> {
    row.iter().map(|name| name.to_lowercase().replace(|character: char| !character.is_alphabetic(), "")).collect()
}

fn get_line_number(row: &StringRecord) -> u64 {
    row.position().map_or(0, csv::Position::line)
}
