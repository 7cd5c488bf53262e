//! `spendstop keys`: manages client keys.

use std::io::Write;
use std::sync::Arc;

use clap::Subcommand;
use http::Method;
use serde_json::{Value, json};
use spendstop_gateway::settings::Settings;

use super::client::{Client, encode_path_segment};
use super::table;
use super::text::format_value;

const COLUMNS: [&str; 7] = ["name", "status", "policy", "tenant", "expires", "breached_models", "banned_fields"];

#[derive(Subcommand)]
pub enum Command {
    /// Create a key and print its secret, which is shown only once
    Create {
        /// The key's name. Spend is tracked by name, so it persists across rotation
        name: String,
        /// The tenant whose limits the key shares
        #[arg(long)]
        tenant: Option<String>,
        /// A policy from the settings, or the preset `standard`, `chat` or `agent` [default: standard]
        #[arg(long)]
        policy: Option<String>,
        /// When the key expires: 30d, 2027-06-30 or 2027-06-30T12:00:00Z
        #[arg(long, value_name = "WHEN")]
        expires: Option<String>,
    },
    /// List the keys
    List {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Replace a key's secret; the old secret stops working, and recorded spend is kept
    Rotate { name: String },
    /// Revoke a key
    Revoke { name: String },
    /// Clear a key's breaches, which restores its default hold size and allows its banned fields again
    Clear { name: String },
}

impl Command {
    pub async fn run(self, settings: Arc<Settings>, out: &mut impl Write) -> anyhow::Result<()> {
        let client = Client::new(settings.clone()).await?;
        let build_key_path = |name: &str, suffix: &str| format!("/admin/keys/{}{suffix}", encode_path_segment(name));
        match self {
            Self::Create { name, tenant, policy, expires } => {
                let request_body = json!({ "name": name, "tenant": tenant, "policy": policy, "expires": expires });
                print_secret(&client.request_json(Method::POST, "/admin/keys", Some(request_body)).await?, out)?;
                if let Some(tenant) = tenant
                    && client.get_json(&format!("/admin/tenants/{}", encode_path_segment(&tenant)), &[]).await?["quotas"]
                        == json!([])
                    && !settings.tenants.contains_key(&tenant)
                {
                    eprintln!("The settings have no [tenants.{tenant}], so this tenant has no limits of its own.");
                }
            }
            Self::Rotate { name } => {
                print_secret(&client.request_json(Method::POST, &build_key_path(&name, "/rotate"), None).await?, out)?
            }
            Self::Revoke { name } => {
                client.request_json(Method::DELETE, &build_key_path(&name, ""), None).await?;
                writeln!(out, "Key `{name}` is revoked.")?;
            }
            Self::Clear { name } => {
                client.request_json(Method::DELETE, &build_key_path(&name, "/breaches"), None).await?;
                writeln!(out, "Breaches of key `{name}` are cleared; its holds have the default size.")?;
            }
            Self::List { json } => {
                let mut keys = Vec::new();
                client
                    .for_each_item("/admin/keys", &[("limit", Some("1000".into()))], |key| {
                        keys.push(key);
                        Ok(())
                    })
                    .await?;
                match keys.is_empty() {
                    _ if json => writeln!(out, "{:#}", Value::from(keys))?,
                    true => writeln!(out, "There are no keys yet. Run `spendstop keys create NAME` to create one.")?,
                    false => {
                        table::print_objects(out, &COLUMNS, &keys.into_iter().map(with_effective_status).collect())?
                    }
                }
            }
        }
        Ok(())
    }
}

/// Replaces the status `active` with `frozen` or `throttled` if such a control applies to the key, or else
/// with `exhausted` if one of its budgets is refusing calls.
fn with_effective_status(mut key: Value) -> Value {
    for (control, status) in [("frozen", "frozen"), ("frozen_with", "frozen"), ("throttle", "throttled")] {
        if key["status"] == "active" && !key["control"][control].is_null() {
            key["status"] = status.into();
        }
    }
    let is_exhausted = key["quotas"].as_array().into_iter().flatten().any(|quota| quota["exhausted"] == true);
    if key["status"] == "active" && is_exhausted {
        key["status"] = "exhausted".into();
    }
    key
}

/// Prints only the secret to standard output, so that a script can capture it.
fn print_secret(key: &Value, out: &mut impl Write) -> std::io::Result<()> {
    let [name, policy, secret] = ["name", "policy", "key"].map(|field| format_value(&key[field]));
    eprintln!("Key `{name}` has the policy `{policy}`. Its secret is not stored, so copy it now:");
    writeln!(out, "{secret}")
}
