//! The list of scopes that a call is counted in, and its stored form.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use spendstop_core::limits::{Scope, ScopeId};
use spendstop_core::window::WindowSet;

use crate::{CallAttribution, Result, StoreError};

/// The scopes of one call's reservation, each with the windows that it is counted in.
///
/// Most calls have exactly the default scopes of their attribution. Their list is not stored, which is also how format
/// version 1 stored every call. Any other list is *explicit*, and is stored with the call. A refused call has no scopes.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ScopeList {
    entries: Arc<[(ScopeId, WindowSet)]>,
    is_explicit: bool,
}

/// The stored form of an explicit list: each scope's kind, name and windows.
#[derive(Debug, Deserialize, Serialize)]
pub struct StoredScopes(Vec<(String, String, WindowSet)>);

impl ScopeList {
    pub fn new(scopes: &[Scope], attribution: &CallAttribution) -> Self {
        let entries: Arc<[_]> = scopes.iter().map(|scope| (scope.id.clone(), scope.tracked_windows())).collect();
        let mut default_scopes = iter_default_scopes(attribution);
        let is_default = entries.iter().all(|scope| default_scopes.next().as_ref() == Some(scope))
            && default_scopes.next().is_none();
        Self { entries, is_explicit: !is_default }
    }

    /// Restores the list of a stored call from the result of [`Self::to_stored`].
    pub fn from_stored(stored: Option<StoredScopes>, attribution: &CallAttribution, is_admitted: bool) -> Result<Self> {
        Ok(match stored {
            Some(StoredScopes(scopes)) => {
                let entries = scopes.into_iter().map(|(kind, name, windows)| Ok((parse_scope(&kind, &name)?, windows)));
                Self { entries: entries.collect::<Result<_>>()?, is_explicit: true }
            }
            None if is_admitted => Self { entries: iter_default_scopes(attribution).collect(), is_explicit: false },
            None => Self::default(),
        })
    }

    /// Returns `None` unless the list is explicit.
    pub fn to_stored(&self) -> Option<StoredScopes> {
        let encode_scope = |(scope, windows): (&ScopeId, WindowSet)| {
            let (kind, name) = scope.to_parts();
            (kind.to_owned(), name.to_owned(), windows)
        };
        self.is_explicit.then(|| StoredScopes(self.iter().map(encode_scope).collect()))
    }

    pub fn is_explicit(&self) -> bool {
        self.is_explicit
    }

    pub fn iter(&self) -> impl Iterator<Item = (&ScopeId, WindowSet)> {
        self.entries.iter().map(|(scope, windows)| (scope, *windows))
    }

    pub fn iter_ids(&self) -> impl Iterator<Item = &ScopeId> {
        self.entries.iter().map(|(scope, _)| scope)
    }
}

/// Parses a stored scope. An unknown `kind` is an error, because ignoring the scope would lose its spend.
pub fn parse_scope(kind: &str, name: &str) -> Result<ScopeId> {
    ScopeId::from_parts(kind, name).ok_or_else(|| {
        StoreError::Failed(format!(
            "the store has a scope of unknown kind `{kind}`; a newer spendstop may have written it"
        ))
    })
}

/// Returns the scopes of an admitted call that was stored without a list.
///
/// Stored calls depend on this rule, so it must never change. That is why it does not call `ScopeId::list_for_call`.
fn iter_default_scopes(attribution: &CallAttribution) -> impl Iterator<Item = (ScopeId, WindowSet)> {
    let CallAttribution { key, tenant, user, upstream, user_windows, .. } = attribution;
    let run_scopes = attribution.run_ids().map(|run_id| (ScopeId::Run(run_id.into()), WindowSet::TOTAL));
    let user_scope = user_windows.map(|windows| (ScopeId::for_user(key, user.as_deref()), windows));
    let shared_scopes = [
        Some(ScopeId::Key(key.clone())),
        tenant.clone().map(ScopeId::Tenant),
        upstream.clone().map(ScopeId::Upstream),
        Some(ScopeId::Deployment),
    ];
    run_scopes.chain(user_scope).chain(shared_scopes.into_iter().flatten().map(|scope| (scope, WindowSet::ALL)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stores_only_lists_that_differ_from_the_default() {
        let attribution = CallAttribution { key: "app".into(), run_id: Some("a.b".into()), ..Default::default() };
        let default_ids =
            [ScopeId::Run("a.b".into()), ScopeId::Run("a".into()), ScopeId::Key("app".into()), ScopeId::Deployment];
        let tagged_ids = [&default_ids[..], &[ScopeId::Tag("project=a/b".into())]].concat();
        for (ids, is_explicit) in [(&default_ids[..], false), (&tagged_ids, true), (&default_ids[..3], true)] {
            let scopes = Vec::from_iter(ids.iter().map(|id| Scope { id: id.clone(), limits: Arc::default() }));
            let list = ScopeList::new(&scopes, &attribution);
            assert_eq!(list.to_stored().is_some(), is_explicit, "{ids:?}");
            assert_eq!(ScopeList::from_stored(list.to_stored(), &attribution, true).unwrap(), list);
        }
    }

    #[test]
    fn rejects_unknown_scope_kind() {
        let stored = serde_json::from_str(r#"[["region", "eu", 255]]"#).unwrap();
        let error = ScopeList::from_stored(Some(stored), &CallAttribution::default(), true).unwrap_err();
        assert!(error.to_string().contains("unknown kind `region`"), "{error}");
    }
}
