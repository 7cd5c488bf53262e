//! The identifiers of scopes, and their stored and displayed forms.

use std::fmt;
use std::sync::Arc;

use crate::refusal::quote_name;
use crate::run;
use crate::window::Millis;

/// Identifies an account that calls are counted against.
///
/// Stores treat every kind alike: they use only `to_parts`, `from_parts`, `parent_key`, `idle_ttl_ms` and
/// `Scope::tracked_windows`. A new kind therefore needs no change to a store.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum ScopeId {
    Deployment,
    Upstream(Arc<str>),
    Tenant(Arc<str>),
    Key(Arc<str>),
    /// `KEY/USER`, where `USER` is the client-supplied ID. A key name contains no slash.
    User(Arc<str>),
    Run(Arc<str>),
    /// A label on a call, as `NAME=VALUE`.
    Tag(Arc<str>),
}

impl ScopeId {
    /// Iterates over the key, tenant, upstream and deployment scopes of a call, narrowest first.
    pub fn list_for_call(
        key: &Arc<str>,
        tenant: Option<&Arc<str>>,
        upstream: Option<&Arc<str>>,
    ) -> impl Iterator<Item = Self> {
        let tenant = tenant.cloned().map(Self::Tenant);
        let upstream = upstream.cloned().map(Self::Upstream);
        [Some(Self::Key(key.clone())), tenant, upstream, Some(Self::Deployment)].into_iter().flatten()
    }

    /// Returns the scope of an end user of `key`. Calls without an end user share one scope.
    pub fn for_user(key: &str, user: Option<&str>) -> Self {
        Self::User([key, "/", user.unwrap_or_default()].concat().into())
    }

    /// Returns the key name of an end-user scope, or `None` for other scopes.
    pub fn parent_key(&self) -> Option<&str> {
        if let Self::User(name) = self { name.split('/').next() } else { None }
    }

    /// How long a shared store retains the scope's account after its last change. `None` retains it indefinitely.
    pub fn idle_ttl_ms(&self) -> Option<Millis> {
        matches!(self, Self::Run(_)).then_some(run::RUN_RETENTION_MS)
    }

    /// Returns the kind and the name, in their stored form.
    pub fn to_parts(&self) -> (&'static str, &str) {
        match self {
            Self::Deployment => ("deployment", ""),
            Self::Upstream(name) => ("upstream", name),
            Self::Tenant(name) => ("tenant", name),
            Self::Key(name) => ("key", name),
            Self::User(name) => ("user", name),
            Self::Run(id) => ("run", id),
            Self::Tag(tag) => ("tag", tag),
        }
    }

    pub fn from_parts(kind: &str, name: &str) -> Option<Self> {
        match kind {
            "deployment" => Some(Self::Deployment),
            "upstream" => Some(Self::Upstream(name.into())),
            "tenant" => Some(Self::Tenant(name.into())),
            "key" => Some(Self::Key(name.into())),
            "user" => Some(Self::User(name.into())),
            "run" => Some(Self::Run(name.into())),
            "tag" => Some(Self::Tag(name.into())),
            _ => None,
        }
    }
}

impl fmt::Display for ScopeId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.to_parts() {
            (kind, "") => write!(f, "the {kind}"),
            ("user", name) => match name.split_once('/').unwrap_or_default() {
                (key, "") => write!(f, "key `{key}`, in calls that name no end user,"),
                (key, user) => write!(f, "end user {} of key `{key}`", quote_name(user)),
            },
            (kind, name) => write!(f, "{kind} `{name}`"),
        }
    }
}
