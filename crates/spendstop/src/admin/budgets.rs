//! Reports quota usage, and forecasts when each budget will be exhausted.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use spendstop_core::ledger::QuotaStatus;
use spendstop_core::limits::{Scope, ScopeId};
use spendstop_core::money::Usd;
use spendstop_core::window::{NEVER, to_timestamp};
use spendstop_gateway::alerts::budgets::{self, forecast_exhaustion, get_spent_ratio, is_budget};
use spendstop_gateway::alerts::exhaustion;
use spendstop_gateway::describe::{self, QuotaState};

use super::error::HandlerResult;
use super::extract::QueryParams;
use super::state::AdminState;

/// The number of scopes per store query. Calls can be admitted between batches.
const SCOPE_BATCH_SIZE: usize = 250;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct BudgetQuery {
    /// The maximum number of tenant and key budgets to return. The default is 20 and the maximum is 100.
    limit: Option<usize>,
}

/// Budgets with their usage and forecasts.
#[derive(Serialize, JsonSchema)]
pub struct BudgetList {
    /// Deployment and upstream budgets, then tenant and key budgets: exhausted ones first, and otherwise in
    /// descending order of the fraction spent.
    budgets: Vec<Budget>,
    /// The number of budgets before `limit` is applied.
    #[serde(rename = "count")]
    total_count: usize,
}

#[derive(Serialize, JsonSchema)]
struct Budget {
    /// `deployment`, `upstream`, `tenant` or `key`.
    scope: &'static str,
    name: String,
    window: &'static str,
    /// Includes active grants.
    limit_usd: Usd,
    spent_usd: Usd,
    /// The part of `spent_usd` that is an upper bound.
    bounded_usd: Usd,
    held_usd: Usd,
    #[serde(rename = "left_usd")]
    remaining_usd: Usd,
    #[schemars(with = "Option<spendstop_core::window::TimeSchema>")]
    #[serde(rename = "resets")]
    resets_at: Option<Timestamp>,
    /// When the budget will be exhausted at the current spend rate, if that is before it resets.
    #[schemars(with = "Option<spendstop_core::window::TimeSchema>")]
    #[serde(rename = "runs_out")]
    exhausted_at: Option<Timestamp>,
    /// True from a refusal by this budget until it resets, is raised or corrected, or admits a paid call again.
    #[serde(rename = "exhausted")]
    is_exhausted: bool,
}

pub async fn list_budgets(
    State(admin): State<Arc<AdminState>>,
    QueryParams(query): QueryParams<BudgetQuery>,
) -> HandlerResult<Json<BudgetList>> {
    let store = &admin.store;
    store.refresh_cache().await?;
    let today = admin.store.today();
    let key_scopes = store
        .find_keys(None, usize::MAX, |key| key.revoked_at_ms.is_none())
        .into_iter()
        .map(|key| ScopeId::Key(key.name.clone()));
    let mut tenant_and_key_budgets = admin
        .get_budgets_with_exhaustion(
            admin.list_tenants_with_limits().into_iter().map(ScopeId::Tenant).chain(key_scopes).collect(),
        )
        .await?;
    tenant_and_key_budgets.sort_by(
        |((_, first_status), is_first_exhausted), ((_, second_status), is_second_exhausted)| {
            let ratio_order = get_spent_ratio(second_status).total_cmp(&get_spent_ratio(first_status));
            is_second_exhausted.cmp(is_first_exhausted).then(ratio_order)
        },
    );
    let shared_budgets = admin.get_budgets_with_exhaustion(admin.list_shared_scopes()).await?;
    let total_count = shared_budgets.len() + tenant_and_key_budgets.len();
    let mut budgets = Vec::new();
    for ((scope_id, status), is_exhausted) in
        shared_budgets.into_iter().chain(tenant_and_key_budgets.into_iter().take(query.limit.unwrap_or(20).min(100)))
    {
        let (scope, name) = scope_id.to_parts();
        let window = status.quota.window;
        budgets.push(Budget {
            scope,
            name: name.to_owned(),
            window: window.name(),
            limit_usd: Usd(status.quota.limit),
            spent_usd: Usd(status.spent),
            bounded_usd: store.get_scope_usage(&scope_id, window.find_start_date(today)).await?.bounded_usd,
            held_usd: Usd(status.held),
            remaining_usd: Usd(status.available_amount()),
            resets_at: (status.resets_at != NEVER && status.spent > 0).then(|| to_timestamp(status.resets_at)),
            exhausted_at: forecast_exhaustion(store, &scope_id, &status).await?.map(to_timestamp),
            is_exhausted,
        });
    }
    Ok(Json(BudgetList { budgets, total_count }))
}

