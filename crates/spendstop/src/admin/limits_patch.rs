//! The request body of `PUT SCOPE/limits`, which changes only the overrides that it names.

use aide::OperationInput;
use aide::generate::GenContext;
use aide::openapi::Operation;
use axum::extract::{FromRequest, Request};
use serde_json::{Value, json};
use spendstop_core::limits::LimitsSettings;

use super::error::{ApiError, HandlerResult};
use super::extract::{self, JsonBody};

/// A JSON merge patch of a scope's limit overrides: a value sets one, and `null` removes one.
pub struct LimitsPatch(Value);

impl<S: Send + Sync> FromRequest<S> for LimitsPatch {
    type Rejection = ApiError;

    async fn from_request(request: Request, state: &S) -> HandlerResult<Self> {
        let body = extract::read_body(request, state).await?;
        // The typed value validates the body, but does not distinguish `null` from an absent field.
        extract::parse_json::<LimitsSettings>(&body)?;
        match extract::parse_json(&body)? {
            Value::Object(fields) if !fields.is_empty() => Ok(Self(fields.into())),
            _ => Err(ApiError::bad_request("the request body sets no limit; use DELETE to remove the limits")),
        }
    }
}

impl OperationInput for LimitsPatch {
    fn operation_input(context: &mut GenContext, operation: &mut Operation) {
        JsonBody::<LimitsSettings>::operation_input(context, operation);
    }
}

impl From<LimitsSettings> for LimitsPatch {
    fn from(limits: LimitsSettings) -> Self {
        Self(json!(limits))
    }
}

impl LimitsPatch {
    pub fn apply_to(&self, limits: LimitsSettings) -> LimitsSettings {
        let mut merged_limits = json!(limits);
        for (name, patch) in self.0.as_object().into_iter().flatten() {
            let target = &mut merged_limits[name];
            match patch.as_object().filter(|windows| !windows.is_empty()) {
                Some(window_patches) => {
                    let mut windows = target.as_object().cloned().unwrap_or_default();
                    windows.extend(window_patches.clone());
                    windows.retain(|_, limit| !limit.is_null());
                    // An empty table would remove the configured quotas too.
                    *target = if windows.is_empty() { Value::Null } else { windows.into() };
                }
                None => target.clone_from(patch),
            }
        }
        serde_json::from_value(merged_limits).expect("each field was validated as part of a `LimitsSettings`")
    }
}
