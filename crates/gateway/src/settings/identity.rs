//! The `[identity.NAME]` tables, which configure JWT issuers and map their claims.

use std::path::{Path, PathBuf};

use http::Uri;
use indexmap::IndexMap;
use jsonwebtoken::{Algorithm, AlgorithmFamily};
use schemars::JsonSchema;
use serde::Deserialize;
use spendstop_core::policy::{DEFAULT_POLICY, Policies};
use spendstop_core::setting::SettingsError;
use spendstop_upstream::is_loopback;

/// The validated settings of one JWT issuer.
#[derive(Clone, Debug, PartialEq)]
pub struct IssuerSettings {
    pub name: String,
    pub issuer: String,
    pub audience: String,
    pub jwks: JwksSource,
    pub algorithms: Vec<Algorithm>,
    pub claims: ClaimNames,
    /// Maps values of the policy claim to policy names. The first entry that matches the token applies.
    pub policies: IndexMap<String, String>,
    /// The policy of a token that matches no entry of `policies`.
    pub policy: Option<String>,
}

/// The location of an issuer's JSON Web Key Set.
#[derive(Clone, Debug, PartialEq)]
pub enum JwksSource {
    Url(Uri),
    File(PathBuf),
}

/// The names of the claims that identify the client.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, expecting = r#"a table such as { tenant = "org_id" }"#)]
pub struct ClaimNames {
    /// The claim that contains the key name.
    pub key: String,
    /// The claim that contains the end-user ID.
    pub user: String,
    /// The claim that contains the tenant name.
    pub tenant: Option<String>,
    /// The claim whose values `policies` maps.
    pub policy: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a table that describes an identity provider")]
pub struct IdentityTable {
    /// The required value of the `iss` claim.
    issuer: String,
    /// The value that the `aud` claim must contain.
    audience: String,
    /// The issuer's public keys: an https URL, an http URL on loopback, or a file.
    jwks: String,
    /// The accepted signature algorithms.
    #[schemars(with = "Option<Vec<String>>")]
    algorithms: Option<Vec<Algorithm>>,
    /// The names of the claims that identify the client.
    #[serde(default)]
    claims: ClaimNames,
    /// Maps values of `claims.policy` to policy names. The first entry that matches the token applies.
    #[serde(default)]
    policies: IndexMap<String, String>,
    /// The policy of a token that matches no entry of `policies`.
    policy: Option<String>,
}

impl Default for ClaimNames {
    fn default() -> Self {
        Self { key: "sub".to_owned(), user: "sub".to_owned(), tenant: None, policy: None }
    }
}

impl IdentityTable {
    pub fn resolve(
        self,
        name: &str,
        base_dir: &Path,
        defined_policies: &Policies,
    ) -> Result<IssuerSettings, SettingsError> {
        let identity_error =
            |setting_name, message: &str| Err(SettingsError::new(&["identity", name, setting_name], message));
        let Self { issuer, audience, jwks, algorithms, claims, policies, policy } = self;
        if name.contains(|character: char| character.is_control() || "/:".contains(character)) {
            return identity_error("", "the issuer name is a prefix of key names, so it must have no `/` and no `:`");
        }
        let jwks = match jwks.trim().parse::<Uri>().ok().filter(|url| url.scheme().is_some()) {
            None if base_dir.join(&jwks).is_file() => JwksSource::File(base_dir.join(jwks)),
            None => {
                return identity_error(
                    "jwks",
                    &format!("there is no file {}; a URL must start with https://", base_dir.join(jwks).display()),
                );
            }
            Some(url) if url.scheme_str() == Some("https") || is_loopback(&url) => JwksSource::Url(url),
            Some(_) => {
                return identity_error(
                    "jwks",
                    "an attacker who modifies these keys in transit can forge tokens, so use https",
                );
            }
        };
        let algorithms = algorithms.unwrap_or_else(|| vec![Algorithm::RS256, Algorithm::ES256]);
        if algorithms.is_empty()
            || algorithms.iter().any(|algorithm| AlgorithmFamily::Hmac.algorithms().contains(algorithm))
        {
            return identity_error("algorithms", "expected public-key algorithms, such as RS256, ES256 or EdDSA");
        }
        if policies.is_empty() == claims.policy.is_some() {
            return identity_error(
                "policies",
                "`claims.policy` and `policies` must be set together, because `policies` maps that claim's values",
            );
        }
        let policy = policy.or_else(|| policies.is_empty().then(|| DEFAULT_POLICY.to_owned()));
        let mut policy_references = policies
            .values()
            .map(|policy_name| ("policies", policy_name))
            .chain(policy.iter().map(|policy_name| ("policy", policy_name)));
        if let Some((setting_name, policy_name)) =
            policy_references.find(|(_, policy)| !defined_policies.contains_key(*policy))
        {
            return identity_error(setting_name, &format!("there is no policy `{policy_name}`"));
        }
        Ok(IssuerSettings { name: name.to_owned(), issuer, audience, jwks, algorithms, claims, policies, policy })
    }
}
