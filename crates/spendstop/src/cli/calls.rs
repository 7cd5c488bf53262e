//! `spendstop calls` and `spendstop guards`, and the call filter that they share with `spendstop usage`.

use std::collections::HashMap;
use std::io::{BufWriter, Write};
use std::str::FromStr;
use std::sync::Arc;

use clap::Args;
use jiff::Timestamp;
use jiff::civil::Date;
use serde_json::Value;
use spendstop_core::setting::Period;
use spendstop_core::window::Calendar;
use spendstop_gateway::settings::Settings;

use super::client::Client;
use super::table;
use super::text::format_value;

#[derive(Args)]
pub struct CallFilterArgs {
    /// Include only this key's calls
    #[arg(long, value_name = "NAME")]
    key: Option<String>,
    /// Include only calls from this date on, in the settings' time zone: 2027-06-30, or 7d for 7 days ago
    #[arg(long, value_name = "DATE")]
    since: Option<StartDate>,
}

#[derive(Clone, Copy)]
enum StartDate {
    Absolute(Date),
    Relative(Period),
}

impl FromStr for StartDate {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let start_date = text.parse().map(Self::Absolute).or_else(|_| text.parse().map(Self::Relative));
        start_date.map_err(|_| "expected a date such as 2027-06-30, or a duration such as 7d")
    }
}

impl CallFilterArgs {
    pub async fn run(self, settings: Arc<Settings>, out: &mut impl Write) -> anyhow::Result<()> {
        let query = self.build_query(&settings);
        let client = Client::new(settings).await?;
        let mut out = BufWriter::new(out);
        let policy_by_key = self.fetch_key_policies(&client).await?;
        let print_call = |mut call: Value| {
            call["policy"] = call["key"].as_str().and_then(|key| policy_by_key.get(key)).cloned().into();
            writeln!(out, "{call}")
        };
        client.for_each_item("/admin/calls", &query, print_call).await?;
        Ok(out.flush()?)
    }

    pub async fn print_guards(self, settings: Arc<Settings>, out: &mut impl Write) -> anyhow::Result<()> {
        let query = self.build_query(&settings);
        let report = Client::new(settings).await?.get_json("/admin/guards", &query).await?;
        Ok(table::print_objects(out, &["guard", "key", "refusals", "warnings"], &report["rows"])?)
    }

    /// Maps each key name to its policy. The call log does not store policies, and `spendstop replay` needs them.
    async fn fetch_key_policies(&self, client: &Client) -> anyhow::Result<HashMap<String, String>> {
        let mut policy_by_key = HashMap::new();
        let record_policy = |key: Value| {
            policy_by_key.insert(format_value(&key["name"]), format_value(&key["policy"]));
            Ok(())
        };
        client
            .for_each_item(
                "/admin/keys",
                &[("search", self.key.clone()), ("limit", Some("1000".into()))],
                record_policy,
            )
            .await?;
        Ok(policy_by_key)
    }

    pub fn build_query(&self, settings: &Settings) -> [(&'static str, Option<String>); 2] {
        let since = self.since.map(|since| match since {
            StartDate::Absolute(date) => date,
            StartDate::Relative(period) => Calendar::new(settings.time_zone.clone())
                .get_date(Timestamp::now().as_millisecond() - period.as_millis()),
        });
        [("key", self.key.clone()), ("since", since.map(|date| date.to_string()))]
    }
}
