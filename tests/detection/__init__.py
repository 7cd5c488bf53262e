"""Helpers for the alert and provenance tests, which load `detection.fixtures` with `pytest_plugins`."""

import random

from harness import CHAT, PRICES, wait_until

NO_QUOTAS = {"requests": {}, "tokens": {}, "spend": {}}
# This is the path of every webhook's URL.
SECRET_PATH = "/services/T000/B000/5b8e1d0c7a?token=3f6a92"


def configure_ten_cent_calls(gateway, provider):
    """Configures every call to hold and cost exactly $0.10."""
    provider.set_script(output=100)
    prices = dict.fromkeys(PRICES, 0) | {"output": 1000}
    return gateway.configure({"output_tokens": 100, "min_output_tokens": 100}, models={CHAT.model: prices})


def list_alerts(gateway, **filters):
    """Returns the alerts whose fields match `filters`, oldest first."""
    all_alerts = gateway.call_admin_api("GET", "/admin/alerts").raise_for_status().json()["alerts"]
    return [alert for alert in reversed(all_alerts) if filters.items() <= alert.items()]


def wait_for_alerts(gateway, min_count=1, **filters):
    wait_until(lambda: len(list_alerts(gateway, **filters)) >= min_count)
    return list_alerts(gateway, **filters)


def send_calls(caller, call_count, **fields):
    for _ in range(call_count):
        response = caller.call(CHAT, **fields)
        assert response.status_code == 200, response.text


def generate_text(seed, word_count=80, alphabet="abcdefghijklmnopqrstuvwxyz", word_length=5):
    """Returns random words that share no phrase with the text of another `seed`."""
    rng = random.Random(seed)
    return " ".join("".join(rng.choices(alphabet, k=word_length)) for _ in range(word_count))
