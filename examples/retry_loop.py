"""A step that retries forever. The first of its caps to be reached stops it."""

from itertools import count
from pathlib import Path
from typing import Unpack

from openai import OpenAI

import spendstop

OFFLINE_CONFIG = Path(__file__).with_name("offline.toml")


def retry_until_valid(client: OpenAI, question: str) -> None:
    """Has a deliberate bug: this model never returns JSON, and the loop has no retry limit."""
    for attempt in count(1):
        prompt = question.format(attempt=attempt)
        response = client.chat.completions.create(model="simulated", messages=[{"role": "user", "content": prompt}])
        if (response.choices[0].message.content or "").startswith("{"):
            return


def run_and_report(question: str, **caps: Unpack[spendstop.Caps]) -> None:
    try:
        with spendstop.run(config=OFFLINE_CONFIG, **caps) as run:
            retry_until_valid(OpenAI(**run.openai), question)
    except spendstop.Stopped as refusal:
        print(f"{type(refusal).__name__}: {run.state()}")


run_and_report("Say: Sorry, attempt {attempt} is not JSON.", steps=6, budget=0.05)
run_and_report("Say: Attempt {attempt} is long." + " And it goes on." * 200, steps=6, budget=0.05)
run_and_report("Say: The very same request.", steps=100, budget=0.05)
