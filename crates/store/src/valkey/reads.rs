//! Reads that do not need the script. Each is paginated, so that the server keeps serving holds in between.

use std::collections::{BTreeMap, HashMap};

use redis::{Connection, cmd};
use spendstop_core::window::{Millis, NEVER};
use tokio::sync::mpsc;

use super::command::BucketMove;
use super::format::{self, KEY_PREFIX, prefixed_key};
use super::script_connection::NODE_TIMEOUT_MS;
use super::stored_call::{StoredCall, decode_log_entry};
use crate::backend::{NodeInfo, TransferItem, send_chunk};
use crate::cache::{self, KeyIndex};
use crate::migrate::MIGRATION_KIND;
use crate::records::{RawRecord, ScanQuery};
use crate::rollups::RollupRow;
use crate::scopes::parse_scope;
use crate::time_zone::ExpiryMapping;
use crate::{CallPage, CallQuery, CallRecord, Result};

const CHUNK_SIZE: usize = 500;
/// The maximum number of calls that one page of the log scans.
const MAX_SCANNED_CALLS: usize = 30_000;

/// A stream entry's ID and fields.
type LogEntry = (String, HashMap<String, Vec<u8>>);

/// Returns the fields of `hash` that start with `prefix`. The map removes the duplicates that HSCAN may return.
fn scan_hash(connection: &mut Connection, hash: &str, prefix: &str) -> Result<BTreeMap<String, Vec<u8>>> {
    let pattern: String = prefix.chars().flat_map(|character| ['\\', character]).chain(['*']).collect();
    let mut cursor = 0;
    let mut fields = BTreeMap::new();
    loop {
        let mut scan = cmd("HSCAN");
        scan.arg(prefixed_key(hash)).arg(cursor).arg("MATCH").arg(&pattern).arg("COUNT").arg(2 * CHUNK_SIZE);
        let (next_cursor, page): (u64, Vec<(String, Vec<u8>)>) = scan.query(connection)?;
        fields.extend(page);
        match next_cursor {
            0 => return Ok(fields),
            next_cursor => cursor = next_cursor,
        }
    }
}

/// Returns the names of all of spendstop's keys, without `KEY_PREFIX`.
fn scan_key_names(connection: &mut Connection) -> Result<Vec<String>> {
    let mut scan = cmd("SCAN");
    scan.cursor_arg(0).arg("MATCH").arg(format!("{KEY_PREFIX}*")).arg("COUNT").arg(CHUNK_SIZE);
    let mut names =
        scan.iter::<String>(connection)?.map(|key| Ok(key?.split_off(KEY_PREFIX.len()))).collect::<Result<Vec<_>>>()?;
    names.sort_unstable();
    names.dedup();
    Ok(names)
}

/// Finds the buckets whose expiry `mapping` changes.
pub fn list_bucket_moves(connection: &mut Connection, mut mapping: ExpiryMapping) -> Result<Vec<BucketMove>> {
    let mut bucket_moves = Vec::new();
    let mut account_names = scan_key_names(connection)?;
    account_names.retain(|name| name.starts_with("account:"));
    for names in account_names.chunks(CHUNK_SIZE) {
        let keys: Vec<_> = names.iter().map(|name| prefixed_key(name)).collect();
        let values: Vec<Option<Vec<u8>>> = cmd("MGET").arg(keys).query(connection)?;
        for (name, value) in names.iter().zip(values) {
            let Some(value) = value else { continue };
            let (kind, scope_name) =
                name["account:".len()..].split_once('/').ok_or_else(format::corrupt_value_error)?;
            let scope = parse_scope(kind, scope_name)?;
            format::read_account(&value, |window, previous_expiry, balance| {
                let new_expiry = mapping.find_new_expiry(window, previous_expiry);
                bucket_moves.extend(new_expiry.map(|new_expiry| BucketMove {
                    scope: scope.clone(),
                    window,
                    spent: balance.spent,
                    previous_expiry,
                    new_expiry,
                }));
            })?;
        }
    }
    Ok(bucket_moves)
}

pub fn load_key_index(connection: &mut Connection) -> Result<KeyIndex> {
    let mut key_index = KeyIndex::default();
    for kind in cache::FULLY_CACHED_KINDS {
        for (id, value) in scan_hash(connection, &format!("records:{kind}"), "")? {
            key_index.apply_change(kind, &id, Some(format::split_record_value(&value).1))?;
        }
    }
    Ok(key_index)
}

fn get_record_values(connection: &mut Connection, kind: &str, ids: &[String]) -> Result<Vec<Option<Vec<u8>>>> {
    let mut values = Vec::new();
    for ids in ids.chunks(CHUNK_SIZE) {
        let stored_values: Vec<Option<Vec<u8>>> =
            cmd("HMGET").arg(prefixed_key(&format!("records:{kind}"))).arg(ids).query(connection)?;
        values.extend(
            stored_values.iter().map(|value| value.as_ref().map(|value| format::split_record_value(value).1.to_vec())),
        );
    }
    Ok(values)
}

