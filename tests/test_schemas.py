"""The OpenAPI document and the settings' JSON Schema are valid, and match the gateway and the docs."""

import json
import re
import subprocess
import tomllib

import pytest
from jsonschema import Draft202012Validator
from openapi_spec_validator import OpenAPIV31SpecValidator

from harness.gateway import BINARY, ROOT
from test_docs import SETTINGS_EXAMPLES

SHIPPED_SETTINGS = [
    pytest.param(file.read_text(), id=str(file.relative_to(ROOT)))
    for directory in ["deploy", "crates/spendstop/src"]
    for file in sorted((ROOT / directory).rglob("spendstop.toml"))
]
INVALID_SETTINGS = [
    'lisen = "127.0.0.1:4000"',
    "limits.spend.dya = 5",
    "limits.spend = 5",
    "limits.concurrency = 0",
    "tenants.acme.spent.day = 5",
    "policies.chat.ouput_tokens = 100",
    'policies.chat.output_tokens = "many"',
    'policies.chat.oversize = "cut"',
    "policies.chat.user.spend.daily = 1",
    "policies.agent.run.step = 10",
    "policies.agent.run.depth = 17",
    'upstreams.main.kind = "opnai"',
    'upstreams.main = { kind = "openai", breaker = { failure = 3 } }',
    'upstreams.main = { kind = "vllm", url = "localhost:8000" }',
    "models.mine = { input = 1, ouput = 2 }",
    'webhooks.ops = { url = "https://example.com", slak = true }',
    "alerts.budget = [80]",
    'call_log.kep = "30d"',
    'traces = "localhost:4318"',
]


def load_schema(schema_name):
    return json.loads(subprocess.check_output([BINARY, "schema", schema_name], env={}))


@pytest.fixture(scope="module")
def openapi():
    return load_schema("openapi")


@pytest.fixture(scope="module")
def settings_schema():
    Draft202012Validator.check_schema(schema := load_schema("settings"))
    return Draft202012Validator(schema)


def test_openapi_document_is_valid_and_matches_served_document(gateway, openapi):
    OpenAPIV31SpecValidator(openapi).validate()
    for schema in openapi["components"]["schemas"].values():
        Draft202012Validator.check_schema(schema)
    assert gateway.start().call_admin_api("GET", "/admin/openapi.json").json() == openapi


def test_each_operation_has_unique_operation_id(openapi):
    operation_ids = [operation.get("operationId") for path in openapi["paths"].values() for operation in path.values()]
    assert all(operation_ids)
    assert len(set(operation_ids)) == len(operation_ids)


def test_docs_list_exactly_the_openapi_routes(openapi):
    documented_routes = set()
    for methods, path in re.findall(r"^\| `([A-Z, ]+) (\S+)`", (ROOT / "docs/admin.md").read_text(), re.MULTILINE):
        for scope in ["/admin/keys/{name}", "/admin/tenants/{name}", "/admin/deployment"]:
            expanded_path = path.replace("SCOPE", scope).replace("NAME", "{name}").replace("ID", "{id}")
            documented_routes |= {(method, expanded_path) for method in methods.lower().split(", ")}
    assert documented_routes == {(method, path) for path, methods in openapi["paths"].items() for method in methods}


@pytest.mark.parametrize("example", SETTINGS_EXAMPLES + SHIPPED_SETTINGS)
def test_schema_accepts_documented_and_shipped_settings(settings_schema, example):
    settings_schema.validate(tomllib.loads(example))


def test_schema_accepts_presets(settings_schema):
    presets = tomllib.loads((ROOT / "crates/core/presets.toml").read_text())
    settings_schema.validate({"policies": presets})


def test_every_setting_has_description(settings_schema):
    tables = {"": settings_schema.schema} | settings_schema.schema["$defs"]
    settings = {
        (table, name): definition
        for table in tables
        for name, definition in tables[table].get("properties", {}).items()
    }
    assert ("PolicySettings", "input_tokens") in settings
    assert not [name for name, setting in settings.items() if "description" not in setting]


@pytest.mark.parametrize("invalid_settings", INVALID_SETTINGS)
def test_schema_and_gateway_both_reject_invalid_settings(gateway, settings_schema, invalid_settings):
    assert not settings_schema.is_valid(tomllib.loads(invalid_settings))
    gateway.config_path.write_text(invalid_settings)
    assert gateway.run_cli("check", check=False).stderr.startswith("error:")