impl AdminState {
    /// Returns the scopes that all keys share: the deployment and each upstream.
    pub fn list_shared_scopes(&self) -> Vec<ScopeId> {
        let upstreams = self
            .get_settings()
            .upstreams
            .iter()
            .map(|upstream| ScopeId::Upstream(upstream.name.clone()))
            .collect::<Vec<_>>();
        [ScopeId::Deployment].into_iter().chain(upstreams).collect()
    }

    /// Returns the status of each budget of `scope_ids`. Other quotas are omitted.
    pub async fn get_budget_statuses(&self, scope_ids: Vec<ScopeId>) -> HandlerResult<Vec<(ScopeId, QuotaStatus)>> {
        let mut budgets = Vec::new();
        for batch in scope_ids.chunks(SCOPE_BATCH_SIZE) {
            let scopes: Arc<[Scope]> = batch.iter().filter_map(|scope_id| self.resolve_scope(scope_id)).collect();
            let statuses = self.store.get_quota_statuses(scopes.clone()).await?.into_iter();
            budgets.extend(
                statuses
                    .map(|status| (scopes[status.scope_index].id.clone(), status))
                    .filter(|(scope_id, status)| is_budget(status.quota, scope_id)),
            );
            tokio::task::yield_now().await;
        }
        Ok(budgets)
    }

    /// Like [`Self::get_budget_statuses`], and also returns whether each budget is exhausted.
    async fn get_budgets_with_exhaustion(
        &self,
        scope_ids: Vec<ScopeId>,
    ) -> HandlerResult<Vec<((ScopeId, QuotaStatus), bool)>> {
        let statuses = self.get_budget_statuses(scope_ids).await?;
        let mut exhaustion_flags = Vec::new();
        for batch in statuses.chunks(SCOPE_BATCH_SIZE) {
            let budgets: Vec<_> = batch.iter().map(|(scope_id, status)| (scope_id, status.quota)).collect();
            exhaustion_flags.extend(exhaustion::find_exhausted_budgets(&self.store, &budgets).await?);
        }
        Ok(statuses.into_iter().zip(exhaustion_flags).collect())
    }

    /// Closes and opens the budget alerts of `scope_ids` to match their spend. Call it after a correction.
    pub async fn update_budget_alerts(&self, scope_ids: Vec<ScopeId>) -> HandlerResult<()> {
        let settings = self.get_settings();
        for (scope_id, status) in self.get_budget_statuses(scope_ids).await? {
            budgets::update_threshold_alert(&settings, &self.store, &scope_id, &status).await?;
        }
        if let Some(gateway) = self.get_gateway() {
            budgets::clear_alert_cache(&gateway);
        }
        Ok(exhaustion::close_recovered_alerts(&settings, &self.store).await?)
    }

    pub async fn get_quota_states(&self, scope_id: &ScopeId) -> HandlerResult<Vec<QuotaState>> {
        let scopes: Arc<[Scope]> = self.resolve_scope(scope_id).into_iter().collect();
        let mut quota_states = Vec::new();
        for status in self.store.get_quota_statuses(scopes.clone()).await? {
            let Some(mut state) = describe::describe_quotas(&scopes, &[status]).pop() else { continue };
            if is_budget(status.quota, scope_id) {
                state.is_exhausted = Some(exhaustion::is_exhausted(&self.store, scope_id, status.quota).await?);
            }
            quota_states.push(state);
        }
        Ok(quota_states)
    }
}
