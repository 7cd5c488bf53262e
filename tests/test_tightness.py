"""An agent's holds far exceed its costs, yet it can use nearly all of its budget. `-s` prints the measurements."""

import re
from dataclasses import dataclass
from itertools import count, cycle, pairwise
from operator import and_

import pytest

from harness import MESSAGES, WAIT_TIMEOUT_SECONDS, get_status_and_guard, to_nanos
from harness.billing import count_tokens

MODEL = "claude-sonnet-5"
BUDGET_NANOS = to_nanos(5)
SUB_AGENT_COUNT = 4
PROMPT_BYTES = 100_000
MAX_TOKENS = 64_000
# The output tokens of successive responses: mostly tool calls, and occasionally an entire file.
OUTPUT_TOKEN_COUNTS = [300, 800, 200, 1500, 400, 6000, 250, 900]


@dataclass(frozen=True)
class TurnSnapshot:
    """The provider's number of token count requests, and its bill, at the end of a response."""

    token_count_request_total: int
    billed_nanos: int


def build_request(sub_agent_index, turn_index):
    """Returns a request whose size, and therefore whose byte-based upper bound, is the same in every turn."""
    line = f"Sub-agent {sub_agent_index} reads this line of the repository's documentation.\n"
    prefix = {"type": "text", "text": (line * 2000)[:PROMPT_BYTES], "cache_control": {"type": "ephemeral"}}
    return MESSAGES.build_request(
        f"Step {turn_index:04}.", model=MODEL, max_tokens=MAX_TOKENS, stream=True, system=[prefix]
    )


def create_caching_script_factory():
    """Returns a script factory that writes each system prompt to the cache once, and reads it afterwards."""
    cached_prefixes = set()
    output_token_counts = cycle(OUTPUT_TOKEN_COUNTS)

    def build_script(request):
        [prefix] = [block["text"] for block in request.body["system"]]
        cache_field = "cache_read" if prefix in cached_prefixes else "cache_write"
        cached_prefixes.add(prefix)
        output_tokens = next(output_token_counts)
        return {cache_field: count_tokens(prefix), "output": output_tokens, "reasoning": output_tokens - 5}

    return build_script


def call_until_refused(caller, provider, sub_agent_index):
    """Returns the served turns, and the spend in nano-dollars that the refusal reports."""
    turns = []
    for index in count():
        response = caller.post(MESSAGES, build_request(sub_agent_index, index))
        if response.status_code != 200:
            assert get_status_and_guard(response) == (402, "spend"), response.text
            return turns, to_nanos(re.search(r"has used \$([\d.]+\d)", response.text)[1])
        turns.append(TurnSnapshot(len(provider.token_count_requests), provider.billed_nanos))


def get_max_hold(gateway):
    return max(to_nanos(call["held_usd"]) for call in gateway.list_calls())


def start_with_agent_key(gateway, **policy):
    # The scripted provider responds immediately, so hours of agent traffic arrive within a minute.
    limits = {"spend": {"total": BUDGET_NANOS / 10**9}, "requests": {"minute": 10_000}}
    return gateway.start(policies={"agent": limits | policy}).create_key(policy="agent")


@pytest.mark.parametrize("policy", [{}, {"output_tokens": MAX_TOKENS}], ids=["preset", "output-limit-not-lowered"])
def test_concurrent_sub_agents_use_90_percent_of_budget(list_price_gateway, provider, run_in_background, policy):
    caller = start_with_agent_key(list_price_gateway, **policy)
    build_script = create_caching_script_factory()
    gate = provider.create_gate()
    provider.set_script_factory(lambda request: build_script(request) | {"gate": gate})

    futures = [run_in_background(call_until_refused, caller, provider, index) for index in range(SUB_AGENT_COUNT)]
    gate.wait_for(SUB_AGENT_COUNT)
    initial_count_requests = len(provider.token_count_requests)
    gate.open()
    turns_per_agent, spent_at_refusals = zip(
        *(future.result(4 * WAIT_TIMEOUT_SECONDS) for future in futures), strict=True
    )

    used_fraction = min(spent_at_refusals) / BUDGET_NANOS
    turns = [turn for turns in turns_per_agent for turn in turns]
    print(
        f"\n{used_fraction:.1%} of the budget used at the first refusal; "
        f"{len(turns)} calls, {len(provider.token_count_requests)} counted"
    )
    assert used_fraction >= 0.9
    assert list_price_gateway.get_spent() == provider.billed_nanos <= BUDGET_NANOS

    byte_bound_hold = get_max_hold(list_price_gateway)
    assert initial_count_requests <= max(0, SUB_AGENT_COUNT - BUDGET_NANOS // byte_bound_hold)
    bill_at_first_count = min(turn.billed_nanos for turn in turns if turn.token_count_request_total)
    assert bill_at_first_count + SUB_AGENT_COUNT * byte_bound_hold > BUDGET_NANOS


def test_provider_counts_tokens_only_when_byte_bound_exceeds_budget(list_price_gateway, provider):
    caller = start_with_agent_key(list_price_gateway)
    provider.set_script_factory(create_caching_script_factory())

    turns, _ = call_until_refused(caller, provider, 0)

    byte_bound_hold = get_max_hold(list_price_gateway)
    bound_fit_flags = [BUDGET_NANOS - previous_turn.billed_nanos >= byte_bound_hold for previous_turn in turns[:-1]]
    token_count_flags = [
        next_turn.token_count_request_total > previous_turn.token_count_request_total
        for previous_turn, next_turn in pairwise(turns)
    ]
    print(
        f"\na byte-based hold is ${byte_bound_hold / 10**9:.2f}; "
        f"{sum(token_count_flags)} of {len(turns)} calls were counted"
    )
    assert turns[0].token_count_request_total == 0
    assert any(token_count_flags)
    assert not any(map(and_, bound_fit_flags, token_count_flags))
