"""The program that converts models for mnn.py. Each line of its input asks for one.

MNN's converter has its own copy of MNN, with global state, so every conversion needs a process of
its own. On Linux that is a fork of this one, which is five times quicker than starting Python,
and its exit status is printed. Elsewhere, this process converts one model and ends.
"""

import json
import os
import sys


def serve() -> None:
    # MNN prints as it is imported, which must stay out of the replies.
    replies = os.dup(1)
    os.dup2(2, 1)
    import _tools

    for line in sys.stdin:
        if sys.platform == "linux" and (child := os.fork()):
            os.write(replies, b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
            continue
        model, converted, log = json.loads(line)
        with open(log, "wb") as file:
            os.dup2(file.fileno(), 1)
            os.dup2(file.fileno(), 2)
        _tools.mnnconvert(["convert", "-f", "ONNX", "--modelFile", model, "--MNNModel", converted])
        return


if __name__ == "__main__":
    serve()
