//! The `[alerts]` and `[webhooks.NAME]` tables, and the `traces` setting.

use anyhow::{Context, anyhow, ensure};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use http::{HeaderMap, HeaderName, HeaderValue, Uri};
use indexmap::IndexMap;
use percent_encoding::percent_decode_str;
use schemars::JsonSchema;
use serde::Deserialize;
use spendstop_core::money::Usd;
use spendstop_core::setting::{SettingsError, Share};
use spendstop_upstream::read_env_var;

use super::upstream::{Url, VariableName};

const MIN_SECRET_BYTES: usize = 16;
pub const TRACE_HEADERS_VARIABLE: &str = "OTEL_EXPORTER_OTLP_HEADERS";

/// The validated alert and trace settings.
#[derive(Debug)]
pub struct AlertSettings {
    pub budget_thresholds: Vec<Share>,
    pub upper_bounds_threshold: Usd,
    pub webhooks: Vec<Webhook>,
    /// The OTLP endpoint to which spans are exported.
    pub traces_url: Option<Uri>,
}

/// A receiver of alerts.
#[derive(Clone, Debug)]
pub struct Webhook {
    pub name: String,
    url: Option<Uri>,
    pub url_env: Option<String>,
    /// The environment variable with the signing secret, or `None` for a Slack webhook.
    pub secret_env: Option<String>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a table such as { budget = [0.5, 0.8] }")]
pub struct AlertsTable {
    /// The fractions of a budget at which an alert opens.
    budget: Option<Vec<Share>>,
    /// The dollars that one upstream's failed calls may be charged as upper bounds in a day before an alert opens.
    upper_bounds: Option<Usd>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a table that describes a webhook")]
pub struct WebhookTable {
    /// The URL to which alerts are posted.
    url: Option<Url>,
    /// The environment variable that contains the URL, for a URL that is a secret.
    url_env: Option<VariableName>,
    /// The environment variable that contains the signing secret.
    secret_env: Option<VariableName>,
    /// Sends unsigned messages in Slack's format.
    #[serde(default)]
    slack: bool,
}

impl AlertSettings {
    pub(super) fn resolve(
        alerts: AlertsTable,
        webhooks: IndexMap<String, WebhookTable>,
        traces: Option<Url>,
    ) -> Result<Self, SettingsError> {
        let with_default_path = |Url(url): Url| match url.path() {
            "/" => format!("{url}v1/traces").parse().unwrap_or(url),
            _ => url,
        };
        Ok(Self {
            budget_thresholds: alerts.budget.unwrap_or(vec![Share(0.8)]),
            upper_bounds_threshold: alerts.upper_bounds.unwrap_or(Usd::from_dollars(1)),
            webhooks: webhooks.into_iter().map(|(name, table)| table.resolve(name)).collect::<Result<_, _>>()?,
            traces_url: traces.map(with_default_path),
        })
    }

    /// Parses `OTEL_EXPORTER_OTLP_HEADERS`: comma-separated `name=value` pairs with percent-encoded values.
    pub fn read_trace_headers() -> anyhow::Result<HeaderMap> {
        let parse_header = |pair: &str| {
            let (name, value) = pair.split_once('=')?;
            let value = HeaderValue::from_bytes(&percent_decode_str(value.trim()).collect::<Vec<_>>()).ok()?;
            Some((HeaderName::try_from(name.trim()).ok()?, value))
        };
        let raw_value = read_env_var(TRACE_HEADERS_VARIABLE).unwrap_or_default();
        let pairs = raw_value.split(',').filter(|pair| !pair.trim().is_empty());
        pairs
            .map(parse_header)
            .collect::<Option<_>>()
            .with_context(|| format!("{TRACE_HEADERS_VARIABLE} is not a list of name=value"))
    }
}

impl WebhookTable {
    fn resolve(self, name: String) -> Result<Webhook, SettingsError> {
        let message = match () {
            () if name.contains('/') => "a webhook name must not contain `/`",
            () if self.url.is_some() == self.url_env.is_some() => "a webhook needs either `url` or `url_env`",
            () if self.slack == self.secret_env.is_some() => {
                "a webhook needs either `secret_env` (the signing secret) or `slack = true`"
            }
            () => {
                let url_env = self.url_env.map(|variable| variable.0);
                let secret_env = self.secret_env.map(|variable| variable.0);
                return Ok(Webhook { name, url: self.url.map(|url| url.0), url_env, secret_env });
            }
        };
        Err(SettingsError::new(&["webhooks", &name], message))
    }
}

impl Webhook {
    /// Returns the URL and, unless this is a Slack webhook, the signing secret. Errors contain neither.
    pub fn read_url_and_secret(&self) -> anyhow::Result<(Uri, Option<Vec<u8>>)> {
        let name = &self.name;
        let read_variable = |variable: &String| {
            read_env_var(variable).ok_or_else(|| anyhow!("webhook `{name}` needs {variable}, which is not set"))
        };
        let url =
            self.url_env.as_ref().map(read_variable).transpose()?.map_or(self.url.clone(), |url| url.parse().ok());
        let url = url.filter(|url| matches!(url.scheme_str(), Some("http" | "https")));
        let secret = self.secret_env.as_ref().map(read_variable).transpose()?.map(|secret| {
            match secret.strip_prefix("whsec_") {
                Some(base64_secret) => BASE64_STANDARD.decode(base64_secret).unwrap_or_default(),
                None => secret.into_bytes(),
            }
        });
        ensure!(
            secret.as_ref().is_none_or(|secret| secret.len() >= MIN_SECRET_BYTES),
            "the secret of webhook `{name}` must have {MIN_SECRET_BYTES} bytes or more, as text or as whsec_ and base64",
        );
        Ok((url.with_context(|| format!("the URL of webhook `{name}` must start with https:// or http://"))?, secret))
    }
}
