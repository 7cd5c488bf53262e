//! Handlers that freeze, grant to or limit a key, a tenant or the deployment, and that correct a call's charge.

use std::sync::Arc;

use aide::OperationInput;
use axum::Json;
use axum::extract::{FromRequestParts, Path, State};
use http::request::Parts;
use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::json;
use spendstop_core::amounts::Resource;
use spendstop_core::control::{Control, Grant};
use spendstop_core::limits::{LimitsSettings, ScopeId};
use spendstop_core::money::Usd;
use spendstop_core::window::to_timestamp;
use spendstop_gateway::alerts::Alert;

use super::error::{ApiError, HandlerResult};
use super::extract::JsonBody;
use super::limits_patch::LimitsPatch;
use super::state::AdminState;

const MAX_ACTIVE_GRANTS: usize = 100;

/// Extracts the scope from `/admin/keys/{name}`, `/admin/tenants/{name}` or `/admin/deployment`.
pub struct ScopePath(ScopeId);

/// The request body of an operation that has no other parameter.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct AuditReason {
    /// Recorded in the audit log.
    reason: Option<String>,
}

/// A temporary increase of every budget of a scope.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct NewGrant {
    amount_usd: Usd,
    /// A duration (24h, the default), a date (2027-06-30) or a timestamp (2027-06-30T12:00:00Z).
    expires: Option<String>,
    reason: Option<String>,
}

/// A replacement for the cost that a call was charged.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Correction {
    cost_usd: Usd,
    /// `false` if `cost_usd` is an upper bound.
    #[serde(rename = "exact")]
    is_exact: Option<bool>,
    reason: Option<String>,
}

/// The cost of a call before and after a correction.
#[derive(Serialize, JsonSchema)]
pub struct CorrectionResult {
    id: i64,
    #[serde(rename = "was_usd")]
    previous_cost_usd: Usd,
    cost_usd: Usd,
}

/// The runtime overrides of a scope.
#[derive(Serialize, JsonSchema)]
pub struct ControlState {
    /// When the scope was frozen.
    #[schemars(with = "Option<spendstop_core::window::TimeSchema>")]
    #[serde(rename = "frozen")]
    frozen_at: Option<Timestamp>,
    /// An enclosing scope that is frozen, which also blocks this scope.
    #[serde(rename = "frozen_with")]
    frozen_ancestor: Option<String>,
    /// The throttle rate, in requests per minute.
    throttle: Option<u64>,
    grants: Vec<GrantState>,
    /// The limits that override the configured limits.
    limits: Option<LimitsSettings>,
}

#[derive(Serialize, JsonSchema)]
struct GrantState {
    amount_usd: Usd,
    #[schemars(with = "spendstop_core::window::TimeSchema")]
    #[serde(rename = "expires")]
    expires_at: Timestamp,
}

type ControlResult = HandlerResult<Json<ControlState>>;

impl OperationInput for ScopePath {}

impl FromRequestParts<Arc<AdminState>> for ScopePath {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, admin: &Arc<AdminState>) -> HandlerResult<Self> {
        let name = Path::<String>::from_request_parts(parts, admin).await.map(|name| name.0).unwrap_or_default();
        Ok(Self(match parts.uri.path().split('/').nth(2) {
            Some("keys") => ScopeId::Key(admin.resolve_key_name(&name).await?),
            // Setting limits creates the tenant, so it does not have to exist.
            Some("tenants") if parts.method == http::Method::PUT => {
                ScopeId::Tenant(admin.validate_tenant_name_for_limits(name)?)
            }
            Some("tenants") => {
                let name = admin.validate_tenant_name(name)?;
                // Fails if the tenant does not exist.
                admin.count_tenant_keys(&name).await?;
                ScopeId::Tenant(name)
            }
            _ => ScopeId::Deployment,
        }))
    }
}

pub async fn get_control(State(admin): State<Arc<AdminState>>, ScopePath(scope): ScopePath) -> ControlResult {
    Ok(Json(admin.get_control_state(&scope)))
}

pub async fn freeze_scope(
    State(admin): State<Arc<AdminState>>,
    ScopePath(scope): ScopePath,
    JsonBody(body): JsonBody<AuditReason>,
) -> ControlResult {
    let now = admin.store.now();
    admin.update_control(&scope, "freeze", None, body.reason, |control| _ = control.frozen_at.get_or_insert(now)).await
}

pub async fn unfreeze_scope(
    State(admin): State<Arc<AdminState>>,
    ScopePath(scope): ScopePath,
    JsonBody(body): JsonBody<AuditReason>,
) -> ControlResult {
    admin
        .update_control(&scope, "unfreeze", None, body.reason, |control| {
            control.frozen_at = None;
            control.throttle = None;
        })
        .await
}

pub async fn create_grant(
    State(admin): State<Arc<AdminState>>,
    ScopePath(scope): ScopePath,
    JsonBody(new_grant): JsonBody<NewGrant>,
) -> ControlResult {
    let expires_at = admin.parse_expiry(new_grant.expires.as_deref().unwrap_or("24h"), admin.store.now())?;
    if admin
        .resolve_scope(&scope)
        .is_some_and(|scope| !scope.limits.quotas.iter().any(|quota| quota.resource == Resource::Spend))
    {
        return Err(ApiError::bad_request(format!("{scope} has no budget to raise")));
    }
    if admin.get_control_state(&scope).grants.len() >= MAX_ACTIVE_GRANTS {
        return Err(ApiError::bad_request(format!(
            "{scope} has reached the limit of {MAX_ACTIVE_GRANTS} active grants"
        )));
    }
    let grant = Grant { amount: new_grant.amount_usd, expires_at };
    let detail = format!("${} until {:.0}", new_grant.amount_usd, to_timestamp(expires_at));
    admin.update_control(&scope, "grant", Some(detail), new_grant.reason, |control| control.grants.push(grant)).await
}

