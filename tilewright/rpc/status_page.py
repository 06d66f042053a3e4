"""The tracker's page for browsers."""

import base64
import binascii
import os
import time
from importlib.resources import files

from tornado.template import Template
from tornado.web import RequestHandler

from tilewright.rpc.credentials import Token
from tilewright.rpc.tables import tables
from tilewright.rpc.tracker import Tracker

_PAGE = Template(files(__package__).joinpath("status.html").read_text(), "status.html")
_POLICY = "default-src 'none'; style-src 'unsafe-inline'; frame-ancestors 'none'"


class StatusPage(RequestHandler):
    """The token is the password, under any user name. A script may send it as a bearer token."""

    def initialize(self, tracker: Tracker, token: Token) -> None:
        self._tracker, self._token = tracker, token

    def get(self) -> None:
        self.set_header("Cache-Control", "no-store")
        self.set_header("Content-Security-Policy", _POLICY)
        if self._token.is_in(_offered(self.request.headers.get("Authorization", ""))):
            self.finish(_PAGE.generate(tables=tables(self._tracker.status(), time.time())))
        else:
            self.set_status(401)
            self.set_header("WWW-Authenticate", 'Basic realm="Tilewright", charset="UTF-8"')
            self.finish("Give the token as the password, with any user name.\n")


def _offered(authorization: str) -> str:
    scheme, _, text = authorization.partition(" ")
    if scheme.lower() != "basic":
        return text
    try:
        return os.fsdecode(base64.b64decode(text).partition(b":")[2])
    except (binascii.Error, ValueError):
        return ""
