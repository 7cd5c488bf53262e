//! The commands that a node queues for the script.

use std::sync::Arc;

use spendstop_core::amounts::Amounts;
use spendstop_core::ledger::QuotaStatuses;
use spendstop_core::limits::{Scope, ScopeId};
use spendstop_core::window::{Millis, Window};
use tokio::sync::oneshot::Sender;

use super::stored_call::StoredCall;
use crate::backend::{FinalCharge, TransferItem};
use crate::records::RawRecord;
use crate::{ReserveResult, Result, StoreError};

/// `None` once the result has been sent, or if no task waits for it.
pub type ResponseSender<T> = Option<Sender<Result<T>>>;

pub enum Command {
    Hold {
        call: StoredCall,
        scopes: Arc<[Scope]>,
        is_eligible: bool,
        sender: ResponseSender<ReserveResult>,
    },
    /// Applies `change` to the reservation with the given ID, if set, and then returns the statuses of `scopes`.
    GetStatuses {
        change: Option<(u64, ReservationChange)>,
        scopes: Arc<[Scope]>,
        sender: ResponseSender<QuotaStatuses>,
    },
    LogRefusal(StoredCall),
    /// Replaces `calls[0]` with `calls[1]`, if the call's correction record equals `expected`.
    CorrectCost {
        calls: Box<[StoredCall; 2]>,
        expected: Option<Vec<u8>>,
        sender: ResponseSender<bool>,
    },
    PutRecord(RawRecord),
    SwapRecord {
        record: RawRecord,
        expected: Option<Vec<u8>>,
        sender: ResponseSender<bool>,
    },
    GetRecords {
        kind: &'static str,
        ids: Vec<String>,
        sender: ResponseSender<Vec<Option<Vec<u8>>>>,
    },
    /// For a call, the numbers are its new reservation ID and the difference from the previous call's ID.
    Import(TransferItem, u64, i64),
    MoveBucket(BucketMove),
    Flush(ResponseSender<()>),
}

/// Moves the spent amounts of one bucket to a later expiry.
pub struct BucketMove {
    pub scope: ScopeId,
    pub window: Window,
    pub spent: Amounts,
    pub previous_expiry: Millis,
    pub new_expiry: Millis,
}

pub enum ReservationChange {
    Defer(String),
    Finish(Option<FinalCharge>, Millis),
}

pub fn send_result<T>(sender: &mut ResponseSender<T>, result: Result<T>) {
    _ = sender.take().map(|sender| sender.send(result));
}

pub fn is_awaited<T>(sender: &ResponseSender<T>) -> bool {
    sender.as_ref().is_some_and(|sender| !sender.is_closed())
}

impl Command {
    /// Sends `error` to the waiting task, if any. Returns whether the command must still be applied after recovery.
    pub fn fail(&mut self, error: &StoreError) -> bool {
        let error = error.clone();
        match self {
            Self::Hold { sender, .. } => send_result(sender, Err(error)),
            Self::GetStatuses { sender, .. } => send_result(sender, Err(error)),
            Self::SwapRecord { sender, .. } | Self::CorrectCost { sender, .. } => send_result(sender, Err(error)),
            Self::GetRecords { sender, .. } => send_result(sender, Err(error)),
            Self::Flush(sender) => send_result(sender, Err(error)),
            Self::LogRefusal(_) | Self::PutRecord(_) | Self::Import(..) | Self::MoveBucket(_) => {}
        }
        matches!(self, Self::GetStatuses { change: Some(_), .. } | Self::PutRecord(_) | Self::Import(..))
    }
}
