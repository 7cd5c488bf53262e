//! Resolves the settings of the client and admin listeners.

use std::net::SocketAddr;
use std::path::Path;

use spendstop_core::setting::{Patterns, SettingsError, Switch};

use super::file::{ListenAddress, SettingsFile, TlsFiles};
use crate::tls::TlsIdentity;

/// The validated listener settings.
#[derive(Debug)]
pub struct ServerSettings {
    pub listen: SocketAddr,
    pub admin_listen: SocketAddr,
    pub tls: Option<TlsIdentity>,
    pub admin_tls: Option<TlsIdentity>,
    pub cors_origins: Option<Patterns>,
    pub max_connections: u64,
    pub max_buffered_bytes: u64,
}

impl ServerSettings {
    pub(super) fn resolve(file: &SettingsFile, base_dir: &Path) -> Result<Self, SettingsError> {
        let load_tls = |setting_name, files: &TlsFiles| {
            TlsIdentity::load(&base_dir.join(&files.certificate), &base_dir.join(&files.key))
                .map_err(|message| SettingsError::new(&[setting_name], message))
        };
        let tls = file.tls.as_ref().map(|files| load_tls("tls", files)).transpose()?;
        let admin_tls = match &file.admin_tls {
            Some(Switch::Off) => None,
            Some(Switch::Configured(files)) => Some(load_tls("admin_tls", files)?),
            Some(Switch::On) if tls.is_none() => {
                return Err(SettingsError::new(
                    &["admin_tls"],
                    "`admin_tls = true` requires `tls`, or a table with `certificate` and `key`",
                ));
            }
            _ => tls.clone(),
        };
        let origins = file.cors_origins.iter().map(|origin| origin.trim().trim_end_matches('/').to_ascii_lowercase());
        let origins: Vec<_> = origins.collect();
        if origins
            .iter()
            .any(|origin| origin != "*" && origin.split_once("://").is_none_or(|(_, host)| host.contains('/')))
        {
            return Err(SettingsError::new(
                &["cors_origins"],
                r#"an origin must be a scheme and a host, such as "https://app.example.com""#,
            ));
        }
        let address_or_default = |address: &Option<ListenAddress>, default_port| {
            address.as_ref().map_or(([127, 0, 0, 1], default_port).into(), |address| address.0)
        };
        Ok(Self {
            listen: address_or_default(&file.listen, 4000),
            admin_listen: address_or_default(&file.admin_listen, 4001),
            tls,
            admin_tls,
            cors_origins: (!origins.is_empty()).then(|| origins.into()),
            max_connections: file.max_connections.map_or(10_000, |count| count.0),
            max_buffered_bytes: file.max_buffered_bytes.map_or(1 << 30, |size| size.0),
        })
    }
}
