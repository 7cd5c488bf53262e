//! Verifies JWTs against the public keys of the configured identity providers.

use std::sync::Arc;

use jsonwebtoken::errors::ErrorKind;
use jsonwebtoken::{DecodingKey, Validation};
use parking_lot::Mutex;
use serde_json::Value;
use spendstop_core::lru::LruCache;
use spendstop_core::refusal::{Guard, Refusal};
use spendstop_core::window::Millis;
use spendstop_store::KeyHash;
use tokio::time::Instant;

use super::jwks::{JwksCache, KeySet, REFRESH_INTERVAL};
use crate::secret::hash_secret;
use crate::settings::IssuerSettings;

const MAX_TOKEN_BYTES: usize = 16 << 10;
const MAX_CLAIM_BYTES: usize = 256;
const LEEWAY_SECONDS: u64 = 5;
const TOKEN_CACHE_CAPACITY: usize = 8192;

/// The identity providers of the `[identity.NAME]` tables.
#[derive(Default)]
pub struct Issuers(Vec<Arc<Issuer>>);

struct Issuer {
    settings: IssuerSettings,
    jwks: JwksCache,
    /// Verifying a signature takes as much CPU as the rest of a call, so results are cached by the token's hash.
    token_cache: Mutex<LruCache<KeyHash, VerifiedToken>>,
}

/// The claims of a token whose signature is valid.
#[derive(Clone)]
pub struct VerifiedToken {
    /// The issuer's name, a colon, and the key claim.
    pub key: Arc<str>,
    pub tenant: Option<Arc<str>>,
    pub user: String,
    pub policy: String,
    pub expires_at: Millis,
    keys_fetched_at: Instant,
}

pub fn is_jwt(token: &str) -> bool {
    token.starts_with("eyJ") && token.len() <= MAX_TOKEN_BYTES
}

impl Issuers {
    /// An issuer whose settings are the same as in `previous` keeps its cached keys and tokens.
    pub fn new(settings: &[IssuerSettings], previous: &Self) -> Self {
        let reuse_or_create = |settings: &IssuerSettings| {
            let unchanged = previous.0.iter().find(|issuer| issuer.settings == *settings);
            unchanged.cloned().unwrap_or_else(|| Arc::new(Issuer::new(settings.clone())))
        };
        Self(settings.iter().map(reuse_or_create).collect())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether `key` is the [`VerifiedToken::key`] of a configured issuer.
    pub fn has_issuer_of(&self, key: &str) -> bool {
        key.split_once(':').is_some_and(|(name, _)| self.0.iter().any(|issuer| issuer.settings.name == name))
    }

    pub fn get_cached_token(&self, token: &str, now: Millis) -> Option<VerifiedToken> {
        let hash = hash_secret(token);
        let verified = self.0.iter().find_map(|issuer| issuer.token_cache.lock().get(&hash).cloned())?;
        (now < verified.expires_at && verified.keys_fetched_at.elapsed() < REFRESH_INTERVAL).then_some(verified)
    }

    pub async fn verify_token(&self, token: &str) -> Result<VerifiedToken, Refusal> {
        let claims: Value =
            jsonwebtoken::dangerous::insecure_decode_claims(token).map_err(|error| refuse_token(error.kind()))?;
        let mut refusal = Guard::Auth.refuse("The token's issuer is not in an [identity.NAME] table of the settings.");
        for issuer in self.0.iter().filter(|issuer| claims["iss"] == *issuer.settings.issuer) {
            match issuer.verify_token(token).await {
                Ok(verified) => return Ok(issuer.token_cache.lock().insert(hash_secret(token), verified).clone()),
                Err(error) => refusal = error,
            }
        }
        Err(refusal)
    }
}

impl Issuer {
    fn new(settings: IssuerSettings) -> Self {
        Self { settings, jwks: JwksCache::default(), token_cache: Mutex::new(LruCache::new(TOKEN_CACHE_CAPACITY)) }
    }

