//! Migrates all data from one store to another. The two are never usable at the same time, because each would allow
//! the full budget.

use std::path::Path;

use serde::{Deserialize, Serialize};
use spendstop_core::window::NEVER;
use tokio::sync::mpsc;

use crate::backend::TransferItem;
use crate::records::{Document, Record};
use crate::valkey::StoreCheckpoint;
use crate::{Options, Result, Store, StoreError};

const MIGRATION_RECORD_ID: &str = "this";

/// Marks a store that gateways must not use because of a migration.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
enum MigrationState {
    #[serde(rename = "arriving")]
    Importing,
    #[serde(rename = "left_for")]
    MigratedTo(String),
}

/// What a migration copied.
#[derive(Debug, Default)]
pub struct MigrationSummary {
    pub key_count: u64,
    pub call_count: u64,
}

impl Document for MigrationState {
    const KIND: &'static str = "move";
}

/// Migrates all data from `source` to `target`. No gateway may be running on either store. If the migration is
/// interrupted, running it again completes it.
pub async fn migrate(data_dir: &Path, source: Options, target: Options) -> Result<MigrationSummary> {
    if !source.location.is_shared() || !target.location.is_shared() {
        return transfer_data(data_dir, source, data_dir, target).await;
    }
    // A directory holds the checkpoint of only one shared store, so the target's goes to a subdirectory at first.
    let staging_dir = data_dir.join("moving");
    let summary = transfer_data(data_dir, source, &staging_dir, target).await?;
    StoreCheckpoint::move_between(&staging_dir, data_dir).map(|()| summary)
}

async fn transfer_data(
    source_dir: &Path,
    source_options: Options,
    target_dir: &Path,
    target_options: Options,
) -> Result<MigrationSummary> {
    // Opening a shared store writes a checkpoint, which lets a gateway use it. A rejected migration must leave none.
    let creates_checkpoint = target_options.location.is_shared() && !StoreCheckpoint::exists(target_dir);
    let source = Store::open_unchecked(source_dir, source_options).await?;
    source.check_not_in_use().await?;
    let target = Store::open_unchecked(target_dir, target_options).await?;
    if let Err(error) = target.begin_import_from(&source).await {
        drop(target);
        return Err(creates_checkpoint.then(|| StoreCheckpoint::delete(target_dir).err()).flatten().unwrap_or(error));
    }
    source.set_migration_state(Some(MigrationState::MigratedTo(target.display_name()))).await?;
    target.backend.erase_data().await?;

    let (sender, mut receiver) = mpsc::channel::<Vec<TransferItem>>(2);
    let import = async {
        let mut summary = MigrationSummary::default();
        while let Some(mut items) = receiver.recv().await {
            items.retain(|item| !matches!(item, TransferItem::Record(record) if record.kind == MIGRATION_KIND));
            for item in &items {
                summary.key_count +=
                    u64::from(matches!(item, TransferItem::Record(record) if record.kind == crate::cache::KEY_KIND));
                summary.call_count += u64::from(matches!(item, TransferItem::Call(..)));
            }
            target.backend.import_items(items).await?;
        }
        Ok(summary)
    };
    let ((), summary) = tokio::try_join!(source.backend.export_items(sender), import)?;
    target.set_migration_state(None).await.map(|()| summary)
}

/// The only record kind that `erase_data` retains.
pub(crate) const MIGRATION_KIND: &str = <MigrationState as Record>::KIND;

impl Store {
    pub(crate) async fn check_not_migrated(&self) -> Result<()> {
        Err(StoreError::Failed(match self.get_record::<MigrationState>(MIGRATION_RECORD_ID).await? {
            None => return Ok(()),
            Some(MigrationState::Importing) => {
                format!("a migration to {} was interrupted; run `spendstop migrate` again", self.display_name())
            }
            Some(MigrationState::MigratedTo(target_name)) => {
                format!(
                    "the data was migrated from {} to {target_name}; change `store` in the settings to match",
                    self.display_name()
                )
            }
        }))
    }

    async fn check_not_in_use(&self) -> Result<()> {
        let Some(node) = self.list_nodes().await?.into_iter().find(|node| !node.name.is_empty()) else { return Ok(()) };
        let message =
            format!("the gateway at {} is using {}; stop every gateway first", node.name, self.display_name());
        Err(StoreError::Invalid(message))
    }

    /// Marks this store as a migration target, unless that would lose data or leave two usable copies.
    async fn begin_import_from(&self, source: &Self) -> Result<()> {
        self.check_not_in_use().await?;
        let state = self.get_record::<MigrationState>(MIGRATION_RECORD_ID).await?;
        let was_interrupted = state == Some(MigrationState::Importing)
            && source.get_record(MIGRATION_RECORD_ID).await? == Some(MigrationState::MigratedTo(self.display_name()));
        if !was_interrupted {
            source.check_not_migrated().await?;
        }
        // A target with a migration state holds only a copy, which may be overwritten unless the source is empty.
        if self.has_data().await? && (state.is_none() || !source.has_data().await?) {
            return Err(StoreError::Invalid(format!("{} has keys or spend that would be lost", self.display_name())));
        }
        self.set_migration_state(Some(MigrationState::Importing)).await
    }

    async fn has_data(&self) -> Result<bool> {
        Ok(!self.list_keys(None, 1).is_empty() || !self.get_usage(&Default::default()).await?.is_empty())
    }

    async fn set_migration_state(&self, state: Option<MigrationState>) -> Result<()> {
        let set_state = |stored_state: &mut Option<MigrationState>| {
            stored_state.clone_from(&state);
            Ok(())
        };
        self.update_record(MIGRATION_RECORD_ID, NEVER, set_state).await
    }

    /// Returns the store's location, without its password.
    pub fn display_name(&self) -> String {
        self.options.location.to_string()
    }
}
