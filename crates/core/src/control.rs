//! Runtime overrides that an operator or a detector applies to a key, a tenant or the deployment.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::amounts::Resource;
use crate::limits::{Limits, LimitsSettings, Quota, Scope, ScopeId};
use crate::money::Usd;
use crate::refusal::{Guard, Refusal};
use crate::window::{Millis, Window, to_timestamp};

/// The runtime overrides of one scope.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct Control {
    /// The time at which the scope was frozen.
    #[serde(rename = "frozen")]
    pub frozen_at: Option<Millis>,
    /// An additional limit, in requests per minute.
    pub throttle: Option<u64>,
    pub grants: Vec<Grant>,
    /// Overrides of the configured limits.
    pub limits: Option<LimitsSettings>,
    /// Whether configured windows that `limits` omits still apply. It is false in a record that was stored without this
    /// field, whose tables of windows replace the configured ones.
    pub inherits_windows: bool,
}

/// A temporary increase of each of a scope's spend quotas.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub struct Grant {
    pub amount: Usd,
    #[serde(rename = "until")]
    pub expires_at: Millis,
}

impl Control {
    pub fn sum_active_grants(&self, now: Millis) -> Usd {
        self.grants
            .iter()
            .filter(|grant| now < grant.expires_at)
            .fold(Usd::ZERO, |sum, grant| sum.saturating_add(grant.amount))
    }

    /// Applies the limit overrides, the active grants and the throttle to the limits of `scope`.
    pub fn apply_to_scope(&self, scope: &mut Scope, now: Millis) {
        let (kind, name) = scope.id.to_parts();
        let mut limits = match self.limits {
            Some(overrides) => {
                let settings_table = format!("the admin API's limits of {kind} {name}");
                match self.inherits_windows {
                    true => scope.limits.with_window_overrides(settings_table, overrides),
                    false => scope.limits.with_overrides(settings_table, overrides),
                }
            }
            None => Limits::clone(&scope.limits),
        };
        for budget in limits.quotas.iter_mut().filter(|quota| quota.resource == Resource::Spend) {
            budget.limit = budget.limit.saturating_add(self.sum_active_grants(now).0);
        }
        limits.quotas.extend(self.throttle.map(|limit| Quota {
            resource: Resource::Requests,
            window: Window::Minute,
            limit,
        }));
        scope.limits = Arc::new(limits);
    }

    pub fn check_not_frozen(&self, scope: &ScopeId) -> Result<(), Refusal> {
        let Some(frozen_at) = self.frozen_at.map(to_timestamp) else { return Ok(()) };
        let message =
            format!("Calls of {scope} are frozen since {frozen_at:.0}. Run `spendstop unfreeze` to resume them.");
        Err(Guard::Frozen.refuse(message))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::limits::tests::build_scope;

    fn apply_stored_control(control_toml: &str) -> Vec<String> {
        let mut scope = build_scope("a", "spend = { day = 1, month = 5 }\ntokens = { day = 7 }");
        toml::from_str::<Control>(control_toml).unwrap().apply_to_scope(&mut scope, 0);
        scope.limits.quotas.iter().map(ToString::to_string).collect()
    }

    #[test]
    fn override_keeps_configured_quotas_of_other_windows() {
        assert_eq!(
            apply_stored_control("inherits_windows = true\nlimits.spend = { day = 2, week = 3 }"),
            ["7 tokens a day", "$2.00 a day", "$3.00 a week", "$5.00 a month"]
        );
        assert_eq!(apply_stored_control("inherits_windows = true\nlimits.spend = {}"), ["7 tokens a day"]);
    }

    #[test]
    fn override_stored_without_inherits_windows_replaces_all_windows() {
        assert_eq!(apply_stored_control("limits.spend = { day = 2 }"), ["7 tokens a day", "$2.00 a day"]);
    }

    #[test]
    fn grant_raises_every_budget_until_it_expires() {
        let control =
            Control { grants: vec![Grant { amount: Usd::from_dollars(2), expires_at: 100 }], ..Control::default() };
        let format_quotas = |now| {
            let mut scope = build_scope("a", "spend = { day = 1, month = 5 }\ntokens = { day = 7 }");
            control.apply_to_scope(&mut scope, now);
            scope.limits.quotas.iter().map(ToString::to_string).collect::<Vec<_>>()
        };
        assert_eq!(format_quotas(99), ["7 tokens a day", "$3.00 a day", "$7.00 a month"]);
        assert_eq!(format_quotas(100), ["7 tokens a day", "$1.00 a day", "$5.00 a month"]);
    }
}
