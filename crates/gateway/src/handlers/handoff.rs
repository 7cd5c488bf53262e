//! `POST /spendstop/handoff`: wraps one model's output as data for the next model, and screens it.

use bytes::Bytes;
use serde::Deserialize;
use serde_json::{Value, json};
use spendstop_core::refusal::Refusal;
use spendstop_protocol::envelope;

use super::respond::{HandlerResult, build_json_response};
use crate::pipeline::caller::Caller;
use crate::request_body::parse_json;
use crate::screening::{MAX_INLINE_SCREEN_BYTES, screen_text};

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "an object with `task`, `source_model` and `content`")]
struct HandoffRequest {
    task: String,
    source_model: String,
    content: Value,
}

pub async fn build_handoff(caller: &Caller<'_>, body: Bytes) -> HandlerResult {
    let (prompt, content_text) = caller
        .blocking_queue()
        .run_blocking_if(body.len() > MAX_INLINE_SCREEN_BYTES, move || {
            let HandoffRequest { task, source_model, content } = parse_json(&body)?;
            let prompt = envelope::wrap_handoff(&task, &source_model, &content);
            Ok::<_, Refusal>((prompt, content.as_str().map_or_else(|| content.to_string(), str::to_owned)))
        })
        .await??;
    let reasons = screen_text(caller, content_text).await?;
    Ok(build_json_response(&json!({ "prompt": prompt, "suspicious": !reasons.is_empty(), "reasons": reasons })))
}
