//! `spendstop alerts`: lists and closes alerts, and tests the webhooks.

use std::io::Write;

use anyhow::ensure;
use clap::Args;
use http::Method;
use serde_json::Value;

use super::client::{Client, encode_path_segment};
use super::text::{escape_control_characters, format_value};

#[derive(Args)]
pub struct AlertsArgs {
    /// Include closed alerts
    #[arg(long)]
    all: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Close this alert
    #[arg(long, value_name = "ID", conflicts_with_all = ["all", "json"])]
    close: Option<String>,
    /// Send a test alert to every webhook
    #[arg(long, conflicts_with_all = ["all", "json", "close"])]
    test: bool,
}

impl AlertsArgs {
    pub async fn run(self, client: &Client, out: &mut impl Write) -> anyhow::Result<()> {
        if self.test {
            return test_webhooks(client, out).await;
        }
        if let Some(id) = self.close {
            client.request_json(Method::DELETE, &format!("/admin/alerts/{}", encode_path_segment(&id)), None).await?;
            return Ok(writeln!(out, "The alert is closed.")?);
        }
        let mut alerts = Vec::new();
        client
            .for_each_item("/admin/alerts", &[("open", Some((!self.all).to_string()))], |alert| {
                alerts.push(alert);
                Ok(())
            })
            .await?;
        match alerts.is_empty() {
            _ if self.json => writeln!(out, "{:#}", Value::from(alerts))?,
            true if self.all => writeln!(out, "There are no alerts.")?,
            true => writeln!(out, "No alert is open.")?,
            false => alerts.iter().try_for_each(|alert| print_alert(alert, out))?,
        }
        Ok(())
    }
}

fn print_alert(alert: &Value, out: &mut impl Write) -> std::io::Result<()> {
    let [id, opened_at, signal, scope, name] = ["id", "opened", "signal", "scope", "name"]
        .map(|field| escape_control_characters(&format_value(&alert[field])));
    writeln!(
        out,
        "{opened_at}  {signal}  {scope} {name}  {}  {id}",
        if alert["open"] == true { "open" } else { "closed" }
    )?;
    let keys = Some(format_value(&alert["keys"])).filter(|keys| !keys.is_empty()).map(|keys| format!("Keys: {keys}"));
    let detail_lines =
        ["reasons", "responses"].into_iter().flat_map(|field| alert[field].as_array()).flatten().map(format_value);
    [format_value(&alert["message"])]
        .into_iter()
        .chain(detail_lines)
        .chain(keys)
        .try_for_each(|line| writeln!(out, "  {}", escape_control_characters(&line)))
}

async fn test_webhooks(client: &Client, out: &mut impl Write) -> anyhow::Result<()> {
    let response = client.request_json(Method::POST, "/admin/alerts/test", None).await?;
    let webhooks = response["webhooks"].as_object().cloned().unwrap_or_default();
    ensure!(!webhooks.is_empty(), "the settings have no [webhooks.NAME] table");
    for (name, delivery_error) in &webhooks {
        writeln!(out, "{name}: {}", delivery_error.as_str().unwrap_or("delivered"))?;
    }
    ensure!(webhooks.values().all(Value::is_null), "the test alert could not be delivered to every webhook");
    Ok(())
}
