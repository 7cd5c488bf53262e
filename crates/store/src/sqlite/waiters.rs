//! The tasks that wait for a sync.
//!
//! Waking a task on another thread costs a system call, and often a context switch. The writer therefore wakes one
//! task on each thread, and that task wakes the other tasks of its thread.

use std::thread::{self, ThreadId};

use tokio::sync::oneshot::{self, Sender};

use crate::Result;
use crate::backend::closed_error;

#[derive(Default)]
pub struct SyncWaiters {
    by_thread: Vec<(ThreadId, Vec<Sender<SyncResult>>)>,
}

/// `Drop` forwards `result` to `remaining_waiters`, so a cancelled waiter cannot lose their wakeup.
struct SyncResult {
    result: Result<()>,
    remaining_waiters: Vec<Sender<SyncResult>>,
}

impl SyncWaiters {
    pub fn len(&self) -> usize {
        self.by_thread.iter().map(|(_, senders)| senders.len()).sum()
    }

    pub fn is_empty(&self) -> bool {
        self.by_thread.is_empty()
    }

    pub fn register(&mut self) -> impl Future<Output = Result<()>> + use<> {
        let (sender, receiver) = oneshot::channel();
        let thread_id = thread::current().id();
        match self.by_thread.iter_mut().find(|(waiter_thread_id, _)| *waiter_thread_id == thread_id) {
            Some((_, senders)) => senders.push(sender),
            None => self.by_thread.push((thread_id, vec![sender])),
        }
        async move { receiver.await.map_err(|_| closed_error())?.result.clone() }
    }

    pub fn notify_all(self, result: &Result<()>) {
        for (_, mut senders) in self.by_thread {
            _ = senders.remove(0).send(SyncResult { result: result.clone(), remaining_waiters: senders });
        }
    }
}

impl Drop for SyncResult {
    fn drop(&mut self) {
        for sender in self.remaining_waiters.drain(..) {
            _ = sender.send(Self { result: self.result.clone(), remaining_waiters: Vec::new() });
        }
    }
}