    async fn verify_token(&self, token: &str) -> Result<VerifiedToken, Refusal> {
        let header = jsonwebtoken::decode_header(token).map_err(|error| refuse_token(error.kind()))?;
        if !self.settings.algorithms.contains(&header.alg) {
            return Err(refuse_token(&ErrorKind::InvalidAlgorithm));
        }
        let mut validation = Validation::new(header.alg);
        validation.set_issuer(&[&self.settings.issuer]);
        validation.set_audience(&[&self.settings.audience]);
        validation.set_required_spec_claims(&["exp", "iss", "aud"]);
        validation.validate_nbf = true;
        validation.leeway = LEEWAY_SECONDS;

        let matches_header = |(key_id, key): &&(Option<String>, DecodingKey)| {
            (header.kid.is_none() || *key_id == header.kid) && key.family().algorithms().contains(&header.alg)
        };
        let has_matching_key = |key_set: &KeySet| key_set.keys.iter().any(|key| matches_header(&key));
        let key_set = self.jwks.get_keys(&self.settings, has_matching_key, || self.token_cache.lock().clear()).await?;
        let mut refusal = Guard::Auth.refuse("The token was signed with a key that its issuer does not publish.");
        for (_, key) in key_set.keys.iter().filter(matches_header) {
            match jsonwebtoken::decode::<Value>(token, key, &validation) {
                Ok(decoded) => return self.read_claims(&decoded.claims, key_set.fetched_at),
                Err(error) => refusal = refuse_token(error.kind()),
            }
        }
        Err(refusal)
    }

    fn read_claims(&self, claims: &Value, keys_fetched_at: Instant) -> Result<VerifiedToken, Refusal> {
        let IssuerSettings { name, claims: claim_names, policies, .. } = &self.settings;
        let policy_claim = claim_names.policy.as_deref().map(|claim_name| find_claim(claims, claim_name));
        let has_value = |expected: &str| {
            policy_claim.is_some_and(|claim| match claim {
                Value::Array(values) => values.iter().any(|value| value == expected),
                value => value == expected,
            })
        };
        let mapped_policy = policies.iter().find(|(value, _)| has_value(value)).map(|(_, policy)| policy);
        let key = format!("{name}:{}", escape_name(&read_text_claim(claims, &claim_names.key)?));
        let tenant = claim_names.tenant.as_ref().map(|claim_name| read_text_claim(claims, claim_name)).transpose()?;
        Ok(VerifiedToken {
            key: key.into(),
            tenant: tenant.map(|tenant| escape_name(&tenant).into()),
            user: read_text_claim(claims, &claim_names.user)?,
            policy: (mapped_policy.or(self.settings.policy.as_ref()).cloned())
                .ok_or_else(|| Guard::Auth.refuse(format!("[identity.{name}] gives this token no policy.")))?,
            expires_at: (claims["exp"].as_f64().unwrap_or_default() * 1000.0) as Millis,
            keys_fetched_at,
        })
    }
}

/// Tries `name` literally first, because a claim's name can be a URL with dots, and then as a dotted path.
fn find_claim<'a>(claims: &'a Value, name: &str) -> &'a Value {
    claims.get(name).unwrap_or_else(|| name.split('.').fold(claims, |parent, segment| &parent[segment]))
}

fn read_text_claim(claims: &Value, name: &str) -> Result<String, Refusal> {
    match find_claim(claims, name) {
        Value::String(text) if !text.is_empty() && text.len() <= MAX_CLAIM_BYTES => Ok(text.clone()),
        Value::Number(number) => Ok(number.to_string()),
        _ => Err(Guard::Auth
            .refuse(format!("The token needs the claim `{name}`, with 1 to {MAX_CLAIM_BYTES} bytes of text."))),
    }
}

/// Percent-encodes the characters that a key or tenant name cannot contain, so distinct claims give distinct names.
fn escape_name(claim: &str) -> String {
    let escape_character = |character: char| match character {
        '/' | '%' | '\0'..='\x1f' | '\x7f'..='\u{9f}' => format!("%{:02X}", u32::from(character)),
        _ => character.into(),
    };
    claim.chars().map(escape_character).collect()
}

fn refuse_token(error: &ErrorKind) -> Refusal {
    Guard::Auth.refuse(match error {
        ErrorKind::ExpiredSignature => "The token has expired.".to_owned(),
        ErrorKind::ImmatureSignature => "The token is not valid yet.".to_owned(),
        ErrorKind::InvalidAudience => "The token is for another audience.".to_owned(),
        ErrorKind::InvalidAlgorithm => "The token's algorithm is not among those that the settings allow.".to_owned(),
        ErrorKind::InvalidSignature => "The token's signature is invalid.".to_owned(),
        ErrorKind::MissingRequiredClaim(claim) => format!("The token needs the claim `{claim}`."),
        _ => "The token is not a valid JWT.".to_owned(),
    })
}
