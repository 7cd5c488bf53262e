//! Opens and closes alerts, applies each policy's `on_alert` action, and queues webhook deliveries.

pub mod budgets;
pub mod delivery;
pub mod detectors;
pub mod exhaustion;
pub mod upper_bounds;

use std::sync::Arc;

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use spendstop_core::amounts::Resource;
use spendstop_core::limits::ScopeId;
use spendstop_core::policy::OnAlert;
use spendstop_core::window::{DAY_MS, Millis, Window, to_timestamp};
use spendstop_store::{Document, Result, ScanQuery, Store};

use crate::audit::AuditEntry;
use crate::secret;
use crate::settings::Settings;
use crate::state::Gateway;

const SCAN_PAGE_SIZE: usize = 1_000;
const RETENTION_MS: Millis = 90 * DAY_MS;
/// The throttle rate for a policy with no per-minute request quota. Other policies get a tenth of their quota.
const DEFAULT_THROTTLE_PER_MINUTE: u64 = 6;

/// A usage anomaly, an exceeded budget threshold or a breach.
#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema)]
pub struct Alert {
    pub id: String,
    /// `requests`, `input_tokens`, `output_tokens`, `concurrency`, `spend`, `errors`, `sweep`, `budget`, `breach`
    /// or `upper_bounds`.
    pub signal: String,
    /// `key`, `tenant`, `upstream` or `deployment`.
    pub scope: String,
    pub name: String,
    #[schemars(with = "spendstop_core::window::TimeSchema")]
    #[serde(rename = "opened")]
    pub opened_at: Timestamp,
    /// When the alert closed. A budget alert has this set in advance, to the end of the budget's window.
    #[schemars(with = "Option<spendstop_core::window::TimeSchema>")]
    #[serde(rename = "closed")]
    pub closed_at: Option<Timestamp>,
    pub message: String,
    /// The observed value, in the unit that `message` names. For a budget alert, the amount spent.
    #[serde(rename = "seen")]
    pub observed_value: f64,
    /// The baseline value, in the same unit. For a budget alert, the limit.
    #[serde(rename = "usual")]
    pub baseline_value: f64,
    pub reasons: Vec<String>,
    /// The first keys of a sweep that spans several keys.
    pub keys: Vec<Arc<str>>,
    /// The automatic actions that were taken.
    #[serde(rename = "responses")]
    pub actions_taken: Vec<String>,
}

impl Document for Alert {
    const KIND: &'static str = "alert";
}

/// An index entry with the ID of an open alert, so that listing open alerts does not scan closed ones.
/// If the two records disagree, the [`Alert`] is authoritative.
#[derive(Deserialize, Serialize)]
struct OpenAlertMarker;

impl Document for OpenAlertMarker {
    const KIND: &'static str = "open_alert";
}

impl Alert {
    pub fn new(signal: &str, scope: &ScopeId, now: Millis, message: String) -> Self {
        let (scope_kind, scope_name) = scope.to_parts();
        Self {
            id: secret::generate_ordered_id(now),
            signal: signal.to_owned(),
            scope: scope_kind.to_owned(),
            name: scope_name.to_owned(),
            opened_at: to_timestamp(now),
            message,
            ..Self::default()
        }
    }

    pub fn is_open(&self, now: Millis) -> bool {
        self.closed_at.is_none_or(|closed_at| now < closed_at.as_millisecond())
    }

    /// Formats the alert's scope for messages.
    pub fn format_subject(&self) -> String {
        ScopeId::from_parts(&self.scope, &self.name).map(|scope| scope.to_string()).unwrap_or_default()
    }

    /// Logs and stores the alert, and queues an `alert.opened` delivery for each webhook.
    pub async fn open(self, gateway: &Gateway) -> Result<()> {
        self.open_in_store(&gateway.settings, &gateway.store).await
    }

    /// Like [`Self::open`], for a process that has no running gateway.
    pub async fn open_in_store(self, settings: &Settings, store: &Store) -> Result<()> {
        tracing::warn!(signal = self.signal, subject = self.format_subject(), "alert: {}", self.message);
        delivery::enqueue_deliveries(settings, store, "alert.opened", &self);
        let write_alert = |stored_alert: &mut Option<Self>| {
            *stored_alert = Some(self.clone());
            Ok(())
        };
        let expires_at = store.now() + RETENTION_MS;
        store.put_record(
            self.id.clone(),
            &OpenAlertMarker,
            self.closed_at.map_or(expires_at, Timestamp::as_millisecond),
        );
        store.update_record(&self.id, expires_at, write_alert).await
    }

