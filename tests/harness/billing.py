"""The scripted provider's prices and billing arithmetic, which share no code with the gateway's."""

import math
from dataclasses import dataclass
from decimal import Decimal

# Dollars per million tokens. All differ, so that charging a token at the wrong rate changes the total.
PRICES = {"input": 3.0, "output": 15.0, "cache_read": 0.3, "cache_write": 3.75, "cache_write_1h": 6.0}


def to_nanos(usd):
    """Converts dollars, as a decimal string or a number, to integer nano-dollars."""
    amount = Decimal(str(usd)) * 10**9
    assert amount == int(amount), f"{usd} is finer than a nano-dollar"
    return int(amount)


def to_dollars(nano_dollars):
    """Converts nano-dollars to dollars, for a settings file."""
    return nano_dollars / 10**9


@dataclass(frozen=True)
class Usage:
    """Token counts by billing rate. The four kinds of input do not overlap; `reasoning` is part of `output`."""

    input: int = 0
    output: int = 0
    cache_read: int = 0
    cache_write: int = 0
    cache_write_1h: int = 0
    reasoning: int = 0

    @property
    def prompt_tokens(self):
        return self.input + self.cache_read + self.cache_write + self.cache_write_1h

    def compute_cost(self, prices=PRICES):
        """Returns the cost in nano-dollars, rounded up once."""
        return math.ceil(sum(getattr(self, kind) * Decimal(str(prices[kind])) * 1000 for kind in PRICES))


def count_tokens(value):
    """The provider's tokenizer: one token per four bytes of each string in a JSON value."""
    if isinstance(value, str):
        return math.ceil(len(value.encode(errors="replace")) / 4)
    if isinstance(value, dict):
        return count_tokens(list(value.values()))
    return sum(map(count_tokens, value)) if isinstance(value, list) else 0
