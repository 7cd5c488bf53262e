//! The format of a run's key: the prefix, the run's ID, a hyphen and a secret.

use crate::secret::{self, RUN_KEY_PREFIX};

const MAX_RUN_ID_BYTES: usize = 512;

pub fn generate_run_key(run_id: &str) -> String {
    secret::generate_secret(&format!("{RUN_KEY_PREFIX}{run_id}-"))
}

/// Returns `None` if `key` does not have the format of a run's key.
pub fn parse_run_id(key: &str) -> Option<&str> {
    let (run_id, _secret) = key.strip_prefix(RUN_KEY_PREFIX)?.rsplit_once('-')?;
    (run_id.len() <= MAX_RUN_ID_BYTES).then_some(run_id)
}
