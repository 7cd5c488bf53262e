//! Applies the limits and grants that operators set at run time, so that `check` reports the ceilings in force.

use std::sync::Arc;

use jiff::Timestamp;
use spendstop_core::control::Control;
use spendstop_core::limits::{Limits, Scope, ScopeId};
use spendstop_core::money::Usd;
use spendstop_core::window::Millis;
use spendstop_gateway::settings::Settings;
use spendstop_store::{Store, StoredControl};

/// The controls of the deployment, of tenants and of unrevoked keys that have limits or active grants.
pub struct RuntimeOverrides {
    controls: Vec<StoredControl>,
    now: Millis,
    /// Why the store could not be read.
    read_error: Option<String>,
}

impl RuntimeOverrides {
    pub async fn load(settings: &Settings) -> Self {
        let now = Timestamp::now().as_millisecond();
        let result = match settings.check_data_dir_owner() {
            Ok(()) => Store::read_controls(&settings.data_dir, settings.to_store_options()).await.map_err(Into::into),
            Err(error) => Err(error),
        };
        let read_error = result.as_ref().err().map(ToString::to_string);
        let mut controls = result.unwrap_or_default();
        controls.retain(|StoredControl { control, .. }| {
            control.limits.is_some() || control.sum_active_grants(now) > Usd::ZERO
        });
        controls.sort_by(|first_control, second_control| {
            first_control.scope.to_parts().cmp(&second_control.scope.to_parts())
        });
        Self { controls, now, read_error }
    }

    /// Applies the limit overrides of the deployment and of each tenant to `settings`.
    pub fn apply_limits(&self, settings: &mut Settings) {
        self.apply_to_settings(settings, |control| Control { grants: Vec::new(), throttle: None, ..control.clone() });
    }

    /// Applies their active grants. Call it after [`Self::apply_limits`].
    pub fn apply_grants(&self, settings: &mut Settings) {
        self.apply_to_settings(settings, |control| Control { grants: control.grants.clone(), ..Control::default() });
    }

    fn apply_to_settings(&self, settings: &mut Settings, select_part: impl Fn(&Control) -> Control) {
        for StoredControl { scope, control, .. } in &self.controls {
            let limits = match scope {
                ScopeId::Deployment => &mut settings.deployment_limits,
                ScopeId::Tenant(name) => settings.tenants.entry(name.to_string()).or_default(),
                _ => continue,
            };
            *limits = self.apply_control(&select_part(control), scope, limits.clone());
        }
    }

    fn apply_control(&self, control: &Control, scope_id: &ScopeId, limits: Arc<Limits>) -> Arc<Limits> {
        let mut scope = Scope { id: scope_id.clone(), limits };
        control.apply_to_scope(&mut scope, self.now);
        scope.limits
    }

    /// Returns the name and the effective limits of each key that has overrides.
    pub fn list_key_limits(&self, settings: &Settings) -> Vec<(&str, Arc<Limits>)> {
        let mut key_limits = Vec::new();
        for StoredControl { scope, control, policy_name } in &self.controls {
            let ScopeId::Key(name) = scope else { continue };
            // The policy of a JWT subject depends on its token, so only the overrides are known to apply.
            let policy = policy_name.as_ref().and_then(|policy_name| settings.policies.get(policy_name));
            let limits = policy.map(|policy| policy.limits.clone()).unwrap_or_default();
            key_limits.push((&**name, self.apply_control(control, scope, limits)));
        }
        key_limits
    }

    pub fn collect_notes(&self) -> Vec<String> {
        let iter_controls = || self.controls.iter().map(|stored_control| &stored_control.control);
        let mut notes = Vec::new();
        if let Some(error) = &self.read_error {
            notes.push(format!("run-time limits and grants are not included in the ceilings: {error}"));
        }
        if iter_controls().any(|control| control.limits.is_some()) {
            notes
                .push("the ceilings include limits that were set at run time; `spendstop audit` lists them".to_owned());
        }
        if iter_controls().any(|control| control.sum_active_grants(self.now) > Usd::ZERO) {
            notes.push(
                "the ceilings include active grants as if they did not expire; the provider caps do not".to_owned(),
            );
        }
        notes
    }
}
