//! The files in the data directory that give the CLI access to a running gateway: admin tokens and admin address.

use std::fs;
use std::io::Write;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use spendstop_gateway::http_client::HttpClient;
use spendstop_gateway::secret;
use spendstop_gateway::tls::TlsIdentity;

pub const ADMIN_TOKEN: TokenSource = TokenSource { env_var: "SPENDSTOP_ADMIN_TOKEN", file_name: "admin-token" };
pub const READ_ONLY_TOKEN: TokenSource = TokenSource { env_var: "SPENDSTOP_READ_TOKEN", file_name: "read-token" };
const LISTENER_FILE: &str = "admin-address";
const MIN_TOKEN_LENGTH: usize = 16;

/// The tokens that the admin listener accepts.
pub struct Tokens {
    pub admin: String,
    pub read_only: String,
}

/// The environment variable and the file in the data directory that a token is read from.
#[derive(Clone, Copy)]
pub struct TokenSource {
    pub env_var: &'static str,
    file_name: &'static str,
}

impl TokenSource {
    pub fn get_file_path(self, data_dir: &Path) -> PathBuf {
        data_dir.join(self.file_name)
    }

    /// Reads the token from the environment variable, or else from the file in `data_dir`.
    pub fn find_token(self, data_dir: &Path) -> Option<String> {
        let parse_token = |text: String| Some(text.trim().to_owned()).filter(|token| !token.is_empty());
        let read_from_file = || fs::read_to_string(self.get_file_path(data_dir)).ok().and_then(parse_token);
        std::env::var(self.env_var).ok().and_then(parse_token).or_else(read_from_file)
    }

    /// Generates a token and writes it to `data_dir` if none exists.
    pub fn find_or_create_token(self, data_dir: &Path) -> anyhow::Result<String> {
        if let Some(token) = self.find_token(data_dir) {
            ensure!(
                token.len() >= MIN_TOKEN_LENGTH,
                "the admin token must have at least {MIN_TOKEN_LENGTH} characters ({})",
                self.env_var
            );
            return Ok(token);
        }
        let token = secret::generate_secret("ssa-");
        write_private_file(&self.get_file_path(data_dir), &token)?;
        Ok(token)
    }
}

/// Writes the admin listener's address and certificate to `data_dir`.
///
/// The CLI cannot use the configured certificate file, which may have been renewed but not yet reloaded.
pub fn record_listener(data_dir: &Path, address: SocketAddr, tls: Option<&TlsIdentity>) -> anyhow::Result<()> {
    let path = data_dir.join(LISTENER_FILE);
    let certificate = tls.map(|tls| hex::encode(&tls.certificate));
    let contents =
        [to_connect_address(address).to_string()].into_iter().chain(certificate).collect::<Vec<_>>().join("\n");
    // Skip an unchanged file, so that the gateway can start on a full disk.
    if fs::read_to_string(&path).is_ok_and(|existing_contents| existing_contents.trim() == contents) {
        return Ok(());
    }
    write_private_file(&path, &contents)
}

/// Returns a client for the listener that [`record_listener`] recorded.
pub fn find_listener(data_dir: &Path) -> Option<HttpClient> {
    let contents = fs::read_to_string(data_dir.join(LISTENER_FILE)).ok()?;
    let mut lines = contents.lines();
    let address = lines.next()?.parse().ok()?;
    let certificate = lines.next().map(hex::decode).transpose().ok()?;
    Some(HttpClient::for_local_listener(address, certificate.as_deref()))
}

/// Replaces a wildcard bind address with the loopback address.
pub fn to_connect_address(address: SocketAddr) -> SocketAddr {
    match address {
        _ if !address.ip().is_unspecified() => address,
        SocketAddr::V4(_) => (Ipv4Addr::LOCALHOST, address.port()).into(),
        SocketAddr::V6(_) => (Ipv6Addr::LOCALHOST, address.port()).into(),
    }
}

fn write_private_file(path: &Path, line: &str) -> anyhow::Result<()> {
    let file = fs::File::options().write(true).create(true).truncate(true).mode(0o600).open(path);
    file.and_then(|mut file| writeln!(file, "{line}")).with_context(|| format!("cannot write {}", path.display()))
}
