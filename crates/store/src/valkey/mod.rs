//! The backend that several gateways share, in Valkey or Redis.
//!
//! Calls queue commands for one worker thread, which sends everything that is queued as one batch to one Lua script.

mod accounts;
mod address;
mod batch;
mod checkpoint;
mod command;
mod command_queue;
mod connect;
mod format;
mod reads;
mod reservation;
mod reservation_table;
mod script_connection;
mod stored_call;
mod worker;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, AtomicU64, Ordering};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use redis::Connection;
use spendstop_core::ledger::QuotaStatuses;
use spendstop_core::limits::Scope;
use spendstop_core::money::Usd;
use spendstop_core::window::{Calendar, Millis};
use tokio::sync::mpsc;

pub use self::address::Address;
pub use self::checkpoint::StoreCheckpoint;
use self::command::Command;
use self::command_queue::{CommandQueue, response_channel};
use self::reservation::ValkeyReservation;
use self::stored_call::StoredCall;
use self::worker::BatchWorker;
use crate::backend::{
    Backend, BackendReservation, CallLogBackend, ClusterBackend, LedgerBackend, NodeInfo, RecordBackend, StoreFuture,
    TransferBackend, TransferItem, ready_future, run_blocking,
};
use crate::cache::{KeyIndex, RecordCache};
use crate::records::{RawRecord, ScanQuery};
use crate::rollups::RollupRow;
use crate::time_zone::{self, CalendarUpdate};
use crate::{CallAttribution, CallPage, CallQuery, CallRecord, CallResult, Options, Reservation, Result, StoreError};

/// How long `open` retries. A server that starts together with the gateway may still be loading its data.
const STARTUP_TIMEOUT: Duration = Duration::from_secs(5);

pub struct ValkeyBackend {
    queue: Arc<CommandQueue>,
    /// A separate connection for reports, so that they never delay a hold.
    read_connection: Arc<Mutex<Option<Connection>>>,
    address: Address,
    calendar: Calendar,
    /// Starts at a random value, so that the reservation IDs of different nodes do not collide.
    last_reservation_id: AtomicU64,
    last_imported_call_id: AtomicI64,
    worker_thread: Option<JoinHandle<()>>,
}

/// Reads the key index over a temporary connection, without joining the store as a node.
pub async fn read_key_index(address: Address) -> Result<KeyIndex> {
    run_blocking(move || reads::load_key_index(&mut connect::connect_to_primary(&address)?)).await
}

impl ValkeyBackend {
    pub async fn open(address: &Address, data_dir: &Path, options: &Options, cache: Arc<RecordCache>) -> Result<Self> {
        let queue = Arc::new(CommandQueue::new(options.clock.clone()));
        let start_time = Instant::now();
        let mut worker =
            BatchWorker::new(address.clone(), StoreCheckpoint::load(data_dir)?, options, queue.clone(), cache);
        let worker_thread = run_blocking(move || {
            while let Err(error) = worker.start() {
                if !matches!(error, StoreError::Unreachable(_)) || start_time.elapsed() > STARTUP_TIMEOUT {
                    return Err(error);
                }
                std::thread::sleep(STARTUP_TIMEOUT / 50);
            }
            let builder = std::thread::Builder::new().name("ledger".to_owned());
            builder.spawn(|| worker.run()).map_err(|error| StoreError::Failed(error.to_string()))
        });
        let mut backend = Self {
            worker_thread: Some(worker_thread.await?),
            queue,
            read_connection: Arc::default(),
            address: address.clone(),
            calendar: Calendar::new(options.time_zone.clone()),
            // Lua numbers are exact only below 2^53.
            last_reservation_id: (format::generate_random_u64() >> 12).into(),
            last_imported_call_id: 0.into(),
        };
        backend.calendar = backend.update_calendar(options).await?;
        backend.queue.state.lock().new_calendar = Some(backend.calendar.clone());
        Ok(backend)
    }

