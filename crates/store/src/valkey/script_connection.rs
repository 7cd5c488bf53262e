//! The connection that runs the script. It connects on demand, and only to a server that is configured to be durable.

use std::time::{Duration, Instant};

use redis::{Connection, Value, cmd};
use spendstop_core::window::Millis;

use super::{Address, connect, format};
use crate::{Result, StoreError};

const SCRIPT: &str = concat!(
    include_str!("script/checks.lua"),
    include_str!("script/windows.lua"),
    include_str!("script/accounts.lua"),
    include_str!("script/reservations.lua"),
    include_str!("script/records.lua"),
    include_str!("script/apply.lua"),
);
/// A node that sends no heartbeat for this long is marked dead. The script gets this constant under the same name.
pub const NODE_TIMEOUT_MS: Millis = 10_000;
const DURABILITY_CHECK_INTERVAL: Duration = Duration::from_secs(5);
/// Within this time the sentinels announce a promoted replica, so a replica that is still missing is down.
const FAILOVER_TIMEOUT: Duration = Duration::from_secs(5);
const REPLICA_ACK_TIMEOUT_MS: u64 = 1_000;

pub struct ScriptConnection {
    pub address: Address,
    /// The connection, and when the server's durability settings were last checked.
    connection: Option<(Connection, Instant)>,
    script_digest: String,
    /// Every replica must acknowledge each write, because an unreachable one may be being promoted to primary.
    required_replica_count: i64,
    /// When fewer than `required_replica_count` replicas first acknowledged a write.
    under_replicated_since: Option<Instant>,
}

impl ScriptConnection {
    pub fn new(address: Address) -> Self {
        Self {
            address,
            connection: None,
            script_digest: String::new(),
            required_replica_count: 0,
            under_replicated_since: None,
        }
    }

    pub fn disconnect(&mut self) {
        self.connection = None;
    }

    pub fn ensure_connected(&mut self) -> Result<&mut Connection> {
        let (mut connection, mut checked_at) = match self.connection.take() {
            Some((connection, checked_at)) => {
                (connection, Some(checked_at).filter(|checked_at| checked_at.elapsed() < DURABILITY_CHECK_INTERVAL))
            }
            None => {
                let mut connection = connect::connect_to_primary(&self.address)?;
                let script = format!("local NODE_TIMEOUT_MS = {NODE_TIMEOUT_MS} {SCRIPT}");
                self.script_digest = cmd("SCRIPT").arg("LOAD").arg(script).query(&mut connection)?;
                (connection, None)
            }
        };
        if checked_at.is_none() {
            let replica_count = connect::check_durability(&mut connection, &self.address)?;
            let can_decrease = self.under_replicated_since.is_some_and(|since| since.elapsed() > FAILOVER_TIMEOUT);
            self.required_replica_count = replica_count.max(if can_decrease {
                self.required_replica_count.min(1)
            } else {
                self.required_replica_count
            });
        }
        Ok(&mut self.connection.insert((connection, *checked_at.get_or_insert_with(Instant::now))).0)
    }

    /// Runs the script, and returns its response once the required replicas have acknowledged its writes.
    pub fn run_script<'a>(&mut self, arguments: impl Iterator<Item = &'a Vec<u8>>) -> Result<Vec<Value>> {
        self.ensure_connected()?;
        let mut pipeline = redis::pipe();
        pipeline.cmd("EVALSHA").arg(&self.script_digest).arg(1).arg(format::prefixed_key("meta"));
        arguments.for_each(|argument| _ = pipeline.arg(argument));
        if self.required_replica_count > 0 {
            pipeline.cmd("WAIT").arg(self.required_replica_count).arg(REPLICA_ACK_TIMEOUT_MS);
        }
        let mut responses: Vec<Value> = pipeline.query(self.ensure_connected()?)?;
        let Value::Array(script_response) = responses.swap_remove(0) else { return Err(format::corrupt_value_error()) };
        if let [Value::Int(ack_count)] = responses[..]
            && ack_count < self.required_replica_count
        {
            self.under_replicated_since.get_or_insert_with(Instant::now);
            let quantifier = if ack_count == 0 { "no" } else { "not every" };
            return Err(StoreError::Unreachable(format!(
                "{quantifier} replica of the store acknowledged the write, so a failover could lose it"
            )));
        }
        self.under_replicated_since = None;
        Ok(script_response)
    }
}
