//! `spendstop replay --suggest`: derives limits from the peak usage in a log, plus headroom.

use std::collections::BTreeMap;
use std::io::Write;
use std::sync::Arc;

use anyhow::ensure;
use foldhash::HashSet;
use spendstop_core::amounts::Resource;
use spendstop_core::limits::{Limits, Quota, Scope, ScopeId};
use spendstop_core::money::Usd;
use spendstop_core::refusal::quote_name;
use spendstop_core::window::Window;
use spendstop_detect::watch::CallStatus;
use spendstop_gateway::settings::Settings;

use super::ledger::ReplayLedger;
use super::timeline::Burst;

const HEADROOM_FACTOR: u64 = 2;
/// A budget must also cover one call's hold, which is much larger than the call's actual cost.
const MIN_BUDGET: Usd = Usd::from_dollars(1);
/// The maximum values that the settings accept.
const MAX_COUNT: u64 = 1_000_000_000;
const MAX_QUANTITY: u64 = 1_000_000_000_000_000;

/// Tracks the peak usage of each policy and tenant, and of the deployment.
pub struct PeakTracker {
    ledger: ReplayLedger,
    /// Unreachable limits, which exist only so that the ledger tracks their windows.
    key_limits: Arc<Limits>,
    group_limits: Arc<Limits>,
    peaks_by_table: BTreeMap<SettingsTable, [Peak; Setting::ALL.len()]>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum SettingsTable {
    Deployment,
    Policy(Arc<str>),
    Tenant(Arc<str>),
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Setting {
    Quota(Resource, Window),
    Concurrency,
    InputTokens,
    OutputTokens,
}

#[derive(Default)]
struct Peak {
    amount: u64,
    /// The key whose call reached the peak.
    key: Option<Arc<str>>,
}

impl PeakTracker {
    pub fn new(settings: &Settings) -> Self {
        let quotas = Setting::ALL.into_iter().filter_map(|setting| match setting {
            Setting::Quota(resource, window) => Some(Quota { resource, window, limit: u64::MAX }),
            _ => None,
        });
        let key_limits = Limits { quotas: quotas.clone().collect(), concurrency: Some(u64::MAX), ..Limits::default() };
        let group_limits =
            Limits { quotas: quotas.filter(|quota| quota.resource == Resource::Spend).collect(), ..Limits::default() };
        Self {
            ledger: ReplayLedger::new(settings),
            key_limits: key_limits.into(),
            group_limits: group_limits.into(),
            peaks_by_table: BTreeMap::new(),
        }
    }

    pub fn record_burst(&mut self, burst: &Burst) {
        let group = burst.group;
        let caller = &burst.group.caller;
        if group.status == CallStatus::Refused {
            return;
        }
        self.ledger.advance_to(burst.start_ms);
        for id in ScopeId::list_for_call(&caller.key, caller.tenant.as_ref(), None) {
            let (table, limits) = match &id {
                ScopeId::Key(_) => (SettingsTable::Policy(caller.policy_name.clone()), &self.key_limits),
                ScopeId::Tenant(name) => (SettingsTable::Tenant(name.clone()), &self.group_limits),
                _ => (SettingsTable::Deployment, &self.group_limits),
            };
            let is_key = matches!(table, SettingsTable::Policy(_));
            let scopes = [Scope { id, limits: limits.clone() }];
            self.ledger.charge_calls(&scopes, burst, burst.call_count);
            let quota_statuses = self.ledger.get_quota_statuses(&scopes, burst.start_ms);
            for (setting, peak) in Setting::ALL.into_iter().zip(self.peaks_by_table.entry(table).or_default()) {
                let amount = match setting {
                    Setting::Quota(..) => {
                        let matches_setting = |quota: Quota| Setting::Quota(quota.resource, quota.window) == setting;
                        quota_statuses
                            .iter()
                            .find(|status| matches_setting(status.quota))
                            .map_or(0, |status| status.spent)
                    }
                    _ if !is_key => 0,
                    Setting::Concurrency => self.ledger.in_flight_count(&scopes[0].id),
                    Setting::InputTokens => group.input_tokens,
                    Setting::OutputTokens => group.output_tokens,
                };
                if amount > peak.amount {
                    *peak = Peak { amount, key: is_key.then(|| caller.key.clone()) };
                }
            }
        }
    }

    /// Marks the peaks of `alerted_keys`, because a peak from an abused key is not a valid baseline.
    pub fn print(&self, alerted_keys: &HashSet<Arc<str>>, out: &mut impl Write) -> anyhow::Result<()> {
        ensure!(!self.peaks_by_table.is_empty(), "cannot suggest limits: the log has no served calls");
        writeln!(
            out,
            "# Each limit is at least {HEADROOM_FACTOR} times the log's peak, which is shown in the comment after it."
        )?;
        for (table, peaks) in self.peaks_by_table.iter().filter(|(_, peaks)| peaks.iter().any(|peak| peak.amount > 0)) {
            writeln!(out, "\n{}", table.format_header())?;
            for (setting, peak) in Setting::ALL.into_iter().zip(peaks).filter(|(_, peak)| peak.amount > 0) {
                let key_note = peak.key.as_ref().map_or_else(String::new, |key| {
                    let alert_note = if alerted_keys.contains(key) { ", which raised an alert" } else { "" };
                    format!(" by key {}{alert_note}", quote_name(key))
                });
                writeln!(
                    out,
                    "{:<36}  # {}{key_note}",
                    setting.format_suggestion(peak.amount),
                    setting.format_amount(peak.amount)
                )?;
            }
        }
        Ok(())
    }
}

impl SettingsTable {
    fn format_header(&self) -> String {
        // The TOML serializer decides whether the name needs quotes.
        let serialize_entry = |name: &str| toml::Table::from_iter([(name.to_owned(), 0.into())]).to_string();
        let format_key = |name: &str| serialize_entry(name).trim_end_matches(" = 0\n").to_owned();
        match self {
            Self::Deployment => "[limits]".to_owned(),
            Self::Tenant(name) => format!("[tenants.{}]", format_key(name)),
            Self::Policy(name) => format!("[policies.{}]", format_key(name)),
        }
    }
}

impl Setting {
    const ALL: [Self; 6] = [
        Self::Quota(Resource::Requests, Window::Minute),
        Self::Quota(Resource::Tokens, Window::Day),
        Self::Quota(Resource::Spend, Window::Day),
        Self::Concurrency,
        Self::InputTokens,
        Self::OutputTokens,
    ];

    /// Returns the settings line with the suggested limit for `peak_amount`.
    fn format_suggestion(self, peak_amount: u64) -> String {
        let limit = round_up(peak_amount.saturating_mul(HEADROOM_FACTOR));
        let format_count_setting = |name: &str| format!("{name} = {}", limit.min(MAX_COUNT));
        let format_quota_setting = |resource: Resource, window: Window, limit| {
            format!("{} = {{ {} = {limit} }}", resource.name(), window.name())
        };
        match self {
            Self::Quota(Resource::Spend, window) => format_quota_setting(
                Resource::Spend,
                window,
                Usd(limit).clamp(MIN_BUDGET, Usd::from_dollars(MAX_COUNT)).to_string(),
            ),
            Self::Quota(resource, window) => {
                format_quota_setting(resource, window, limit.min(MAX_QUANTITY).to_string())
            }
            Self::Concurrency => format_count_setting("concurrency"),
            Self::InputTokens => format_count_setting("input_tokens"),
            Self::OutputTokens => format_count_setting("output_tokens"),
        }
    }

    fn format_amount(self, amount: u64) -> String {
        if let Self::Quota(resource, _) = self { resource.format_amount(amount) } else { amount.to_string() }
    }
}

/// Rounds `amount` up to two significant digits.
fn round_up(amount: u64) -> u64 {
    let step = 10_u64.pow(amount.max(1).ilog10().saturating_sub(1));
    amount.div_ceil(step).saturating_mul(step)
}