    /// Applies a change of time zone, and returns the calendar that the ledger must use.
    async fn update_calendar(&self, options: &Options) -> Result<Calendar> {
        let update = loop {
            let record_ids = vec![time_zone::RECORD_ID.to_owned()];
            let stored_value = self.get_records(time_zone::RECORD_KIND, record_ids).await?.pop().flatten();
            let mut update = CalendarUpdate::new(stored_value.as_deref(), options, self.now())?;
            let Some(new_record) = update.new_record.take() else { break update };
            if self.compare_and_swap_record(new_record, stored_value).await? {
                break update;
            }
        };
        if let Some(mapping) = update.expiry_mapping {
            // If two gateways move a bucket concurrently, it counts twice for the added hours, which cannot overspend.
            let bucket_moves = self.run_read(move |connection| reads::list_bucket_moves(connection, mapping.clone()));
            for bucket_move in bucket_moves.await? {
                self.queue.enqueue(Command::MoveBucket(bucket_move));
            }
            self.flush().await?;
        }
        Ok(update.calendar)
    }

    fn next_reservation_id(&self) -> u64 {
        self.last_reservation_id.fetch_add(1, Ordering::Relaxed) + 1
    }

    /// Runs `query` after a flush, which applies this node's queued writes and verifies the store's identity.
    fn run_read<T: Send + 'static>(
        &self,
        query: impl Fn(&mut Connection) -> Result<T> + Send + 'static,
    ) -> StoreFuture<T> {
        let flush = self.flush();
        let read_connection = self.read_connection.clone();
        let address = self.address.clone();
        let run_query = move || {
            let mut idle_connection = read_connection.lock();
            // The server may have been demoted to a replica since the last read.
            let mut connection = idle_connection
                .take()
                .and_then(|mut connection| connect::check_role(&mut connection).is_ok().then_some(connection))
                .map_or_else(|| connect::connect_to_primary(&address), Ok)?;
            query(&mut connection).inspect(|_| *idle_connection = Some(connection))
        };
        Box::pin(async {
            flush.await?;
            run_blocking(run_query).await
        })
    }
}

impl Backend for ValkeyBackend {
    fn now(&self) -> Millis {
        self.queue.now()
    }

    fn calendar(&self) -> Calendar {
        self.calendar.clone()
    }

    fn current_error(&self) -> Option<StoreError> {
        self.queue.state.lock().error.clone()
    }

    fn flush(&self) -> StoreFuture<()> {
        self.queue.request(Command::Flush)
    }

    fn close(&self) -> StoreFuture<()> {
        let mut state = self.queue.state.lock();
        let (sender, response) = response_channel();
        // Setting the flag and queuing the flush under one lock puts the flush in the node's final batch.
        if !std::mem::replace(&mut state.is_closing, true) {
            state.commands.push_back(Command::Flush(sender));
        }
        self.queue.worker_wakeup.notify_one();
        response
    }
}

impl LedgerBackend for ValkeyBackend {
    fn new_reservation(&self, scopes: Arc<[Scope]>, attribution: Arc<CallAttribution>) -> Box<dyn BackendReservation> {
        Box::new(ValkeyReservation::new(self.queue.clone(), self.next_reservation_id(), scopes, attribution))
    }

    fn get_quota_statuses(&self, scopes: Arc<[Scope]>) -> StoreFuture<QuotaStatuses> {
        self.queue.request(|sender| Command::GetStatuses { change: None, scopes, sender })
    }

    fn take_deferred(&self) -> Vec<(Reservation, String)> {
        let resume_call = |call: StoredCall| {
            let reservation = Box::new(ValkeyReservation::resume(self.queue.clone(), &call));
            (Reservation::resume(reservation, call.to_record(0)), call.note.unwrap_or_default())
        };
        std::mem::take(&mut self.queue.state.lock().deferred_calls).into_iter().map(resume_call).collect()
    }

    fn take_recovered_calls(&self) -> Vec<CallRecord> {
        std::mem::take(&mut self.queue.state.lock().recovered_calls)
    }
}

impl CallLogBackend for ValkeyBackend {
    fn log_refusal(&self, attribution: Arc<CallAttribution>, result: CallResult) {
        let call = CallRecord::new_refused(0, self.now(), attribution, result);
        self.queue.enqueue(Command::LogRefusal(StoredCall::new(0, call, Vec::new())));
    }

    fn list_calls(&self, query: CallQuery, since_ms: Millis) -> StoreFuture<CallPage> {
        self.run_read(move |connection| reads::read_page(connection, &query, since_ms))
    }

