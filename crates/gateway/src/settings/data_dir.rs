//! Resolves the data directory, and keeps two settings files from sharing the default one.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};

use spendstop_core::setting::SettingsError;
use spendstop_store::{StoreError, create_private_directory};

use super::file::SettingsFile;

/// The file in the default data directory that has the absolute path of the settings file that uses the directory.
const OWNER_FILE: &str = "settings-file";

/// A relative `data_dir` is resolved against the settings file's directory, so a file always selects the same store.
pub fn resolve_data_dir(file: &SettingsFile, settings_path: Option<&Path>) -> Result<PathBuf, SettingsError> {
    let missing_home_error =
        || SettingsError::new(&["data_dir"], "there is no home directory, so `data_dir` must be an absolute path");
    let find_base_dirs = || directories::BaseDirs::new().ok_or_else(missing_home_error);
    Ok(match &file.data_dir {
        None => find_base_dirs()?.data_dir().join("spendstop"),
        Some(data_dir) => match data_dir.strip_prefix("~") {
            Ok(home_relative_path) => find_base_dirs()?.home_dir().join(home_relative_path),
            Err(_) => settings_path.and_then(Path::parent).unwrap_or(Path::new("")).join(data_dir),
        },
    })
}

/// Returns the settings file that owns the default directory `data_dir`, if one does.
pub fn read_owner(data_dir: &Path) -> Option<PathBuf> {
    let text = fs::read_to_string(data_dir.join(OWNER_FILE)).ok()?;
    Some(text.trim_end_matches('\n')).filter(|path| !path.is_empty()).map(PathBuf::from)
}

/// Fails if a settings file other than `settings_path` owns the default directory `data_dir`.
pub fn check_owner(data_dir: &Path, settings_path: &Path) -> Result<(), StoreError> {
    let Some(owner_path) = read_owner(data_dir).filter(|owner_path| !is_same_file(owner_path, settings_path)) else {
        return Ok(());
    };
    Err(StoreError::Invalid(format!(
        "{settings_path} has no `data_dir`, and the default directory has the keys and budgets of {owner_path}. To keep \
         them separate, add `data_dir = \"data\"` at the top of {settings_path}. To share them, add `data_dir = \
         {data_dir:?}`. If the settings file was moved, delete {owner_file}",
        settings_path = settings_path.display(),
        owner_path = owner_path.display(),
        owner_file = data_dir.join(OWNER_FILE).display(),
    )))
}

/// Records `settings_path` as the owner of the default directory `data_dir`, or fails if another file owns it.
pub fn claim_directory(data_dir: &Path, settings_path: &Path) -> Result<(), StoreError> {
    // If the directory is unwritable or the disk is full, the store reports it or tolerates it.
    _ = write_owner_if_absent(data_dir, settings_path);
    check_owner(data_dir, settings_path)
}

fn write_owner_if_absent(data_dir: &Path, settings_path: &Path) -> io::Result<()> {
    // Symbolic links are not resolved, because a mounted or deployed file's target changes with each version.
    let line = format!("{}\n", std::path::absolute(settings_path)?.display());
    create_private_directory(data_dir)?;
    let owner_file = data_dir.join(OWNER_FILE);
    match File::create_new(&owner_file) {
        Ok(mut file) => file.write_all(line.as_bytes()),
        // A crash or a full disk can leave the file empty.
        Err(error) if error.kind() == ErrorKind::AlreadyExists && fs::metadata(&owner_file)?.len() == 0 => {
            fs::write(owner_file, line)
        }
        Err(error) => Err(error),
    }
}

fn is_same_file(owner_path: &Path, settings_path: &Path) -> bool {
    let has_same_path =
        std::path::absolute(settings_path).is_ok_and(|path| path.to_string_lossy() == owner_path.to_string_lossy());
    has_same_path
        || fs::canonicalize(owner_path).is_ok_and(|target| fs::canonicalize(settings_path).ok() == Some(target))
}
