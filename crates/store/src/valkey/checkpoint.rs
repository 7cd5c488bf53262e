//! The store's ID and batch count as this node last saw them. They are saved in the data directory, so that a store
//! that was emptied, replaced or rolled back is detected even after a restart.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use crate::{Result, StoreError};

const CHECKPOINT_FILE: &str = "store-seen";
/// The prefix of the ID that the script assigns to a store that has lost writes.
const ROLLED_BACK_ID_PREFIX: &str = "set-back-";

#[derive(Clone)]
pub struct StoreCheckpoint {
    path: PathBuf,
    pub store_id: String,
    /// How many batches the store had applied. Zero if this node has never connected to it.
    pub batch_count: u64,
}

impl StoreCheckpoint {
    pub fn exists(data_dir: &Path) -> bool {
        data_dir.join(CHECKPOINT_FILE).exists()
    }

    pub fn delete(data_dir: &Path) -> Result<()> {
        let path = data_dir.join(CHECKPOINT_FILE);
        fs::remove_file(&path).map_err(|error| StoreError::Failed(format!("cannot delete {}: {error}", path.display())))
    }

    /// Replaces the checkpoint of `target_dir` with that of `source_dir`, and removes `source_dir`.
    pub fn move_between(source_dir: &Path, target_dir: &Path) -> Result<()> {
        let result = fs::rename(source_dir.join(CHECKPOINT_FILE), target_dir.join(CHECKPOINT_FILE))
            .and_then(|()| fs::remove_dir(source_dir));
        result.map_err(|error| {
            StoreError::Failed(format!("cannot move {}: {error}", source_dir.join(CHECKPOINT_FILE).display()))
        })
    }

    /// If there is no checkpoint file, generates the ID that an empty store will be given.
    pub fn load(data_dir: &Path) -> Result<Self> {
        let path = data_dir.join(CHECKPOINT_FILE);
        let to_read_error =
            |cause: &dyn std::fmt::Display| StoreError::Failed(format!("cannot read {}: {cause}", path.display()));
        let (store_id, batch_count) = match fs::read_to_string(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => (super::format::generate_hex_id(), 0),
            Err(error) => return Err(to_read_error(&error)),
            Ok(text) => match text.split_whitespace().collect::<Vec<_>>()[..] {
                ["1", id, batch_count] => (id.to_owned(), batch_count.parse().map_err(|error| to_read_error(&error))?),
                _ => return Err(to_read_error(&"it is not in format 1")),
            },
        };
        Ok(Self { path, store_id, batch_count })
    }

    pub fn save(&self) -> Result<()> {
        let temporary_path = self.path.with_extension(std::process::id().to_string());
        let write_file = || {
            crate::create_private_directory(self.path.parent().unwrap_or(Path::new(".")))?;
            let mut file = File::create(&temporary_path)?;
            writeln!(file, "1 {} {}", self.store_id, self.batch_count)?;
            file.sync_data()?;
            fs::rename(&temporary_path, &self.path)
        };
        write_file().map_err(|error| StoreError::Failed(format!("cannot write {}: {error}", self.path.display())))
    }

    /// Returns the error for a store whose ID is `actual_id`, which is empty if it has none.
    pub fn mismatch_error(&self, address: &impl std::fmt::Display, actual_id: &str) -> StoreError {
        let reason = match actual_id {
            "" => "is empty, but previously had data",
            _ if actual_id.starts_with(ROLLED_BACK_ID_PREFIX) => "has lost writes that it had confirmed",
            _ => "has a different store ID than before",
        };
        StoreError::Failed(format!(
            "the store at {address} {reason}, so budgets could be spent again; restore its data, or accept its current \
             state by stopping every gateway and deleting {} on each",
            self.path.display(),
        ))
    }
}
