//! `spendstop replay`: evaluates limits and anomaly detectors against a past call log.

mod alert;
mod calls;
mod detectors;
mod ledger;
mod line;
mod log;
mod raw_field;
mod reorder_buffer;
mod report;
mod suggest;
mod timeline;
mod timer_queue;

use std::io::Write;
use std::path::PathBuf;

use clap::Args;
use foldhash::HashSet;
use spendstop_core::policy::DEFAULT_POLICY;
use spendstop_core::window::{Millis, Window};
use spendstop_detect::watch::SLOT_MS;
use spendstop_gateway::settings::Settings;

use self::alert::Alert;
use self::ledger::ReplayLedger;
use self::log::LogReader;
use self::report::{AlertCollector, Report};
use self::suggest::PeakTracker;
use self::timeline::Burst;

#[derive(Args)]
pub struct ReplayArgs {
    /// A call log in the format of `spendstop calls`, or - for standard input
    #[arg(value_name = "LOG.jsonl")]
    log: PathBuf,
    /// The policy for log lines without a `policy` field
    #[arg(long, default_value = DEFAULT_POLICY)]
    policy: String,
    /// Apply no limits, and print only the alerts
    #[arg(long)]
    alerts: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Print suggested limits for this traffic, as settings
    #[arg(long, conflicts_with_all = ["alerts", "json"])]
    suggest: bool,
}

impl ReplayArgs {
    pub fn run(self, settings: &Settings, out: &mut impl Write) -> anyhow::Result<()> {
        let log_reader = LogReader::open(&self.log, settings, &self.policy)?;
        match self {
            Self { suggest: true, .. } => suggest_limits(log_reader, settings, out),
            Self { alerts: true, json, .. } => print_alerts(log_reader, json, out),
            Self { json, .. } => apply_limits(log_reader, settings, json, out),
        }
    }
}

fn print_alerts(log_reader: LogReader, as_json: bool, out: &mut impl Write) -> anyhow::Result<()> {
    let progress_bar = log_reader.progress_bar();
    let print_alert = |alert: Alert| {
        progress_bar.suspend(|| if as_json { writeln!(out, "{}", alert.to_json()) } else { alert.print(out) })
    };
    log_reader.replay_calls(SLOT_MS, |burst| burst.call_count, print_alert)
}

fn apply_limits(log_reader: LogReader, settings: &Settings, as_json: bool, out: &mut impl Write) -> anyhow::Result<()> {
    let mut ledger = ReplayLedger::new(settings);
    let mut report = Report::default();
    let mut alert_collector = AlertCollector::default();
    let admit_burst = |burst: &Burst| {
        report.record_burst(burst);
        let admitted_count = ledger.admit_burst(burst, |call_count, guard, settings_table| {
            report.record_refusals(burst, call_count, guard, settings_table)
        });
        report.record_admissions(burst, admitted_count);
        admitted_count
    };
    log_reader.replay_calls(choose_burst_interval_ms(settings), admit_burst, |alert| {
        alert_collector.add(alert);
        Ok(())
    })?;
    report.set_alerts(alert_collector);
    Ok(if as_json { writeln!(out, "{:#}", report.to_json()) } else { report.print(out) }?)
}

fn suggest_limits(log_reader: LogReader, settings: &Settings, out: &mut impl Write) -> anyhow::Result<()> {
    let mut peak_tracker = PeakTracker::new(settings);
    let mut alerted_keys = HashSet::default();
    let record_burst = |burst: &Burst| {
        peak_tracker.record_burst(burst);
        burst.call_count
    };
    log_reader.replay_calls(choose_burst_interval_ms(settings), record_burst, |alert| {
        alerted_keys.extend(alert.into_keys());
        Ok(())
    })?;
    peak_tracker.print(&alerted_keys, out)
}

/// Returns the maximum time span of one burst, the unit in which a line with `seconds` is checked against the limits.
///
/// The ledger counts a call for 61 s in a minute window and for 1.02 s in a second window. With these intervals, an
/// exhausted window admits calls again at the same time as it would if the calls were replayed one by one.
fn choose_burst_interval_ms(settings: &Settings) -> Millis {
    let policy_limits = settings.policies.values().flat_map(|policy| [&policy.limits].into_iter().chain(&policy.user));
    let upstream_limits = settings.upstreams.iter().map(|upstream| &upstream.limits);
    let all_limits =
        policy_limits.chain(upstream_limits).chain(settings.tenants.values()).chain([&settings.deployment_limits]);
    let mut quotas = all_limits.flat_map(|limits| &limits.quotas);
    if quotas.any(|quota| quota.window == Window::Second) { 1_020 } else { 61_000 / 4 }
}
