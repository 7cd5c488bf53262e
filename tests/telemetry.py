"""Reads a gateway's Prometheus metrics and receives its OTLP traces."""

import base64
import json
import shutil
import subprocess
import threading
from http.server import BaseHTTPRequestHandler

from google.protobuf import json_format
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from prometheus_client.parser import text_string_to_metric_families

from harness import WAIT_TIMEOUT_SECONDS, wait_until
from harness.gateway import ROOT
from harness.server import Listener

PROMTOOL = shutil.which("promtool") or ROOT / "target/promtool/bin/promtool"


def run_promtool(*arguments, input=""):
    assert shutil.which(PROMTOOL), "promtool is missing: run `tests/install-promtool target/promtool`"
    result = subprocess.run(
        [PROMTOOL, *arguments], env={}, input=input, capture_output=True, text=True, timeout=WAIT_TIMEOUT_SECONDS
    )
    assert result.returncode == 0, result.stdout + result.stderr


class MetricsScrape:
    def __init__(self, gateway):
        self.text = gateway.call_admin_api("GET", "/metrics").raise_for_status().text
        self.samples = [sample for family in text_string_to_metric_families(self.text) for sample in family.samples]
        self.series = {(sample.name, *sorted(sample.labels.items())) for sample in self.samples}

    def __call__(self, metric, **labels):
        """Returns the sum of the series of `metric` that have these `labels`, or None if there is none."""
        metric_samples = (sample for sample in self.samples if sample.name == f"spendstop_{metric}")
        values = [sample.value for sample in metric_samples if labels.items() <= sample.labels.items()]
        return sum(values) if values else None


class TraceReceiver(Listener):
    """Receives OTLP over HTTP. It decodes with OpenTelemetry's protobuf messages, which reject unknown fields."""

    def __init__(self):
        super().__init__(self._handle_connection)
        self.url = f"http://127.0.0.1:{self.port}"
        self.status = 200
        self.post_requests = []
        self.response_enabled = threading.Event()
        self.response_enabled.set()

    def _handle_connection(self, connection, _):
        receiver = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                status = receiver.status
                body = self.rfile.read(int(self.headers["content-length"]))
                receiver.post_requests.append((self.path, self.headers, body))
                receiver.response_enabled.wait()
                self.send_response(status)
                self.end_headers()

            def log_message(self, *_):
                pass

        Handler(connection, ("127.0.0.1", 0), None)

    def list_resource_spans(self):
        requests = [json.loads(body, object_hook=convert_ids_to_base64) for _, _, body in self.post_requests]
        return [
            resource_spans
            for request in requests
            for resource_spans in json_format.ParseDict(request, ExportTraceServiceRequest()).resource_spans
        ]

    def wait_for_spans(self, min_count=0):
        def list_spans():
            return [
                span
                for resource_spans in self.list_resource_spans()
                for scope in resource_spans.scope_spans
                for span in scope.spans
            ]

        wait_until(lambda: len(list_spans()) >= min_count)
        return list_spans()


def convert_ids_to_base64(value):
    """OTLP's JSON encodes IDs in hexadecimal, but protobuf's JSON parser expects base64."""
    id_fields = value.keys() & {"traceId", "spanId", "parentSpanId"}
    return value | {name: base64.b64encode(bytes.fromhex(value[name])).decode() for name in id_fields}


def get_attributes(message):
    return {
        attribute.key: getattr(attribute.value, attribute.value.WhichOneof("value")) for attribute in message.attributes
    }
