//! Validates the key names, tenant names and expiry times in admin requests.

use std::collections::BTreeSet;
use std::sync::Arc;

use jiff::Timestamp;
use jiff::civil::Date;
use spendstop_core::refusal::quote_name;
use spendstop_core::setting::Period;
use spendstop_core::window::Millis;
use spendstop_gateway::secret::{KEY_PREFIX, redact_secrets};

use super::error::{ApiError, HandlerResult};
use super::state::AdminState;

const MAX_NAME_BYTES: usize = 128;

/// Validates the `name` of a key or tenant. `entity_kind` appears in the error message.
pub fn validate_name(entity_kind: &str, name: String) -> HandlerResult<Arc<str>> {
    // Names appear in every log and report.
    if name.contains(KEY_PREFIX) && redact_secrets(&name) != name {
        return Err(ApiError::bad_request(format!("a {entity_kind} name must not contain the secret of a key")));
    }
    let has_valid_characters =
        name.trim() == name && !name.contains(|character: char| character.is_control() || character == '/');
    if has_valid_characters && name.len() <= MAX_NAME_BYTES && name.contains(|character| character != '.') {
        return Ok(name.into());
    }
    Err(ApiError::bad_request(format!(
        "a {entity_kind} name must have 1 to {MAX_NAME_BYTES} bytes, with no `/`, no control character and no \
     leading or trailing whitespace"
    )))
}

/// The message omits the name, because an operator may have pasted the key's secret as the name.
pub fn key_not_found_error() -> ApiError {
    ApiError::not_found("no key has that name; `spendstop keys list` shows them")
}

fn reject_case_mismatch(name: Arc<str>, existing_names: &BTreeSet<Arc<str>>) -> HandlerResult<Arc<str>> {
    if existing_names.contains(&name) {
        return Ok(name);
    }
    match existing_names.iter().find(|existing_name| existing_name.to_lowercase() == name.to_lowercase()) {
        Some(existing_name) => Err(ApiError::bad_request(format!(
            "tenant {} differs only in case from the existing tenant {}",
            quote_name(&name),
            quote_name(existing_name)
        ))),
        None => Ok(name),
    }
}

impl AdminState {
    /// Accepts the name of a stored key, or `ISSUER:SUBJECT` for a configured JWT issuer.
    pub async fn resolve_key_name(&self, name: &str) -> HandlerResult<Arc<str>> {
        let has_issuer_prefix = |issuer_name: &str| {
            name.strip_prefix(issuer_name).is_some_and(|suffix| suffix.starts_with(':') && !suffix.contains('/'))
        };
        self.store.refresh_cache().await?;
        let key_exists = self.store.get_key_by_name(name).is_some()
            || self.get_settings().issuers.iter().any(|issuer| has_issuer_prefix(&issuer.name));
        if key_exists { Ok(name.into()) } else { Err(key_not_found_error()) }
    }

    /// Rejects a case variant of a tenant that has limits, because the variant would silently bypass those limits.
    pub fn validate_tenant_name(&self, name: String) -> HandlerResult<Arc<str>> {
        reject_case_mismatch(validate_name("tenant", name)?, &self.list_tenants_with_limits())
    }

    /// Also rejects a case variant of a tenant that has keys, because the new limits would apply to none of them.
    pub fn validate_tenant_name_for_limits(&self, name: String) -> HandlerResult<Arc<str>> {
        reject_case_mismatch(
            self.validate_tenant_name(name)?,
            &self.count_active_keys_by_tenant().into_keys().collect(),
        )
    }

    /// Parses a duration relative to `now`, an RFC 3339 timestamp, or a date (midnight in the configured time zone).
    pub fn parse_expiry(&self, text: &str, now: Millis) -> HandlerResult<Millis> {
        let parse_duration = || text.parse::<Period>().ok().map(|period| now + period.as_millis());
        let parse_timestamp = || text.parse::<Timestamp>().ok().map(Timestamp::as_millisecond);
        let parse_date = || Date::strptime("%F", text).ok().map(|date| self.store.calendar().get_day_start(date));
        match parse_duration().or_else(parse_timestamp).or_else(parse_date) {
            Some(expires_at) if expires_at > now => Ok(expires_at),
            Some(_) => Err(ApiError::bad_request("`expires` is in the past")),
            None => Err(ApiError::bad_request(format!(
                "`expires` must be a value such as 30d, 2027-06-30 or 2027-06-30T12:00:00Z, not {}",
                quote_name(text)
            ))),
        }
    }
}
