//! Clients for OpenAI's Costs API and Anthropic's cost report, which both return pages of daily buckets.

use std::collections::HashSet;
use std::time::Duration;

use anyhow::{Context, anyhow, bail, ensure};
use bytes::Bytes;
use http::{HeaderValue, Request, StatusCode, Uri, header};
use jiff::civil::Date;
use jiff::{Timestamp, ToSpan};
use serde::Deserialize;
use serde_json::Value;
use spendstop_gateway::http_client::{HttpClient, read_body};
use spendstop_gateway::settings::redact_key_patterns;

use super::bill::{self, LineItem, Provider};
use super::{to_utc_date, to_utc_midnight};
use crate::cli::text::format_value;

const REQUEST_TIMEOUT: Duration = Duration::from_secs(60);
const MAX_PAGE_BYTES: u64 = 64 << 20;
const MAX_ATTEMPTS: u64 = 3;

#[derive(Deserialize)]
struct Page {
    data: Vec<Bucket>,
    has_more: bool,
    next_page: Option<String>,
}

#[derive(Deserialize)]
struct Bucket {
    #[serde(rename = "start_time", alias = "starting_at")]
    start: Value,
    results: Vec<Value>,
}

pub async fn fetch_line_items(
    provider: Provider,
    url: &Uri,
    admin_key: &str,
    first_day: Date,
    last_day: Date,
) -> anyhow::Result<Vec<LineItem>> {
    let start = to_utc_midnight(first_day)?;
    let end = to_utc_midnight(last_day + 1.day())?;
    let base_path = match provider {
        Provider::OpenAi => format!(
            "/organization/costs?start_time={}&end_time={}&limit=180&group_by%5B%5D=project_id",
            start.as_second(),
            end.as_second()
        ),
        Provider::Anthropic => {
            format!(
                "/v1/organizations/cost_report?starting_at={start}&ending_at={end}&limit=31&group_by%5B%5D=workspace_id"
            )
        }
    };
    let http_client = HttpClient::new(url)?;
    let mut line_items = Vec::new();
    let mut seen_cursors = HashSet::new();
    let mut path = base_path.clone();
    loop {
        let page = fetch_page(provider, &http_client, admin_key, &path).await?;
        for bucket in &page.data {
            line_items.extend(parse_bucket(provider, bucket)?);
        }
        if !page.has_more {
            return Ok(line_items);
        }
        let cursor = page.next_page.filter(|cursor| seen_cursors.insert(cursor.clone()));
        let cursor = cursor.context("the response has `has_more`, but no new `next_page`")?;
        path = form_urlencoded::Serializer::for_suffix(base_path.clone(), 0).append_pair("page", &cursor).finish();
    }
}

async fn fetch_page(provider: Provider, http_client: &HttpClient, admin_key: &str, path: &str) -> anyhow::Result<Page> {
    let variable = provider.admin_key_variable();
    let (header_name, prefix) = provider.kind().key_header();
    let credential =
        HeaderValue::try_from([prefix, admin_key].concat()).map_err(|_| anyhow!("{variable} is not a valid key"))?;
    let mut attempt = 0;
    loop {
        attempt += 1;
        let mut request = Request::builder().header(&header_name, &credential);
        if let Some((name, value)) = provider.api_family().required_header() {
            request = request.header(name, value);
        }
        let exchange = async {
            let (head, response_body) = http_client.send(request, path, Bytes::new()).await?;
            anyhow::Ok((head, read_body(response_body, MAX_PAGE_BYTES).await?))
        };
        let result = tokio::time::timeout(REQUEST_TIMEOUT, exchange)
            .await
            .unwrap_or_else(|elapsed_error| Err(elapsed_error.into()));
        let (head, body) = result.with_context(|| format!("no response from {}", http_client.host()))?;
        match head.status {
            status if status.is_success() => {
                return serde_json::from_slice(&body)
                    .map_err(|_| anyhow!("{} sent no cost report", http_client.host()));
            }
            status @ (StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN) => {
                bail!(
                    "the provider responded with {status}; {variable} must be an admin key, not one for calling models"
                )
            }
            status
                if attempt < MAX_ATTEMPTS && (status == StatusCode::TOO_MANY_REQUESTS || status.is_server_error()) =>
            {
                let retry_after_seconds =
                    head.headers.get(header::RETRY_AFTER).and_then(|value| value.to_str().ok()?.parse().ok());
                tokio::time::sleep(Duration::from_secs(retry_after_seconds.unwrap_or(attempt)).min(REQUEST_TIMEOUT))
                    .await;
            }
            status => {
                let message =
                    format_value(&serde_json::from_slice::<Value>(&body).unwrap_or_default()["error"]["message"]);
                bail!(
                    "the provider responded with {status} {:?}",
                    redact_key_patterns(&message.replace(admin_key, "***"))
                )
            }
        }
    }
}

fn parse_bucket(provider: Provider, bucket: &Bucket) -> anyhow::Result<Vec<LineItem>> {
    let start = match bucket.start.as_i64() {
        Some(unix_seconds) => Timestamp::from_second(unix_seconds),
        None => format_value(&bucket.start).parse(),
    };
    let day = to_utc_date(start.context("a bucket has no valid start time")?);
    let parse_line_item = |result: &Value| {
        let (amount, units_per_dollar, currency, subaccount) = match provider {
            Provider::OpenAi => (&result["amount"]["value"], 1, &result["amount"]["currency"], &result["project_id"]),
            Provider::Anthropic => (&result["amount"], 100, &result["currency"], &result["workspace_id"]),
        };
        bill::check_currency(&format_value(currency))?;
        let amount = bill::parse_nanodollars(&format_value(amount), units_per_dollar);
        ensure!(amount.is_some(), "a cost of {day} has no valid amount");
        Ok(LineItem {
            day,
            subaccount_identifiers: subaccount.as_str().map(str::to_owned).into_iter().collect(),
            amount_nanos: amount,
        })
    };
    bucket
        .results
        .iter()
        .map(parse_line_item)
        .chain([Ok(LineItem { day, subaccount_identifiers: Vec::new(), amount_nanos: None })])
        .collect()
}
