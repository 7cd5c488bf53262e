"""Drivers for LLM frameworks, which are given a base URL and a key and otherwise keep their defaults.

Each sends a prompt with a `weather` tool, runs the tool if the model calls it, and returns the final text.
"""

import asyncio
import json
import os
from functools import partial
from pathlib import Path

import agents
import openai
from google import genai
from langchain_anthropic import ChatAnthropic
from langchain_core.messages import HumanMessage
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI

from harness import CHAT, GEMINI, MESSAGES, PROMPT, RESPONSES
from harness.isolation import NODE, NODE_DIRECTORY, run_process

from .python import CITY_SCHEMA

# Frameworks call tools on OpenAI's newest models only through the Responses API.
MODELS = {CHAT: "gpt-4.1", RESPONSES: "gpt-6.1-sol", MESSAGES: "claude-sonnet-5", GEMINI: "gemini-3.5-flash"}


def weather(city: str) -> str:
    """Returns the weather in a city. The frameworks use this function's name as the tool's name."""
    return f"sleet in {city}"


def create_google_client(url, key):
    return genai.Client(api_key=key, http_options={"base_url": url})


def run_google_genai(url, key, model, stream):
    with create_google_client(url, key) as client:
        chat = client.chats.create(model=model, config={"tools": [weather]})
        responses = chat.send_message_stream(PROMPT) if stream else [chat.send_message(PROMPT)]
        return "".join(part.text or "" for response in responses for part in response.parts)


def run_openai_responses(url, key, model, stream):
    options = {"model": model, "tools": [{"type": "function", "name": "weather", "parameters": CITY_SCHEMA}]}
    history = [{"role": "user", "content": PROMPT}]
    with openai.OpenAI(base_url=url, api_key=key) as client:
        while True:
            if stream:
                with client.responses.stream(input=history, **options) as events:
                    response = events.get_final_response()
            else:
                response = client.responses.create(input=history, **options)
            [item] = response.output
            if item.type != "function_call":
                return response.output_text
            result = weather(**json.loads(item.arguments))
            history += [item, {"type": "function_call_output", "call_id": item.call_id, "output": result}]


def run_openai_agents(url, key, model, stream):
    agent = agents.Agent(name="Forecaster", model=model, tools=[agents.function_tool(weather)])

    async def run_agent():
        async with openai.AsyncOpenAI(base_url=url, api_key=key) as client:
            # With tracing enabled, the SDK would send traces directly to OpenAI.
            config = agents.RunConfig(model_provider=agents.OpenAIProvider(openai_client=client), tracing_disabled=True)
            if not stream:
                return await agents.Runner.run(agent, PROMPT, run_config=config)
            result = agents.Runner.run_streamed(agent, PROMPT, run_config=config)
            async for _ in result.stream_events():
                pass
            return result

    return asyncio.run(run_agent()).final_output


def run_langchain(chat_class, url, key, model, stream):
    weather_tool = tool(weather)
    chat = chat_class(model=model, base_url=url, api_key=key).bind_tools([weather_tool])
    history = [HumanMessage(PROMPT)]
    while True:
        first_chunk, *remaining_chunks = chat.stream(history) if stream else [chat.invoke(history)]
        response = sum(remaining_chunks, first_chunk)
        if not response.tool_calls:
            return response.text
        history += [response, *map(weather_tool.invoke, response.tool_calls)]


def run_vercel(vendor, version_path, url, key, model, stream):
    """`version_path` is the suffix of the base URL that Vercel's SDK needs and the provider's SDK omits."""
    job = {"vendor": vendor, "baseURL": url + version_path, "apiKey": key, "model": model, "prompt": PROMPT}
    home = Path(os.environ["HOME"])
    result = run_process(
        [NODE, NODE_DIRECTORY / "vercel.mjs", json.dumps(job | {"stream": stream})], home, dict(os.environ)
    )
    assert result.status == 0, result.output
    return result.stdout


# Maps a framework's name to (API, driver). A test that calls a driver must use the `isolated_env` fixture.
FRAMEWORKS = {
    "google-genai": (GEMINI, run_google_genai),
    "openai-responses": (RESPONSES, run_openai_responses),
    "openai-agents": (RESPONSES, run_openai_agents),
    "langchain-openai-chat": (CHAT, partial(run_langchain, ChatOpenAI)),
    "langchain-openai-responses": (RESPONSES, partial(run_langchain, ChatOpenAI)),
    "langchain-anthropic": (MESSAGES, partial(run_langchain, ChatAnthropic)),
    "vercel-openai-responses": (RESPONSES, partial(run_vercel, "openai", "")),
    "vercel-openai-chat": (CHAT, partial(run_vercel, "openaiChat", "")),
    "vercel-anthropic": (MESSAGES, partial(run_vercel, "anthropic", "/v1")),
    "vercel-google": (GEMINI, partial(run_vercel, "google", "/v1beta")),
}


def run_framework(name, gateway_url, key, stream):
    api, function = FRAMEWORKS[name]
    return function(gateway_url + api.base_path, key, MODELS[api], stream)
