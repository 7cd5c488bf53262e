//! Counts identical requests within a run, for the loop guard.

use std::sync::Arc;

use parking_lot::Mutex;
use smallvec::SmallVec;
use spendstop_core::lru::LruCache;

const MAX_TRACKED_RUNS: usize = 8192;
/// The longest cycle of distinct requests that is detected.
const MAX_CYCLE_LENGTH: usize = 8;

/// By run ID: the run's most recent distinct requests.
pub struct RequestHistory(Mutex<LruCache<Arc<str>, SmallVec<RequestCount, MAX_CYCLE_LENGTH>>>);

struct RequestCount {
    digest: u64,
    /// Reset to 1 whenever the run sends a new request, because that is progress.
    count: u64,
}

impl Default for RequestHistory {
    fn default() -> Self {
        Self(Mutex::new(LruCache::new(MAX_TRACKED_RUNS)))
    }
}

impl RequestHistory {
    pub fn get_repeat_count(&self, run_id: &str, digest: u64) -> u64 {
        let mut runs = self.0.lock();
        let request = runs.get(run_id).and_then(|requests| requests.iter().find(|request| request.digest == digest));
        request.map_or(0, |request| request.count)
    }

    /// Reverses [`Self::record_request`] for a stream that then failed without cost.
    pub fn discard_request(&self, run_id: &Arc<str>, digest: u64) {
        let mut runs = self.0.lock();
        let requests = runs.get_or_insert_with(run_id.clone(), SmallVec::new);
        if let Some(request) = requests.iter_mut().find(|request| request.digest == digest) {
            request.count = request.count.saturating_sub(1);
        }
    }

    pub fn record_request(&self, run_id: &Arc<str>, digest: u64) {
        let mut runs = self.0.lock();
        let requests = runs.get_or_insert_with(run_id.clone(), SmallVec::new);
        match requests.iter_mut().find(|request| request.digest == digest) {
            Some(request) => request.count += 1,
            None => {
                requests.truncate(MAX_CYCLE_LENGTH - 1);
                requests.iter_mut().for_each(|request| request.count = 1);
                requests.insert(0, RequestCount { digest, count: 1 });
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn count_first_request(digests: &[u64]) -> u64 {
        let history = RequestHistory::default();
        let run_id = "run".into();
        digests.iter().for_each(|&digest| history.record_request(&run_id, digest));
        history.get_repeat_count(&run_id, digests[0])
    }

    #[test]
    fn counts_cycle_until_new_request_resets_it() {
        assert_eq!(count_first_request(&[1, 2, 1, 2, 1, 2]), 3);
        assert_eq!(count_first_request(&[1, 2, 1, 3, 1, 4]), 1);
    }
}
