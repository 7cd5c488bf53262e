//! Queries llama.cpp for the tokenizer data that a watermark needs.

use bytes::Bytes;
use http::Method;
use serde_json::{Value, json};

use crate::{ParsedRequest, RouteMatch, SplicedBody};

/// A query about a model's tokenizer. The first field of each variant is the model name.
pub enum TokenizerRequest<'a> {
    VocabularySize(&'a str),
    /// The end-of-generation tokens.
    EndTokens(&'a str),
    /// The token IDs of the text in the second field.
    Tokenize(&'a str, &'a str),
}

impl TokenizerRequest<'_> {
    pub fn build_request(&self) -> (RouteMatch, Method, SplicedBody) {
        let (path, body) = match *self {
            Self::VocabularySize(_) => ("/v1/models", None),
            // With `ignore_eos`, the server bans every end token, and lists the banned tokens in its response.
            Self::EndTokens(model) => {
                ("/completion", Some(json!({ "model": model, "prompt": "a", "n_predict": 0, "ignore_eos": true })))
            }
            Self::Tokenize(model, text) => ("/tokenize", Some(json!({ "model": model, "content": text }))),
        };
        let method = if body.is_some() { Method::POST } else { Method::GET };
        let body = body.into_iter().map(|body| Bytes::from(body.to_string())).collect();
        (RouteMatch { path: path.into(), ..RouteMatch::default() }, method, body)
    }

    /// Returns the token IDs, or the vocabulary size as the only element. Returns `None` if `response` is malformed.
    pub fn parse_response(&self, response: &[u8]) -> Option<Vec<u32>> {
        let response: Value = serde_json::from_slice(response).ok()?;
        let numbers: Vec<_> = match *self {
            Self::VocabularySize(model) => {
                let models = response["data"].as_array()?;
                vec![&models.iter().find(|entry| entry["id"] == model).or(models.first())?["meta"]["n_vocab"]]
            }
            Self::EndTokens(_) => {
                response["generation_settings"]["logit_bias"].as_array()?.iter().map(|bias| &bias["token"]).collect()
            }
            Self::Tokenize(..) => response["tokens"].as_array()?.iter().collect(),
        };
        numbers.into_iter().map(|number| number.as_u64()?.try_into().ok()).collect()
    }
}

impl ParsedRequest {
    /// Whether a watermark can be applied. A logit bias would corrupt tool calls and structured output, and llama.cpp
    /// ignores it on Anthropic's API.
    pub fn supports_watermark(&self) -> bool {
        let parse_field = |name| {
            self.find_field(name)
                .and_then(|span| serde_json::from_slice::<Value>(&self.body[span]).ok())
                .unwrap_or_default()
        };
        let is_plain_text = |format: &Value| format.is_null() || format == "" || format["type"] == "text";
        let formats = [
            parse_field("response_format"),
            parse_field("grammar"),
            parse_field("json_schema"),
            parse_field("text")["format"].take(),
        ];
        let has_tools = self.prompt.tool_lists.iter().any(|list| self.body[list.clone()].contains(&b'{'));
        let is_free_text = !has_tools && formats.iter().all(is_plain_text);
        is_free_text && self.billing == crate::Billing::LimitedOutput && self.api_family().spec().supports_logit_bias
    }
}
