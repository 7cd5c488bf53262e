"""Three gateways under load, with a private provider and stores, so that several clusters can run concurrently."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial

import httpx

from harness import (
    CHAT,
    PROMPT,
    WAIT_TIMEOUT_SECONDS,
    Gateway,
    Provider,
    get_status_and_guard,
    to_dollars,
    to_nanos,
    wait_until,
)
from harness.server import Listener, serve_http1

from .load import MAX_OUTPUT_TOKENS, LoadGenerator
from .nodes import OK, connect_to_node, is_ready
from .server import manage_servers

# Each request of the load costs just over $0.003, and holds slightly more.
MAX_CALL_COST_NANOS = to_nanos("0.0035")
BUDGET_NANOS = to_nanos("0.35")
SETTINGS = {
    "limits": {"spend": {"total": to_dollars(BUDGET_NANOS)}},
    "policies": {
        "chat": {"requests": {}, "tokens": {}, "timeout": "2m", "concurrency": 64},
        "concurrency-2": {"concurrency": 2},
    },
}


class ClusterFixture(ExitStack):
    def __init__(self, directory):
        super().__init__()
        self.directory = directory
        self.provider = Provider()
        self.nodes = []
        self._pool = self.enter_context(ThreadPoolExecutor())
        listener = self.enter_context(Listener(partial(serve_http1, self.provider)))
        self.provider.url = f"http://127.0.0.1:{listener.port}"
        self.new_server = self.enter_context(manage_servers(directory))

    def start(self, store, first_node_store=None):
        """Starts and returns the nodes. `first_node_store` overrides `store` for the first node."""
        self.provider.set_script(output=MAX_OUTPUT_TOKENS)
        self.callback(self.provider.open_gates)
        # The load can stop only when no gateway is paused, so it is stopped after the gateways are closed.
        load_exit_stack = self.enter_context(ExitStack())
        for index, url in enumerate([first_node_store or store, store, store]):
            self.nodes.append(node := Gateway(self.directory / f"gateway-{index}", self.provider.url))
            self.callback(node.close)
            # Stalled requests wait for the duration of a fault.
            node.http.timeout = 4 * WAIT_TIMEOUT_SECONDS
            node.start(store=url, **SETTINGS)
        self.limited_caller = self.nodes[0].create_key("limited", policy="concurrency-2")
        self.load = LoadGenerator(self.nodes, self.nodes[0].create_key())
        load_exit_stack.callback(self.load.stop)
        self.callback(self.load.stop_event.set)
        return self.nodes

    def stall_two_calls(self, node):
        """Blocks two calls in the provider.

        They take both concurrency permits of the key `limited`, and are billed far less than they hold.
        """
        self._gate = self.provider.create_gate()
        caller = connect_to_node(node, self.limited_caller)
        stall_script = {"output": 10, "gate": self._gate}
        self.provider.set_script_factory(
            lambda request: stall_script if b"stalled" in request.raw_body else {"output": MAX_OUTPUT_TOKENS}
        )
        self._stalled_calls = [
            self._pool.submit(caller.call, CHAT, f"{PROMPT} stalled {index}", max_tokens=MAX_OUTPUT_TOKENS)
            for index in (1, 2)
        ]
        self._gate.wait_for(2)

    def finish_stalled_calls(self):
        self._gate.open()
        assert [get_status_and_guard(call.result()) for call in self._stalled_calls] == [OK, OK]

    def call_with_limited_key(self, node):
        return get_status_and_guard(connect_to_node(node, self.limited_caller).call(CHAT, max_tokens=MAX_OUTPUT_TOKENS))

    def wait_for_takeover(self, surviving_node):
        """Waits until `survivor` has taken over the stalled calls, and charged each its full hold."""

        def list_admitted_calls():
            return [call for call in surviving_node.list_calls(key="limited") if to_nanos(call["held_usd"])]

        wait_until(lambda: len(list_admitted_calls()) >= 2)
        assert [(call["outcome"], call["cost_usd"] == call["held_usd"]) for call in list_admitted_calls()] == [
            ("gateway_died", True)
        ] * 2
        assert surviving_node.get_held(key="limited") == 0

    def exhaust_budget_and_verify(self, nodes=None, lost_call_count=0):
        """Asserts that the budget is used up but not exceeded.

        Recorded spend may exceed the provider's bill by the holds of `lost_call_count` calls at most.
        """
        nodes = nodes or self.nodes
        assert self.provider.billed_nanos < BUDGET_NANOS - 10 * MAX_CALL_COST_NANOS, (
            "the fault came too late to test anything"
        )
        wait_until(lambda: all(map(is_ready, nodes)))
        self.load.exhaust_budget(nodes)

        def read_settled_ledger():
            # The store can be briefly unavailable while a replica rejoins.
            with suppress(httpx.HTTPStatusError):
                return not any(node.get_held() for node in nodes) and (
                    {node.get_spent() for node in nodes},
                    nodes[0].list_calls(),
                )

        ([spent_nanos], calls) = wait_until(read_settled_ledger)
        billed_nanos = self.provider.billed_nanos
        assert BUDGET_NANOS - MAX_CALL_COST_NANOS < spent_nanos <= BUDGET_NANOS
        assert 0 <= spent_nanos - billed_nanos <= lost_call_count * MAX_CALL_COST_NANOS
        assert sum(to_nanos(call["cost_usd"]) for call in calls) == spent_nanos
