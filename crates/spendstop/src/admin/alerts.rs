//! Handlers that list and close alerts, and that test the webhooks.

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::Json;
use axum::extract::{Path, State};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use spendstop_core::limits::ScopeId;
use spendstop_gateway::alerts::{Alert, delivery};

use super::error::{ApiError, HandlerResult};
use super::extract::QueryParams;
use super::pagination::PageQuery;
use super::state::AdminState;

/// A page of alerts.
#[derive(Serialize, JsonSchema)]
pub struct AlertPage {
    alerts: Vec<AlertState>,
    #[serde(rename = "next")]
    next_cursor: Option<String>,
}

/// An alert, and whether it is open.
#[derive(Serialize, JsonSchema)]
pub struct AlertState {
    #[serde(rename = "open")]
    is_open: bool,
    #[serde(flatten)]
    alert: Alert,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct AlertQuery {
    /// The `next` cursor of the previous page.
    after: Option<String>,
    /// The page size. The default is 100 and the maximum is 1,000.
    limit: Option<usize>,
    /// Returns only open alerts.
    #[serde(default, rename = "open")]
    open_only: bool,
}

/// The result of sending a test alert.
#[derive(Serialize, JsonSchema)]
pub struct WebhookTestReport {
    /// The delivery error for each webhook name, or null if delivery succeeded.
    webhooks: BTreeMap<String, Option<String>>,
}

pub async fn list_alerts(
    State(admin): State<Arc<AdminState>>,
    QueryParams(query): QueryParams<AlertQuery>,
) -> HandlerResult<Json<AlertPage>> {
    let page = PageQuery { after: query.after, limit: query.limit };
    let alerts: Vec<_> = if query.open_only {
        Alert::list_open_page(&admin.store, page.after.clone(), page.page_size()).await?
    } else {
        admin
            .store
            .scan_records::<Alert>(page.to_descending_scan())
            .await?
            .into_iter()
            .map(|(_, alert)| alert)
            .collect()
    };
    let next_cursor = page.get_next_cursor(&alerts, |alert| &alert.id);
    Ok(Json(AlertPage { next_cursor, alerts: alerts.into_iter().map(|alert| admin.describe_alert(alert)).collect() }))
}

pub async fn close_alert(
    State(admin): State<Arc<AdminState>>,
    Path(id): Path<String>,
) -> HandlerResult<Json<AlertState>> {
    let alert = Alert::close(&id, &admin.get_settings(), &admin.store)
        .await?
        .ok_or_else(|| ApiError::not_found("no alert has that ID"))?;
    admin.record_audit_entry("close alert", alert.format_subject(), Some(format!("alert {id}")), None).await?;
    Ok(Json(admin.describe_alert(alert)))
}

pub async fn test_webhooks(State(admin): State<Arc<AdminState>>) -> HandlerResult<Json<WebhookTestReport>> {
    let now = admin.store.now();
    let alert = Alert::new("test", &ScopeId::Deployment, now, "This is a test. Nothing is wrong.".to_owned());
    let results = delivery::send_test_alert(&admin.get_settings(), &alert, now).await.into_iter();
    Ok(Json(WebhookTestReport {
        webhooks: results.map(|(name, result)| (name, result.err().map(|error| format!("{error:#}")))).collect(),
    }))
}

impl AdminState {
    fn describe_alert(&self, alert: Alert) -> AlertState {
        AlertState { is_open: alert.is_open(self.store.now()), alert }
    }
}
