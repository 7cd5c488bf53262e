"""An admin API client that validates each request and response against the gateway's OpenAPI document."""

import re

from jsonschema import Draft202012Validator


def forbid_additional_properties(schema):
    """Returns a copy of `schema` whose objects allow only listed properties, to detect undocumented ones."""
    if isinstance(schema, list):
        return [forbid_additional_properties(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    strict_schema = {name: forbid_additional_properties(value) for name, value in schema.items()}
    return (
        {"additionalProperties": False, **strict_schema}
        if strict_schema.get("type") == "object" and "properties" in strict_schema
        else strict_schema
    )


class ValidatingAdminClient:
    def __init__(self, gateway):
        self.gateway = gateway
        self.document = forbid_additional_properties(
            gateway.call_admin_api("GET", "/admin/openapi.json").raise_for_status().json()
        )
        self.operations = {
            (method.upper(), path): operation
            for path, methods in self.document["paths"].items()
            for method, operation in methods.items()
        }
        self.successful_operations = set()

    def __call__(self, method, path, body=None, status=None, **query):
        """Returns the response's JSON. If `status` is None, the request must succeed."""
        operation_key = next(
            operation_id
            for operation_id in self.operations
            if operation_id[0] == method and re.fullmatch(to_path_pattern(operation_id[1]), path)
        )
        operation = self.operations[operation_key]
        response = self.gateway.call_admin_api(method, path, json=body, params=query)
        if status:
            assert response.status_code == status, response.text
            return self.validate_body(operation["responses"]["default"], response.json())
        assert response.is_success, response.text
        assert set(query) <= {parameter["name"] for parameter in operation.get("parameters", [])}
        if body is not None:
            self.validate_body(operation["requestBody"], body)
        self.successful_operations.add(operation_key)
        body_spec = operation["responses"][str(response.status_code)]
        return (
            self.validate_body(body_spec, response.json())
            if "application/json" in body_spec["content"]
            else response.content
        )

    def validate_body(self, body_spec, value):
        schema = {
            "allOf": [body_spec["content"]["application/json"]["schema"]],
            "components": self.document["components"],
        }
        Draft202012Validator(schema, format_checker=Draft202012Validator.FORMAT_CHECKER).validate(value)
        return value

    def list_pages(self, collection, **query):
        """Returns the items of `/admin/{collection}`, as one list per page."""
        pages = [self("GET", f"/admin/{collection}", **query)]
        while pages[-1]["next"] is not None:
            assert len(pages) < 100, "pagination did not end within 100 pages"
            pages.append(self("GET", f"/admin/{collection}", **query, after=pages[-1]["next"]))
        return [page[collection] for page in pages]


def to_path_pattern(path):
    return re.sub(r"\{\w+\}", "[^/]+", path)
