//! `spendstop correct`.

use std::io::Write;

use clap::Args;
use http::Method;
use jiff::civil::Date;
use serde_json::json;
use spendstop_core::money::Usd;

use super::client::Client;
use super::text::format_value;

#[derive(Args)]
pub struct CorrectArgs {
    /// The call's `id` in the output of `spendstop calls`
    #[arg(value_name = "CALL", required_unless_present = "bounds")]
    #[arg(conflicts_with_all = ["bounds", "since", "upstream", "key"])]
    call_id: Option<i64>,
    /// The corrected cost
    #[arg(value_name = "DOLLARS", required_unless_present = "bounds")]
    cost: Option<Usd>,
    /// Charge nothing for the failed calls that were charged an upper bound
    #[arg(long, requires = "reason")]
    bounds: bool,
    /// With --bounds: only calls from this local date on
    #[arg(long, value_name = "DATE")]
    since: Option<Date>,
    /// With --bounds: only calls to this upstream
    #[arg(long, value_name = "NAME")]
    upstream: Option<String>,
    /// With --bounds: only calls of this key
    #[arg(long, value_name = "NAME")]
    key: Option<String>,
    /// The reason to record in the audit log
    #[arg(long)]
    reason: Option<String>,
}

impl CorrectArgs {
    pub async fn run(self, client: &Client, out: &mut impl Write) -> anyhow::Result<()> {
        let Some((call_id, cost)) = self.call_id.zip(self.cost) else {
            return self.write_off_bounds(client, out).await;
        };
        let correction = json!({ "cost_usd": cost, "reason": self.reason });
        let response =
            client.request_json(Method::POST, &format!("/admin/calls/{call_id}/correction"), Some(correction)).await?;
        writeln!(out, "Call {call_id} is charged ${cost} instead of ${}.", format_value(&response["was_usd"]))?;
        Ok(())
    }

    async fn write_off_bounds(self, client: &Client, out: &mut impl Write) -> anyhow::Result<()> {
        let write_off =
            json!({ "since": self.since, "upstream": self.upstream, "key": self.key, "reason": self.reason });
        loop {
            let response = client.request_json(Method::POST, "/admin/write-offs", Some(write_off.clone())).await?;
            let amount = format_value(&response["amount_usd"]);
            match response["calls"].as_u64().unwrap_or_default() {
                0 => writeln!(out, "No matching failed call is charged an upper bound.")?,
                1 => writeln!(out, "Wrote off ${amount} in 1 failed call.")?,
                call_count => writeln!(out, "Wrote off ${amount} in {call_count} failed calls.")?,
            }
            if response["has_more"] != true {
                return Ok(());
            }
        }
    }
}