pub async fn revoke_grants(
    State(admin): State<Arc<AdminState>>,
    ScopePath(scope): ScopePath,
    JsonBody(body): JsonBody<AuditReason>,
) -> ControlResult {
    admin.update_control(&scope, "end grants", None, body.reason, |control| control.grants.clear()).await
}

pub async fn set_limits(
    State(admin): State<Arc<AdminState>>,
    ScopePath(scope): ScopePath,
    patch: LimitsPatch,
) -> ControlResult {
    admin.set_limits(&scope, patch).await
}

pub async fn remove_limits(State(admin): State<Arc<AdminState>>, ScopePath(scope): ScopePath) -> ControlResult {
    admin.update_control(&scope, "remove limits", None, None, |control| control.limits = None).await
}

pub async fn correct_charge(
    State(admin): State<Arc<AdminState>>,
    Path(id): Path<String>,
    JsonBody(correction): JsonBody<Correction>,
) -> HandlerResult<Json<CorrectionResult>> {
    let id = id.parse().map_err(|_| ApiError::bad_request("the call ID must be an integer"))?;
    let cost_usd = correction.cost_usd;
    let not_found_error =
        || ApiError::not_found(format!("the call log has no call {id} that was admitted and has completed"));
    let call = match correction.is_exact {
        Some(false) => admin.store.correct_cost_to_bound(id, cost_usd).await?,
        _ => admin.store.correct_cost(id, cost_usd).await?,
    };
    let call = call.ok_or_else(not_found_error)?;
    let previous_cost_usd = call.result.charge.cost;
    let subject = format!("call {id} of key `{}`", call.attribution.key);
    admin
        .record_audit_entry(
            "correct",
            subject,
            Some(format!("from ${previous_cost_usd} to ${cost_usd}")),
            correction.reason,
        )
        .await?;
    admin.update_budget_alerts(call.attribution.non_run_scope_ids().collect()).await?;
    Ok(Json(CorrectionResult { id, previous_cost_usd, cost_usd }))
}

impl AdminState {
    /// Overrides the limits of `scope` that `patch` names. Its other overrides and configured limits still apply.
    pub async fn set_limits(&self, scope: &ScopeId, patch: impl Into<LimitsPatch>) -> ControlResult {
        let patch = patch.into();
        let limits = patch.apply_to(self.get_control_state(scope).limits.unwrap_or_default());
        self.update_control(scope, "set limits", Some(json!(limits).to_string()), None, |control| {
            control.limits = Some(patch.apply_to(control.limits.unwrap_or_default()));
            control.inherits_windows = true;
        })
        .await
    }

    /// Removes the limits and the grants of an earlier key with the name of a new one. A freeze or a throttle remains.
    pub async fn remove_inherited_overrides(&self, scope: &ScopeId) -> HandlerResult<()> {
        let ControlState { limits, grants, .. } = self.get_control_state(scope);
        if limits.is_none() && grants.is_empty() {
            return Ok(());
        }
        let detail = json!({ "limits": limits, "grants": grants }).to_string();
        let reason = "they belonged to an earlier key with this name".to_owned();
        let remove_overrides = |control: &mut Control| {
            control.limits = None;
            control.grants.clear();
        };
        self.update_control(scope, "remove limits and grants", Some(detail), Some(reason), remove_overrides)
            .await
            .map(drop)
    }

    async fn update_control(
        &self,
        scope: &ScopeId,
        action: &str,
        detail: Option<String>,
        reason: Option<String>,
        update: impl Fn(&mut Control),
    ) -> ControlResult {
        let get_spend_quotas = || {
            let quotas = &self.resolve_scope(scope)?.limits.quotas;
            Some(quotas.iter().filter(|quota| quota.resource == Resource::Spend).copied().collect::<Vec<_>>())
        };
        let previous_quotas = get_spend_quotas();
        self.store.update_control(scope, update).await?;
        // The next call reopens each alert whose threshold is still exceeded under the new limit.
        if get_spend_quotas() != previous_quotas {
            Alert::close_matching("budget", scope, &self.get_settings(), &self.store).await?;
        }
        self.record_audit_entry(action, scope, detail, reason).await?;
        Ok(Json(self.get_control_state(scope)))
    }

    pub fn get_control_state(&self, scope: &ScopeId) -> ControlState {
        let Control { frozen_at, throttle, grants, limits, .. } = self.store.get_control(scope).unwrap_or_default();
        let grants = grants.iter().filter(|grant| self.store.now() < grant.expires_at);
        let grants = grants
            .map(|grant| GrantState { amount_usd: grant.amount, expires_at: to_timestamp(grant.expires_at) })
            .collect();
        let key = if let ScopeId::Key(name) = scope { self.store.get_key_by_name(name) } else { None };
        let mut ancestors =
            key.and_then(|key| key.tenant.clone()).map(ScopeId::Tenant).into_iter().chain([ScopeId::Deployment]);
        let frozen_ancestor = ancestors.find(|ancestor| {
            ancestor != scope && self.store.get_control(ancestor).is_some_and(|control| control.frozen_at.is_some())
        });
        ControlState {
            frozen_at: frozen_at.map(to_timestamp),
            frozen_ancestor: frozen_ancestor.map(|ancestor| ancestor.to_string()),
            throttle,
            grants,
            limits,
        }
    }
}
