//! Runs CPU-heavy work on the blocking thread pool, so that it does not stall other requests on the event loop.
//!
//! Each key may use only a few threads at a time, so one key's backlog cannot delay another key's work.

use std::collections::hash_map::Entry;
use std::sync::Arc;

use foldhash::HashMap;
use parking_lot::Mutex;
use spendstop_core::refusal::{Guard, Refusal};
use spendstop_protocol::CancellationFlag;
use tokio::sync::Semaphore;

const MIN_THREADS_PER_KEY: usize = 2;
const MAX_THREADS_PER_KEY: usize = 4;
/// Less than [`MIN_THREADS_PER_KEY`], so that a run's key cannot occupy all threads of the key that issued it.
const THREADS_PER_RUN: usize = 1;

/// The thread permits of every owner that has work running or waiting.
pub struct BlockingLimiter {
    threads_per_key: usize,
    semaphores: Mutex<HashMap<Owner, Arc<Semaphore>>>,
}

#[derive(Clone, PartialEq, Eq, Hash)]
enum Owner {
    Key(Arc<str>),
    Run(Arc<str>),
}

/// One caller's access to the blocking pool.
#[derive(Clone, Copy)]
pub struct BlockingQueue<'a> {
    pub limiter: &'a Arc<BlockingLimiter>,
    pub key: &'a Arc<str>,
    /// The ID of the root run, if the caller has a run's key.
    pub root_run_id: Option<&'a str>,
}

/// A permit, or a position in the queue for one. The last of an owner's permits removes the owner's semaphore.
struct ThreadPermit {
    limiter: Arc<BlockingLimiter>,
    owner: Owner,
    /// `None` only during drop.
    semaphore: Option<Arc<Semaphore>>,
    is_acquired: bool,
}

struct CancelOnDrop(CancellationFlag);

impl Default for BlockingLimiter {
    fn default() -> Self {
        let cpu_count = std::thread::available_parallelism().map_or(1, usize::from);
        Self {
            threads_per_key: cpu_count.clamp(MIN_THREADS_PER_KEY, MAX_THREADS_PER_KEY),
            semaphores: Mutex::default(),
        }
    }
}

impl BlockingLimiter {
    async fn acquire_permit(self: &Arc<Self>, owner: Owner, thread_count: usize) -> ThreadPermit {
        let create_semaphore = || Arc::new(Semaphore::new(thread_count));
        let semaphore = self.semaphores.lock().entry(owner.clone()).or_insert_with(create_semaphore).clone();
        let mut permit = ThreadPermit { limiter: self.clone(), owner, semaphore: Some(semaphore), is_acquired: false };
        if let Some(semaphore) = &permit.semaphore {
            semaphore.acquire().await.expect("the semaphore is never closed").forget();
            permit.is_acquired = true;
        }
        permit
    }
}

impl BlockingQueue<'_> {
    /// Runs `work` on the blocking pool, after the caller's earlier work. A panic in `work` becomes a refusal.
    ///
    /// If the future is dropped, `work` leaves the queue, or stops counting tokens if it has started.
    pub async fn run_blocking<T: Send + 'static>(
        self,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> Result<T, Refusal> {
        let Self { limiter, key, root_run_id } = self;
        let run_permit = match root_run_id {
            Some(run_id) => Some(limiter.acquire_permit(Owner::Run(run_id.into()), THREADS_PER_RUN).await),
            None => None,
        };
        let key_permit = limiter.acquire_permit(Owner::Key(key.clone()), limiter.threads_per_key).await;
        let cancellation_flag = CancellationFlag::default();
        let _cancel_on_drop = CancelOnDrop(cancellation_flag.clone());
        let task = tokio::task::spawn_blocking(move || {
            // The thread owns the permits, so that a client cannot get more threads by disconnecting.
            let _permits = (key_permit, run_permit);
            cancellation_flag.run_cancellable(work)
        });
        task.await.map_err(|_| Guard::Request.refuse("The gateway failed to process this request."))
    }

    /// Runs `work` on the blocking pool if `is_slow`, and otherwise inline, which avoids a thread switch.
    pub async fn run_blocking_if<T: Send + 'static>(
        self,
        is_slow: bool,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> Result<T, Refusal> {
        if is_slow { Box::pin(self.run_blocking(work)).await } else { Ok(work()) }
    }
}

