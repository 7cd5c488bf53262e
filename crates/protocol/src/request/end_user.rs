//! Derives a stable end user from the ID that a client sends.

use serde::Deserialize;

/// Claude Code's `metadata.user_id`. The account is empty unless the person is signed in.
#[derive(Deserialize)]
struct ClaudeCodeUser<'a> {
    #[serde(default)]
    account_uuid: &'a str,
    #[serde(default)]
    device_id: &'a str,
}

/// Returns the account, or else the device, of a Claude Code user ID. Any other ID is returned unchanged.
///
/// Claude Code's ID also contains a session ID, which would give each session a new per-user quota.
pub fn normalize_user_id(user_id: String) -> String {
    let user = if user_id.starts_with('{') { serde_json::from_str(&user_id).ok() } else { parse_legacy_id(&user_id) };
    let stable_id = user.and_then(|user| [user.account_uuid, user.device_id].into_iter().find(|id| !id.is_empty()));
    stable_id.map(str::to_owned).unwrap_or(user_id)
}

/// Parses `user_DEVICE_account_ACCOUNT_session_SESSION`, which older versions send.
fn parse_legacy_id(user_id: &str) -> Option<ClaudeCodeUser<'_>> {
    let (device_id, suffix) = user_id.strip_prefix("user_")?.split_once("_account_")?;
    let (account_uuid, _session_id) = suffix.split_once("_session_")?;
    Some(ClaudeCodeUser { account_uuid, device_id })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn removes_session_from_claude_code_ids() {
        for (user_id, expected) in [
            (r#"{"device_id":"d1","account_uuid":"","session_id":"s1"}"#, "d1"),
            (r#"{"device_id":"d1","account_uuid":"a1","session_id":"s2"}"#, "a1"),
            ("user_d1_account__session_s3", "d1"),
            ("user_d1_account_a1_session_s4", "a1"),
        ] {
            assert_eq!(normalize_user_id(user_id.to_owned()), expected);
        }
    }

    #[test]
    fn keeps_other_ids() {
        for user_id in ["", "ann", "user_7", "user_7_account_9", r#"{"id":7}"#, r#"{"device_id":7}"#, "{"] {
            assert_eq!(normalize_user_id(user_id.to_owned()), user_id);
        }
    }
}
