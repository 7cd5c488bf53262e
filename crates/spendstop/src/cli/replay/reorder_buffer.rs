//! Restores time order in a call log with bounded memory.

use std::collections::VecDeque;

use anyhow::{Result, bail};
use spendstop_core::window::{Millis, to_timestamp};

use super::calls::CallGroup;

/// The number of buffered lines, within which lines may be in any order.
const REORDER_BUFFER_LINES: usize = 4096;
/// A line that arrives too late for the buffer has its timestamp advanced by at most this much.
const MAX_LATENESS_MS: Millis = 3_600_000;

/// Sorts a log whose lines are slightly out of time order.
#[derive(Default)]
pub struct ReorderBuffer {
    buffer: VecDeque<CallGroup>,
    /// The timestamp of the last group that left the buffer.
    last_emitted_ms: Option<Millis>,
}

impl ReorderBuffer {
    /// Inserts `group` in time order, and returns the earliest group once the buffer is full.
    pub fn push_and_pop_earliest(&mut self, mut group: CallGroup) -> Result<Option<CallGroup>> {
        if let Some(last_emitted_ms) = self.last_emitted_ms.filter(|&last_emitted_ms| group.start_ms < last_emitted_ms)
        {
            if last_emitted_ms - group.start_ms > MAX_LATENESS_MS {
                let line_time = to_timestamp(group.start_ms);
                let replayed_time = to_timestamp(last_emitted_ms);
                bail!(
                    "{line_time} is out of order: lines up to {replayed_time} were already replayed; sort the log by `time`"
                );
            }
            group.start_ms = last_emitted_ms;
        }
        match self.buffer.back() {
            Some(last_group) if last_group.start_ms > group.start_ms => {
                self.buffer.insert(
                    self.buffer.partition_point(|buffered_group| buffered_group.start_ms <= group.start_ms),
                    group,
                );
            }
            _ => self.buffer.push_back(group),
        }
        let earliest_group = if self.buffer.len() > REORDER_BUFFER_LINES { self.buffer.pop_front() } else { None };
        Ok(earliest_group.inspect(|earliest_group| self.last_emitted_ms = Some(earliest_group.start_ms)))
    }

    pub fn into_remaining(self) -> impl Iterator<Item = CallGroup> {
        self.buffer.into_iter()
    }
}
