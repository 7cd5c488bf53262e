//! The batch APIs, and the file uploads that hold OpenAI's batches. Each item is a request to another API.

use std::collections::HashSet;

use spendstop_core::refusal::{Guard, Refusal, quote_name};
use spendstop_core::usage::CreatedObject;

use crate::api::objects::ObjectParser;
use crate::codec::json::{self, Reader, Result, Span, bad_request};
use crate::codec::multipart::Form;
use crate::codec::splice::{Splice, SplicedBody};
use crate::request::fields::read_name;
use crate::request::{BatchItem, Reference};
use crate::{
    Api, ApiFamily, Billing, JobKind, MESSAGES, ParsedRequest, ProviderKind, ResponseParser, RewriteOptions, Route,
    RouteMatch,
};

const MAX_BATCH_ITEMS: usize = 100_000;
const BATCHABLE_PATHS: [&str; 5] =
    ["/v1/chat/completions", "/v1/responses", "/v1/completions", "/v1/embeddings", "/v1/moderations"];

/// `POST /v1/files`, in the given API family.
pub struct FileUpload(pub ApiFamily);

impl Api for FileUpload {
    fn route(&self) -> Route {
        Route::post(self.0, "/v1/files")
    }

    fn is_served_by(&self, kind: ProviderKind) -> bool {
        self.0.is_native_to(kind)
    }

    fn parse_request(&self, request: &mut ParsedRequest) -> Result<()> {
        request.billing = Billing::Free;
        let form = Form::parse(&request.body)?;
        request.content_type = Some(form.content_type.clone());
        let file_span = form.get_field("file")?;
        let body = request.body.clone();
        if !form.get_field("purpose").is_ok_and(|purpose| body[purpose] == *b"batch") {
            return Ok(());
        }
        let mut line_start =
            file_span.start + if body[file_span.clone()].starts_with("\u{feff}".as_bytes()) { 3 } else { 0 };
        for (line_number, line) in (1..).zip(body[line_start..file_span.end].split_inclusive(|&byte| byte == b'\n')) {
            if !line.trim_ascii().is_empty() {
                let add_line_number =
                    |refusal: Refusal| Refusal { message: format!("Line {line_number}: {refusal}"), ..refusal };
                request.batch_items.push(parse_batch_line(line, line_start).map_err(add_line_number)?);
            }
            line_start += line.len();
        }
        validate_items(&request.batch_items)
    }

    fn create_response_parser(&self, _: &ParsedRequest, _: &RewriteOptions) -> Box<dyn ResponseParser> {
        Box::new(ObjectParser { created_object: Some(CreatedObject::Object), ..ObjectParser::default() })
    }
}

fn parse_batch_line(line: &[u8], offset: usize) -> Result<BatchItem> {
    let mut id = None;
    let mut url = String::new();
    let mut body = None;
    json::read_request(line, false, |reader, key| match key {
        "custom_id" => read_name(reader).map(|value| id = Some(value)),
        "url" => read_name(reader).map(|value| url = value),
        "body" => reader.skip_value().map(|span| body = Some(span.start + offset..span.end + offset)),
        "method" => reader.skip_value().map(drop),
        _ => Err(bad_request(format!("The key {} is not allowed in a line of a batch file.", quote_name(key)))),
    })?;
    // Azure omits the `/v1` prefix.
    let path = BATCHABLE_PATHS.into_iter().find(|path| *path == url || path[3..] == url);
    let route_match = path
        .and_then(RouteMatch::from_post_path)
        .ok_or_else(|| Guard::Route.refuse(format!("{} is not served in a batch.", quote_name(&url))))?;
    build_item(id, body, route_match)
}

fn build_item(id: Option<String>, span: Option<Span>, route_match: RouteMatch) -> Result<BatchItem> {
    let (id, span) = id.zip(span).ok_or_else(|| bad_request("Each item needs a `custom_id` and a request."))?;
    Ok(BatchItem { id, route_match, span })
}

