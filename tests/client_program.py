"""A test program for `spendstop run`.

It calls OPENAI_BASE_URL. Arguments: `CALL_COUNT [same] [ignore-errors]`, where `same` repeats one prompt.
"""

import json
import os
import sys
import time
import urllib.error
import urllib.request

for index in range(int(sys.argv[1])):
    prompt = "Again" if "same" in sys.argv else f"Question {index}"
    body = json.dumps({"model": "gpt-test", "messages": [{"role": "user", "content": prompt}]}).encode()
    headers = {"authorization": f"Bearer {os.environ['OPENAI_API_KEY']}", "content-type": "application/json"}
    request = urllib.request.Request(f"{os.environ['OPENAI_BASE_URL']}/chat/completions", body, headers)
    try:
        urllib.request.urlopen(request).read()
    except urllib.error.HTTPError as refusal:
        if "ignore-errors" not in sys.argv:
            sys.exit(json.load(refusal)["error"]["message"])
        time.sleep(0.1)
