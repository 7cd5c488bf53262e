"""A planner and parallel workers on the OpenAI Agents SDK: a validated plan, child runs, and a handoff."""

import asyncio
from pathlib import Path

from agents import Agent, ModelSettings, OpenAIChatCompletionsModel, Runner, set_tracing_disabled
from openai import AsyncOpenAI
from pydantic import BaseModel, Field

import spendstop

OFFLINE_CONFIG = Path(__file__).with_name("offline.toml")

# Traces would be sent directly to OpenAI, not through the gateway.
set_tracing_disabled(True)


class Research(BaseModel):
    tasks: list[str] = Field(max_length=5)


def create_model(run: spendstop.AsyncRun) -> OpenAIChatCompletionsModel:
    return OpenAIChatCompletionsModel("simulated", AsyncOpenAI(**run.openai))


async def run_worker(run: spendstop.AsyncRun, task: str) -> str:
    async with run.child(budget=0.02, steps=2) as worker:
        result = await Runner.run(Agent("Worker", model=create_model(worker)), f"Say: Notes on {task}.")
        return result.final_output_as(str)


async def run_research(run: spendstop.AsyncRun, question: str) -> None:
    planner_settings = ModelSettings(extra_headers=run.plan_headers("research"))
    planner = Agent("Planner", model=create_model(run), model_settings=planner_settings, output_type=Research)
    plan = (await Runner.run(planner, question)).final_output_as(Research)
    findings = await asyncio.gather(*(run_worker(run, task) for task in plan.tasks))
    print(*findings)
    handoff = await run.handoff("Write a report from these findings.", findings, source_model="simulated")
    await Runner.run(Agent("Writer", model=create_model(run)), handoff.prompt)


async def main() -> None:
    for topics in (["tides", "wind", "solar"], [f"topic {index}" for index in range(40)]):
        try:
            async with spendstop.run(budget=0.25, plans={"research": Research}, config=OFFLINE_CONFIG) as run:
                await run_research(run, f"Say: {Research.model_construct(tasks=topics).model_dump_json()}")
        except spendstop.Final as refusal:
            print(f"{type(refusal).__name__}: {refusal}")
        print(await run.state())


asyncio.run(main())
