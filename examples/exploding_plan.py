"""A planner that returns too many tasks. The gateway withholds its response, so no worker starts."""

import json
from pathlib import Path

from openai import OpenAI

import spendstop

OFFLINE_CONFIG = Path(__file__).with_name("offline.toml")
RESEARCH_SCHEMA = {
    "type": "object",
    "required": ["tasks"],
    "properties": {"tasks": {"type": "array", "maxItems": 5, "items": {"type": "string"}}},
}

with spendstop.run(budget=0.10, plans={"research": RESEARCH_SCHEMA}, config=OFFLINE_CONFIG) as run:
    client = OpenAI(**run.openai)
    for task_count in (3, 400):
        plan = json.dumps({"tasks": [f"topic {index}" for index in range(task_count)]})
        try:
            with spendstop.refusals():
                client.chat.completions.create(
                    model="simulated",
                    messages=[{"role": "user", "content": f"Say: {plan}"}],
                    extra_headers=run.plan_headers("research"),
                )
            print(f"A plan of {task_count} tasks passed.")
        except spendstop.errors.PlanRejected as refusal:
            for pointer, message in refusal.faults:
                print(f"A plan of {task_count} tasks was rejected at {pointer}: {message}")

print(run.state())
