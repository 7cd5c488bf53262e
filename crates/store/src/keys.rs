//! API keys, the breaches that are recorded against them, and operators' controls.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;
use std::path::Path;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use spendstop_core::control::Control;
use spendstop_core::limits::{Scope, ScopeId};
use spendstop_core::overrun::OverrunCorrection;
use spendstop_core::refusal::Refusal;
use spendstop_core::window::{Millis, NEVER};

use crate::records::{Document, RawRecord, Record};
use crate::{Options, Result, Store, cache};

/// The SHA-256 hash of a key's secret.
pub type KeyHash = [u8; 32];

/// An API key. It is stored under its name and never deleted. Spend is counted by name, so rotating the secret does
/// not reset it.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub struct Key {
    pub name: Arc<str>,
    #[serde(with = "hex")]
    pub hash: KeyHash,
    pub policy: String,
    pub tenant: Option<Arc<str>>,
    #[serde(rename = "created")]
    pub created_at_ms: Millis,
    #[serde(rename = "expires")]
    pub expires_at_ms: Option<Millis>,
    #[serde(rename = "revoked")]
    pub revoked_at_ms: Option<Millis>,
}

/// The runtime overrides of one scope.
pub struct StoredControl {
    pub scope: ScopeId,
    pub control: Control,
    /// Set if the scope is a stored key.
    pub policy_name: Option<String>,
}

#[derive(Deserialize, Serialize)]
struct FieldBan;

impl Document for Key {
    const KIND: &'static str = cache::KEY_KIND;
}

impl Document for Control {
    const KIND: &'static str = cache::CONTROL_KIND;
}

impl Document for OverrunCorrection {
    const KIND: &'static str = cache::BREACH_KIND;
}

impl Document for FieldBan {
    const KIND: &'static str = cache::BAN_KIND;
}

impl Store {
    pub fn get_key_by_hash(&self, hash: &KeyHash) -> Option<Arc<Key>> {
        self.cache.key_index.read().by_hash.get(hash).cloned()
    }

    pub fn get_key_by_name(&self, name: &str) -> Option<Arc<Key>> {
        self.cache.key_index.read().by_name.get(name).cloned()
    }

    /// Returns up to `limit` keys whose names follow `after`, in order of name.
    pub fn list_keys(&self, after: Option<&str>, limit: usize) -> Vec<Arc<Key>> {
        self.find_keys(after, limit, |_| true)
    }

    /// Like [`Self::list_keys`], but returns only keys that satisfy `predicate`.
    pub fn find_keys(&self, after: Option<&str>, limit: usize, predicate: impl Fn(&Key) -> bool) -> Vec<Arc<Key>> {
        let range = (after.map_or(Bound::Unbounded, Bound::Excluded), Bound::Unbounded);
        let keys = &self.cache.key_index.read().by_name;
        keys.range::<str, _>(range).map(|(_, key)| key).filter(|key| predicate(key)).take(limit).cloned().collect()
    }

    /// Returns the creation time of the first key whose calls can be counted in `scope`.
    pub fn get_first_key_creation_time(&self, scope: &ScopeId) -> Option<Millis> {
        let key_index = self.cache.key_index.read();
        match scope {
            ScopeId::Key(name) => key_index.by_name.get(name).map(|key| key.created_at_ms),
            ScopeId::Tenant(_) => key_index.first_key_created_ms.get(scope).copied(),
            _ => key_index.first_key_created_ms.get(&ScopeId::Deployment).copied(),
        }
    }

    pub fn get_control(&self, scope: &ScopeId) -> Option<Control> {
        self.cache.key_index.read().controls.get(scope).cloned()
    }

    pub fn list_controls(&self) -> Vec<(ScopeId, Control)> {
        self.cache.key_index.read().controls.iter().map(|(scope, control)| (scope.clone(), control.clone())).collect()
    }

