//! `spendstop reconcile`: compares recorded spend with a provider's bill, per UTC day.

mod api;
mod bill;
mod cells;
mod compare;
mod export;
mod recorded_spend;
mod report;

use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;

use anyhow::{Context, bail, ensure};
use clap::Args;
use jiff::civil::Date;
use jiff::tz::Offset;
use jiff::{Timestamp, ToSpan};
use serde_json::json;
use spendstop_gateway::settings::{Settings, UpstreamSettings};

use self::bill::{Bill, Provider};
use self::cells::LocaleArgs;
use self::compare::Tolerance;
use self::recorded_spend::RecordedSpend;
use self::report::Report;
use super::client::Client;

/// Distinct from 1 (an error) and 2 (an invalid argument).
const EXIT_TOLERANCE_EXCEEDED: u8 = 3;
const DEFAULT_LOOKBACK_DAYS: i32 = 30;

#[derive(Args)]
#[command(after_help = "The providers' APIs need OPENAI_ADMIN_KEY or ANTHROPIC_ADMIN_KEY. \
                        The exit status is 3 if a day exceeds the tolerance.")]
pub struct ReconcileArgs {
    /// Read a cost export from the OpenAI or Anthropic console instead of calling their APIs
    #[arg(long, value_name = "FILE")]
    csv: Option<PathBuf>,
    /// The first day, in UTC [default: 30 days ago, or the first day in the file]
    #[arg(long, value_name = "YYYY-MM-DD")]
    since: Option<Date>,
    /// The last day, in UTC [default: today, or the last day in the file]
    #[arg(long, value_name = "YYYY-MM-DD")]
    until: Option<Date>,
    /// Compare only this upstream's calls; repeat the flag for upstreams that share a bill
    #[arg(long, value_name = "NAME")]
    upstream: Vec<String>,
    /// Compare only this project of the OpenAI bill; can be repeated
    #[arg(long, value_name = "ID")]
    project: Vec<String>,
    /// Compare only this workspace of the Anthropic bill, or `default`; can be repeated
    #[arg(long, value_name = "ID")]
    workspace: Vec<String>,
    /// The allowed difference per day: a percentage of the day's bill, or dollars
    #[arg(long, value_name = "1%|DOLLARS", default_value = "1%")]
    tolerance: Tolerance,
    /// On closed days, reduce upper-bound charges to the billed amount
    #[arg(long)]
    correct: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    locale: LocaleArgs,
}

impl ReconcileArgs {
    pub async fn run(self, settings: Arc<Settings>, out: &mut impl Write) -> anyhow::Result<ExitCode> {
        let today = to_utc_date(Timestamp::now());
        // Bills are loaded first, so that the call log contains every billed call and the store is open only briefly.
        let (bills, skip_reasons) = self.load_bills(&settings, today).await?;
        let client = Client::new(settings.clone()).await?;
        let mut reports = Vec::new();
        for (bill, upstreams) in bills {
            let (since, until) = self.clamp_date_range(bill.first_day, bill.last_day)?;
            let upstreams: Vec<_> = upstreams.iter().map(|upstream| upstream.name.to_string()).collect();
            let mut recorded_spend = RecordedSpend::fetch(&client, &settings.time_zone, &upstreams, since).await?;
            let iter_days = || since.series(1.day()).take_while(|day| *day <= until);
            let plan_corrections = || {
                iter_days()
                    .flat_map(|day| compare::plan_corrections(&recorded_spend, &bill, day, self.tolerance))
                    .collect()
            };
            let corrections: Option<Vec<_>> = self.correct.then(plan_corrections);
            recorded_spend
                .apply_corrections(&client, corrections.as_deref().unwrap_or_default(), bill.provider)
                .await?;
            let days =
                iter_days().map(|day| compare::compare_day(&recorded_spend, &bill, day, self.tolerance)).collect();
            reports.push(Report::new(bill.provider, upstreams, days, corrections));
        }
        if self.json {
            writeln!(out, "{:#}", json!({ "bills": reports, "skipped": skip_reasons }))?;
        } else {
            reports.iter().try_for_each(|report| report.print(out))?;
            skip_reasons.iter().try_for_each(|reason| writeln!(out, "note: {reason}"))?;
        }
        Ok(if reports.iter().all(|report| report.is_within_tolerance) {
            ExitCode::SUCCESS
        } else {
            EXIT_TOLERANCE_EXCEEDED.into()
        })
    }

