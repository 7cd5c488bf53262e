"""The minimal responses that the SDKs accept, with the usage that a test specifies."""

from harness import Usage


def compute_cost(input_tokens, output_tokens=0):
    """Returns the cost in nano-dollars, at the test models' prices."""
    return Usage(input_tokens, output_tokens).compute_cost()


def build_chat_completion(input_tokens, output_tokens, **fields):
    choice = {"index": 0, "message": {"role": "assistant", "content": "Hi"}, "finish_reason": "stop"}
    usage = {
        "prompt_tokens": input_tokens,
        "completion_tokens": output_tokens,
        "total_tokens": input_tokens + output_tokens,
    }
    return {"id": "chatcmpl-1", "object": "chat.completion", "choices": [choice], "usage": usage, **fields}


def build_response(input_tokens, output_tokens, id="resp_1", **fields):
    text = {"type": "output_text", "text": "Hi", "annotations": []}
    item = {"type": "message", "id": id.replace("resp", "msg"), "role": "assistant", "content": [text]}
    usage = {"input_tokens": input_tokens, "output_tokens": output_tokens, "total_tokens": input_tokens + output_tokens}
    return {"id": id, "object": "response", "status": "completed", "output": [item], "usage": usage, **fields}


def build_message(input_tokens, output_tokens, model="claude-test", **usage):
    metadata = {"id": "msg_1", "type": "message", "role": "assistant", "model": model, "stop_reason": "end_turn"}
    usage = {"input_tokens": input_tokens, "output_tokens": output_tokens, **usage}
    return metadata | {"content": [{"type": "text", "text": "Hi"}], "usage": usage}