fn validate_items(items: &[BatchItem]) -> Result<()> {
    if !(1..=MAX_BATCH_ITEMS).contains(&items.len()) {
        return Err(bad_request(format!("A batch must have from 1 to {MAX_BATCH_ITEMS} items.")));
    }
    let mut ids = HashSet::new();
    match items.iter().find(|item| !ids.insert(&item.id)) {
        Some(duplicate) => Err(bad_request(format!("The `custom_id` {} appears twice.", quote_name(&duplicate.id)))),
        None => Ok(()),
    }
}

/// `POST /v1/batches`.
pub struct OpenAiBatch;

impl Api for OpenAiBatch {
    fn route(&self) -> Route {
        Route::post(ApiFamily::OpenAi, "/v1/batches")
    }

    fn parse_request(&self, request: &mut ParsedRequest) -> Result<()> {
        request.billing = Billing::Batch;
        request.read_fields(&["input_file_id"], |request, reader, name| match name {
            "input_file_id" => request.push_reference(Reference::Object(read_name(reader)?)),
            "endpoint" | "completion_window" | "metadata" | "output_expires_after" => reader.skip_value().map(drop),
            _ => request.read_unknown_field(reader, name),
        })
    }

    fn create_response_parser(&self, _: &ParsedRequest, _: &RewriteOptions) -> Box<dyn ResponseParser> {
        Box::new(ObjectParser {
            created_object: Some(CreatedObject::Object),
            starts_job: true,
            ..ObjectParser::default()
        })
    }

    fn job_kind(&self) -> Option<JobKind> {
        Some(JobKind::OpenAiBatch)
    }
}

/// `POST /v1/messages/batches`.
pub struct AnthropicBatch;

impl Api for AnthropicBatch {
    fn route(&self) -> Route {
        Route::post(ApiFamily::Anthropic, "/v1/messages/batches")
    }

    fn is_served_by(&self, kind: ProviderKind) -> bool {
        ApiFamily::Anthropic.is_native_to(kind)
    }

    fn parse_request(&self, request: &mut ParsedRequest) -> Result<()> {
        request.billing = Billing::Batch;
        request.read_fields(&["requests"], |request, reader, name| match name {
            "requests" => {
                reader.read_array(|reader| read_anthropic_item(reader).map(|item| request.batch_items.push(item)))
            }
            _ => request.read_unknown_field(reader, name),
        })?;
        validate_items(&request.batch_items)
    }

    fn create_response_parser(&self, request: &ParsedRequest, options: &RewriteOptions) -> Box<dyn ResponseParser> {
        OpenAiBatch.create_response_parser(request, options)
    }

    fn job_kind(&self) -> Option<JobKind> {
        Some(JobKind::AnthropicBatch)
    }
}

fn read_anthropic_item(reader: &mut Reader) -> Result<BatchItem> {
    let mut id = None;
    let mut params = None;
    reader.read_object(|reader, key| match key {
        "custom_id" => read_name(reader).map(|custom_id| id = Some(custom_id)),
        "params" => reader.skip_value().map(|span| params = Some(span)),
        _ => Err(bad_request(format!("The key {} is not allowed in a batch item.", quote_name(key)))),
    })?;
    build_item(id, params, RouteMatch::new(MESSAGES, ""))
}

impl ParsedRequest {
    /// Parses one of this request's `batch_items` as a request.
    pub fn parse_batch_item(&self, item: &BatchItem) -> Result<Self> {
        Self::new(item.route_match.clone(), self.body.slice(item.span.clone()))
    }

    /// Returns the body with each batch item replaced by the corresponding entry of `item_bodies`.
    pub fn replace_batch_items(&self, item_bodies: impl IntoIterator<Item = SplicedBody>) -> SplicedBody {
        let mut splice = Splice::default();
        self.batch_items
            .iter()
            .zip(item_bodies)
            .for_each(|(item, body)| splice.replace(item.span.clone(), body.concat()));
        splice.apply(&self.body)
    }
}
