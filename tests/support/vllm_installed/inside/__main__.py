"""Runs in vLLM's environment, and imports nothing of Quantkiln: answers a file of questions with a file of answers."""

import json
import sys
import traceback
from pathlib import Path

import pretended_gpu


def main(asked, answered):
    task = json.loads(Path(asked).read_text())
    # vLLM's modules look at the platform while they are imported, so it has to be in place first.
    pretended_gpu.install(*task["capability"])
    import interface
    import loading

    handlers = {
        "command": interface.check_command,
        "request": interface.check_request,
        "configure": loading.configure,
        "load": loading.load,
    }
    answers = []
    for kind, *arguments in task["questions"]:
        answers.append(answer := {})
        try:
            handlers[kind](answer, *arguments)
        except Exception as error:
            answer |= {"error": f"{type(error).__name__}: {error}", "traceback": traceback.format_exc()}
    Path(answered).write_text(json.dumps(answers))


if __name__ == "__main__":
    main(*sys.argv[1:])
