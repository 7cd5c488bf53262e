//! Records one OpenTelemetry span per call, following the GenAI conventions, and exports spans as OTLP/HTTP JSON.
//!
//! A span never contains a prompt or model output. `opentelemetry-proto` provides the messages and their encoding.
//! The SDK's batch processor is not used, because it does not expose a count of dropped spans, and its endpoint
//! cannot change on reload.

use std::time::Duration;

use anyhow::{anyhow, ensure};
use http::{HeaderMap, HeaderName, HeaderValue, Request, header};
use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceRequest;
use opentelemetry_proto::tonic::common::v1::any_value::Value;
use opentelemetry_proto::tonic::common::v1::{AnyValue, InstrumentationScope, KeyValue};
use opentelemetry_proto::tonic::resource::v1::Resource;
use opentelemetry_proto::tonic::trace::v1::span::SpanKind;
use opentelemetry_proto::tonic::trace::v1::status::StatusCode;
use opentelemetry_proto::tonic::trace::v1::{ResourceSpans, ScopeSpans, Span as OtlpSpan, Status};
use parking_lot::Mutex;
use prometheus_client::metrics::counter::Counter;
use spendstop_core::window::Millis;
use spendstop_detect::watch::CallStatus;
use spendstop_protocol::{ParsedRequest, ProviderKind};

use super::Settlement;
use crate::http_client::HttpClient;
use crate::secret;

const TRACEPARENT: HeaderName = HeaderName::from_static("traceparent");
const SERVICE_NAME: &str = "spendstop";
const SERVICE_VERSION: &str = env!("CARGO_PKG_VERSION");
/// Spans beyond this limit are dropped, which happens while the receiver is slow or unreachable.
const MAX_QUEUED_SPANS: usize = 8192;
const MAX_BATCH_SPANS: usize = 512;
const EXPORT_TIMEOUT: Duration = Duration::from_secs(10);

/// A bounded queue of ended spans.
#[derive(Default)]
pub struct SpanExporter {
    queue: Mutex<Vec<OtlpSpan>>,
    /// Held during an export, so that exports stay in order and shutdown waits for the one in progress.
    export_lock: tokio::sync::Mutex<()>,
    pub(super) dropped_spans: Counter,
}

/// The span of a call in progress.
pub struct Span {
    trace_id: u128,
    parent_span_id: Option<u64>,
    span_id: u64,
    pub operation: &'static str,
    /// The provider and the `max_output_tokens` that was sent to it. `None` if the call was not sent.
    pub provider: Option<(ProviderKind, u64)>,
}

/// The fields of a W3C `traceparent` header.
struct TraceParent {
    trace_id: u128,
    span_id: u64,
    is_sampled: bool,
}

impl Span {
    /// Starts a child of the client's span, or else a new trace. Returns `None` if the client's trace is not sampled.
    pub fn start(headers: &HeaderMap, request: Option<&ParsedRequest>) -> Option<Box<Self>> {
        let parent = headers.get(TRACEPARENT).and_then(TraceParent::parse);
        if parent.as_ref().is_some_and(|parent| !parent.is_sampled) {
            return None;
        }
        Some(Box::new(Self {
            trace_id: parent.as_ref().map_or_else(generate_trace_id, |parent| parent.trace_id),
            parent_span_id: parent.map(|parent| parent.span_id),
            span_id: secret::random_u64().max(1),
            operation: request.map_or("refuse", ParsedRequest::operation_name),
            provider: None,
        }))
    }

    /// Sets `traceparent` in `headers`, so that the provider's spans become children of this span.
    pub fn inject_traceparent(&self, headers: &mut HeaderMap) {
        let traceparent = format!("00-{:032x}-{:016x}-01", self.trace_id, self.span_id);
        headers.insert(TRACEPARENT, HeaderValue::try_from(traceparent).expect("hex digits are valid in a header"));
    }

    fn to_otlp_span(&self, settlement: &Settlement) -> OtlpSpan {
        let model = settlement.attribution.model.as_deref().unwrap_or_default();
        let status_code = if settlement.status == CallStatus::Ok { StatusCode::Unset } else { StatusCode::Error };
        OtlpSpan {
            trace_id: self.trace_id.to_be_bytes().into(),
            span_id: self.span_id.to_be_bytes().into(),
            parent_span_id: self.parent_span_id.map(|span_id| span_id.to_be_bytes().into()).unwrap_or_default(),
            name: format!("{} {model}", self.operation).trim_end().to_owned(),
            kind: SpanKind::Client.into(),
            start_time_unix_nano: to_unix_nanos(settlement.started_at),
            end_time_unix_nano: to_unix_nanos(settlement.ended_at),
            attributes: self.build_attributes(settlement),
            status: Some(Status { code: status_code.into(), ..Status::default() }),
            ..OtlpSpan::default()
        }
    }

    fn build_attributes(&self, settlement: &Settlement) -> Vec<KeyValue> {
        let Settlement { attribution, charge, outcome, status, .. } = settlement;
        let mut attributes = vec![
            to_string_attribute("spendstop.key", &attribution.key),
            to_string_attribute("spendstop.outcome", outcome),
            to_attribute("spendstop.cost_usd", Value::DoubleValue(charge.cost.to_float())),
            to_attribute("spendstop.exact", Value::BoolValue(charge.is_exact)),
        ];
        let optional_attributes = [
            ("gen_ai.request.model", attribution.model.as_deref()),
            ("gen_ai.conversation.id", attribution.run.as_deref()),
            ("error.type", (*status != CallStatus::Ok).then_some(*outcome)),
            ("user.id", attribution.user.as_deref()),
            ("spendstop.tenant", attribution.tenant.as_deref()),
            ("spendstop.upstream", attribution.upstream.as_deref()),
            ("spendstop.warning", attribution.warning.as_deref()),
        ];
        attributes
            .extend(optional_attributes.into_iter().filter_map(|(key, value)| Some(to_string_attribute(key, value?))));
        if let Some((provider, max_output_tokens)) = self.provider {
            let provider_name = provider.capabilities().telemetry_name.unwrap_or(provider.name());
            attributes.extend([
                to_string_attribute("gen_ai.operation.name", self.operation),
                to_string_attribute("gen_ai.provider.name", provider_name),
                to_integer_attribute("gen_ai.usage.input_tokens", charge.input_tokens),
                to_integer_attribute("gen_ai.usage.output_tokens", charge.output_tokens),
            ]);
            if max_output_tokens > 0 {
                attributes.push(to_integer_attribute("gen_ai.request.max_tokens", max_output_tokens));
            }
        }
        attributes
    }
}

