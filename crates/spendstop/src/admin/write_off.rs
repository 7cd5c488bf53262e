//! The handler that writes off the upper bounds that failed calls were charged.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use jiff::civil::Date;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use spendstop_core::money::Usd;
use spendstop_gateway::alerts::upper_bounds::{is_failure_bound, record_write_off};
use spendstop_store::{CallQuery, CallRecord, Store, StoreError};

use super::error::{ApiError, HandlerResult};
use super::extract::JsonBody;
use super::state::AdminState;

/// Bounds the memory and the duration of one request.
const MAX_CALLS_PER_REQUEST: usize = 10_000;

/// Selects failed calls that were charged an upper bound.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct WriteOff {
    /// The first local date to include. The default is the start of the call log.
    #[schemars(with = "Option<spendstop_core::window::DateSchema>")]
    since: Option<Date>,
    upstream: Option<String>,
    key: Option<String>,
    /// Recorded in the audit log.
    reason: String,
}

/// The charges that were set to zero.
#[derive(Serialize, JsonSchema)]
pub struct WriteOffResult {
    #[serde(rename = "calls")]
    call_count: usize,
    amount_usd: Usd,
    /// Whether more than 10,000 calls matched, so that the request must be repeated.
    has_more: bool,
}

pub async fn write_off_bounds(
    State(admin): State<Arc<AdminState>>,
    JsonBody(write_off): JsonBody<WriteOff>,
) -> HandlerResult<Json<WriteOffResult>> {
    if write_off.reason.trim().is_empty() {
        return Err(ApiError::bad_request("`reason` must not be empty"));
    }
    // A client that disconnects must not leave the write-off half applied.
    let task = tokio::spawn(async move { apply_write_off(&admin, write_off).await });
    Ok(Json(task.await.map_err(|error| StoreError::Failed(error.to_string()))??))
}

async fn apply_write_off(admin: &AdminState, write_off: WriteOff) -> HandlerResult<WriteOffResult> {
    let store = &admin.store;
    let mut calls = list_matching_calls(store, &write_off).await?;
    let has_more = calls.len() > MAX_CALLS_PER_REQUEST;
    calls.truncate(MAX_CALLS_PER_REQUEST);
    let call_count = calls.len();
    let amount_usd = calls.iter().map(|call| call.result.charge.cost).fold(Usd::ZERO, Usd::saturating_add);
    let result = WriteOffResult { call_count, amount_usd, has_more };
    let (Some(first_call), Some(last_call)) = (calls.first(), calls.last()) else { return Ok(result) };

    // The audit entry is written first, so that a crash cannot leave an unaudited change.
    let detail = format!("${amount_usd} in {call_count} calls, with IDs from {} to {}", first_call.id, last_call.id);
    admin.record_audit_entry("write off", describe_selection(&write_off), Some(detail), Some(write_off.reason)).await?;
    let day_start = store.calendar().get_day_start(store.today());
    let mut amounts_today = BTreeMap::<Arc<str>, Usd>::new();
    for call in &calls {
        let previous_call = store.correct_cost(call.id, Usd::ZERO).await?;
        if let Some((previous_call, upstream)) = previous_call.zip(call.attribution.upstream.clone())
            && call.time_ms >= day_start
        {
            let amount = amounts_today.entry(upstream).or_default();
            *amount = amount.saturating_add(previous_call.result.charge.cost);
        }
    }
    for (upstream, amount) in amounts_today {
        record_write_off(&admin.get_settings(), store, &upstream, amount).await?;
    }
    let scope_ids: HashSet<_> = calls.iter().flat_map(|call| call.attribution.non_run_scope_ids()).collect();
    admin.update_budget_alerts(scope_ids.into_iter().collect()).await?;
    Ok(result)
}

/// Returns the matching calls, oldest first. It stops at the first page that exceeds [`MAX_CALLS_PER_REQUEST`].
async fn list_matching_calls(store: &Store, write_off: &WriteOff) -> HandlerResult<Vec<CallRecord>> {
    let is_match = |call: &CallRecord| {
        is_failure_bound(&call.result.outcome, &call.result.charge)
            && (write_off.upstream.is_none() || write_off.upstream.as_deref() == call.attribution.upstream.as_deref())
    };
    let mut query =
        CallQuery { key: write_off.key.clone(), since: write_off.since, exact: Some(false), ..CallQuery::default() };
    let mut calls = Vec::new();
    loop {
        let page = store.list_calls(query.clone()).await?;
        calls.extend(page.calls.into_iter().filter(is_match));
        query.after = page.next;
        if query.after.is_none() || calls.len() > MAX_CALLS_PER_REQUEST {
            return Ok(calls);
        }
    }
}

fn describe_selection(write_off: &WriteOff) -> String {
    let filters = [
        write_off.key.as_ref().map(|key| format!(" of key `{key}`")),
        write_off.upstream.as_ref().map(|upstream| format!(" at upstream `{upstream}`")),
        write_off.since.map(|since| format!(" since {since}")),
    ];
    format!("upper bounds of failed calls{}", filters.into_iter().flatten().collect::<String>())
}