pub fn scan_records(connection: &mut Connection, kind: &str, query: &ScanQuery) -> Result<Vec<(String, Vec<u8>)>> {
    let (start, end) = query.id_range();
    let start = format!("[{start}");
    let end = format!("({end}");
    let (command, range_start, range_end) =
        if query.is_descending { ("ZREVRANGEBYLEX", end, start) } else { ("ZRANGEBYLEX", start, end) };
    let limit = i64::try_from(query.limit).unwrap_or(-1);
    let ids: Vec<String> = cmd(command)
        .arg(prefixed_key(&format!("ids:{kind}")))
        .arg(range_start)
        .arg(range_end)
        .arg("LIMIT")
        .arg(0)
        .arg(limit)
        .query(connection)?;
    let values = get_record_values(connection, kind, &ids)?;
    Ok(ids.into_iter().zip(values).filter_map(|(id, value)| Some((id, value?))).collect())
}

/// Returns the nodes whose last heartbeat is within `NODE_TIMEOUT_MS`.
pub fn list_nodes(connection: &mut Connection, now: Millis) -> Result<Vec<NodeInfo>> {
    let decode_node = |value: Vec<u8>| {
        let (heartbeat_bytes, info) = value.split_first_chunk()?;
        serde_json::from_slice(info)
            .ok()
            .filter(|_| now - f64::from_le_bytes(*heartbeat_bytes) as Millis <= NODE_TIMEOUT_MS)
    };
    Ok(scan_hash(connection, "nodes", "")?.into_values().filter_map(decode_node).collect())
}

/// Returns the holds of all nodes. A concurrent adoption could hide a hold from the scan, but it also removes a node, so
/// the scan restarts whenever a node has disappeared.
fn list_holds(connection: &mut Connection) -> Result<Vec<StoredCall>> {
    let mut nodes = scan_hash(connection, "nodes", "")?;
    loop {
        let mut calls = BTreeMap::new();
        for node in nodes.keys() {
            for (reservation_id, hold) in scan_hash(connection, &format!("holds:{node}"), "")? {
                calls.insert(reservation_id, StoredCall::from_hold_bytes(&hold)?);
            }
        }
        let previous_nodes = std::mem::replace(&mut nodes, scan_hash(connection, "nodes", "")?);
        if previous_nodes.keys().all(|node| nodes.contains_key(node)) {
            return Ok(calls.into_values().filter(|call| call.time_ms > 0).collect());
        }
    }
}

fn read_rollup(connection: &mut Connection, rollup: &str, prefix: &str) -> Result<Vec<RollupRow>> {
    let rows = scan_hash(connection, &format!("sheet:{rollup}"), prefix)?;
    rows.into_iter().map(|(name, value)| format::read_rollup_row(rollup, name, &value)).collect()
}

/// Reads the holds before the rollups, so a call that finishes in between is counted twice rather than not at all.
pub fn read_rollups(
    connection: &mut Connection,
    rollup_names: &[String],
    prefix: &str,
) -> Result<(Vec<RollupRow>, Vec<CallRecord>)> {
    let calls = list_holds(connection)?.iter().map(|call| call.to_record(0)).collect();
    let mut rows = Vec::new();
    for name in rollup_names {
        rows.extend(read_rollup(connection, name, prefix)?);
    }
    Ok((rows, calls))
}

/// Returns a chunk of the calls that follow `after_id` in the given order, with their IDs. A stream entry contains
/// several calls, and has the ID of the last one.
fn read_log_chunk(
    connection: &mut Connection,
    after_id: Option<i64>,
    is_descending: bool,
) -> Result<Vec<(i64, StoredCall)>> {
    let mut read_range = |command, range_start: String, range_end, count: usize| -> Result<Vec<LogEntry>> {
        let entries: Vec<redis::Value> = cmd(command)
            .arg(prefixed_key("log"))
            .arg(range_start)
            .arg(range_end)
            .arg("COUNT")
            .arg(count)
            .query(connection)?;
        entries
            .into_iter()
            .map(|stream_entry| redis::from_redis_value(stream_entry).map_err(|_| format::corrupt_value_error()))
            .collect()
    };
    let entries = match (is_descending, after_id.map(|after_id| after_id.max(0))) {
        (false, after_id) => read_range("XRANGE", after_id.unwrap_or(0).saturating_add(1).to_string(), "+", 100)?,
        (true, None) => read_range("XREVRANGE", "+".into(), "-", 100)?,
        (true, Some(after_id)) => [
            read_range("XRANGE", after_id.to_string(), "+", 1)?,
            read_range("XREVRANGE", (after_id - 1).max(0).to_string(), "-", 100)?,
        ]
        .concat(),
    };
    let mut calls = Vec::new();
    for (id, fields) in entries {
        let last_id: i64 = id.trim_end_matches("-0").parse().map_err(|_| format::corrupt_value_error())?;
        let stored_calls = decode_log_entry(fields.get("calls").ok_or_else(format::corrupt_value_error)?)?;
        calls.extend(stored_calls.into_iter().map(|call| (last_id - call.id_offset, call)));
    }
    calls.retain(|&(id, _)| after_id.is_none_or(|after_id| if is_descending { id < after_id } else { id > after_id }));
    calls.sort_by_key(|&(id, _)| if is_descending { -id } else { id });
    let reservation_ids: Vec<_> = calls.iter().map(|(_, call)| call.reservation_id.to_string()).collect();
    for ((_, call), correction) in
        calls.iter_mut().zip(get_record_values(connection, format::CORRECTION_KIND, &reservation_ids)?)
    {
        if let Some(correction) = correction {
            call.result = format::decode(&correction)?;
        }
    }
    Ok(calls)
}

