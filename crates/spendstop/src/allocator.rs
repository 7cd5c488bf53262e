//! The global allocator, and the task that returns its free memory to the operating system.

use std::time::Duration;

use tokio::runtime::Handle;

/// The system allocator accounts for about a tenth of the CPU time of a small request.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Equal to the delay after which mimalloc purges free memory in a busy process, so this adds few page faults.
const PURGE_INTERVAL: Duration = Duration::from_secs(4);

/// Purges free memory periodically, on this thread and on each of `workers`, because each thread has its own heap.
///
/// mimalloc purges only during later allocations, so an idle process would keep its peak resident memory.
pub fn spawn_purge_tasks(workers: &[Handle]) {
    for runtime in workers.iter().chain([&Handle::current()]) {
        runtime.spawn(async {
            loop {
                tokio::time::sleep(PURGE_INTERVAL).await;
                mimalloc::collect(true);
            }
        });
    }
}
