"""Helpers for several gateways that share a real Valkey or Redis, all on loopback."""

import pytest

from .nodes import OK, STORE_REFUSAL, connect_to_node, get_startup_error, is_ready
from .relay import Relay

pytest.register_assert_rewrite("cluster.parallel", "cluster.cluster_fixture")

__all__ = ["OK", "STORE_REFUSAL", "Relay", "connect_to_node", "get_startup_error", "is_ready"]