impl Drop for ThreadPermit {
    fn drop(&mut self) {
        // References to a semaphore are created and dropped only under this lock, so its strong count is exact.
        let mut semaphores = self.limiter.semaphores.lock();
        if let Some(semaphore) = self.semaphore.take().filter(|_| self.is_acquired) {
            semaphore.add_permits(1);
        }
        if let Entry::Occupied(entry) = semaphores.entry(self.owner.clone())
            && Arc::strong_count(entry.get()) == 1
        {
            entry.remove();
        }
    }
}

impl Drop for CancelOnDrop {
    fn drop(&mut self) {
        self.0.cancel();
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;
    use std::time::Duration;

    use spendstop_protocol::{CHAT, ParsedRequest, RouteMatch};
    use tokio::sync::oneshot;
    use tokio::task::JoinHandle;

    use super::*;

    const TIMEOUT: Duration = Duration::from_secs(30);

    fn spawn_work(
        limiter: &Arc<BlockingLimiter>,
        key: &str,
        root_run_id: Option<&'static str>,
        work: impl FnOnce() + Send + 'static,
    ) -> JoinHandle<()> {
        let limiter = limiter.clone();
        let key = key.into();
        tokio::spawn(async move {
            BlockingQueue { limiter: &limiter, key: &key, root_run_id }.run_blocking(work).await.unwrap();
        })
    }

    /// Each task occupies a thread until its sender is dropped.
    fn spawn_backlog(
        limiter: &Arc<BlockingLimiter>,
        root_run_id: Option<&'static str>,
    ) -> (Vec<mpsc::Sender<()>>, Vec<JoinHandle<()>>) {
        let spawn_task = |_| {
            let (sender, receiver) = mpsc::channel();
            (sender, spawn_work(limiter, "busy", root_run_id, move || _ = receiver.recv()))
        };
        (0..16).map(spawn_task).unzip()
    }

    async fn wait_for_task(task: JoinHandle<()>) {
        tokio::time::timeout(TIMEOUT, task).await.expect("the work did not run").unwrap();
    }

    #[test]
    fn backlog_delays_neither_other_keys_nor_key_that_issued_run() {
        let mut builder = tokio::runtime::Builder::new_current_thread();
        builder.enable_time().max_blocking_threads(MAX_THREADS_PER_KEY + 1).build().unwrap().block_on(async {
            for (root_run_id, other_key) in [(None, "other"), (Some("run"), "busy")] {
                let limiter = Arc::default();
                let (senders, tasks) = spawn_backlog(&limiter, root_run_id);
                wait_for_task(spawn_work(&limiter, other_key, None, || ())).await;
                drop(senders);
                for task in tasks {
                    wait_for_task(task).await;
                }
                assert!(limiter.semaphores.lock().is_empty());
            }
        });
    }

    #[tokio::test]
    async fn cancelled_work_leaves_queue_and_running_work_keeps_its_permit() {
        let limiter = Arc::<BlockingLimiter>::default();
        let (senders, tasks) = spawn_backlog(&limiter, None);
        tokio::task::yield_now().await;
        for task in tasks {
            task.abort();
            _ = task.await;
        }
        assert_eq!(senders.iter().skip(limiter.threads_per_key).filter(|sender| sender.send(()).is_ok()).count(), 0);
        assert_eq!(limiter.semaphores.lock()[&Owner::Key("busy".into())].available_permits(), 0);
        drop(senders);
        wait_for_task(spawn_work(&limiter, "busy", None, || ())).await;
    }

    #[tokio::test]
    async fn dropped_future_stops_token_counting() {
        let text = "words that are never counted ".repeat(100);
        let body = serde_json::json!({ "model": "model", "messages": [{ "role": "user", "content": text }] });
        let request = ParsedRequest::new(RouteMatch::new(CHAT, ""), body.to_string().into()).unwrap();
        let (start_sender, start_receiver) = oneshot::channel();
        let (resume_sender, resume_receiver) = mpsc::channel::<()>();
        let (count_sender, count_receiver) = oneshot::channel();
        let task = spawn_work(&Arc::default(), "key", None, move || {
            _ = start_sender.send(());
            _ = resume_receiver.recv();
            _ = count_sender.send(request.estimate_tokens());
        });
        start_receiver.await.unwrap();
        task.abort();
        _ = task.await;
        drop(resume_sender);
        assert!(count_receiver.await.unwrap() >= text.len() as u64);
    }
}
