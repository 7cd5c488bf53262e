"""A hard ceiling on what a block of Python code can spend on LLM calls.

    with spendstop.run(budget=0.50, steps=20) as run:
        client = OpenAI(**run.openai)

The gateway enforces every limit. This package opens runs on it, and starts a private gateway if no URL is configured.
"""

from . import errors
from ._private import find_binary
from ._runs import AsyncRun, Opening, Run, run
from ._translate import is_final, refusal_of, refusals
from ._values import Caps, Handoff, ModelUsage, Plan, State
from .errors import Fault, Final, GatewayError, Refusal, Rejected, Retryable, SpendstopError, Stopped

__all__ = [
    "AsyncRun",
    "Caps",
    "Fault",
    "Final",
    "GatewayError",
    "Handoff",
    "ModelUsage",
    "Opening",
    "Plan",
    "Refusal",
    "Rejected",
    "Retryable",
    "Run",
    "SpendstopError",
    "State",
    "Stopped",
    "errors",
    "find_binary",
    "is_final",
    "refusal_of",
    "refusals",
    "run",
]
