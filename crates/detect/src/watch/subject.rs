//! The entities whose usage is monitored.

use std::fmt;
use std::sync::Arc;

/// An entity that has its own history and alerts.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Subject {
    Key(Arc<str>),
    Tenant(Arc<str>),
    Deployment,
}

impl Subject {
    /// Returns the ID under which the subject's history is stored.
    pub fn to_id(&self) -> String {
        match self {
            Self::Key(name) => format!("key:{name}"),
            Self::Tenant(name) => format!("tenant:{name}"),
            Self::Deployment => "deployment".to_owned(),
        }
    }

    pub fn from_id(id: &str) -> Option<Self> {
        match id.split_once(':') {
            Some(("key", name)) => Some(Self::Key(name.into())),
            Some(("tenant", name)) => Some(Self::Tenant(name.into())),
            _ => (id == "deployment").then_some(Self::Deployment),
        }
    }
}

impl fmt::Display for Subject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Key(name) => write!(f, "key `{name}`"),
            Self::Tenant(name) => write!(f, "tenant `{name}`"),
            Self::Deployment => f.write_str("the deployment"),
        }
    }
}
