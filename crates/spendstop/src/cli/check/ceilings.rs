//! The maximum spend that the settings allow, and the billing cap to set with each provider as a second limit.

use std::sync::Arc;

use indexmap::IndexMap;
use jiff::Timestamp;
use jiff::tz::Offset;
use serde::Serialize;
use spendstop_core::limits::Limits;
use spendstop_core::money::{NANOS_PER_DOLLAR, Usd};
use spendstop_core::window::Window;
use spendstop_gateway::settings::{Settings, UpstreamSettings};

/// A margin for grants, and for surcharges that responses do not report.
const MARGIN_PERCENT: u64 = 10;

/// The maximum spend of one scope. `None` means unlimited.
#[derive(Serialize)]
pub struct Ceiling {
    pub scope: String,
    pub day_usd: Option<Usd>,
    pub month_usd: Option<Usd>,
}

/// The recommended monthly cap for one provider account.
#[derive(Serialize)]
pub struct BillingCap {
    /// The provider's host name.
    pub provider: String,
    pub upstreams: Vec<String>,
    pub month_usd: Option<Usd>,
    pub reason: String,
}

/// Returns the lower of the deployment's budget and the sum of the upstream budgets, if every upstream has one.
pub fn compute_deployment_ceiling(settings: &Settings, window: Window) -> Option<Usd> {
    compute_upstreams_ceiling(settings, &settings.upstreams, window)
}

fn compute_upstreams_ceiling<'a>(
    settings: &Settings,
    upstreams: impl IntoIterator<Item = &'a UpstreamSettings>,
    window: Window,
) -> Option<Usd> {
    let sum = upstreams
        .into_iter()
        .try_fold(Usd::ZERO, |sum, upstream| Some(sum.saturating_add(upstream.limits.compute_max_spend(window)?)));
    [settings.deployment_limits.compute_max_spend(window), sum].into_iter().flatten().min()
}

/// `key_limits` has the keys whose limits differ from those of their policy.
pub fn compute_scope_ceilings(settings: &Settings, key_limits: &[(&str, Arc<Limits>)]) -> Vec<Ceiling> {
    let build_ceiling = |(scope, limits): (String, &Limits)| {
        let compute_ceiling = |window| {
            [limits.compute_max_spend(window), compute_deployment_ceiling(settings, window)].into_iter().flatten().min()
        };
        Ceiling { scope, day_usd: compute_ceiling(Window::Day), month_usd: compute_ceiling(Window::Month) }
    };
    let deployment = [("all keys together".to_owned(), &*settings.deployment_limits)];
    let upstreams =
        settings.upstreams.iter().map(|upstream| (format!("upstream {}", upstream.name), &*upstream.limits));
    let tenants = settings.tenants.iter().map(|(name, limits)| (format!("tenant {name}"), &**limits));
    let policies =
        settings.policies.iter().map(|(name, policy)| (format!("each key with policy {name}"), &*policy.limits));
    let keys = key_limits.iter().map(|(name, limits)| (format!("key {name}"), &**limits));
    deployment.into_iter().chain(upstreams).chain(tenants).chain(policies).chain(keys).map(build_ceiling).collect()
}

/// Upstreams of the same kind on the same host are assumed to share an account.
pub fn recommend_billing_caps(settings: &Settings) -> Vec<BillingCap> {
    let mut accounts: IndexMap<_, Vec<_>> = IndexMap::new();
    for upstream in settings.upstreams.iter().filter(|upstream| upstream.kind.capabilities().is_billed) {
        accounts.entry((upstream.kind.name(), upstream.url.host().unwrap_or_default())).or_default().push(upstream);
    }
    let recommend_cap = |((_, host), upstreams): ((_, &str), Vec<&UpstreamSettings>)| {
        let compute_ceiling = |window| compute_upstreams_ceiling(settings, upstreams.iter().copied(), window);
        let (month_usd, reason) = match compute_ceiling(Window::Day).zip(compute_ceiling(Window::Month)) {
            Some((daily_ceiling, monthly_ceiling)) => {
                compute_billing_cap(monthly_ceiling, (!is_zone_utc(settings)).then_some(daily_ceiling))
            }
            None => {
                (None, "No setting limits this account's spend. Set `spend` on the upstream or in [limits].".to_owned())
            }
        };
        let upstreams = upstreams.iter().map(|upstream| upstream.name.to_string()).collect();
        BillingCap { provider: host.to_owned(), upstreams, month_usd, reason }
    };
    accounts.into_iter().map(recommend_cap).collect()
}

/// `extra_day_cost` is the daily ceiling if the time zone is not UTC, because the provider's UTC month then overlaps
/// two of the ledger's months.
fn compute_billing_cap(monthly_ceiling: Usd, extra_day_cost: Option<Usd>) -> (Option<Usd>, String) {
    let amount_with_margin =
        monthly_ceiling.saturating_add(extra_day_cost.unwrap_or_default()).mul_div_ceil(100 + MARGIN_PERCENT, 100);
    let extra_day_note =
        extra_day_cost.map(|cost| format!(", ${cost} for one more day (a UTC month overlaps two local months),"));
    let reason = format!(
        "That is the gateway's ceiling of ${monthly_ceiling}{} plus {MARGIN_PERCENT}%, rounded up. It is reached only \
         if the provider's key is used elsewhere or a price is wrong.",
        extra_day_note.unwrap_or_default()
    );
    (Some(Usd::from_dollars(1).saturating_mul(amount_with_margin.0.div_ceil(NANOS_PER_DOLLAR))), reason)
}

fn is_zone_utc(settings: &Settings) -> bool {
    let now = Timestamp::now();
    settings.time_zone.to_offset(now) == Offset::UTC && settings.time_zone.following(now).next().is_none()
}
