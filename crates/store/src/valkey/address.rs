//! The address of a shared store, parsed from the `store` setting.

use std::fmt;
use std::str::FromStr;

use percent_encoding::percent_decode_str;

const URL_SYNTAX_ERROR: &str = "write `store` as redis://[USER:PASSWORD@]HOST[:PORT][/DB], with rediss:// for TLS, or as \
                    redis+sentinel://[USER:PASSWORD@]HOST[:PORT],HOST[:PORT]/NAME[/DB]";

#[derive(Clone, Default, PartialEq, Eq)]
pub struct Address {
    pub(super) uses_tls: bool,
    /// The server, some nodes of its cluster, or its sentinels.
    pub(super) hosts: Vec<(String, u16)>,
    /// The primary's name in the sentinels' configuration.
    pub(super) service: Option<String>,
    pub(super) user: Option<String>,
    pub password: Option<String>,
    pub(super) database: i64,
    /// Set by `?durable=trust`, which skips the durability check for a managed service that hides its configuration.
    pub(super) is_trusted: bool,
}

impl FromStr for Address {
    type Err = &'static str;

    /// The error never includes `text`, which may contain a password.
    fn from_str(text: &str) -> Result<Self, &'static str> {
        let (scheme, remainder) = text.trim().split_once("://").ok_or(URL_SYNTAX_ERROR)?;
        let scheme = scheme.to_ascii_lowercase();
        let (base_scheme, has_sentinels) =
            scheme.strip_suffix("+sentinel").map_or((&*scheme, false), |base_scheme| (base_scheme, true));
        let uses_tls = match base_scheme {
            "redis" | "valkey" => false,
            "rediss" | "valkeys" => true,
            _ => return Err(URL_SYNTAX_ERROR),
        };
        let (credentials, remainder) = remainder.rsplit_once('@').unwrap_or(("", remainder));
        let (remainder, query) = remainder.split_once('?').unwrap_or((remainder, ""));
        let is_trusted = match query {
            "" => false,
            "durable=trust" => true,
            _ => return Err("the only option of `store` is ?durable=trust"),
        };
        let mut parts = remainder.trim_end_matches('/').split('/');
        let default_port = if has_sentinels { 26379 } else { 6379 };
        let hosts = parts.next().unwrap_or_default().split(',').map(|host| parse_host(host.trim(), default_port));
        let hosts = hosts.collect::<Option<_>>().ok_or(URL_SYNTAX_ERROR)?;
        let service = has_sentinels.then(|| parts.next().map(str::to_owned).ok_or(URL_SYNTAX_ERROR)).transpose()?;
        let database = parts.next().map_or(Ok(0), str::parse::<u16>).ok().filter(|_| parts.next().is_none());
        let percent_decode = |part: &str| {
            Some(percent_decode_str(part).decode_utf8_lossy().into_owned()).filter(|value| !value.is_empty())
        };
        let (user, password) = credentials.split_once(':').unwrap_or((credentials, ""));
        let user = percent_decode(user);
        let password = percent_decode(password);
        let database = database.ok_or(URL_SYNTAX_ERROR)?.into();
        Ok(Self { uses_tls, hosts, service, user, password, database, is_trusted })
    }
}

pub(super) fn parse_host(text: &str, default_port: u16) -> Option<(String, u16)> {
    let (host, port) = match text.rsplit_once(':').filter(|_| !text.ends_with(']')) {
        Some((host, port)) => (host, port.parse().ok()?),
        None => (text, default_port),
    };
    (!host.is_empty()).then(|| (host.trim_matches(['[', ']']).to_owned(), port))
}

/// Omits the user and the password.
impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let format_host = |(host, port): &(String, u16)| match host.contains(':') {
            true => format!("[{host}]:{port}"),
            false => format!("{host}:{port}"),
        };
        let tls_suffix = if self.uses_tls { "s" } else { "" };
        let hosts = self.hosts.iter().map(format_host).collect::<Vec<_>>().join(",");
        match &self.service {
            Some(service) => write!(f, "redis{tls_suffix}+sentinel://{hosts}/{service}")?,
            None => write!(f, "redis{tls_suffix}://{hosts}")?,
        }
        if self.database == 0 { Ok(()) } else { write!(f, "/{}", self.database) }
    }
}

impl fmt::Debug for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parses_each_url_form_and_displays_it_without_credentials() {
        for (url, expected) in [
            ("redis://localhost", "redis://localhost:6379"),
            ("VALKEYS://app:p%40ss/w@rd@[::1]:7000/2/", "rediss://[::1]:7000/2"),
            ("redis+sentinel://:secret@a, b:5000/primary", "redis+sentinel://a:26379,b:5000/primary"),
        ] {
            assert_eq!(url.parse::<Address>().unwrap().to_string(), expected);
        }
        assert_eq!("redis://:p%40ss@a".parse::<Address>().unwrap().password.as_deref(), Some("p@ss"));
        for invalid_url in
            ["localhost:6379", "http://a", "redis://", "redis://a:x", "redis+sentinel://a", "redis://a?b"]
        {
            assert!(invalid_url.parse::<Address>().is_err(), "{invalid_url}");
        }
    }
}
