//! Parses dates and amounts in spreadsheet locales. The other cells of a column disambiguate a cell's format.

use std::fmt;

use anyhow::{Context, bail};
use clap::{Args, ValueEnum};
use jiff::civil::{Date, date};
use jiff::fmt::strtime::BrokenDownTime;
use jiff::{Timestamp, ToSpan};

use super::{bill, to_utc_date};

/// Date formats, after every separator has been replaced with a space.
const UNAMBIGUOUS_DATE_FORMATS: [&str; 7] =
    ["%Y %m %d", "%Y%m%d", "%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y", "%d %b %y"];
const SPREADSHEET_EPOCH: Date = date(1899, 12, 30);

#[derive(Args, Clone, Copy)]
pub struct LocaleArgs {
    /// The order of day and month in the file's dates, if it is ambiguous
    #[arg(long = "dates", value_name = "DATES", requires = "csv")]
    pub date_order: Option<DateOrder>,
    /// The file's decimal mark, if it is ambiguous
    #[arg(long = "decimal", value_name = "DECIMAL", requires = "csv")]
    pub decimal_mark: Option<DecimalMark>,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum DateOrder {
    DayFirst,
    MonthFirst,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum DecimalMark {
    Point,
    Comma,
}

/// A CSV cell, with its line number for error messages.
pub struct Cell<'a> {
    pub line_number: u64,
    pub text: &'a str,
}

impl fmt::Display for Cell<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "line {}: {:?}", self.line_number, self.text.chars().take(40).collect::<String>())
    }
}

/// Parses `cells` in each of `formats`. Fails unless at least one format parses every cell, and all that do agree.
fn parse_column<Format: Copy, T: PartialEq>(
    cells: &[Cell],
    formats: &[Format],
    parse_cell: impl Fn(&str, Format) -> Option<T>,
    (value_description, flag_hint): (&str, &str),
) -> anyhow::Result<Vec<T>> {
    if let Some(cell) = cells.iter().find(|cell| formats.iter().all(|format| parse_cell(cell.text, *format).is_none()))
    {
        bail!("{cell} is not {value_description}");
    }
    let parse_all_cells =
        |format: &Format| cells.iter().map(|cell| parse_cell(cell.text, *format)).collect::<Option<Vec<_>>>();
    let mut interpretations = formats.iter().filter_map(parse_all_cells);
    let values = interpretations.next().with_context(|| {
        let invalid_cells =
            formats.iter().filter_map(|format| cells.iter().find(|cell| parse_cell(cell.text, *format).is_none()));
        format!(
            "{} use different formats for {value_description}",
            invalid_cells.map(Cell::to_string).collect::<Vec<_>>().join(" and ")
        )
    })?;
    match interpretations
        .find_map(|other_values| values.iter().zip(&other_values).position(|(left, right)| left != right))
    {
        Some(index) => bail!("{} is ambiguous; pass {flag_hint}", cells[index]),
        None => Ok(values),
    }
}

pub fn parse_dates(cells: &[Cell], order: Option<DateOrder>) -> anyhow::Result<Vec<Date>> {
    let orders = order.as_ref().map_or(DateOrder::value_variants(), std::slice::from_ref);
    parse_column(cells, orders, parse_date, ("a date", "--dates day-first or --dates month-first"))
}

pub fn is_date(text: &str) -> bool {
    DateOrder::value_variants().iter().any(|order| parse_date(text, *order).is_some())
}

