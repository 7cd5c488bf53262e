//! Withholds a planner's response until it passes validation, so that nothing fans out from an invalid plan.

use std::sync::Arc;

use spendstop_core::amounts::Resource;
use spendstop_core::limits::ScopeId;
use spendstop_core::money::Usd;
use spendstop_core::refusal::{Guard, Refusal, quote_name};
use spendstop_protocol::{Billing, ModelOutput, ParsedRequest};

use super::degrade::send_call;
use crate::guards::plan::{self, ValidationError};
use crate::pipeline::caller::Caller;
use crate::pipeline::guard::GuardedRequest;
use crate::pipeline::response::CallResult;
use crate::request_body::parse_label;
use crate::settings::Plan;

/// Validating less than this is faster than a switch to another thread.
const MAX_INLINE_VALIDATION_BYTES: usize = 8 << 10;

/// The totals over all attempts at a plan.
#[derive(Default)]
pub struct PlanReport {
    pub attempt_count: u64,
    pub total_cost: Usd,
    /// The errors of the last plan that was validated.
    pub errors: Vec<ValidationError>,
}

impl PlanReport {
    fn add_attempt(&mut self, cost: Usd) {
        self.attempt_count += 1;
        self.total_cost = self.total_cost.saturating_add(cost);
    }
}

/// Returns the plan that the policy requires, or else the one that `x-spendstop-plan` names.
pub fn select_plan(caller: &Caller, request: &ParsedRequest) -> Result<Option<Arc<Plan>>, Refusal> {
    let requested_name = parse_label("x-spendstop-plan", caller.headers.get("x-spendstop-plan"))?;
    let Some(name) = caller.policy().plan.as_ref().or(requested_name.as_ref()) else { return Ok(None) };
    if requested_name.as_ref().is_some_and(|requested_name| requested_name != name) {
        return Err(Guard::Request.refuse(format!("This key's responses must pass the plan `{name}`, and no other.")));
    }
    if request.is_background || request.billing == Billing::Batch {
        return Err(Guard::Request.refuse("A plan cannot be validated in a batch or a background response."));
    }
    (request.billing == Billing::LimitedOutput).then(|| find_plan(caller, name, Guard::Request)).transpose()
}

/// `guard` is the guard of the refusal if no such plan exists.
pub fn find_plan(caller: &Caller, name: &str, guard: Guard) -> Result<Arc<Plan>, Refusal> {
    let plan = caller.gateway.settings.plans.get(name).cloned();
    plan.ok_or_else(|| {
        guard.refuse(format!("There is no plan {}. Define it in a [plans.NAME] table.", quote_name(name)))
    })
}

/// Sends the request, and sends it again with the validation errors until the plan is valid or `replans` is used up.
/// Each attempt is a separate call, with its own hold and its own step in the run.
pub async fn send_until_valid(
    caller: &Caller<'_>,
    plan: &Arc<Plan>,
    mut request: GuardedRequest,
) -> (CallResult, PlanReport) {
    request.collects_output = true;
    let mut report = PlanReport::default();
    let result = loop {
        let mut response = match send_call(caller, request.fork_attempt()).await {
            Ok(response) if response.payload.status().is_success() => response,
            Ok(error_response) => {
                if report.attempt_count > 0 {
                    report.add_attempt(error_response.cost.charged_amount());
                }
                break Ok(error_response);
            }
            // The gateway made the conversation longer, so a size limit here is not an error of the client's.
            Err(rejection) if rejection.refusal.guard.http_status() == 400 && !report.errors.is_empty() => {
                break Err(refuse_invalid_plan(plan, &report.errors).into());
            }
            Err(rejection) => break Err(rejection),
        };
        let completion = response.wait_for_completion().await;
        report.add_attempt(completion.cost.charged_amount());
        // An interrupted response says nothing about the plan, so the planner is not asked again.
        if let Some(guard) = completion.failure {
            let message =
                format!("The planner's response was incomplete (`{}`), so none of it is relayed.", guard.name());
            break Err(guard.refuse(message).into());
        }
        let plan_text = completion.output.to_text();
        report.errors = match check_plan(caller, plan, completion.output).await {
            Ok(errors) if errors.is_empty() => break Ok(response),
            Ok(errors) => errors,
            Err(refusal) => break Err(refusal.into()),
        };
        let can_replan = report.attempt_count <= plan.max_replans;
        match can_replan.then(|| build_follow_up(&request.parsed, &plan_text, &report.errors)).flatten() {
            Some(follow_up) => *request.parsed = follow_up,
            None => break Err(refuse_invalid_plan(plan, &report.errors).into()),
        }
    };
    (result, report)
}

/// Appends the invalid plan and its errors to the conversation. Returns `None` if the API has no conversation turns.
fn build_follow_up(request: &ParsedRequest, plan_text: &str, errors: &[ValidationError]) -> Option<ParsedRequest> {
    let plan_text = if plan_text.trim().is_empty() { "(nothing)" } else { plan_text };
    let feedback = format!(
        "That plan was rejected:\n- {}\nAnswer again with the whole plan, corrected, in the same form.",
        plan::format_errors(errors, "\n- "),
    );
    request.with_follow_up(plan_text, &feedback)?.ok()
}

/// Validates `output` against the plan's schema and the caller's remaining budget. An empty list means that it passed.
pub async fn check_plan(
    caller: &Caller<'_>,
    plan: &Arc<Plan>,
    output: ModelOutput,
) -> Result<Vec<ValidationError>, Refusal> {
    let is_slow = plan.has_references || plan::count_output_bytes(&output) > MAX_INLINE_VALIDATION_BYTES;
    let shared_plan = plan.clone();
    let validation =
        caller.blocking_queue().run_blocking_if(is_slow, move || plan::validate_plan(&shared_plan, &output)).await?;
    Ok(match (validation, plan.item_cost) {
        (Ok(item_count), Some(item_cost)) => {
            check_plan_affordable(caller, plan, item_count, item_cost).await?.into_iter().collect()
        }
        (validation, _) => validation.err().unwrap_or_default(),
    })
}

/// Assumes that each item costs `item_cost` and takes one step of the run.
async fn check_plan_affordable(
    caller: &Caller<'_>,
    plan: &Plan,
    item_count: u64,
    item_cost: Usd,
) -> Result<Option<ValidationError>, Refusal> {
    let scopes = caller.resolve_scopes(&caller.attribution);
    let quota_statuses = caller.gateway.store.get_quota_statuses(scopes.clone()).await?;
    let affordable_counts =
        quota_statuses.iter().filter_map(|status| match (status.quota.resource, &scopes[status.scope_index].id) {
            (Resource::Spend, scope) => Some((status.unspent_amount().checked_div(item_cost.0)?, scope)),
            (Resource::Requests, run @ ScopeId::Run(_)) => Some((status.available_amount(), run)),
            _ => None,
        });
    let exceeded_limit =
        affordable_counts.min_by_key(|(max_count, _)| *max_count).filter(|(max_count, _)| *max_count < item_count);
    Ok(exceeded_limit.map(|(max_count, scope)| {
        let message =
            format!("{item_count} items at ${item_cost} and a step each are too many: {scope} can afford {max_count}");
        ValidationError::new(plan.items_pointer.as_deref().unwrap_or_default(), message)
    }))
}

pub fn refuse_invalid_plan(plan: &Plan, errors: &[ValidationError]) -> Refusal {
    Guard::Plan.refuse(format!("The plan does not pass [plans.{}]: {}.", plan.name, plan::format_errors(errors, "; ")))
}
