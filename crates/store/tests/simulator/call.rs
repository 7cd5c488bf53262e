//! One simulated call, which is admitted by the same steps as in the gateway.

use std::sync::{Arc, LazyLock};
use std::task::{Context, Waker};

use fastrand::Rng;
use spendstop_core::admission::{AdmissionStep, InputBound, Shortfall};
use spendstop_core::estimate::Estimate;
use spendstop_core::limits::Scope;
use spendstop_core::money::Usd;
use spendstop_core::price::{Model, Rates, TierPricing};
use spendstop_core::usage::{Charge, InputTokens, ServiceOptions, Usage};
use spendstop_core::window::Millis;
use spendstop_store::{Reservation, ReserveResult};

use crate::bill::TokenUsage;

const MIN_OUTPUT_TOKENS: u64 = 16;

/// `TokenUsage::cost` repeats these prices as plain numbers.
static MODEL: LazyLock<Arc<Model>> = LazyLock::new(|| {
    let build_rates = |input, output| Rates {
        input: Usd::from_dollars(input),
        cache_read: Usd(333_333_333),
        output: Usd::from_dollars(output),
        ..Rates::default()
    };
    let standard_tier = TierPricing { rates: build_rates(3, 15), long_context: Some((2_000, build_rates(6, 22))) };
    Arc::new(Model { standard_tier, has_token_prices: true, ..Model::default() })
});

pub struct SimulatedCall {
    pub reservation: Reservation,
    pub scopes: Arc<[Scope]>,
    pub estimate: Estimate,
    pub max_output_tokens: u64,
    /// How many more times the call may wait for other calls' holds to be released.
    pub remaining_wait_count: u8,
    requested_output_tokens: u64,
    input_bound: InputBound,
    prompt_tokens: u64,
}

pub enum AdmissionResult {
    Held(Millis),
    Wait,
    Refused(&'static str),
    /// The hold may have been taken, but the call received no confirmation.
    Unacknowledged(&'static str),
}

/// Polls `operation` once, which starts it without waiting for its result.
pub fn poll_once(operation: impl Future) {
    _ = std::pin::pin!(operation).poll(&mut Context::from_waker(Waker::noop()));
}

impl SimulatedCall {
    pub fn new(reservation: Reservation, scopes: Arc<[Scope]>, rng: &mut Rng) -> Self {
        let prompt_tokens = rng.u64(1..2_500);
        let max_output_tokens = rng.u64(MIN_OUTPUT_TOKENS..1_000);
        let base_estimate = Estimate::new("model".into(), MODEL.clone(), &ServiceOptions::default()).unwrap();
        let estimate = Estimate { input_tokens: prompt_tokens * rng.u64(1..4), ..base_estimate };
        Self {
            reservation,
            scopes,
            estimate,
            max_output_tokens,
            remaining_wait_count: rng.u8(..4),
            requested_output_tokens: max_output_tokens,
            input_bound: InputBound::Loose,
            prompt_tokens,
        }
    }

    pub async fn admit(&mut self, is_eligible: bool, now: Millis) -> AdmissionResult {
        self.max_output_tokens = self.requested_output_tokens;
        loop {
            let statuses = match self
                .reservation
                .hold(self.estimate.compute_worst_case(self.max_output_tokens), is_eligible)
                .await
            {
                Ok(ReserveResult::Held(_, admitted_at_ms)) => return AdmissionResult::Held(admitted_at_ms),
                Ok(ReserveResult::InsufficientQuota(statuses)) => statuses,
                Ok(ReserveResult::ConcurrencyLimited(_)) => {
                    return AdmissionResult::Refused("refused by a concurrency limit");
                }
                Err(_) => return AdmissionResult::Unacknowledged("refused in an outage"),
            };
            let Self { scopes, estimate, input_bound, max_output_tokens, .. } = &*self;
            let max_output_range = MIN_OUTPUT_TOKENS..=*max_output_tokens;
            match (Shortfall {
                scopes,
                quota_statuses: &statuses,
                estimate,
                input_bound: *input_bound,
                max_output_range,
                now,
            })
            .choose_next_step()
            {
                AdmissionStep::CountTokens => {
                    self.estimate.input_tokens = self.prompt_tokens;
                    self.input_bound = InputBound::Tight;
                }
                AdmissionStep::ReduceToolUses(max_tool_uses) => {
                    self.estimate = self.estimate.with_max_tool_uses(max_tool_uses)
                }
                AdmissionStep::ReduceMaxOutput(max_output_tokens) => self.max_output_tokens = max_output_tokens,
                AdmissionStep::Wait if self.remaining_wait_count > 0 => return AdmissionResult::Wait,
                AdmissionStep::Wait => return AdmissionResult::Refused("refused after waiting"),
                AdmissionStep::Refuse(_) => return AdmissionResult::Refused("refused by a limit"),
            }
        }
    }

    /// Simulates a client that disconnects while its hold is in flight.
    pub fn request_hold_and_cancel(&mut self) -> AdmissionResult {
        poll_once(self.reservation.hold(self.estimate.compute_worst_case(self.max_output_tokens), true));
        AdmissionResult::Unacknowledged("cancelled before its hold")
    }

    pub fn has_reduced_output_limit(&self) -> bool {
        self.max_output_tokens < self.requested_output_tokens
    }

    /// Generates the provider's usage. The output never exceeds `max_output_tokens`, and often equals it.
    pub fn generate_usage(&self, rng: &mut Rng) -> TokenUsage {
        let cached_input = if rng.u8(..4) == 0 { rng.u64(..=self.prompt_tokens) } else { 0 };
        TokenUsage {
            uncached_input: self.prompt_tokens - cached_input,
            cached_input,
            output: rng.u64(1..2 * self.max_output_tokens).min(self.max_output_tokens),
        }
    }

    /// Computes the charge for a response that reports the given parts of `usage`.
    pub fn compute_charge(&self, usage: TokenUsage, has_input: bool, has_output: bool) -> Charge {
        let input =
            InputTokens { uncached: usage.uncached_input, cache_read: usage.cached_input, ..InputTokens::default() };
        let input = has_input.then_some(input);
        let output = has_output.then_some(usage.output);
        self.estimate.compute_charge(self.max_output_tokens, &Usage { input, output, ..Usage::default() })
    }
}
