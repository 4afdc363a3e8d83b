"""Run a test's body on the virtual GPU, in a fork of one process that has imported torch."""

import functools
import gc
import os
import pickle
import signal
import subprocess
import sys
import traceback

import cloudpickle
import pytest

from oomdoc.engines.virtual import build
from oomdoc.record.cards import find_card
from oomdoc.trials.protocol import receive, send

HANG_SECONDS = 240


def on_card(name="RTX 3090"):
    """The test runs on this card. Its arguments must be plain values."""

    def decorate(test):
        @functools.wraps(test)
        def run(**arguments):
            send(_server().stdin, cloudpickle.dumps((name, functools.partial(test, **arguments))))
            outcome, message = receive(_server().stdout)
            if outcome == "skipped":
                pytest.skip(message)
            if outcome != "passed":
                pytest.fail(message, pytrace=False)

        return pytest.mark.virtual(run)

    return decorate


@functools.cache
def _server():
    environment = os.environ | build.environment() | {"PYTORCH_NVML_BASED_CUDA_CHECK": "1"}
    return subprocess.Popen([sys.executable, __file__], stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment)


def _attempt(request):
    from oomdoc.engines.virtual import runtime

    signal.alarm(HANG_SECONDS)
    try:
        card, test = pickle.loads(request)
        runtime.insert(find_card(card))
        test()
    except pytest.skip.Exception as reason:
        return "skipped", str(reason)
    except BaseException:
        return "failed", traceback.format_exc()
    return "passed", ""


def _serve():
    sys.path.append(os.path.join(os.path.dirname(__file__), "integration"))  # where the tests' own modules are
    gc.disable()
    import torch
    import torch._dynamo  # which the first optimizer would import, in every fork

    from oomdoc.engines.virtual import runtime

    torch.set_num_threads(1)
    runtime.prepare()
    gc.freeze()
    gc.enable()
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    while sys.stdin.buffer.peek(1):
        request = receive(sys.stdin.buffer)
        if not (pid := os.fork()):
            send(replies, _attempt(request))
            os._exit(0)
        if status := os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]):
            send(replies, ("crashed", f"the process ended with status {status}"))
    os._exit(0)


if __name__ == "__main__":
    _serve()
