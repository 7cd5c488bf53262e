//! The data directory: its lock, and the database file with its format version.

use std::fmt::Display;
use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use rusqlite::{Connection, OpenFlags, TransactionBehavior};

use crate::{Result, StoreError};

const DATABASE_FILE: &str = "books.sqlite";
/// This file exists while the write-ahead log may contain data that the database file does not.
const OPEN_MARKER_FILE: &str = "books-open";
/// A backup is written to `BACKUP_FILE_NAME` in a temporary subdirectory of the data directory that has this prefix.
pub const BACKUP_DIRECTORY_PREFIX: &str = "backup-";
pub const BACKUP_FILE_NAME: &str = "copy";
/// The number of random characters that follow `BACKUP_DIRECTORY_PREFIX`.
const BACKUP_DIRECTORY_SUFFIX_LENGTH: usize = 6;
const RESTORE_FILE: &str = "restoring.sqlite";
/// Migration N upgrades the schema to format version N. The statements of a released migration never change.
const MIGRATIONS: [&str; 2] = [include_str!("../../migrations/1.sql"), include_str!("../../migrations/2.sql")];

/// Creates `path` and its missing parents, accessible only to their owner.
pub fn create_private_directory(path: &Path) -> io::Result<()> {
    fs::DirBuilder::new().recursive(true).mode(0o700).create(path)
}

/// Returns whether `data_dir` contains a SQLite store.
pub fn has_database(data_dir: &Path) -> bool {
    exists(data_dir).unwrap_or(false)
}

/// Fails if `data_dir` is not accessible.
pub fn exists(data_dir: &Path) -> io::Result<bool> {
    data_dir.join(DATABASE_FILE).try_exists()
}

/// An exclusive lock on the data directory. The operating system releases it when the process exits for any reason.
pub struct DirectoryLock(File);

impl Drop for DirectoryLock {
    /// Closing the file would not release the lock while a child process that is being spawned shares the descriptor.
    fn drop(&mut self) {
        _ = self.0.unlock();
    }
}

pub fn lock_directory(data_dir: &Path) -> Result<DirectoryLock> {
    let to_store_error =
        |error: io::Error| StoreError::Failed(format!("cannot use the directory {}: {error}", data_dir.display()));
    create_private_directory(data_dir).map_err(to_store_error)?;
    let file = File::options().create(true).append(true).open(data_dir.join("lock")).map_err(to_store_error)?;
    match file.try_lock() {
        Ok(()) => Ok(DirectoryLock(file)),
        Err(TryLockError::WouldBlock) => Err(StoreError::InUse(data_dir.to_owned())),
        Err(TryLockError::Error(error)) => Err(to_store_error(error)),
    }
}

pub fn open(data_dir: &Path, lock: &DirectoryLock) -> Result<Connection> {
    let path = data_dir.join(DATABASE_FILE);
    let mut lock = &lock.0;
    let to_store_error = |error: &dyn std::error::Error| open_error(data_dir, error);
    // A non-empty lock file records that a database existed, so that a lost database never resets the budgets.
    let had_database = lock.metadata().is_ok_and(|metadata| metadata.len() > 0);
    if had_database && !fs::metadata(&path).is_ok_and(|metadata| metadata.len() > 0) {
        return Err(StoreError::DatabaseMissing(path));
    }
    let wal_path = data_dir.join(format!("{DATABASE_FILE}-wal"));
    let marker_path = data_dir.join(OPEN_MARKER_FILE);
    if had_database && is_wal_missing(data_dir) {
        return Err(StoreError::Failed(format!(
            "{} is missing, and contained the latest spend of a gateway that did not stop cleanly; restore it, or delete {} to continue without it",
            wal_path.display(),
            marker_path.display(),
        )));
    }
    let mut database = Connection::open(&path).map_err(|error| to_store_error(&error))?;
    let found_version =
        database.pragma_query_value(None, "user_version", |row| row.get(0)).map_err(|error| to_store_error(&error))?;
    check_format_version(&path, found_version)?;
    if found_version == 0 && had_database {
        return Err(StoreError::DatabaseMissing(path));
    }
    apply_migrations(&mut database, found_version).map_err(|error| to_store_error(&error))?;
    if !had_database {
        lock.write_all(b"This directory contains a spendstop database.\n").map_err(|error| to_store_error(&error))?;
    }
    // If the disk is full, starting without the marker is better than not starting.
    _ = File::open(data_dir)
        .and_then(|directory_handle| directory_handle.sync_all())
        .and_then(|()| File::create(marker_path));
    // This is the only writer, so any lock belongs to another program, and a longer wait would only stall calls.
    database.busy_timeout(Duration::from_millis(250))?;
    // A reader can briefly hold the write lock, and a transaction that started with a read would not wait for it.
    database.set_transaction_behavior(TransactionBehavior::Immediate);
    database.set_prepared_statement_cache_capacity(32);
    Ok(database)
}

pub fn is_wal_missing(data_dir: &Path) -> bool {
    data_dir.join(OPEN_MARKER_FILE).exists() && !data_dir.join(format!("{DATABASE_FILE}-wal")).exists()
}

/// Checkpoints the write-ahead log, so that a copy of the database file alone is complete.
pub fn close(database: &Connection, data_dir: &Path) {
    let is_blocked = database.query_row("PRAGMA wal_checkpoint(TRUNCATE)", [], |row| row.get(0));
    if is_blocked == Ok(false) {
        _ = fs::remove_file(data_dir.join(OPEN_MARKER_FILE));
    }
}

