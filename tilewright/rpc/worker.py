"""The child process that runs jobs, so that a crash or a hang costs only that job.

It reads requests on standard input and writes replies on standard output, each after its length.
"""

import os
import resource
import signal
import struct
import sys
import threading
import time

from tilewright.errors import Error
from tilewright.rpc.jobs import Runner
from tilewright.rpc.messages import Failed, decode_request, encode

LENGTH = struct.Struct("<Q")


def exit_with_parent(parent: int) -> None:
    """End this process when `parent` ends, even while a kernel is stuck in a loop."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.25)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent to handle
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a crash here is no surprise
    threading.Thread(target=watch, daemon=True).start()


def main() -> None:
    exit_with_parent(int(sys.argv[1]))
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever a kernel prints must not land among the replies
    runner = Runner()
    while header := sys.stdin.buffer.read(LENGTH.size):
        request = decode_request(sys.stdin.buffer.read(LENGTH.unpack(header)[0]))
        try:
            reply = encode(runner.run(request))
        except Error as error:
            reply = encode(Failed("error", str(error)))
        replies.writelines([LENGTH.pack(len(reply)), reply])
        replies.flush()