impl TraceParent {
    fn parse(header: &HeaderValue) -> Option<Self> {
        let fields: Vec<_> = header.to_str().ok()?.split('-').take(4).collect();
        let [_version, trace_id, span_id, flags] = fields[..] else { return None };
        Some(Self {
            trace_id: u128::from_str_radix(trace_id, 16).ok().filter(|&id| id != 0 && trace_id.len() == 32)?,
            span_id: u64::from_str_radix(span_id, 16).ok().filter(|&id| id != 0 && span_id.len() == 16)?,
            is_sampled: u8::from_str_radix(flags, 16).ok()? & 1 == 1,
        })
    }
}

impl SpanExporter {
    /// Queues `span` for the next export, or drops it if the queue is full.
    pub(super) fn end_span(&self, span: Span, settlement: &Settlement) {
        if self.queue.lock().len() >= MAX_QUEUED_SPANS {
            self.dropped_spans.inc();
            return;
        }
        let otlp_span = span.to_otlp_span(settlement);
        self.queue.lock().push(otlp_span);
    }

    /// Sends all queued spans in batches. If a batch fails, it and the remaining batches are dropped.
    pub async fn export_spans(&self, client: &HttpClient, headers: &HeaderMap) -> anyhow::Result<()> {
        let _export_guard = self.export_lock.lock().await;
        let mut pending_spans = std::mem::take(&mut *self.queue.lock()).into_iter();
        while let pending_count @ 1.. = pending_spans.len() {
            let batch = pending_spans.by_ref().take(MAX_BATCH_SPANS).collect();
            if let Err(error) = send_batch(client, headers, batch).await {
                self.dropped_spans.inc_by(pending_count as u64);
                return Err(error);
            }
        }
        Ok(())
    }
}

async fn send_batch(client: &HttpClient, headers: &HeaderMap, spans: Vec<OtlpSpan>) -> anyhow::Result<()> {
    let body = serde_json::to_vec(&build_export_request(spans))?;
    let mut request = Request::post("/").header(header::CONTENT_TYPE, "application/json");
    if let Some(request_headers) = request.headers_mut() {
        request_headers.extend(headers.clone());
    }
    let (parts, _) = tokio::time::timeout(EXPORT_TIMEOUT, client.send(request, "", body.into()))
        .await
        .map_err(|_| anyhow!("the OTLP request timed out after {EXPORT_TIMEOUT:?}"))??;
    ensure!(parts.status.is_success(), "the OTLP receiver returned {}", parts.status);
    Ok(())
}

fn build_export_request(spans: Vec<OtlpSpan>) -> ExportTraceServiceRequest {
    let resource = Resource {
        attributes: vec![
            to_string_attribute("service.name", SERVICE_NAME),
            to_string_attribute("service.version", SERVICE_VERSION),
        ],
        ..Resource::default()
    };
    let scope = InstrumentationScope {
        name: SERVICE_NAME.to_owned(),
        version: SERVICE_VERSION.to_owned(),
        ..InstrumentationScope::default()
    };
    let scope_spans = vec![ScopeSpans { scope: Some(scope), spans, ..ScopeSpans::default() }];
    let resource_spans = vec![ResourceSpans { resource: Some(resource), scope_spans, ..ResourceSpans::default() }];
    ExportTraceServiceRequest { resource_spans }
}

fn generate_trace_id() -> u128 {
    u128::from(secret::random_u64()) << 64 | u128::from(secret::random_u64())
}

fn to_unix_nanos(timestamp_ms: Millis) -> u64 {
    u64::try_from(timestamp_ms).unwrap_or_default().saturating_mul(1_000_000)
}

fn to_attribute(key: &str, value: Value) -> KeyValue {
    KeyValue { key: key.to_owned(), value: Some(AnyValue { value: Some(value) }), ..KeyValue::default() }
}

fn to_string_attribute(key: &str, value: &str) -> KeyValue {
    to_attribute(key, Value::StringValue(value.to_owned()))
}

fn to_integer_attribute(key: &str, value: u64) -> KeyValue {
    to_attribute(key, Value::IntValue(value.try_into().unwrap_or(i64::MAX)))
}

#[cfg(test)]
mod tests {
    use std::pin::pin;

    use futures_util::FutureExt;

    use super::*;

    #[tokio::test]
    async fn export_of_empty_queue_waits_for_export_in_progress() {
        let unresponsive_receiver = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let client = HttpClient::for_local_listener(unresponsive_receiver.local_addr().unwrap(), None);
        let headers = HeaderMap::new();
        let exporter = SpanExporter { queue: vec![OtlpSpan::default()].into(), ..SpanExporter::default() };
        let mut first_export = pin!(exporter.export_spans(&client, &headers));
        assert!(first_export.as_mut().now_or_never().is_none() && exporter.queue.lock().is_empty());
        assert!(exporter.export_spans(&client, &headers).now_or_never().is_none());
    }
}