pub fn open_error(data_dir: &Path, cause: &dyn std::error::Error) -> StoreError {
    StoreError::Failed(format!(
        "cannot open {}: {cause}. The file was not changed; if it is damaged, replace it with a backup using `spendstop restore`",
        data_dir.join(DATABASE_FILE).display(),
    ))
}

fn check_format_version(path: &Path, found_version: u32) -> Result<()> {
    let location = path.display().to_string();
    let supported_version = MIGRATIONS.len() as u32;
    if found_version > supported_version {
        Err(StoreError::TooNew { location, found_version, supported_version })
    } else {
        Ok(())
    }
}

/// Writes a consistent snapshot, which is durable when this returns. A failed backup leaves no file.
pub fn write_backup(database: &Connection, path: &Path) -> Result<()> {
    let to_store_error =
        |cause: &dyn std::error::Error| StoreError::Invalid(format!("cannot write {}: {cause}", path.display()));
    let backup_file =
        File::options().write(true).create_new(true).mode(0o600).open(path).map_err(|error| to_store_error(&error))?;
    let vacuum_result =
        database.execute("VACUUM INTO ?", [path.to_string_lossy()]).map_err(|error| to_store_error(&error));
    vacuum_result
        .and_then(|_| backup_file.sync_all().map_err(|error| to_store_error(&error)))
        .inspect_err(|_| _ = fs::remove_file(path))
}

/// Deletes the temporary files of a backup or a restore whose process was killed. The lock shows that none is running.
///
/// Files are deleted by exact name and never recursively, because an operator may keep backups in `data_dir`.
pub fn delete_partial_copies(data_dir: &Path, _lock: &DirectoryLock) {
    let delete_copy = |directory: &Path, file_name: &str| {
        _ = fs::remove_file(directory.join(format!("{file_name}-journal")));
        _ = fs::remove_file(directory.join(file_name));
    };
    delete_copy(data_dir, RESTORE_FILE);
    for entry in fs::read_dir(data_dir).into_iter().flatten().flatten() {
        let name = entry.file_name();
        let suffix = name.to_str().and_then(|name| name.strip_prefix(BACKUP_DIRECTORY_PREFIX));
        if suffix.is_some_and(|suffix| suffix.len() == BACKUP_DIRECTORY_SUFFIX_LENGTH)
            && entry.file_type().is_ok_and(|file_type| file_type.is_dir())
        {
            delete_copy(&entry.path(), BACKUP_FILE_NAME);
            _ = fs::remove_dir(entry.path());
        }
    }
}

/// Replaces the database in `data_dir` with `backup`. Returns the new path of the replaced database, if there was one.
pub fn restore_backup(data_dir: &Path, backup: &Path, now: jiff::Timestamp) -> Result<Option<PathBuf>> {
    let lock = lock_directory(data_dir)?;
    let path = data_dir.join(DATABASE_FILE);
    let temporary_path = data_dir.join(RESTORE_FILE);
    let to_store_error =
        |cause: &dyn Display| StoreError::Invalid(format!("cannot restore {}: {cause}", backup.display()));
    let inspect_backup = || {
        let source = Connection::open_with_flags(backup, OpenFlags::SQLITE_OPEN_READ_ONLY)?;
        source.execute("SELECT 1 FROM summed WHERE false", [])?;
        let integrity_status: String = source.pragma_query_value(None, "integrity_check", |row| row.get(0))?;
        Ok((source.pragma_query_value(None, "user_version", |row| row.get(0))?, integrity_status, source))
    };
    let (version, integrity_status, source) =
        inspect_backup().map_err(|error: rusqlite::Error| to_store_error(&error))?;
    check_format_version(backup, version)?;
    if integrity_status != "ok" {
        return Err(to_store_error(&format_args!("it is damaged ({integrity_status})")));
    }
    delete_partial_copies(data_dir, &lock);
    write_backup(&source, &temporary_path)?;
    let replaced_path = data_dir.join(now.strftime("replaced-%Y%m%dT%H%M%S%.3f.sqlite").to_string());
    let had_database = path.exists();
    for suffix in ["", "-wal", "-shm"] {
        let [old_path, new_path] =
            [&path, &replaced_path].map(|base_path| PathBuf::from(format!("{}{suffix}", base_path.display())));
        if old_path.exists() {
            fs::rename(old_path, new_path).map_err(|error| to_store_error(&error))?;
        }
    }
    _ = fs::remove_file(data_dir.join(OPEN_MARKER_FILE));
    fs::rename(temporary_path, path)
        .and_then(|()| File::open(data_dir)?.sync_all())
        .map_err(|error| to_store_error(&error))?;
    Ok(had_database.then_some(replaced_path))
}

pub fn open_read_only(data_dir: &Path) -> Result<Connection> {
    let flags = OpenFlags::SQLITE_OPEN_READ_ONLY | OpenFlags::SQLITE_OPEN_NO_MUTEX;
    Ok(Connection::open_with_flags(data_dir.join(DATABASE_FILE), flags)?)
}

fn apply_migrations(database: &mut Connection, found_version: u32) -> rusqlite::Result<()> {
    // FULL syncs the log at each commit, and `fullfsync` makes macOS also flush the drive's cache.
    database.execute_batch(
        "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA fullfsync = ON;
         PRAGMA journal_size_limit = 67108864;",
    )?;
    for (version, migration) in (1..).zip(MIGRATIONS).skip(found_version as usize) {
        let transaction = database.transaction()?;
        transaction.execute_batch(migration)?;
        transaction.pragma_update(None, "user_version", version)?;
        transaction.commit()?;
    }
    Ok(())
}
