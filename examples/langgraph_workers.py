"""A planner and parallel workers on LangGraph: a validated plan, a child run for each worker, and a handoff."""

import operator
from pathlib import Path
from typing import Annotated, TypedDict

from langchain_openai import ChatOpenAI
from langgraph.graph import START, StateGraph
from langgraph.types import RetryPolicy, Send
from pydantic import BaseModel, Field

import spendstop

OFFLINE_CONFIG = Path(__file__).with_name("offline.toml")
# LangGraph would retry an SDK's exception even when the budget is spent.
RETRY_POLICY = RetryPolicy(retry_on=lambda error: not spendstop.is_final(error))


class Research(BaseModel):
    tasks: list[str] = Field(max_length=5)


class GraphState(TypedDict, total=False):
    question: str
    tasks: list[str]
    findings: Annotated[list[str], operator.add]
    report: str


def run_research(run: spendstop.Run, question: str) -> GraphState:
    def create_plan(state: GraphState) -> GraphState:
        planner = ChatOpenAI(model="simulated", default_headers=run.plan_headers("research"), **run.openai)
        return {"tasks": Research.model_validate_json(planner.invoke(state["question"]).text).tasks}

    def run_worker(state: GraphState) -> GraphState:
        with run.child(budget=0.02, steps=2) as worker:
            model = ChatOpenAI(model="simulated", **worker.openai)
            return {"findings": [model.invoke(f"Say: Notes on {state['question']}.").text]}

    def write_report(state: GraphState) -> GraphState:
        handoff = run.handoff("Write a report from these findings.", state["findings"], source_model="simulated")
        return {"report": ChatOpenAI(model="simulated", **run.openai).invoke(handoff.prompt).text}

    graph = StateGraph(GraphState)
    for node in (create_plan, run_worker, write_report):
        graph.add_node(node.__name__, node, retry_policy=RETRY_POLICY)
    graph.add_edge(START, "create_plan")
    graph.add_conditional_edges(
        "create_plan", lambda state: [Send("run_worker", {"question": task}) for task in state["tasks"]]
    )
    graph.add_edge("run_worker", "write_report")
    final_state = graph.compile().invoke(GraphState(question=question))
    return GraphState(findings=final_state["findings"], report=final_state["report"])


for topics in (["tides", "wind", "solar"], [f"topic {index}" for index in range(40)]):
    try:
        with spendstop.run(budget=0.25, plans={"research": Research}, config=OFFLINE_CONFIG) as run:
            print(*run_research(run, f"Say: {Research.model_construct(tasks=topics).model_dump_json()}")["findings"])
    except spendstop.Final as refusal:
        print(f"{type(refusal).__name__}: {refusal}")
    print(run.state())
