"""A load generator that sends requests to every node."""

import itertools
import math
import threading
from collections import Counter

import httpx

from harness import CHAT, MESSAGES, PROMPT, RESPONSES, get_status_and_guard, wait_until

from .nodes import OK, connect_to_node

CALLERS_PER_NODE = 3
MAX_OUTPUT_TOKENS = 200
REQUEST_VARIANTS = [
    (CHAT, {"max_tokens": MAX_OUTPUT_TOKENS}),
    (MESSAGES, {"max_tokens": MAX_OUTPUT_TOKENS}),
    (RESPONSES, {"max_output_tokens": MAX_OUTPUT_TOKENS}),
]
SPEND_REFUSAL = (402, "spend")


class LoadGenerator:
    """Sends requests until a target count is served, so that budget remains however fast the machine is.

    Refusals do not count as served, so the load continues for the duration of an outage.
    """

    def __init__(self, nodes, caller):
        self.result_counts = {node: Counter() for node in nodes}
        self._served_count = 0
        self._target_count = 0
        self._counter = itertools.count()
        # The callers of this node keep sending after the target count is reached.
        self._probed_node = None
        self._lock = threading.Lock()
        self.stop_event = threading.Event()
        callers = [connect_to_node(node, caller) for node in nodes] * CALLERS_PER_NODE
        self._threads = [
            threading.Thread(target=self._send_requests, args=(caller,), daemon=True) for caller in callers
        ]
        for thread in self._threads:
            thread.start()

    def send_burst(self):
        """Starts a burst of 18 requests, and returns when 5 have been served."""
        initial_count = self._served_count
        self._target_count = initial_count + 18
        wait_until(lambda: self._served_count >= initial_count + 5)

    def wait_for_result(self, result, nodes):
        """Waits until each of `nodes` has returned `result`, a (status, guard) pair, one more time."""
        for node in nodes:
            initial_count = self.result_counts[node][result]
            self._probed_node = node
            wait_until(lambda node=node, initial_count=initial_count: self.result_counts[node][result] > initial_count)
        self._probed_node = None

    def exhaust_budget(self, nodes):
        """Sends requests until each of `nodes` refuses them for spend, and then stops the load."""
        self._target_count = math.inf

        def is_budget_spent():
            return all(self.result_counts[node][SPEND_REFUSAL] for node in nodes)

        # The timeout restarts at each served request, so that a slow machine does not fail the test.
        while not is_budget_spent():
            wait_until(lambda initial_count=self._served_count: self._served_count > initial_count or is_budget_spent())
        self.stop()

    def stop(self):
        self.stop_event.set()
        for thread in self._threads:
            thread.join()

    def _send_requests(self, caller):
        result = OK
        while not self.stop_event.wait(0 if result == OK and self._served_count < self._target_count else 0.05):
            # The port of an exited gateway may have been reassigned to another test.
            if caller.gateway.process.poll() is not None:
                return
            if self._served_count >= self._target_count and caller.gateway is not self._probed_node:
                continue
            index = next(self._counter)
            api, fields = REQUEST_VARIANTS[index % len(REQUEST_VARIANTS)]
            try:
                result = get_status_and_guard(caller.call(api, f"{PROMPT} {index}", **fields))
            except httpx.TransportError:
                result = None
            except RuntimeError:
                # Closing a gateway also closes its HTTP client.
                if not self.stop_event.is_set():
                    raise
            with self._lock:
                self.result_counts[caller.gateway][result] += 1
                self._served_count += result == OK
