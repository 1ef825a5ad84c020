"""A process that has imported torch, and forks to run each script that `isolation` sends it.

Unlike a child of `multiprocessing`, the fork ends as an interpreter does, with its exit handlers, which tests check.
"""

import gc
import json
import os
import sys

import torch  # noqa: F401


def serve():
    """Returns the script to run in each fork, and nothing to run in the server. Replies with a pid, then a status."""
    gc.freeze()  # or each fork would walk, and so copy, all that torch has made
    for line in sys.stdin:
        (script, *arguments), environment, outputs = json.loads(line)
        if not (pid := os.fork()):
            os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
            for number, path in enumerate(outputs, 1):
                os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND), number)
            os.environ.clear()
            os.environ.update(environment)
            sys.argv[1:] = arguments
            return script
        print(pid, flush=True)
        print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), flush=True)
    return ""
