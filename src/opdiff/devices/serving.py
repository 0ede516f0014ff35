"""The child's side of a `Host`: one line of JSON in, one line out."""

import importlib
import json
import os
import sys


def serve(module: str) -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # what a runtime prints must not be taken for an answer
    for request in sys.stdin:
        function, arguments = json.loads(request)
        try:
            answer = {"result": getattr(importlib.import_module(module), function)(**arguments)}
        except Exception as error:  # runtimes' errors share no narrower base
            answer = {"error": str(error).strip() or type(error).__name__}
        sys.stdout.flush()
        answers.write(f"{json.dumps(answer)}\n")
        answers.flush()
