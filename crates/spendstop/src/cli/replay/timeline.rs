//! Splits call groups into bursts, and interleaves the bursts of overlapping groups in time order.

use anyhow::Result;
use spendstop_core::window::{Millis, NEVER};
use spendstop_detect::watch::SLOT_MS;

use super::calls::CallGroup;
use super::timer_queue::TimerQueue;

/// A consecutive subset of a group's calls that is treated as arriving at the same time.
pub struct Burst<'a> {
    pub group: &'a CallGroup,
    pub start_ms: Millis,
    pub call_count: u64,
    /// The time until the group's next burst.
    pub duration_ms: Millis,
}

/// Emits the bursts of groups that are added in order of start time.
pub struct Timeline {
    burst_interval_ms: Millis,
    /// Partly emitted groups, each with the index of its next call.
    pending_groups: TimerQueue<(Box<CallGroup>, u64)>,
}

impl Timeline {
    pub fn new(burst_interval_ms: Millis) -> Self {
        Self { burst_interval_ms, pending_groups: TimerQueue::new() }
    }

    pub fn add_group(&mut self, group: CallGroup, on_burst: &mut impl FnMut(&Burst) -> Result<()>) -> Result<()> {
        self.advance_to(group.start_ms, on_burst)?;
        if let Some((next_burst_ms, next_call_index)) = self.emit_burst(&group, 0, on_burst)? {
            self.pending_groups.schedule(next_burst_ms, (Box::new(group), next_call_index));
        }
        Ok(())
    }

    pub fn finish(mut self, on_burst: &mut impl FnMut(&Burst) -> Result<()>) -> Result<()> {
        self.advance_to(NEVER, on_burst)
    }

    fn advance_to(&mut self, now_ms: Millis, on_burst: &mut impl FnMut(&Burst) -> Result<()>) -> Result<()> {
        while let Some((group, next_call_index)) = self.pending_groups.pop_due(now_ms) {
            if let Some((next_burst_ms, next_call_index)) = self.emit_burst(&group, next_call_index, on_burst)? {
                self.pending_groups.schedule(next_burst_ms, (group, next_call_index));
            }
        }
        Ok(())
    }

    /// Emits the burst that starts at `first_call_index`. Returns the next burst's start time and first call index.
    fn emit_burst(
        &self,
        group: &CallGroup,
        first_call_index: u64,
        on_burst: &mut impl FnMut(&Burst) -> Result<()>,
    ) -> Result<Option<(Millis, u64)>> {
        match *group {
            CallGroup { call_count: 0, .. } => return Ok(None),
            CallGroup { start_ms, call_count, duration_ms: 0, .. } => {
                return on_burst(&Burst { group, start_ms, call_count, duration_ms: 0 }).map(|()| None);
            }
            _ => {}
        }
        let total_call_count = u128::from(group.call_count);
        let duration_ms = group.duration_ms as u128;
        let get_call_time_ms =
            |call_index: u64| group.start_ms + (u128::from(call_index) * duration_ms / total_call_count) as Millis;
        let start_ms = get_call_time_ms(first_call_index);
        // No burst crosses a slot boundary, so the detectors' input does not depend on `burst_interval_ms`.
        let end_ms = (start_ms + self.burst_interval_ms).min((start_ms.div_euclid(SLOT_MS) + 1) * SLOT_MS);
        let next_call_index =
            ((end_ms - group.start_ms) as u128 * total_call_count).div_ceil(duration_ms).min(total_call_count) as u64;
        on_burst(&Burst {
            group,
            start_ms,
            call_count: next_call_index - first_call_index,
            duration_ms: get_call_time_ms(next_call_index) - start_ms,
        })?;
        Ok((next_call_index < group.call_count).then(|| (get_call_time_ms(next_call_index), next_call_index)))
    }
}
