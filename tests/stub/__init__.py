"""A stub provider whose routes the test defines, for endpoints that the scripted provider does not implement."""

from .clients import create_anthropic_client, create_openai_client, send_request
from .responses import build_chat_completion, build_message, build_response, compute_cost
from .server import RawResponse, Stub, build_sse_response

__all__ = [
    "RawResponse",
    "Stub",
    "build_chat_completion",
    "build_message",
    "build_response",
    "build_sse_response",
    "compute_cost",
    "create_anthropic_client",
    "create_openai_client",
    "send_request",
]
