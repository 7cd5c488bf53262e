//! Handlers that create, list, rotate and revoke keys.

use std::collections::BTreeSet;
use std::sync::Arc;

use axum::Json;
use axum::extract::{Path, State};
use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use spendstop_core::limits::{LimitsSettings, ScopeId};
use spendstop_core::policy::DEFAULT_KEY_POLICY;
use spendstop_core::refusal::quote_name;
use spendstop_core::window::{NEVER, to_timestamp};
use spendstop_gateway::alerts::Alert;
use spendstop_gateway::describe::QuotaState;
use spendstop_gateway::secret;
use spendstop_store::Key;

use super::controls::ControlState;
use super::error::{ApiError, HandlerResult};
use super::extract::{JsonBody, QueryParams};
use super::pagination::PageQuery;
use super::response::Created;
use super::state::AdminState;
use super::validation::{self, key_not_found_error};

/// The parameters of a key to create.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct NewKey {
    name: String,
    /// The policy name. The default is `standard`.
    policy: Option<String>,
    tenant: Option<String>,
    /// A duration (30d), a date (2027-06-30) or a timestamp (2027-06-30T12:00:00Z).
    expires: Option<String>,
    /// Overrides the limits of the key's policy.
    limits: Option<LimitsSettings>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct KeyQuery {
    /// A case-insensitive substring of the name.
    search: Option<String>,
    tenant: Option<String>,
    /// The `next` cursor of the previous page.
    after: Option<String>,
    /// The page size. The default is 100 and the maximum is 1,000.
    limit: Option<usize>,
}

/// A key with its controls and quota usage.
#[derive(Serialize, JsonSchema)]
pub struct KeyState {
    name: Arc<str>,
    policy: String,
    tenant: Option<Arc<str>>,
    /// `active`, `revoked` or `expired`.
    status: &'static str,
    #[schemars(with = "spendstop_core::window::TimeSchema")]
    #[serde(rename = "created")]
    created_at: Timestamp,
    #[schemars(with = "Option<spendstop_core::window::TimeSchema>")]
    #[serde(rename = "expires")]
    expires_at: Option<Timestamp>,
    control: ControlState,
    breached_models: Vec<String>,
    banned_fields: BTreeSet<String>,
    quotas: Vec<QuotaState>,
    /// The secret. Present only in the response to a creation or rotation.
    #[serde(rename = "key", skip_serializing_if = "Option::is_none")]
    secret: Option<String>,
}

/// A page of keys.
#[derive(Serialize, JsonSchema)]
pub struct KeyPage {
    keys: Vec<KeyState>,
    #[serde(rename = "next")]
    next_cursor: Option<String>,
}

/// The key whose breaches were cleared.
#[derive(Serialize, JsonSchema)]
pub struct ClearBreachesResult {
    name: Arc<str>,
}

pub async fn create_key(
    State(admin): State<Arc<AdminState>>,
    JsonBody(new_key): JsonBody<NewKey>,
) -> HandlerResult<Created<KeyState>> {
    let settings = admin.get_settings();
    let created_at_ms = admin.store.now();
    let policy = new_key.policy.unwrap_or_else(|| DEFAULT_KEY_POLICY.to_owned());
    if !settings.policies.contains_key(&policy) {
        let policy = quote_name(&policy);
        let policy_names = settings.policies.keys().map(|name| quote_name(name)).collect::<Vec<_>>();
        return Err(ApiError::bad_request(format!(
            "there is no policy {policy}; the configured policies are {}",
            policy_names.join(", ")
        )));
    }
    let tenant = new_key.tenant.map(|tenant| admin.validate_tenant_name(tenant)).transpose()?;
    let expires_at_ms = new_key.expires.map(|text| admin.parse_expiry(&text, created_at_ms)).transpose()?;
    let name = validation::validate_name("key", new_key.name)?;
    let secret = secret::generate_secret(secret::KEY_PREFIX);
    let key = Key {
        name,
        hash: secret::hash_secret(&secret),
        policy,
        tenant,
        created_at_ms,
        expires_at_ms,
        revoked_at_ms: None,
    };
    let insert_key = |stored_key: Option<Key>| {
        if stored_key.is_some_and(|stored_key| admin.get_key_status(&stored_key) == "active") {
            return Err(ApiError::conflict(format!(
                "key {} exists; rotate it to get a new secret",
                quote_name(&key.name)
            )));
        }
        Ok(key.clone())
    };
    let key = admin.update_key(&key.name, "create key", insert_key).await?;
    let scope = ScopeId::Key(key.name.clone());
    admin.remove_inherited_overrides(&scope).await?;
    if let Some(limits) = new_key.limits {
        _ = admin.set_limits(&scope, limits).await?;
    }
    Ok(Created(KeyState { secret: Some(secret), ..admin.describe_key(&key).await? }))
}

