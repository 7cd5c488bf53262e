//! `spendstop budgets`: lists budgets with their spend, and shows which are refusing calls.

use std::io::Write;

use clap::Args;

use super::client::Client;
use super::table;

const COLUMNS: [&str; 8] = ["scope", "name", "window", "state", "limit_usd", "spent_usd", "left_usd", "resets"];
/// The maximum `limit` of `GET /admin/budgets`.
const MAX_BUDGET_COUNT: u32 = 100;

#[derive(Args)]
pub struct BudgetsArgs {
    /// Print JSON
    #[arg(long)]
    json: bool,
}

impl BudgetsArgs {
    pub async fn run(self, client: &Client, out: &mut impl Write) -> anyhow::Result<()> {
        let mut report = client.get_json("/admin/budgets", &[("limit", Some(MAX_BUDGET_COUNT.to_string()))]).await?;
        if self.json {
            return Ok(writeln!(out, "{report:#}")?);
        }
        let mut listed_count = 0;
        for budget in report["budgets"].as_array_mut().into_iter().flatten() {
            budget["state"] = if budget["exhausted"] == true { "exhausted" } else { "ok" }.into();
            listed_count += 1;
        }
        match listed_count {
            0 => writeln!(out, "No key, tenant, upstream or deployment has a budget.")?,
            _ => table::print_objects(out, &COLUMNS, &report["budgets"])?,
        }
        if let Some(total_count) = report["count"].as_u64().filter(|&total_count| total_count > listed_count) {
            writeln!(out, "These are the {listed_count} most used of {total_count} budgets.")?;
        }
        Ok(())
    }
}