    fn correct_cost(&self, call_id: i64, cost: Usd, is_exact: bool) -> StoreFuture<Option<CallRecord>> {
        let lookup = self.run_read(move |connection| reads::get_call(connection, call_id));
        let queue = self.queue.clone();
        Box::pin(async move {
            let Some(mut old_call) = lookup.await? else { return Ok(None) };
            // Compare-and-swap on the call's correction record, which another node may write concurrently.
            loop {
                let ids = vec![old_call.reservation_id.to_string()];
                let corrections =
                    queue.request(|sender| Command::GetRecords { kind: format::CORRECTION_KIND, ids, sender });
                let expected = corrections.await?.remove(0);
                old_call.result = expected.as_deref().map_or(Ok(old_call.result), format::decode)?;
                let old_record = old_call.to_record(call_id);
                let Some(new_record) = old_record.with_corrected_cost(cost, is_exact) else { return Ok(None) };
                let new_call = StoredCall { result: new_record.result.into(), ..old_call.clone() };
                let calls = Box::new([old_call.clone(), new_call]);
                if queue.request(|sender| Command::CorrectCost { calls, expected, sender }).await? {
                    return Ok(Some(old_record));
                }
            }
        })
    }

    fn read_rollups(
        &self,
        rollup_names: Vec<String>,
        prefix: String,
    ) -> StoreFuture<(Vec<RollupRow>, Vec<CallRecord>)> {
        self.run_read(move |connection| reads::read_rollups(connection, &rollup_names, &prefix))
    }
}

impl RecordBackend for ValkeyBackend {
    fn put_record(&self, record: RawRecord) {
        self.queue.enqueue(Command::PutRecord(record));
    }

    fn compare_and_swap_record(&self, record: RawRecord, expected: Option<Vec<u8>>) -> StoreFuture<bool> {
        self.queue.request(|sender| Command::SwapRecord { record, expected, sender })
    }

    fn get_records(&self, kind: &'static str, ids: Vec<String>) -> StoreFuture<Vec<Option<Vec<u8>>>> {
        self.queue.request(|sender| Command::GetRecords { kind, ids, sender })
    }

    fn scan_records(&self, kind: &'static str, query: ScanQuery) -> StoreFuture<Vec<(String, Vec<u8>)>> {
        self.run_read(move |connection| reads::scan_records(connection, kind, &query))
    }
}

impl TransferBackend for ValkeyBackend {
    fn export_items(&self, sender: mpsc::Sender<Vec<TransferItem>>) -> StoreFuture<()> {
        self.queue.state.lock().is_exporting = true;
        let queue = self.queue.clone();
        let export = self.run_read(move |connection| reads::export_items(connection, &sender));
        Box::pin(async move {
            // One batch may already be in flight, the second adopts dead nodes' holds, and the third charges them.
            for _ in 0..3 {
                queue.request(Command::Flush).await?;
            }
            export.await
        })
    }

    fn import_items(&self, items: Vec<TransferItem>) -> StoreFuture<()> {
        for item in items {
            let id_step = match &item {
                TransferItem::Call(call, _) if !call.is_in_flight() => {
                    call.id - self.last_imported_call_id.swap(call.id, Ordering::Relaxed)
                }
                _ => 0,
            };
            self.queue.enqueue(Command::Import(item, self.next_reservation_id(), id_step));
        }
        self.flush()
    }

    fn erase_data(&self) -> StoreFuture<()> {
        self.run_read(reads::erase_data)
    }

    fn write_backup(&self, _path: PathBuf) -> StoreFuture<()> {
        let message = "a shared store is backed up with its own tools, such as BGSAVE";
        ready_future(Err(StoreError::Invalid(message.to_owned())))
    }
}

impl ClusterBackend for ValkeyBackend {
    fn register_node(&self, node: NodeInfo) {
        let mut state = self.queue.state.lock();
        state.node = node;
        state.next_maintenance_ms = 0;
    }

    fn list_nodes(&self) -> StoreFuture<Vec<NodeInfo>> {
        let now = self.now();
        self.run_read(move |connection| reads::list_nodes(connection, now))
    }
}

impl Drop for ValkeyBackend {
    fn drop(&mut self) {
        drop(self.close());
        _ = self.worker_thread.take().map(JoinHandle::join);
    }
}