pub async fn list_keys(
    State(admin): State<Arc<AdminState>>,
    QueryParams(query): QueryParams<KeyQuery>,
) -> HandlerResult<Json<KeyPage>> {
    let page = PageQuery { after: query.after, limit: query.limit };
    let search = query.search.map(|search| search.to_lowercase());
    let matches_query = |key: &Key| {
        search.as_ref().is_none_or(|substring| key.name.to_lowercase().contains(substring))
            && query.tenant.as_deref().is_none_or(|tenant| key.tenant.as_deref() == Some(tenant))
    };
    admin.store.refresh_cache().await?;
    let keys = admin.store.find_keys(page.after.as_deref(), page.page_size(), matches_query);
    let key_states = futures_util::future::try_join_all(keys.iter().map(|key| admin.describe_key(key))).await?;
    Ok(Json(KeyPage { next_cursor: page.get_next_cursor(&keys, |key| &key.name), keys: key_states }))
}

pub async fn get_key(State(admin): State<Arc<AdminState>>, Path(name): Path<String>) -> HandlerResult<Json<KeyState>> {
    let key = admin.store.get_key_by_name(&admin.resolve_key_name(&name).await?).ok_or_else(key_not_found_error)?;
    admin.describe_key(&key).await.map(Json)
}

pub async fn rotate_key(
    State(admin): State<Arc<AdminState>>,
    Path(name): Path<String>,
) -> HandlerResult<Json<KeyState>> {
    let secret = secret::generate_secret(secret::KEY_PREFIX);
    let replace_secret = |stored_key: Option<Key>| {
        let key = stored_key.ok_or_else(key_not_found_error)?;
        match admin.get_key_status(&key) {
            "active" => Ok(Key { hash: secret::hash_secret(&secret), ..key }),
            status => Err(ApiError::conflict(format!("key {} is {status}; create it again", quote_name(&name)))),
        }
    };
    let key = admin.update_key(&name, "rotate key", replace_secret).await?;
    Ok(Json(KeyState { secret: Some(secret), ..admin.describe_key(&key).await? }))
}

pub async fn revoke_key(
    State(admin): State<Arc<AdminState>>,
    Path(name): Path<String>,
) -> HandlerResult<Json<KeyState>> {
    let now = admin.store.now();
    let mark_revoked = |stored_key: Option<Key>| {
        stored_key
            .map(|key| Key { revoked_at_ms: key.revoked_at_ms.or(Some(now)), ..key })
            .ok_or_else(key_not_found_error)
    };
    admin.describe_key(&admin.update_key(&name, "revoke key", mark_revoked).await?).await.map(Json)
}

pub async fn clear_breaches(
    State(admin): State<Arc<AdminState>>,
    Path(name): Path<String>,
) -> HandlerResult<Json<ClearBreachesResult>> {
    let name = admin.resolve_key_name(&name).await?;
    admin.store.clear_breaches(&name).await?;
    Alert::close_matching("breach", &ScopeId::Key(name.clone()), &admin.get_settings(), &admin.store).await?;
    admin.record_audit_entry("clear breaches", ScopeId::Key(name.clone()), None, None).await?;
    Ok(Json(ClearBreachesResult { name }))
}

impl AdminState {
    /// Atomically replaces the key record with the result of `update`, and records `action` in the audit log.
    async fn update_key(
        &self,
        name: &str,
        action: &str,
        update: impl Fn(Option<Key>) -> HandlerResult<Key>,
    ) -> HandlerResult<Key> {
        let key = self
            .store
            .update_record(name, NEVER, |stored_key| {
                update(stored_key.take()).map(|key| stored_key.insert(key).clone())
            })
            .await?;
        self.record_audit_entry(action, ScopeId::Key(key.name.clone()), None, None).await.map(|()| key)
    }

    async fn describe_key(&self, key: &Key) -> HandlerResult<KeyState> {
        let scope = ScopeId::Key(key.name.clone());
        Ok(KeyState {
            name: key.name.clone(),
            policy: key.policy.clone(),
            tenant: key.tenant.clone(),
            status: self.get_key_status(key),
            created_at: to_timestamp(key.created_at_ms),
            expires_at: key.expires_at_ms.map(to_timestamp),
            control: self.get_control_state(&scope),
            breached_models: self.store.list_breached_models(&key.name),
            banned_fields: self.store.get_banned_fields(&key.name),
            quotas: self.get_quota_states(&scope).await?,
            secret: None,
        })
    }

    pub fn get_key_status(&self, key: &Key) -> &'static str {
        match key {
            Key { revoked_at_ms: Some(_), .. } => "revoked",
            Key { expires_at_ms: Some(expires_at_ms), .. } if *expires_at_ms <= self.store.now() => "expired",
            _ => "active",
        }
    }
}
