"""Drivers for the Python SDKs."""

import json

import anthropic
import openai

CITY_SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}


class OpenAiDriver:
    def __init__(self, url, key, model):
        self.client = openai.OpenAI(base_url=url, api_key=key)
        self.model = model

    def send_prompt(self, mode, prompt, max_output_tokens):
        return self._send_turn(mode, [{"role": "user", "content": prompt}], max_completion_tokens=max_output_tokens)[0]

    def use_tool(self, mode, prompt, tool_result):
        tools = [{"type": "function", "function": {"name": "weather", "parameters": CITY_SCHEMA}}]
        messages = [{"role": "user", "content": prompt}]
        first_turn, message = self._send_turn(mode, messages, tools=tools)
        call = message.tool_calls[0]
        messages += [message, {"role": "tool", "tool_call_id": call.id, "content": tool_result}]
        second_turn, _ = self._send_turn(mode, messages, tools=tools)
        return {
            "name": call.function.name,
            "arguments": json.loads(call.function.arguments),
            "turns": [first_turn, second_turn],
        }

    def list_models(self):
        return {
            "listed_ids": [model.id for model in self.client.models.list()],
            "retrieved_id": self.client.models.retrieve(self.model).id,
        }

    def _send_turn(self, mode, messages, **options):
        completions = self.client.chat.completions
        options = {"model": self.model, "messages": messages, **options}
        if mode == "events":
            choices = [chunk.choices[0] for chunk in completions.create(stream=True, **options)]
            text = "".join(choice.delta.content or "" for choice in choices)
            return {"text": text, "stop": choices[-1].finish_reason}, None
        if mode == "buffered":
            choice = completions.create(**options).choices[0]
        else:
            with completions.stream(**options) as stream:
                try:
                    choice = stream.get_final_completion().choices[0]
                except openai.LengthFinishReasonError as error:
                    # The SDK's stream helper raises this for the finish reason "length", from any server.
                    choice = error.completion.choices[0]
        return {"text": choice.message.content or "", "stop": choice.finish_reason}, choice.message


class AnthropicDriver:
    def __init__(self, url, key, model):
        self.client = anthropic.Anthropic(base_url=url, api_key=key)
        self.model = model

    def send_prompt(self, mode, prompt, max_output_tokens):
        return self._send_turn(mode, [{"role": "user", "content": prompt}], max_tokens=max_output_tokens)[0]

    def use_tool(self, mode, prompt, tool_result):
        options = {"max_tokens": 100, "tools": [{"name": "weather", "input_schema": CITY_SCHEMA}]}
        messages = [{"role": "user", "content": prompt}]
        first_turn, content = self._send_turn(mode, messages, **options)
        call = content[0]
        messages += [
            {"role": "assistant", "content": content},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": call.id, "content": tool_result}]},
        ]
        second_turn, _ = self._send_turn(mode, messages, **options)
        return {"name": call.name, "arguments": call.input, "turns": [first_turn, second_turn]}

    def list_models(self):
        return {
            "listed_ids": [model.id for model in self.client.models.list()],
            "retrieved_id": self.client.models.retrieve(self.model).id,
        }

    def count_tokens(self, prompt):
        messages = [{"role": "user", "content": prompt}]
        return self.client.messages.count_tokens(model=self.model, messages=messages).input_tokens

    def _send_turn(self, mode, messages, **options):
        options = {"model": self.model, "messages": messages, **options}
        if mode == "events":
            events = self.client.messages.create(stream=True, **options)
            *deltas, last_delta = [event.delta for event in events if event.type.endswith("_delta")]
            return {"text": "".join(delta.text for delta in deltas), "stop": last_delta.stop_reason}, None
        if mode == "buffered":
            message = self.client.messages.create(**options)
        else:
            with self.client.messages.stream(**options) as stream:
                message = stream.get_final_message()
        text = "".join(block.text for block in message.content if block.type == "text")
        return {"text": text, "stop": message.stop_reason}, message.content