    /// Returns each bill with its upstreams, and the reason for each provider that was skipped.
    async fn load_bills<'a>(
        &self,
        settings: &'a Settings,
        today: Date,
    ) -> anyhow::Result<(Vec<(Bill, Vec<&'a UpstreamSettings>)>, Vec<String>)> {
        for name in &self.upstream {
            let kind = settings.upstreams.iter().find(|upstream| *upstream.name == *name).map(|upstream| upstream.kind);
            let has_bill = Provider::ALL.iter().any(|provider| Some(provider.kind()) == kind);
            ensure!(has_bill, "the settings have no upstream `{name}` of the kind openai or anthropic");
        }
        let mut bills = Vec::new();
        let mut skip_reasons = Vec::new();
        if let Some(file) = &self.csv {
            let read_result =
                export::read_export(file, self.locale).with_context(|| format!("cannot use {}", file.display()));
            let (provider, line_items) = read_result?;
            let upstreams = self.select_upstreams(settings, provider)?;
            ensure!(
                !upstreams.is_empty(),
                "the file is an export from {provider}, but no selected upstream is of that kind"
            );
            bills.push((
                Bill::from_export(provider, &line_items, self.get_subaccount_filter(provider), today)?,
                upstreams,
            ));
        }
        for provider in Provider::ALL.into_iter().filter(|_| self.csv.is_none()) {
            let upstreams = self.select_upstreams(settings, provider)?;
            let variable = provider.admin_key_variable();
            let Some(upstream) = upstreams.first() else { continue };
            let Some(admin_key) = std::env::var(variable).ok().filter(|admin_key| !admin_key.trim().is_empty()) else {
                ensure!(self.upstream.is_empty(), "set {variable} to an admin key of {provider}, or pass --csv FILE");
                skip_reasons.push(format!("{provider} is not compared, since {variable} is not set"));
                continue;
            };
            let (since, until) =
                self.clamp_date_range(self.since.unwrap_or(today - DEFAULT_LOOKBACK_DAYS.days()), today)?;
            // The extra day reveals calls that were billed after midnight.
            let fetch_result =
                api::fetch_line_items(provider, &upstream.url, admin_key.trim(), since, until + 1.day()).await;
            let line_items = fetch_result.with_context(|| format!("cannot get {provider}'s costs"))?;
            bills.push((
                Bill::new(provider, &line_items, self.get_subaccount_filter(provider), since..=today, today)?,
                upstreams,
            ));
        }
        if bills.is_empty() {
            ensure!(!skip_reasons.is_empty(), "the settings have no upstream of the kind openai or anthropic");
            bail!("{}. Set an admin key, or pass a console export with --csv FILE", skip_reasons.join("; "));
        }
        for provider in Provider::ALL.into_iter().filter(|provider| !self.get_subaccount_filter(*provider).is_empty()) {
            let is_loaded = bills.iter().any(|(bill, _)| bill.provider == provider);
            ensure!(is_loaded, "--{} is for {provider}'s bill, which was not loaded", provider.subaccount_term());
        }
        Ok((bills, skip_reasons))
    }

    fn select_upstreams<'a>(
        &self,
        settings: &'a Settings,
        provider: Provider,
    ) -> anyhow::Result<Vec<&'a UpstreamSettings>> {
        let is_selected = |upstream: &UpstreamSettings| {
            self.upstream.is_empty() || self.upstream.iter().any(|name| **name == *upstream.name)
        };
        let upstreams: Vec<_> = settings
            .upstreams
            .iter()
            .filter(|upstream| upstream.kind == provider.kind() && is_selected(upstream))
            .collect();
        // An admin key must not be sent to an unintended host, and another host's calls must not be compared with this bill.
        let has_single_host = upstreams.iter().all(|upstream| upstream.url.authority() == upstreams[0].url.authority());
        ensure!(
            has_single_host || !self.upstream.is_empty(),
            "the upstreams for {provider} have different hosts; choose with --upstream NAME"
        );
        Ok(upstreams)
    }

    fn get_subaccount_filter(&self, provider: Provider) -> &[String] {
        match provider {
            Provider::OpenAi => &self.project,
            Provider::Anthropic => &self.workspace,
        }
    }

    /// Intersects the `--since` and `--until` range with the range that a bill covers.
    fn clamp_date_range(&self, first_day: Date, last_day: Date) -> anyhow::Result<(Date, Date)> {
        let since = self.since.map_or(first_day, |date| date.max(first_day));
        let until = self.until.map_or(last_day, |date| date.min(last_day));
        ensure!(since <= until, "there is no day to compare from {since} to {until}; see --since and --until");
        Ok((since, until))
    }
}

fn to_utc_date(time: Timestamp) -> Date {
    Offset::UTC.to_datetime(time).date()
}

fn to_utc_midnight(day: Date) -> anyhow::Result<Timestamp> {
    Ok(Offset::UTC.to_timestamp(day.into())?)
}
