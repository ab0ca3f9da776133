"""The program of a worker process: it calls a Host's methods as it is told."""

from __future__ import annotations

import gc
import os
import sys
import tempfile
import threading
import time

from tracediff.backends.channel import receive, send
from tracediff.backends.host import Host
from tracediff.backends.plug_in import BUILT_INS, load_function, split_spec
from tracediff.core.errors import TracediffError


def serve(spec: str, folder: str) -> None:
    # Whatever the runtime reads or prints must stay out of the messages.
    requests, replies = open(os.dup(0), "rb"), open(os.dup(1), "wb")  # noqa: SIM115
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    sys.stdout = sys.stderr
    is_built_in = split_spec(spec)[0] in BUILT_INS
    # What our own adapters write goes with `folder`, even if this process is killed.
    tempfile.tempdir = folder if is_built_in else tempfile.gettempdir()
    threading.Thread(target=_end_with, args=(os.getppid(),), daemon=True).start()
    host: Host | TracediffError
    try:
        host = Host(spec, load_function(spec), is_shared=False)
    except TracediffError as error:
        host = error
    # Searching the imported modules for cycles, now and at exit, would cost more than a run.
    gc.freeze()
    while True:
        try:
            unloaded, method, arguments = receive(requests)
        except EOFError:
            if is_built_in:  # Nothing needs cleaning up, and freeing a model takes time.
                os._exit(0)
            return
        try:
            if isinstance(host, TracediffError):
                raise host
            for number in unloaded:
                host.unload(number)
            send(replies, getattr(host, method)(*arguments), folder)
        except TracediffError as error:
            send(replies, error, folder)


def _end_with(parent: int) -> None:
    """A runtime that hangs would outlive a tracediff that is killed."""
    while os.getppid() == parent:
        time.sleep(2)
    os._exit(1)
