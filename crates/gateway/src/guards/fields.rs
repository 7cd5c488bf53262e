//! Guards on individual request fields. Trimming cannot satisfy these.

use spendstop_core::policy::{Logprobs, Policy, UnknownFields};
use spendstop_core::refusal::{Guard, Refusal, quote_name};
use spendstop_protocol::ParsedRequest;

pub fn check_logprobs(policy: &Policy, request: &ParsedRequest) -> Result<(), Refusal> {
    let forbidden_field = match policy.logprobs {
        Logprobs::Off => request.raw_logprobs_field.as_ref().or(request.logprobs_field.as_ref()),
        Logprobs::Configured(_) => request.raw_logprobs_field.as_ref(),
        Logprobs::On => None,
    };
    let Some(field) = forbidden_field else { return Ok(()) };
    Err(policy.refuse_by_setting(Guard::Logprobs, &format!("Log-probabilities are withheld, so `{field}` is refused.")))
}

pub fn check_unknown_fields(policy: &Policy, request: &ParsedRequest) -> Result<(), Refusal> {
    let Some(field) = request.unknown_fields.first().filter(|_| policy.unknown_fields == UnknownFields::Refuse) else {
        return Ok(());
    };
    let field = quote_name(field);
    let setting = policy.describe_setting(r#"unknown_fields = "forward""#);
    let message = format!("This gateway does not know {field}, or what it may cost. To allow it, set {setting}.");
    Err(Guard::UnknownFields.refuse(message))
}

pub fn check_choice_count(policy: &Policy, request: &ParsedRequest) -> Result<(), Refusal> {
    if request.choice_count <= policy.choices {
        return Ok(());
    }
    let cause = format!("The call requests {} choices; the limit is {}.", request.choice_count, policy.choices);
    Err(policy.refuse_by_setting(Guard::Choices, &cause))
}
