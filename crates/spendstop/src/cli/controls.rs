//! `spendstop freeze`, `unfreeze`, `grant`, `correct` and `audit`.

use std::io::Write;

use clap::{Args, Subcommand};
use http::Method;
use serde_json::json;
use spendstop_core::money::Usd;

use super::client::{Client, encode_path_segment};
use super::correct::CorrectArgs;
use super::table;
use super::text::format_value;

#[derive(Subcommand)]
pub enum Command {
    /// Refuse all new calls of a key, a tenant or the deployment
    Freeze(ControlArgs),
    /// Remove a freeze or a throttle
    Unfreeze(ControlArgs),
    /// Temporarily raise the budgets of a key, a tenant or the deployment
    Grant {
        /// The amount to add to each budget
        #[arg(value_name = "DOLLARS")]
        amount: Usd,
        /// When the grant expires: 24h, 2027-06-30 or 2027-06-30T12:00:00Z
        #[arg(long, value_name = "WHEN", default_value = "24h")]
        expires: String,
        #[command(flatten)]
        control: ControlArgs,
    },
    /// Correct the charge of a call to match the provider's bill, or write off the upper bounds of failed calls
    Correct(CorrectArgs),
    /// Print the audit log of changes by operators and detectors, newest first
    Audit {
        /// The maximum number of entries
        #[arg(long, default_value_t = 100)]
        limit: u32,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
}

#[derive(Args)]
pub struct ControlArgs {
    #[command(flatten)]
    scope: ScopeArgs,
    /// The reason to record in the audit log
    #[arg(long)]
    reason: Option<String>,
}

#[derive(Args)]
#[group(required = true, multiple = false)]
struct ScopeArgs {
    /// Apply to this key
    #[arg(long, value_name = "NAME")]
    key: Option<String>,
    /// Apply to all keys of this tenant
    #[arg(long, value_name = "NAME")]
    tenant: Option<String>,
    /// Apply to the entire deployment
    #[arg(long)]
    all: bool,
}

impl ControlArgs {
    /// Returns the scope's path in the admin API, and its label for messages.
    fn get_path_and_label(&self) -> (String, String) {
        match (&self.scope.key, &self.scope.tenant) {
            (Some(key), _) => (format!("/admin/keys/{}", encode_path_segment(key)), format!("key `{key}`")),
            (_, Some(tenant)) => {
                (format!("/admin/tenants/{}", encode_path_segment(tenant)), format!("tenant `{tenant}`"))
            }
            _ => ("/admin/deployment".to_owned(), "the deployment".to_owned()),
        }
    }
}

impl Command {
    pub async fn run(self, client: &Client, out: &mut impl Write) -> anyhow::Result<()> {
        match self {
            Self::Freeze(ref control) | Self::Unfreeze(ref control) => {
                let (method, state) =
                    if let Self::Freeze(_) = self { (Method::POST, "frozen") } else { (Method::DELETE, "not frozen") };
                let (path, scope_label) = control.get_path_and_label();
                let response = client
                    .request_json(method, &format!("{path}/freeze"), Some(json!({ "reason": control.reason })))
                    .await?;
                match response["frozen_with"].as_str().filter(|_| response["frozen"].is_null()) {
                    Some(parent_scope) => {
                        writeln!(out, "Calls of {scope_label} are still refused, since {parent_scope} is frozen.")?
                    }
                    None => writeln!(out, "Calls of {scope_label} are {state}.")?,
                }
            }
            Self::Grant { amount, expires, control } => {
                let (path, scope_label) = control.get_path_and_label();
                let grant = json!({ "amount_usd": amount, "expires": expires, "reason": control.reason });
                let response = client.request_json(Method::POST, &format!("{path}/grants"), Some(grant)).await?;
                let expiry = response["grants"]
                    .as_array()
                    .and_then(|grants| grants.last())
                    .map(|grant| format_value(&grant["expires"]));
                writeln!(
                    out,
                    "Each budget of {scope_label} is ${amount} higher until {}.",
                    expiry.unwrap_or_default()
                )?;
            }
            Self::Correct(args) => args.run(client, out).await?,
            Self::Audit { limit, json } => {
                let page = client.get_json("/admin/audit", &[("limit", Some(limit.to_string()))]).await?;
                match json {
                    true => writeln!(out, "{:#}", page["audit"])?,
                    false => table::print_objects(
                        out,
                        &["time", "by", "action", "subject", "detail", "reason"],
                        &page["audit"],
                    )?,
                }
            }
        }
        Ok(())
    }
}
