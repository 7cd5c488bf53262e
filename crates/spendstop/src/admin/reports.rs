//! Handlers that report usage, guard counts, the call log and the audit log.

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use jiff::ToSpan;
use jiff::civil::Date;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use spendstop_core::limits::ScopeId;
use spendstop_gateway::audit::AuditEntry;
use spendstop_store::{CallPage, CallQuery, DayRow, GuardRow, UsageQuery, UsageRow};

use super::error::HandlerResult;
use super::extract::QueryParams;
use super::pagination::PageQuery;
use super::state::AdminState;

/// Total usage, optionally grouped.
#[derive(Serialize, JsonSchema)]
pub struct UsageReport {
    #[serde(flatten)]
    total: UsageRow,
    /// One row per group, in descending order of spend. Present only if `by` is set.
    #[serde(skip_serializing_if = "Option::is_none")]
    rows: Option<Vec<UsageGroupRow>>,
}

#[derive(Serialize, JsonSchema)]
struct UsageGroupRow {
    /// A single property whose name is the value of `by`. It is null for calls without that attribute.
    #[serde(flatten)]
    name: BTreeMap<&'static str, Option<String>>,
    #[serde(flatten)]
    usage: UsageRow,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct DayQuery {
    /// The first date to include. By default the report covers the last 30 days.
    #[schemars(with = "Option<spendstop_core::window::DateSchema>")]
    since: Option<Date>,
    key: Option<String>,
    /// Ignored if `key` is set.
    tenant: Option<String>,
}

/// Usage by day and model.
#[derive(Serialize, JsonSchema)]
pub struct DailyReport {
    rows: Vec<DayRow>,
}

/// Refusal and warning counts.
#[derive(Serialize, JsonSchema)]
pub struct GuardReport {
    /// The count for each guard, summed over all keys.
    refusals: BTreeMap<String, u64>,
    warnings: BTreeMap<String, u64>,
    rows: Vec<GuardRow>,
}

/// A page of the audit log.
#[derive(Serialize, JsonSchema)]
pub struct AuditPage {
    #[serde(rename = "audit")]
    entries: Vec<AuditEntry>,
    #[serde(rename = "next")]
    next_cursor: Option<String>,
}

pub async fn get_usage(
    State(admin): State<Arc<AdminState>>,
    QueryParams(query): QueryParams<UsageQuery>,
) -> HandlerResult<Json<UsageReport>> {
    admin.check_key_exists(query.key.as_deref()).await?;
    let rows = admin.store.get_usage(&query).await?;
    let mut total = UsageRow::default();
    rows.iter().for_each(|(_, row)| total += row);
    let rows = query.by.map(|group| {
        let to_group_row = |(name, usage): (String, _)| UsageGroupRow {
            name: [(group.name(), Some(name).filter(|name| !name.is_empty()))].into(),
            usage,
        };
        rows.into_iter().take(query.limit.unwrap_or(usize::MAX)).map(to_group_row).collect()
    });
    Ok(Json(UsageReport { total, rows }))
}

pub async fn get_daily_usage(
    State(admin): State<Arc<AdminState>>,
    QueryParams(query): QueryParams<DayQuery>,
) -> HandlerResult<Json<DailyReport>> {
    admin.check_key_exists(query.key.as_deref()).await?;
    let since = query.since.unwrap_or_else(|| admin.store.today().saturating_sub(29.days()));
    let scope_id =
        query.key.map(|key| ScopeId::Key(key.into())).or(query.tenant.map(|tenant| ScopeId::Tenant(tenant.into())));
    Ok(Json(DailyReport { rows: admin.store.get_daily_usage(since, scope_id.as_ref()).await? }))
}

pub async fn get_guard_counts(
    State(admin): State<Arc<AdminState>>,
    QueryParams(query): QueryParams<UsageQuery>,
) -> HandlerResult<Json<GuardReport>> {
    admin.check_key_exists(query.key.as_deref()).await?;
    let mut rows = admin.store.get_guard_counts(&query).await?;
    let sum_by_guard = |get_count: fn(&GuardRow) -> u64| {
        let mut totals = BTreeMap::new();
        rows.iter()
            .filter(|row| get_count(row) > 0)
            .for_each(|row| *totals.entry(row.guard.clone()).or_default() += get_count(row));
        totals
    };
    let refusals = sum_by_guard(|row| row.refusals);
    let warnings = sum_by_guard(|row| row.warnings);
    rows.truncate(query.limit.unwrap_or(usize::MAX));
    Ok(Json(GuardReport { refusals, warnings, rows }))
}

pub async fn list_calls(
    State(admin): State<Arc<AdminState>>,
    QueryParams(query): QueryParams<CallQuery>,
) -> HandlerResult<Json<CallPage>> {
    admin.check_key_exists(query.key.as_deref()).await?;
    Ok(Json(admin.store.list_calls(query).await?))
}

pub async fn list_audit_entries(
    State(admin): State<Arc<AdminState>>,
    QueryParams(page): QueryParams<PageQuery>,
) -> HandlerResult<Json<AuditPage>> {
    let records = admin.store.scan_records::<AuditEntry>(page.to_descending_scan()).await?;
    Ok(Json(AuditPage {
        next_cursor: page.get_next_cursor(&records, |(id, _)| id),
        entries: records.into_iter().map(|(_, entry)| entry).collect(),
    }))
}

impl AdminState {
    async fn check_key_exists(&self, name: Option<&str>) -> HandlerResult<()> {
        match name {
            Some(name) => self.resolve_key_name(name).await.map(drop),
            None => Ok(()),
        }
    }
}
