//! Exports the database to another store, and imports another store's data.

use rusqlite::{Connection, Row};
use spendstop_core::window::{NEVER, Window};
use tokio::sync::mpsc;

use super::{aggregates, calls, records};
use crate::backend::{TransferItem, send_chunk};
use crate::migrate::MIGRATION_KIND;
use crate::records::RawRecord;
use crate::{Result, rollups};

const EXPORT_CHUNK_SIZE: usize = 1_000;

/// Every finished call must already be aggregated.
pub fn export_items(database: &Connection, sender: &mpsc::Sender<Vec<TransferItem>>) -> Result<()> {
    let export_query = |sql: &str, convert_row: &dyn Fn(&Row, &mut Vec<TransferItem>) -> Result<()>| {
        let mut select = database.prepare(sql)?;
        let mut items = Vec::new();
        let mut rows = select.query([])?;
        while let Some(row) = rows.next()? {
            convert_row(row, &mut items)?;
            if items.len() >= EXPORT_CHUNK_SIZE {
                send_chunk(sender, std::mem::take(&mut items))?;
            }
        }
        send_chunk(sender, items)
    };
    export_query("SELECT * FROM records", &|row, items| {
        let (kind, id, owner, expires_at_ms, value): (String, _, _, _, _) = row.try_into()?;
        items.push(TransferItem::Record(RawRecord {
            kind: kind.into(),
            id,
            owner,
            expires_at_ms,
            value,
            is_broadcast: false,
        }));
        Ok(())
    })?;
    export_query("SELECT * FROM tallies", &|row, items| {
        aggregates::bucket_from_row(row).map(|(scope, window, expires_at_ms, spent)| {
            items.push(TransferItem::Bucket(scope, window, expires_at_ms, spent))
        })
    })?;
    export_query("SELECT * FROM sums", &|row, items| {
        let rollup_row = aggregates::rollup_from_row(row)?;
        if let Some((scope, spent)) = rollup_row.to_on_demand_spend() {
            items.push(TransferItem::Bucket(scope, Window::Total, NEVER, spent));
        }
        items.push(TransferItem::Rollup(rollup_row));
        Ok(())
    })?;
    export_query("SELECT calls.*, note FROM calls LEFT JOIN jobs USING (id) ORDER BY id", &|row, items| {
        items.push(TransferItem::Call(calls::from_row(row)?, row.get("note")?));
        Ok(())
    })
}

pub fn import_item(database: &Connection, item: &TransferItem) -> rusqlite::Result<()> {
    match item {
        TransferItem::Record(record) => records::stage(database, record),
        TransferItem::Rollup(rollup_row) => aggregates::add_rollup_row(database, rollup_row),
        // The imported rollups include the spend of these scopes.
        TransferItem::Bucket(scope, ..) if rollups::is_loaded_on_demand(scope) => Ok(()),
        &TransferItem::Bucket(ref scope, window, expires_at_ms, spent) => {
            aggregates::add_bucket(database, (scope, window, expires_at_ms, spent), 1)
        }
        TransferItem::Call(call, note) => {
            calls::CallStatements::new(database)?.insert_call(call)?;
            if call.is_in_flight() {
                database.execute("INSERT INTO jobs VALUES (?, ?)", (call.id, note))?;
                database.execute("INSERT INTO skipped VALUES (?)", [call.id])?;
            }
            database.prepare_cached("UPDATE summed SET through = ?")?.execute([call.id]).map(drop)
        }
    }
}

pub fn erase_data(database: &Connection) -> rusqlite::Result<()> {
    database.execute("DELETE FROM records WHERE kind != ?", [MIGRATION_KIND])?;
    database.execute_batch(
        "DELETE FROM calls; DELETE FROM jobs; DELETE FROM unfiled; DELETE FROM skipped; DELETE FROM tallies;
         DELETE FROM sums; UPDATE summed SET through = 0;",
    )
}
