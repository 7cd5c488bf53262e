//! Raises later holds after a call is billed more than its hold.

use serde::{Deserialize, Serialize};

use crate::amounts::{Amounts, Resource};
use crate::money::Usd;
use crate::usage::Charge;

/// The record of a breach: a call whose charge exceeded its upper bound. Subsequent holds are raised to cover it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub struct OverrunCorrection {
    /// The call's worst case, before any correction.
    pub bound: Amounts,
    pub charged: Amounts,
}

impl OverrunCorrection {
    /// Returns one correction that raises every hold at least as much as either input does.
    pub fn merge(self, other: Self) -> Self {
        let merge_resource = |resource: Resource| {
            let overruns =
                [self, other].into_iter().filter(|overrun| overrun.charged[resource] > overrun.bound[resource]);
            let charged = overruns.clone().map(|overrun| overrun.charged[resource]).max().unwrap_or(0);
            // A bound of zero has no ratio, so it must not replace the ratio of the other overrun.
            let scaled_bounds = overruns
                .filter(|overrun| overrun.bound[resource] > 0)
                .map(|overrun| scale_amount(charged, overrun.bound[resource], overrun.charged[resource]));
            (scaled_bounds.min().unwrap_or(0), charged)
        };
        let (bound_tokens, charged_tokens) = merge_resource(Resource::Tokens);
        let (bound_spend, charged_spend) = merge_resource(Resource::Spend);
        Self {
            bound: Amounts::for_one_call(bound_tokens, Usd(bound_spend)),
            charged: Amounts::for_one_call(charged_tokens, Usd(charged_spend)),
        }
    }

    /// Raises `hold` to at least the breach's charge, in case the cause is a fixed extra, and by the breach's ratio, in
    /// case it is proportional. The result is never below `hold`.
    pub(crate) fn apply(&self, hold: Charge) -> Charge {
        let raise_amount = |resource: Resource| {
            let amount = hold.to_amounts()[resource];
            let bound = self.bound[resource];
            let charged = self.charged[resource];
            if charged <= bound {
                return amount;
            }
            amount.max(charged).max(scale_amount(amount, charged, bound))
        };
        Charge {
            output_tokens: raise_amount(Resource::Tokens) - hold.input_tokens,
            cost: Usd(raise_amount(Resource::Spend)),
            ..hold
        }
    }
}

/// Returns `amount * numerator / denominator`, saturating, or 0 if `denominator` is 0.
fn scale_amount(amount: u64, numerator: u64, denominator: u64) -> u64 {
    let scaled_amount = (u128::from(amount) * u128::from(numerator)).checked_div(denominator.into());
    scaled_amount.unwrap_or(0).try_into().unwrap_or(u64::MAX)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn generate_amount() -> impl Strategy<Value = u64> {
        prop_oneof![Just(0), 0..1_000_u64, 0..u64::MAX / 2]
    }

    fn generate_correction() -> impl Strategy<Value = OverrunCorrection> {
        let generate_amounts = || {
            (generate_amount(), generate_amount()).prop_map(|(tokens, spend)| Amounts::for_one_call(tokens, Usd(spend)))
        };
        (generate_amounts(), generate_amounts()).prop_map(|(bound, charged)| OverrunCorrection { bound, charged })
    }

    fn generate_hold() -> impl Strategy<Value = Charge> {
        (generate_amount(), generate_amount(), generate_amount()).prop_map(|(input_tokens, output_tokens, cost)| {
            Charge { input_tokens, output_tokens, cost: Usd(cost), is_exact: false }
        })
    }

    #[test]
    fn breach_at_zero_price_does_not_lower_later_holds() {
        let correction = OverrunCorrection {
            bound: Amounts::for_one_call(10, Usd(0)),
            charged: Amounts::for_one_call(10, Usd(100)),
        };
        assert_eq!(correction.apply(Charge::from_upper_bound(Usd(240_000))).cost, Usd(240_000));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(13), ..ProptestConfig::default() })]

        #[test]
        fn correction_never_lowers_a_hold(correction in generate_correction(), hold in generate_hold()) {
            prop_assert!(!hold.to_amounts().exceeds(&correction.apply(hold).to_amounts()));
        }

        #[test]
        fn merged_correction_covers_both_inputs(
            first_correction in generate_correction(),
            second_correction in generate_correction(),
            hold in generate_hold(),
        ) {
            let merged_hold = first_correction.merge(second_correction).apply(hold).to_amounts();
            prop_assert!(!first_correction.apply(hold).to_amounts().exceeds(&merged_hold));
            prop_assert!(!second_correction.apply(hold).to_amounts().exceeds(&merged_hold));
        }
    }
}
