//! Handlers for tenants. A tenant exists if the settings, a control record or a key refers to it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use axum::Json;
use axum::extract::{Path, State};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use spendstop_core::limits::{LimitsSettings, ScopeId};
use spendstop_core::refusal::quote_name;
use spendstop_gateway::describe::QuotaState;

use super::controls::ControlState;
use super::error::{ApiError, HandlerResult};
use super::extract::{JsonBody, QueryParams};
use super::pagination::PageQuery;
use super::response::Created;
use super::state::AdminState;

/// The parameters of a tenant to create.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct NewTenant {
    name: String,
    #[serde(default)]
    limits: LimitsSettings,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct TenantQuery {
    /// The `next` cursor of the previous page.
    after: Option<String>,
    /// The page size. The default is 100 and the maximum is 1,000.
    limit: Option<usize>,
    /// A case-insensitive substring of the name.
    search: Option<String>,
}

/// A tenant with its controls and quota usage.
#[derive(Serialize, JsonSchema)]
pub struct TenantState {
    name: Arc<str>,
    /// The number of the tenant's keys that are active.
    #[serde(rename = "keys")]
    active_key_count: u64,
    control: ControlState,
    quotas: Vec<QuotaState>,
}

/// A page of tenants.
#[derive(Serialize, JsonSchema)]
pub struct TenantPage {
    tenants: Vec<TenantState>,
    #[serde(rename = "next")]
    next_cursor: Option<String>,
}

pub async fn create_tenant(
    State(admin): State<Arc<AdminState>>,
    JsonBody(new_tenant): JsonBody<NewTenant>,
) -> HandlerResult<Created<TenantState>> {
    admin.store.refresh_cache().await?;
    let name = admin.validate_tenant_name_for_limits(new_tenant.name)?;
    if admin.list_tenants_with_limits().contains(&name) {
        return Err(ApiError::conflict(format!("tenant {} exists; change its limits instead", quote_name(&name))));
    }
    _ = admin.set_limits(&ScopeId::Tenant(name.clone()), new_tenant.limits).await?;
    get_tenant(State(admin), Path(name.to_string())).await.map(|Json(tenant)| Created(tenant))
}

pub async fn list_tenants(
    State(admin): State<Arc<AdminState>>,
    QueryParams(query): QueryParams<TenantQuery>,
) -> HandlerResult<Json<TenantPage>> {
    let page = PageQuery { after: query.after, limit: query.limit };
    let search = query.search.unwrap_or_default().to_lowercase();
    admin.store.refresh_cache().await?;
    let tenants_after_cursor = admin
        .count_active_keys_by_tenant()
        .into_iter()
        .filter(|(name, _)| page.after.as_deref().is_none_or(|cursor| cursor < &**name));
    let state_futures = tenants_after_cursor
        .filter(|(name, _)| name.to_lowercase().contains(&search))
        .take(page.page_size())
        .map(|(name, active_key_count)| admin.describe_tenant(name, active_key_count));
    let tenants = futures_util::future::try_join_all(state_futures).await?;
    Ok(Json(TenantPage { next_cursor: page.get_next_cursor(&tenants, |tenant| &tenant.name), tenants }))
}

pub async fn get_tenant(
    State(admin): State<Arc<AdminState>>,
    Path(name): Path<String>,
) -> HandlerResult<Json<TenantState>> {
    let name = admin.validate_tenant_name(name)?;
    let active_key_count = admin.count_tenant_keys(&name).await?;
    admin.describe_tenant(name, active_key_count).await.map(Json)
}

impl AdminState {
    /// Returns the tenants that have limits in the settings or in a control record.
    pub fn list_tenants_with_limits(&self) -> BTreeSet<Arc<str>> {
        let tenants_with_overrides =
            self.store.list_controls().into_iter().filter_map(|(scope, control)| match scope {
                ScopeId::Tenant(name) => control.limits.map(|_| name),
                _ => None,
            });
        self.get_settings().tenants.keys().map(|name| name.as_str().into()).chain(tenants_with_overrides).collect()
    }

    /// Returns every tenant, including those with no active key.
    pub fn count_active_keys_by_tenant(&self) -> BTreeMap<Arc<str>, u64> {
        let tenants_with_controls = self
            .store
            .list_controls()
            .into_iter()
            .filter_map(|(scope, _)| if let ScopeId::Tenant(name) = scope { Some(name) } else { None });
        let mut tenants: BTreeMap<_, _> =
            self.list_tenants_with_limits().into_iter().chain(tenants_with_controls).map(|name| (name, 0)).collect();
        for key in self.store.find_keys(None, usize::MAX, |key| key.tenant.is_some()) {
            *tenants.entry(key.tenant.clone().unwrap_or_default()).or_default() +=
                u64::from(self.get_key_status(&key) == "active");
        }
        tenants
    }

    /// Counts active keys. Fails for an unknown tenant, so that freezing a misspelled name does not appear to succeed.
    pub async fn count_tenant_keys(&self, name: &str) -> HandlerResult<u64> {
        self.store.refresh_cache().await?;
        let has_tenant_claim = self.get_settings().issuers.iter().any(|issuer| issuer.claims.tenant.is_some());
        let not_found_error =
            || ApiError::not_found(format!("no key or setting refers to tenant {}", quote_name(name)));
        self.count_active_keys_by_tenant()
            .get(name)
            .copied()
            .or(has_tenant_claim.then_some(0))
            .ok_or_else(not_found_error)
    }

    async fn describe_tenant(&self, name: Arc<str>, active_key_count: u64) -> HandlerResult<TenantState> {
        let scope = ScopeId::Tenant(name.clone());
        Ok(TenantState {
            name,
            active_key_count,
            control: self.get_control_state(&scope),
            quotas: self.get_quota_states(&scope).await?,
        })
    }
}
