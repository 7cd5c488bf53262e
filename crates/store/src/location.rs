//! Parses the `store` setting and opens the backend that it names. No other module lists the backends.

use std::collections::BTreeSet;
use std::fmt;
use std::path::Path;
use std::str::FromStr;
use std::sync::Arc;

use crate::backend::Backend;
use crate::cache::{KeyIndex, RecordCache};
use crate::sqlite::{self, SqliteBackend};
use crate::valkey::{self, Address, StoreCheckpoint, ValkeyBackend};
use crate::{Options, Result, StoreError};

/// The value of the `store` setting.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Location {
    /// A database file in the data directory.
    #[default]
    Sqlite,
    Valkey(Address),
}

impl Location {
    /// Returns whether several gateways can use the store. Each then keeps a checkpoint of it in its data directory.
    pub fn is_shared(&self) -> bool {
        *self != Self::Sqlite
    }

    /// Sets the password, unless the URL had one.
    pub fn with_default_password(mut self, password: Option<String>) -> Self {
        if let Self::Valkey(address) = &mut self {
            address.password = address.password.take().or(password);
        }
        self
    }

    /// Returns the policies of unrevoked keys, or `None` if they cannot be read without opening the store.
    pub fn read_active_key_policies(&self, data_dir: &Path) -> Option<BTreeSet<String>> {
        if self.is_shared() {
            return None;
        }
        let keys = sqlite::read_key_index(data_dir)?.by_name;
        Some(keys.values().filter(|key| key.revoked_at_ms.is_none()).map(|key| key.policy.clone()).collect())
    }

    /// Reads the keys and controls without side effects. It contacts a shared store only if `data_dir` has used one.
    pub(crate) async fn read_key_index(&self, data_dir: &Path) -> Result<KeyIndex> {
        let directory_name = data_dir.display();
        match self {
            Self::Sqlite => sqlite::read_key_index(data_dir)
                .ok_or_else(|| StoreError::Failed(format!("cannot read the database in {directory_name}"))),
            Self::Valkey(address) if StoreCheckpoint::exists(data_dir) => valkey::read_key_index(address.clone()).await,
            Self::Valkey(_) => Err(StoreError::Failed(format!("no gateway in {directory_name} has used {self} yet"))),
        }
    }

    pub(crate) async fn open_backend(
        &self,
        data_dir: &Path,
        options: &Options,
        cache: Arc<RecordCache>,
    ) -> Result<Box<dyn Backend>> {
        Ok(match self {
            Self::Sqlite => Box::new(SqliteBackend::open(data_dir, options, cache)?),
            Self::Valkey(address) => Box::new(ValkeyBackend::open(address, data_dir, options, cache).await?),
        })
    }

    /// Fails if `data_dir` was used with the other type of store, so that changing `store` never resets the budgets.
    pub(crate) fn check_data_dir_matches(&self, data_dir: &Path) -> Result<()> {
        let directory_name = data_dir.display();
        Err(StoreError::Failed(
            match (self.is_shared(), sqlite::has_database(data_dir), StoreCheckpoint::exists(data_dir)) {
                (true, true, false) => format!(
                    "{directory_name} has a SQLite database that was not migrated to {self}; run `spendstop migrate --from sqlite`, \
                     or set a new `data_dir` to start without its data"
                ),
                (false, false, true) => format!(
                    "{directory_name} belongs to a gateway on a shared store; set `store` again, or migrate the data here with \
                     `spendstop migrate --from redis://…`"
                ),
                _ => return Ok(()),
            },
        ))
    }
}

impl FromStr for Location {
    type Err = &'static str;

    /// The error never includes `text`, which may contain a password.
    fn from_str(text: &str) -> std::result::Result<Self, Self::Err> {
        if text.trim().eq_ignore_ascii_case("sqlite") { Ok(Self::Sqlite) } else { text.parse().map(Self::Valkey) }
    }
}

/// Omits the password.
impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Sqlite => f.write_str("SQLite"),
            Self::Valkey(address) => address.fmt(f),
        }
    }
}