pub fn get_call(connection: &mut Connection, id: i64) -> Result<Option<StoredCall>> {
    let first_call = read_log_chunk(connection, Some(id.saturating_sub(1)), false)?.into_iter().next();
    Ok(first_call.filter(|(call_id, _)| *call_id == id).map(|(_, call)| call))
}

pub fn read_page(connection: &mut Connection, query: &CallQuery, since_ms: Millis) -> Result<CallPage> {
    let mut page = CallPage { calls: Vec::new(), next: query.after };
    let mut scanned_count = 0;
    while scanned_count < MAX_SCANNED_CALLS {
        let calls = read_log_chunk(connection, page.next, query.newest_first)?;
        if calls.is_empty() {
            return Ok(CallPage { next: None, ..page });
        }
        for (id, call) in calls {
            page.next = Some(id);
            scanned_count += 1;
            page.calls.extend(Some(call.to_record(id)).filter(|call| query.matches(call, since_ms)));
            if page.calls.len() == query.page_size() {
                return Ok(page);
            }
        }
    }
    Ok(page)
}

/// Every remaining hold must belong to a deferred call.
pub fn export_items(connection: &mut Connection, sender: &mpsc::Sender<Vec<TransferItem>>) -> Result<()> {
    let send = |items| send_chunk(sender, items);
    for name in scan_key_names(connection)? {
        match name.split_once(':').unwrap_or_default() {
            ("records", kind) if kind != format::CORRECTION_KIND => {
                for page in Vec::from_iter(scan_hash(connection, &name, "")?).chunks(CHUNK_SIZE) {
                    let members: Vec<_> = page.iter().map(|(id, _)| format!("{kind}:{id}")).collect();
                    let expiries: Vec<Option<f64>> =
                        cmd("ZMSCORE").arg(prefixed_key("expiries")).arg(members).query(connection)?;
                    send(
                        page.iter()
                            .zip(expiries)
                            .map(|((id, value), expires_at_ms)| to_transfer_item(kind, id, value, expires_at_ms))
                            .collect(),
                    )?;
                }
            }
            ("sheet", name) => {
                send(read_rollup(connection, name, "")?.into_iter().map(TransferItem::Rollup).collect())?
            }
            ("account", account) => {
                let (kind, scope_name) = account.split_once('/').ok_or_else(format::corrupt_value_error)?;
                let scope = parse_scope(kind, scope_name)?;
                let mut items = Vec::new();
                if let Some(value) = cmd("GET").arg(prefixed_key(&name)).query::<Option<Vec<u8>>>(connection)? {
                    format::read_account(&value, |window, expires_at_ms, balance| {
                        items.push(TransferItem::Bucket(scope.clone(), window, expires_at_ms, balance.spent))
                    })?;
                }
                send(items)?;
            }
            _ => {}
        }
    }
    let mut last_id = 0;
    while let calls @ [.., (id, _)] = &read_log_chunk(connection, Some(last_id), false)?[..] {
        send(calls.iter().map(|(id, call)| TransferItem::Call(call.to_record(*id), None)).collect())?;
        last_id = *id;
    }
    send(
        (last_id + 1..)
            .zip(list_holds(connection)?)
            .map(|(id, call)| TransferItem::Call(call.to_record(id), call.note))
            .collect(),
    )
}

fn to_transfer_item(kind: &str, id: &str, value: &[u8], expires_at_ms: Option<f64>) -> TransferItem {
    let (owner, value) = format::split_record_value(value);
    TransferItem::Record(RawRecord {
        kind: kind.to_owned().into(),
        id: id.to_owned(),
        value: Some(value.to_vec()),
        owner: (!owner.is_empty()).then(|| String::from_utf8_lossy(owner).into()),
        expires_at_ms: expires_at_ms.map_or(NEVER, |expires_at_ms| expires_at_ms as Millis),
        is_broadcast: false,
    })
}

/// Retains the store's ID, so that it still matches the gateways' checkpoints.
pub fn erase_data(connection: &mut Connection) -> Result<()> {
    let is_retained = |name: &String| match name.split_once(':') {
        Some((family, kind)) => family == "node" || (matches!(family, "records" | "ids") && kind == MIGRATION_KIND),
        None => name == "meta" || name == "nodes",
    };
    let deleted_keys: Vec<_> =
        scan_key_names(connection)?.iter().filter(|name| !is_retained(name)).map(|name| prefixed_key(name)).collect();
    deleted_keys.chunks(CHUNK_SIZE).try_for_each(|keys| cmd("UNLINK").arg(keys).exec(connection))?;
    Ok(cmd("HSET").arg(prefixed_key("meta")).arg("calls").arg(0).exec(connection)?)
}
