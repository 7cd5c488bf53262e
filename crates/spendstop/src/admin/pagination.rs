//! Cursor pagination for list routes.

use schemars::JsonSchema;
use serde::Deserialize;
use spendstop_store::ScanQuery;

const DEFAULT_PAGE_SIZE: usize = 100;
const MAX_PAGE_SIZE: usize = 1_000;

/// The query parameters that select a page.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct PageQuery {
    /// The `next` cursor of the previous page.
    pub after: Option<String>,
    /// The page size. The default is 100 and the maximum is 1,000.
    pub limit: Option<usize>,
}

impl PageQuery {
    pub fn page_size(&self) -> usize {
        self.limit.unwrap_or(DEFAULT_PAGE_SIZE).clamp(1, MAX_PAGE_SIZE)
    }

    pub fn to_descending_scan(&self) -> ScanQuery {
        ScanQuery { after: self.after.clone(), is_descending: true, limit: self.page_size(), ..ScanQuery::default() }
    }

    /// Returns the ID of the last of `items`, or `None` if the page is not full.
    pub fn get_next_cursor<T>(&self, items: &[T], get_id: impl Fn(&T) -> &str) -> Option<String> {
        items.last().filter(|_| items.len() == self.page_size()).map(|last_item| get_id(last_item).to_owned())
    }
}
