//! The `records` table, and the `unfiled` table in which puts are staged.

use rusqlite::{Connection, OptionalExtension, params};

use crate::Result;
use crate::cache::{self, KeyIndex};
use crate::records::{RawRecord, ScanQuery};

pub fn get(database: &Connection, kind: &str, id: &str) -> rusqlite::Result<Option<Vec<u8>>> {
    let mut select = database.prepare_cached("SELECT value FROM records WHERE kind = ? AND id = ?")?;
    select.query_row([kind, id], |row| row.get(0)).optional()
}

pub fn scan(database: &Connection, kind: &str, query: &ScanQuery) -> rusqlite::Result<Vec<(String, Vec<u8>)>> {
    let order = if query.is_descending { "DESC" } else { "ASC" };
    let (start, end) = query.id_range();
    let sql = format!("SELECT id, value FROM records WHERE kind = ? AND id >= ? AND id < ? ORDER BY id {order}");
    database.prepare_cached(&sql)?.query_map([kind, &start, &end], |row| row.try_into())?.take(query.limit).collect()
}

pub fn stage(database: &Connection, record: &RawRecord) -> rusqlite::Result<()> {
    execute_write(database, "INSERT INTO unfiled VALUES (?,?,?,?,?)", record)
}

pub fn compare_and_swap(database: &Connection, record: &RawRecord, expected: Option<&[u8]>) -> rusqlite::Result<bool> {
    merge_staged(database)?;
    if get(database, &record.kind, &record.id)?.as_deref() != expected {
        return Ok(false);
    }
    match record.value {
        Some(_) => execute_write(database, "REPLACE INTO records VALUES (?,?,?,?,?)", record)?,
        None => _ = database.execute("DELETE FROM records WHERE kind = ? AND id = ?", (&record.kind, &record.id))?,
    }
    Ok(true)
}

fn execute_write(
    database: &Connection,
    sql: &str,
    RawRecord { kind, id, owner, expires_at_ms, value, .. }: &RawRecord,
) -> rusqlite::Result<()> {
    database.prepare_cached(sql)?.execute(params![kind, id, owner, expires_at_ms, value]).map(drop)
}

pub fn merge_staged(database: &Connection) -> rusqlite::Result<()> {
    let mut upsert = database.prepare_cached(
        "INSERT INTO records SELECT * FROM unfiled WHERE true ORDER BY kind, id, rowid ON CONFLICT DO UPDATE SET
             value = excluded.value, expires = max(expires, excluded.expires)
         WHERE owner IS excluded.owner",
    )?;
    // Even an empty DELETE writes a page, which would make the commit sync.
    if database.prepare_cached("SELECT 1 FROM unfiled")?.exists([])? {
        upsert.execute([])?;
        database.prepare_cached("DELETE FROM unfiled")?.execute([])?;
    }
    Ok(())
}

pub fn load_key_index(database: &Connection) -> Result<KeyIndex> {
    let mut key_index = KeyIndex::default();
    for kind in cache::FULLY_CACHED_KINDS {
        for (id, value) in scan(database, kind, &ScanQuery { limit: usize::MAX, ..ScanQuery::default() })? {
            key_index.apply_change(kind, &id, Some(&value))?;
        }
    }
    Ok(key_index)
}
