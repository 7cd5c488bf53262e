//! `POST /spendstop/plans/NAME`: validates a plan without calling a model.

use serde_json::json;
use spendstop_core::refusal::Guard;
use spendstop_protocol::ModelOutput;

use super::respond::{HandlerResult, build_json_response};
use crate::pipeline::caller::Caller;
use crate::retry::replan::{self, PlanReport};

/// `body` is a plan as JSON, or a model's text that contains one. The validation errors are written to `report`.
pub async fn validate_plan(caller: &Caller<'_>, name: &str, body: &[u8], report: &mut PlanReport) -> HandlerResult {
    let plan = replan::find_plan(caller, name, Guard::Route)?;
    let output = ModelOutput { texts: [(0, String::from_utf8_lossy(body).into())].into(), ..ModelOutput::default() };
    report.errors = replan::check_plan(caller, &plan, output).await?;
    if !report.errors.is_empty() {
        return Err(replan::refuse_invalid_plan(&plan, &report.errors));
    }
    Ok(build_json_response(&json!({ "valid": true })))
}
