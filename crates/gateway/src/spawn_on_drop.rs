//! A future that runs to completion even if it is dropped.

use std::pin::Pin;
use std::task::{Context, Poll};

use tokio::runtime::Handle;
use tokio_util::task::TaskTracker;

/// Polls the inner future inline, and spawns it only if it is dropped unfinished. Most calls therefore need no task.
pub struct SpawnOnDrop<'a, F: Future<Output: Send> + Send + 'static> {
    /// `None` after the future has completed or panicked.
    future: Option<Pin<Box<F>>>,
    tasks: &'a TaskTracker,
}

impl<'a, F: Future<Output: Send> + Send> SpawnOnDrop<'a, F> {
    pub fn new(future: Pin<Box<F>>, tasks: &'a TaskTracker) -> Self {
        Self { future: Some(future), tasks }
    }
}

impl<F: Future<Output: Send> + Send> Future for SpawnOnDrop<'_, F> {
    type Output = F::Output;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<F::Output> {
        let mut future = self.future.take().expect("a completed future is not polled again");
        let poll = future.as_mut().poll(cx);
        self.future = poll.is_pending().then_some(future);
        poll
    }
}

impl<F: Future<Output: Send> + Send> Drop for SpawnOnDrop<'_, F> {
    fn drop(&mut self) {
        if let Some(future) = self.future.take()
            && let Ok(runtime) = Handle::try_current()
        {
            self.tasks.spawn_on(future, &runtime);
        }
    }
}
