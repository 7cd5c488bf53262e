"""The official SDKs behind one interface, so that each test is written once.

A driver has `send_prompt`, `use_tool`, `list_models` and, if the API supports it, `count_tokens`. The Node drivers in
../node have the same methods. A `mode` is "buffered", "events" (the raw stream) or "helper" (the SDK's stream
accumulator).
"""