fn parse_date(text: &str, order: DateOrder) -> Option<Date> {
    let text = text.trim_start_matches('\'');
    let components: Vec<_> =
        text.split(['-', '/', '.', ',', ' ', '年', '月', '日']).filter(|component| !component.is_empty()).collect();
    let normalized_text = components.join(" ");
    let has_dots = text.split(' ').next()?.contains('.');
    // No locale that separates date components with dots puts the month first.
    let ordered_formats =
        if order == DateOrder::DayFirst || has_dots { ["%d %m %Y", "%d %m %y"] } else { ["%m %d %Y", "%m %d %y"] };
    let formatted_dates = UNAMBIGUOUS_DATE_FORMATS.into_iter().chain(ordered_formats).filter_map(|format| {
        let (parsed_time, length) = BrokenDownTime::parse_prefix(format, &normalized_text).ok()?;
        let is_at_boundary = normalized_text[length..].chars().next().is_none_or(|character| " Tt".contains(character));
        parsed_time.to_date().ok().filter(|_| is_at_boundary)
    });
    let serial_date = text.parse::<u16>().ok().map(|days| SPREADSHEET_EPOCH + i32::from(days).days());
    let numeric_dates = [parse_unix_midnight(text), text.parse().ok().map(to_utc_date), serial_date];
    numeric_dates.into_iter().flatten().chain(formatted_dates).find(|day| (2020..2100).contains(&day.year()))
}

/// Parses a Unix timestamp in seconds that is exactly midnight UTC.
pub fn parse_unix_midnight(text: &str) -> Option<Date> {
    let mut numbers =
        DecimalMark::value_variants().iter().filter_map(|mark| normalize_number(text, *mark)?.parse::<f64>().ok());
    let unix_seconds = numbers.find(|unix_seconds| *unix_seconds > 1e9 && unix_seconds % 86_400.0 == 0.0)?;
    Timestamp::from_second(unix_seconds as i64).ok().map(to_utc_date)
}

/// Returns each amount in nanodollars, or `None` for an empty cell.
pub fn parse_amounts(cells: &[Cell], mark: Option<DecimalMark>, separator: u8) -> anyhow::Result<Vec<Option<i64>>> {
    let is_unmodified_export = separator == b',' && !cells.iter().any(|cell| cell.text.contains(','));
    let mark = mark.or(is_unmodified_export.then_some(DecimalMark::Point));
    let marks = mark.as_ref().map_or(DecimalMark::value_variants(), std::slice::from_ref);
    let parse_amount = |text: &str, mark| match text {
        "" => Some(None),
        _ => bill::parse_nanodollars(&normalize_number(text, mark)?, 1).map(Some),
    };
    parse_column(cells, marks, parse_amount, ("an amount of dollars", "--decimal point or --decimal comma"))
}

/// Removes currency symbols and thousands separators, and converts the decimal mark to a point.
fn normalize_number(text: &str, mark: DecimalMark) -> Option<String> {
    let text = text.to_lowercase().replace("usd", "").replace("us$", "").replace('−', "-");
    let text = text.replace(|character: char| character.is_whitespace() || "$'’".contains(character), "");
    let negative_number = text.strip_prefix('-').or(text.strip_suffix('-'));
    let negative_number =
        negative_number.or(text.strip_prefix('(').and_then(|inner_text| inner_text.strip_suffix(')')));
    let (sign, number) = negative_number.map_or(("", &*text), |number| ("-", number));
    let (decimal_mark, thousands_separator) = if mark == DecimalMark::Point { ('.', ',') } else { (',', '.') };
    let (integer_part, fraction) =
        number.split_once(decimal_mark).map_or((number, None), |(integer_part, digits)| (integer_part, Some(digits)));
    let groups: Vec<_> = integer_part.split(thousands_separator).collect();
    let is_first_group_valid = (1..=3).contains(&groups[0].len()) && !groups[0].starts_with('0');
    let is_three_digits = |group: &&str| group.len() == 3 && group.bytes().all(|byte| byte.is_ascii_digit());
    let is_grouping_valid = groups.len() == 1 || is_first_group_valid && groups[1..].iter().all(is_three_digits);
    let fraction = fraction.map(|digits| format!(".{digits}")).unwrap_or_default();
    is_grouping_valid.then(|| format!("{sign}{}{fraction}", groups.concat()))
}