    /// Closes the alert if it is open, and returns its resulting state. Returns `None` if `id` is unknown.
    pub async fn close(id: &str, settings: &Settings, store: &Store) -> Result<Option<Self>> {
        let now = store.now();
        let mark_closed = |stored_alert: &mut Option<Self>| {
            let open_alert = stored_alert.as_mut().filter(|alert| alert.is_open(now));
            let was_open = open_alert.map(|alert| alert.closed_at = Some(to_timestamp(now))).is_some();
            Result::Ok((was_open, stored_alert.clone()))
        };
        let (was_open, alert) = store.update_record(id, now + RETENTION_MS, mark_closed).await?;
        if was_open && let Some(alert) = &alert {
            delivery::enqueue_deliveries(settings, store, "alert.closed", alert);
        }
        store.delete_record::<OpenAlertMarker>(id).await?;
        Ok(alert)
    }

    pub async fn list_open(store: &Store) -> Result<Vec<Self>> {
        Self::list_open_page(store, None, usize::MAX).await
    }

    /// Lists up to `limit` open alerts, newest first. `after` is the last ID of the previous page.
    pub async fn list_open_page(store: &Store, mut after: Option<String>, limit: usize) -> Result<Vec<Self>> {
        let mut open_alerts = Vec::new();
        let now = store.now();
        while open_alerts.len() < limit {
            let scan_query = ScanQuery {
                after,
                is_descending: true,
                limit: SCAN_PAGE_SIZE.min(limit - open_alerts.len()),
                ..ScanQuery::default()
            };
            let alert_ids: Vec<_> =
                store.scan_records::<OpenAlertMarker>(scan_query).await?.into_iter().map(|(id, _)| id).collect();
            let Some(last_id) = alert_ids.last() else { break };
            after = Some(last_id.clone());
            open_alerts.extend(
                store.get_records::<Self>(alert_ids).await?.into_iter().flatten().filter(|alert| alert.is_open(now)),
            );
        }
        Ok(open_alerts)
    }

    /// Closes every open alert with `signal` and `scope`. Called when an operator has removed the cause.
    pub async fn close_matching(signal: &str, scope: &ScopeId, settings: &Settings, store: &Store) -> Result<()> {
        for alert in Self::list_open(store).await? {
            if alert.signal == signal && (&*alert.scope, &*alert.name) == scope.to_parts() {
                Self::close(&alert.id, settings, store).await?;
            }
        }
        Ok(())
    }

    /// Throttles or freezes `key` according to its policy's `on_alert`. Only an operator can revert the action.
    ///
    /// `policy_name` applies if the key is not stored, which is the case for a JWT identity.
    pub async fn apply_policy_action(
        &mut self,
        key: &Arc<str>,
        policy_name: Option<&str>,
        gateway: &Gateway,
    ) -> Result<()> {
        let store = &gateway.store;
        let scope = ScopeId::Key(key.clone());
        let stored_key = gateway.store.get_key_by_name(key);
        let policy_name = stored_key.as_ref().map(|key| &*key.policy).or(policy_name);
        let Some(policy) = policy_name.and_then(|name| gateway.settings.policies.get(name)) else { return Ok(()) };
        let rate_quotas = policy
            .limits
            .quotas
            .iter()
            .filter(|quota| quota.resource == Resource::Requests && quota.window == Window::Minute);
        let requests_per_minute =
            rate_quotas.map(|quota| (quota.limit / 10).max(1)).min().unwrap_or(DEFAULT_THROTTLE_PER_MINUTE);
        let now = store.now();
        let (action, description) = match policy.on_alert {
            OnAlert::Alert => return Ok(()),
            OnAlert::Throttle => {
                store.update_control(&scope, |control| control.throttle = Some(requests_per_minute)).await?;
                ("throttle", format!("{scope} is throttled to {requests_per_minute} requests a minute"))
            }
            OnAlert::Freeze => {
                store.update_control(&scope, |control| _ = control.frozen_at.get_or_insert(now)).await?;
                ("freeze", format!("{scope} is frozen"))
            }
        };
        self.actions_taken.push(description);
        let subject = scope.to_string();
        let detail = Some(format!("alert {}", self.id));
        let reason = Some(self.message.clone());
        AuditEntry { actor: "detector".into(), action: action.into(), subject, detail, reason, ..AuditEntry::default() }
            .save(store)
            .await
    }
}