    /// Reads the control of every scope except revoked keys, without opening, creating or changing the store.
    pub async fn read_controls(data_dir: &Path, options: Options) -> Result<Vec<StoredControl>> {
        let key_index = options.location.read_key_index(data_dir).await?;
        let attach_policy = |(scope, control)| {
            let key = if let ScopeId::Key(name) = &scope { key_index.by_name.get(name) } else { None };
            let policy_name = key.map(|key| key.policy.clone());
            key.is_none_or(|key| key.revoked_at_ms.is_none()).then_some(StoredControl { scope, control, policy_name })
        };
        Ok(key_index.controls.into_iter().filter_map(attach_policy).collect())
    }

    /// Applies `update` to the control of `scope` atomically, after removing expired grants. Returns the new control.
    pub async fn update_control(&self, scope: &ScopeId, update: impl Fn(&mut Control)) -> Result<Control> {
        let (kind, name) = scope.to_parts();
        let now = self.now();
        let update_stored = |control: &mut Option<Control>| {
            let control = control.get_or_insert_default();
            control.grants.retain(|grant| now < grant.expires_at);
            update(control);
            Ok(control.clone())
        };
        self.update_record(&format!("{kind}/{name}"), NEVER, update_stored).await
    }

    /// Applies the operators' limits, grants and throttles on top of the limits from the settings.
    pub fn apply_controls(&self, scopes: &mut [Scope]) {
        if self.cache.key_index.read().controls.is_empty() {
            return;
        }
        let now = self.now();
        let key_index = self.cache.key_index.read();
        for scope in scopes {
            key_index.controls.get(&scope.id).into_iter().for_each(|control| control.apply_to_scope(scope, now));
        }
    }

    /// Returns a refusal if any of `scopes` is frozen.
    pub fn refuse_if_frozen(&self, mut scopes: impl Iterator<Item = ScopeId>) -> std::result::Result<(), Refusal> {
        let controls = &self.cache.key_index.read().controls;
        if controls.is_empty() {
            return Ok(());
        }
        scopes.try_for_each(|scope| controls.get(&scope).map_or(Ok(()), |control| control.check_not_frozen(&scope)))
    }

    pub fn get_overrun_correction(&self, key: &str, model: &str) -> Option<OverrunCorrection> {
        self.cache.key_index.read().breaches.get(key)?.get(model).copied()
    }

    /// Returns the models for which the key has an overrun correction.
    pub fn list_breached_models(&self, key: &str) -> Vec<String> {
        self.cache.key_index.read().breaches.get(key).into_iter().flat_map(BTreeMap::keys).cloned().collect()
    }

    pub fn get_banned_fields(&self, key: &str) -> BTreeSet<String> {
        self.cache.key_index.read().banned_fields.get(key).cloned().unwrap_or_default()
    }

    /// Merges `correction` into the overrun correction of `key` and `model`.
    pub fn record_breach(&self, key: &str, model: &str, correction: OverrunCorrection) {
        self.put_and_flush(
            format!("{key}/{model}"),
            &self
                .get_overrun_correction(key, model)
                .map_or(correction, |previous_correction| previous_correction.merge(correction)),
        );
    }

    /// Records that calls with `key` may not use the request field `field`.
    pub fn ban_field(&self, key: &str, field: &str) {
        self.put_and_flush(format!("{key}/{field}"), &FieldBan);
    }

    /// Deletes the key's overrun corrections and field bans.
    pub async fn clear_breaches(&self, key: &str) -> Result<()> {
        for model in self.list_breached_models(key) {
            self.delete_record::<OverrunCorrection>(&format!("{key}/{model}")).await?;
        }
        for field in self.get_banned_fields(key) {
            self.delete_record::<FieldBan>(&format!("{key}/{field}")).await?;
        }
        Ok(())
    }

    pub async fn delete_record<R: Record>(&self, id: &str) -> Result<()> {
        self.update_record(id, NEVER, |record: &mut Option<R>| Ok(record.take())).await.map(drop)
    }

    /// Starts a sync without awaiting it, because no hold covers the loss of this record in a crash.
    fn put_and_flush(&self, id: String, record: &impl Record) {
        let raw_record = RawRecord::new(id, Some(record), NEVER);
        self.cache.apply_local_change(&raw_record);
        self.backend.put_record(raw_record);
        drop(self.backend.flush());
    }
}
