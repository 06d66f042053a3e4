"""The client: it sends jobs to a server, and each array only once."""

import hashlib
from functools import cached_property
from http.client import HTTPConnection, HTTPException
from weakref import WeakValueDictionary

import msgspec
import numpy as np

from tilewright.errors import RPCError
from tilewright.rpc.messages import (
    PATH,
    Describe,
    Description,
    Job,
    Missing,
    Reply,
    Request,
    Stored,
    decode_reply,
    encode,
)
from tilewright.runtime.arrays import Array

ATTEMPTS = 4  # more than two only if the worker is replaced in between
PATIENCE_SECONDS = 600  # for a reply, beyond the job's own timeout: others may be ahead of it


class Upload:
    """An array that jobs can name by `stored`, for as long as this object lives."""

    def __init__(self, array: Array) -> None:
        self.data = np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
        self.stored = Stored(hashlib.sha256(self.data).hexdigest(), array.shape, array.dtype.name)


class Device:
    """A connection to one server."""

    def __init__(self, host: str, port: int, token: str) -> None:
        self.host, self.port, self.token = host, port, token
        self._connection = HTTPConnection(host, port)
        self._offered: WeakValueDictionary[int, Upload] = WeakValueDictionary()

    @cached_property
    def description(self) -> Description:
        reply = self.run(Describe(), timeout=60)
        if not isinstance(reply, Description):
            raise RPCError(f"the device at {self.host}:{self.port} does not work: {reply}")
        return reply

    def offer(self, array: Array) -> Upload:
        """Make `array` available to jobs. It travels when a job first needs it."""
        upload = Upload(array)
        self._offered[id(upload)] = upload
        return upload

    def send(self, upload: Upload) -> None:
        """Let an array travel now. Each goes by itself, so their sum is not bound by a message."""
        self._post(Request(Describe(), PATIENCE_SECONDS, {upload.stored.key: upload.data}))

    def run(self, job: Job, timeout: float) -> Reply:
        """The reply to `job`. A job that fails, crashes or times out gives `Failed`."""
        for _ in range(ATTEMPTS):
            if not isinstance(reply := self._post(Request(job, timeout)), Missing):
                return reply
            offered = {upload.stored.key: upload for upload in self._offered.values()}
            if not offered.keys() >= set(reply.keys):
                raise RPCError("the device asked for an array that it was not offered")
            for key in reply.keys:
                self.send(offered[key])
        raise RPCError("the device keeps losing the arrays that it is sent")

    def _post(self, request: Request) -> Reply:
        connection, where = self._connection, f"the device at {self.host}:{self.port}"
        try:
            connection.request(
                "POST", PATH, encode(request), {"Authorization": f"Bearer {self.token}"}
            )
            connection.sock.settimeout(request.timeout + PATIENCE_SECONDS)
            response = connection.getresponse()
            body = response.read()
            if response.status != 200:
                raise RPCError(f"{where} refused the job: {body.decode(errors='replace')}")
            reply: Reply = decode_reply(body)
            return reply
        except (OSError, HTTPException, msgspec.DecodeError) as error:
            self.close()
            raise RPCError(f"no answer from {where}: {error}") from error
        except BaseException:
            self.close()  # a reply may still be on its way
            raise

    def close(self) -> None:
        self._connection.close()
