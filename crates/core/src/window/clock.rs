//! A monotonic view of the wall clock.

use super::Millis;

/// A wall clock that never moves backwards, so that no call is counted in an expired window.
///
/// While it is ahead of the wall clock it runs at half speed, so windows still expire and the two converge.
#[derive(Clone, Copy, Debug)]
pub struct MonotonicClock {
    now_ms: Millis,
    /// The wall-clock reading at the last update of `now_ms`.
    wall_clock_ms: Millis,
}

impl MonotonicClock {
    pub fn new(wall_clock_ms: Millis, min_time_ms: Millis) -> Self {
        Self { now_ms: wall_clock_ms.max(min_time_ms), wall_clock_ms }
    }

    /// Takes a new wall-clock reading, and returns the monotonic time.
    pub fn advance_to(&mut self, wall_clock_ms: Millis) -> Millis {
        let now_ms = wall_clock_ms.max(self.now_ms + (wall_clock_ms - self.wall_clock_ms).max(0) / 2);
        if now_ms > self.now_ms || wall_clock_ms < self.wall_clock_ms {
            *self = Self { now_ms, wall_clock_ms };
        }
        now_ms
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn runs_at_half_speed_after_wall_clock_moves_backwards() {
        let mut clock = MonotonicClock::new(1000, 0);
        assert_eq!(
            [1010, 10, 11, 12, 210, 3000].map(|wall_clock_ms| clock.advance_to(wall_clock_ms)),
            [1010, 1010, 1010, 1011, 1110, 3000]
        );
    }
}
