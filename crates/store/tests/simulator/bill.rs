//! The provider's bill. It shares no money or window arithmetic with the code under test.

use std::collections::HashMap;
use std::sync::Arc;

use jiff::Timestamp;
use jiff::civil::Date;
use jiff::tz::TimeZone;
use spendstop_core::amounts::Resource;
use spendstop_core::limits::{Limits, Quota, Scope, ScopeId};
use spendstop_core::window::{Millis, Window};

use crate::EventCounts;

/// The tokens that the provider bills for one call.
#[derive(Clone, Copy, Debug, Default)]
pub struct TokenUsage {
    pub uncached_input: u64,
    pub cached_input: u64,
    pub output: u64,
}

pub struct Bill {
    time_zone: TimeZone,
    accounts: HashMap<ScopeId, Vec<BillItem>>,
}

struct BillItem {
    admitted_at_ms: Millis,
    date: Date,
    usage: TokenUsage,
    /// The scope's limits when the call was admitted.
    limits: Arc<Limits>,
}

impl TokenUsage {
    /// Returns the cost in nano-dollars.
    pub fn cost(self) -> u64 {
        let (input_price, output_price) =
            if self.uncached_input + self.cached_input > 2_000 { (6_000, 22_000) } else { (3_000, 15_000) };
        self.uncached_input * input_price
            + self.output * output_price
            + (self.cached_input * 333_333_333).div_ceil(1_000_000)
    }

    fn get_amount(self, resource: Resource) -> u64 {
        match resource {
            Resource::Requests => 1,
            Resource::Tokens => self.uncached_input + self.cached_input + self.output,
            Resource::Spend => self.cost(),
        }
    }
}

impl BillItem {
    fn is_in_window_of(&self, later_item: &Self, window: Window) -> bool {
        let age_ms = later_item.admitted_at_ms - self.admitted_at_ms;
        let dates = [self.date, later_item.date];
        let is_same_period = |period: fn(Date) -> (i16, i8)| period(dates[0]) == period(dates[1]);
        match window {
            Window::Second => age_ms <= 1_000,
            Window::Minute => age_ms <= 60_000,
            Window::Hour => age_ms <= 3_600_000,
            Window::Day => self.date == later_item.date,
            Window::Week => is_same_period(|date| (date.iso_week_date().year(), date.iso_week_date().week())),
            Window::Month => is_same_period(|date| (date.year(), date.month())),
            Window::Total => true,
        }
    }
}

impl Bill {
    pub fn new(time_zone: TimeZone) -> Self {
        Self { time_zone, accounts: HashMap::new() }
    }

    pub fn add_call(&mut self, scopes: &[Scope], admitted_at_ms: Millis, usage: TokenUsage) {
        let date = self.time_zone.to_datetime(Timestamp::from_millisecond(admitted_at_ms).unwrap()).date();
        for Scope { id, limits } in scopes {
            self.accounts.entry(id.clone()).or_default().push(BillItem {
                admitted_at_ms,
                date,
                usage,
                limits: limits.clone(),
            });
        }
    }

    pub fn get_total(&self, scope: &ScopeId, resource: Resource) -> u64 {
        self.accounts.get(scope).into_iter().flatten().map(|item| item.usage.get_amount(resource)).sum()
    }

    /// Asserts that after each call, the bill of every window was within the limit that the call was admitted under.
    pub fn assert_within_limits(&mut self, events: &mut EventCounts) {
        for (scope, items) in &mut self.accounts {
            items.sort_by_key(|item| item.admitted_at_ms);
            for (quota_index, &Quota { resource, window, .. }) in items[0].limits.quotas.iter().enumerate() {
                let mut billed_amount = 0;
                let mut window_items = items.iter().peekable();
                // The order of calls within one millisecond is unknown, so the highest of their limits applies.
                for calls in items.chunk_by(|left, right| left.admitted_at_ms == right.admitted_at_ms) {
                    billed_amount += calls.iter().map(|item| item.usage.get_amount(resource)).sum::<u64>();
                    while let Some(expired_item) = window_items.next_if(|item| !item.is_in_window_of(&calls[0], window))
                    {
                        billed_amount -= expired_item.usage.get_amount(resource);
                    }
                    let limit = calls.iter().map(|item| item.limits.quotas[quota_index].limit).max().unwrap();
                    assert!(
                        billed_amount <= limit,
                        "{scope} is billed {billed_amount} of {limit} {resource:?} {}",
                        window.format_suffix()
                    );
                    if limit - billed_amount < calls[0].usage.get_amount(resource) {
                        events.increment("bills within one call of a limit");
                    }
                }
            }
        }
    }
}
