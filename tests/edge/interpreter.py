"""Asks the `tflite-micro` package's interpreter about files.

It prints from C, and may crash in too small an arena, so each question gets a process of its own.
Run as a script, it reads [path, arena bytes] pairs and writes each one's head, or null if it does not load and run.
"""

import json
import os
import re
import subprocess
import sys
import tempfile


def heads(questions):
    """None for each (path, arena_bytes) in which the model does not load and run."""
    asked = json.dumps([[str(path), size] for path, size in questions])
    return json.loads(
        subprocess.run([sys.executable, __file__], input=asked, capture_output=True, text=True, check=True).stdout
    )


def _run(path, size):
    interpreter = runtime.Interpreter.from_file(path, arena_size=size)
    with open(path, "rb") as file:
        inputs = runtime.schema_fb.Model.GetRootAs(file.read()).Subgraphs(0).InputsLength()
    for index in range(inputs):
        details = interpreter.get_input_details(index)
        interpreter.set_input(np.ones(details["shape"], details["dtype"]), index)
    interpreter.invoke()
    interpreter.print_allocations()


def _head(path, size):
    with tempfile.TemporaryFile() as printed:
        if not (child := os.fork()):
            os.dup2(printed.fileno(), 2)
            try:
                _run(path, size)
            finally:
                os._exit(0)
        os.waitpid(child, 0)
        printed.seek(0)
        found = re.search(rb"Arena allocation head (\d+)", printed.read())
    return int(found[1]) if found else None


if __name__ == "__main__":
    import numpy as np
    from tflite_micro.python.tflite_micro import runtime

    json.dump([_head(path, size) for path, size in json.load(sys.stdin)], sys.stdout)
