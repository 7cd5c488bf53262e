//! Connects to the primary that holds spendstop's keys, and checks that it is configured to be durable.
//!
//! All keys are in one slot, so a plain connection also works for a cluster. The library's cluster client would retry
//! commands automatically, and would hide which server had applied them.

use std::collections::HashMap;
use std::time::Duration;

use redis::{Connection, ConnectionAddr, IntoConnectionInfo, RedisConnectionInfo, RedisError, RedisResult, cmd};

use super::address::{Address, parse_host};
use super::format;
use crate::{Result, StoreError};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(1);
pub const RESPONSE_TIMEOUT: Duration = Duration::from_secs(3);

impl From<RedisError> for StoreError {
    fn from(error: RedisError) -> Self {
        match error.kind() {
            redis::ErrorKind::AuthenticationFailed => Self::Failed("the store refused the password".to_owned()),
            _ if error.code() == Some("NOAUTH") => {
                Self::Failed("the store needs a password; put it in `store` or SPENDSTOP_STORE_PASSWORD".to_owned())
            }
            _ if error.is_timeout() => Self::Unreachable("the store did not respond in time".to_owned()),
            _ => Self::Unreachable(format!("the store cannot be used: {error}")),
        }
    }
}

pub fn connect_to_primary(address: &Address) -> Result<Connection> {
    let mut last_error = StoreError::Unreachable("no host".to_owned());
    for host in &address.hosts {
        match connect_via_host(address, host) {
            Ok(connection) => return Ok(connection),
            Err(error) => last_error = error,
        }
    }
    Err(match last_error {
        StoreError::Unreachable(cause) => StoreError::Unreachable(format!("{cause} ({address})")),
        error => error,
    })
}

fn connect_via_host(address: &Address, host: &(String, u16)) -> Result<Connection> {
    let mut connection = match &address.service {
        None => open_connection(address, host)?,
        Some(service) => {
            let query_sentinel = |credentials: &Address| -> RedisResult<Option<(String, u16)>> {
                cmd("SENTINEL")
                    .arg("get-master-addr-by-name")
                    .arg(service)
                    .query(&mut open_connection(credentials, host)?)
            };
            // Sentinels may or may not have the primary's password.
            let anonymous_address = Address { user: None, password: None, database: 0, ..address.clone() };
            let primary = query_sentinel(&anonymous_address).or_else(|error| match error.code() {
                Some("NOAUTH") => query_sentinel(&Address { database: 0, ..address.clone() }),
                _ => Err(error),
            });
            let to_unknown_service_error =
                || StoreError::Failed(format!("the sentinels have no primary named `{service}`"));
            open_connection(address, &primary?.ok_or_else(to_unknown_service_error)?)?
        }
    };
    if let Err(error) = cmd("EXISTS").arg(format::prefixed_key("meta")).exec(&mut connection) {
        let redirect =
            error.redirect_node().filter(|_| error.code() == Some("MOVED")).map(|(target, _)| target.to_owned());
        let target =
            redirect.map(|target| if target.starts_with(':') { format!("{}{target}", host.0) } else { target });
        connection = open_connection(address, &target.and_then(|target| parse_host(&target, 6379)).ok_or(error)?)?;
    }
    check_role(&mut connection).map(|()| connection)
}

pub fn check_role(connection: &mut Connection) -> Result<()> {
    if read_info(connection, "replication")?.get("role").is_some_and(|role| role != "master") {
        return Err(StoreError::Unreachable(
            "the store is a replica, and `store` must point to the primary".to_owned(),
        ));
    }
    Ok(())
}

fn open_connection(address: &Address, (host, port): &(String, u16)) -> RedisResult<Connection> {
    let host = host.clone();
    let port = *port;
    let server = match address.uses_tls {
        true => ConnectionAddr::TcpTls { host, port, insecure: false, tls_params: None },
        false => ConnectionAddr::Tcp(host, port),
    };
    let mut connection_info = RedisConnectionInfo::default().set_db(address.database).set_skip_set_lib_name();
    if let Some(user) = &address.user {
        connection_info = connection_info.set_username(user);
    }
    if let Some(password) = &address.password {
        connection_info = connection_info.set_password(password);
    }
    let tcp_settings = redis::io::tcp::TcpSettings::default().set_nodelay(true);
    let client = redis::Client::open(
        server.into_connection_info()?.set_redis_settings(connection_info).set_tcp_settings(tcp_settings),
    )?;
    let connection = client.get_connection_with_timeout(CONNECT_TIMEOUT)?;
    connection.set_read_timeout(Some(RESPONSE_TIMEOUT))?;
    connection.set_write_timeout(Some(RESPONSE_TIMEOUT))?;
    Ok(connection)
}

fn read_info(connection: &mut Connection, section: &str) -> Result<HashMap<String, String>> {
    let text: String = cmd("INFO").arg(section).query(connection)?;
    Ok(text.lines().filter_map(|row| row.split_once(':')).map(|(name, value)| (name.into(), value.into())).collect())
}

/// Fails if the server's configuration could lose a write. Returns the number of replicas that could be promoted, each
/// of which must acknowledge every write.
pub fn check_durability(connection: &mut Connection, address: &Address) -> Result<i64> {
    if address.is_trusted {
        return Ok(0);
    }
    let mut get_setting = |name: &str| match cmd("CONFIG").arg("GET").arg(name).query::<Vec<String>>(connection) {
        Ok(mut pair) => Ok(pair.pop().unwrap_or_default()),
        Err(error) if matches!(error.code(), Some("ERR" | "NOPERM")) => Err(StoreError::Failed(
            "the store does not allow CONFIG GET, so its durability cannot be checked; allow that command, or add \
             ?durable=trust to `store` if the service guarantees that it keeps every write"
                .to_owned(),
        )),
        Err(error) => Err(error.into()),
    };
    let mut required_settings =
        vec![("appendonly", "yes"), ("appendfsync", "always"), ("no-appendfsync-on-rewrite", "no")];
    required_settings.extend((get_setting("maxmemory")? != "0").then_some(("maxmemory-policy", "noeviction")));
    let mut missing_settings = Vec::new();
    for (name, value) in required_settings {
        missing_settings.extend((get_setting(name)? != value).then(|| format!("`{name} {value}`")));
    }
    if !missing_settings.is_empty() {
        let message = format!(
            "the store at {address} could lose recorded spend; configure it with {}",
            missing_settings.join(" and ")
        );
        return Err(StoreError::Failed(message));
    }
    let replication = read_info(connection, "replication")?;
    // A backup with `--rdb` connects as a replica too, but never comes online.
    let has_replicas = replication.values().any(|replica_info| replica_info.contains("state=online"));
    // An unresponsive replica stays connected for a minute, so its lag is checked too.
    let is_responsive = |replica_info: &&String| {
        replica_info.contains("state=online")
            && replica_info.split(',').any(|part| matches!(part, "lag=0" | "lag=1" | "lag=2"))
    };
    Ok((replication.values().filter(is_responsive).count() as i64)
        .max((has_replicas || address.service.is_some()).into()))
}
