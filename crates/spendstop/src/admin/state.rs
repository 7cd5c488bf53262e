//! The state that all admin handlers share.

use std::cell::LazyCell;
use std::fmt::Display;
use std::sync::Arc;

use spendstop_core::limits::{Scope, ScopeId};
use spendstop_core::policy::Policy;
use spendstop_gateway::audit::AuditEntry;
use spendstop_gateway::settings::Settings;
use spendstop_gateway::{Gateway, GatewayHandle};
use spendstop_store::Store;

use super::access::{ADMIN_TOKEN, READ_ONLY_TOKEN};
use super::error::HandlerResult;

/// A shorter value is a placeholder such as `none`, and masking it would corrupt ordinary words.
const MIN_SECRET_BYTES: usize = 8;

/// The store and the settings that admin operations act on.
pub struct AdminState {
    mode: AdminMode,
    pub store: Arc<Store>,
}

/// The kind of process that serves the admin API.
pub enum AdminMode {
    /// A running gateway, whose settings change on reload.
    Running(GatewayHandle),
    /// A CLI command that has opened the store directly.
    Offline(Arc<Settings>),
}

impl AdminState {
    pub fn new(mode: AdminMode, store: Arc<Store>) -> Self {
        Self { mode, store }
    }

    /// Returns `None` in offline mode.
    pub fn get_gateway(&self) -> Option<Arc<Gateway>> {
        if let AdminMode::Running(gateway) = &self.mode { Some(gateway.load_full()) } else { None }
    }

    pub fn get_settings(&self) -> Arc<Settings> {
        match &self.mode {
            AdminMode::Running(gateway) => gateway.load().settings.clone(),
            AdminMode::Offline(settings) => settings.clone(),
        }
    }

    /// Returns the scope with its effective limits, or `None` for a key that is unknown or has an unknown policy.
    pub fn resolve_scope(&self, scope_id: &ScopeId) -> Option<Scope> {
        let settings = self.get_settings();
        let default_policy = LazyCell::new(Arc::<Policy>::default);
        let policy = match scope_id {
            ScopeId::Key(name) => settings.policies.get(&self.store.get_key_by_name(name)?.policy)?,
            _ => &*default_policy,
        };
        let mut scopes =
            settings.resolve_scopes([scope_id.clone()].into_iter(), policy.shadow_policy.as_ref().unwrap_or(policy));
        self.store.apply_controls(&mut scopes);
        scopes.pop()
    }

    /// Appends an entry to the audit log, and waits until it is durable.
    pub async fn record_audit_entry(
        &self,
        action: &str,
        subject: impl Display,
        detail: Option<String>,
        reason: Option<String>,
    ) -> HandlerResult<()> {
        let actor = if let AdminMode::Running(_) = self.mode { "admin API" } else { "command line" };
        let entry = AuditEntry {
            actor: actor.into(),
            action: action.into(),
            subject: subject.to_string(),
            detail,
            reason: reason.map(|reason| self.redact_environment_secrets(reason)),
            ..AuditEntry::default()
        };
        Ok(entry.save(&self.store).await?)
    }

    /// Masks the secrets that this process reads from its environment. They can have any format.
    fn redact_environment_secrets(&self, text: String) -> String {
        let token_variables = [ADMIN_TOKEN, READ_ONLY_TOKEN].map(|token| token.env_var.to_owned());
        let variables = self.get_settings().list_secret_variables().into_iter().chain(token_variables);
        variables
            .filter_map(|variable| std::env::var(variable).ok())
            .filter(|secret| secret.trim().len() >= MIN_SECRET_BYTES)
            .fold(text, |text, secret| text.replace(secret.trim(), &"*".repeat(secret.trim().len())))
    }
}
