"""Tokens, TLS and bad input, against a tracker of the tests' own."""

import base64
import random
import socket
import stat
import threading
import urllib.error
import urllib.request
from contextlib import contextmanager, suppress

import psutil
import pytest

import tilewright as tw
from benchmarks.rpc import simulated
from tests.rpc import farms
from tests.rpc.farms import TOKEN, Relay, endpoint
from tilewright.errors import ArgumentError
from tilewright.rpc import protocol
from tilewright.rpc.addresses import Address
from tilewright.rpc.credentials import Token, join_token, load_token
from tilewright.rpc.messages import Description, Failed, Message, Stored
from tilewright.rpc.protocol import LinkError, decode, encode
from tilewright.rpc.socket_link import LENGTH
from tilewright.target import NAMED

WRONG = "another secret of thirty-two characters"
DEVICE = protocol.Join("k", "n", "i", Description(NAMED["aarch64"], 4), "cpu", "machine")


def frame(message):
    data = message if isinstance(message, bytes) else encode(message)
    return LENGTH.pack(len(data)) + data


class Peer:
    """The protocol, written out on a bare socket."""

    def __init__(self, connection):
        self.send, self.file = connection.sendall, connection.makefile("rb")

    def head(self):
        return b"".join(iter(self.file.readline, b"\r\n"))

    def receive(self):
        while True:
            message = decode(self.file.read(LENGTH.unpack(self.file.read(4))[0]))
            if not isinstance(message, protocol.Heartbeat):
                return message

    def authenticate(self):
        challenge, nonce = self.receive().nonce, bytes(32)
        self.send(frame(protocol.Hello(nonce, Token(TOKEN).proof("dialler", challenge, nonce))))
        assert self.receive().proof == Token(TOKEN).proof("listener", challenge, nonce)

    def parting_cause(self):
        while not isinstance(message := self.receive(), protocol.Goodbye):
            pass
        with suppress(ConnectionResetError):
            assert self.file.read() == b""
        return message.cause


@contextmanager
def peer_of(address, version=protocol.UPGRADE):
    with socket.create_connection(endpoint(address), 120) as connection:
        peer = Peer(connection)
        peer.send(f"GET /rpc HTTP/1.1\r\nHost: x\r\nUpgrade: {version}\r\n\r\n".encode())
        with peer.file:
            peer.reply = peer.head()
            yield peer


@pytest.fixture
def config(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    return tmp_path / "tilewright"


def test_a_token_is_made_on_first_use_for_its_owner_alone(config):
    token = load_token()
    assert token == load_token()
    assert len(token.secret) >= 32
    assert token.secret not in repr(token)
    assert Token.parse(join_token(token).reveal() + "\n") == join_token(token)
    modes = {path.name: stat.S_IMODE(path.stat().st_mode) for path in config.iterdir()}
    assert modes == {"token": 0o600, "certificate.pem": 0o600}
    (config / "token").chmod(0o644)
    with pytest.raises(ArgumentError, match="other users have access"):
        load_token()


def test_a_token_is_read_as_editors_save_it_and_a_bad_one_is_traced(config, monkeypatch):
    token = join_token(load_token())
    (config / "token").write_text(token.reveal() + "\r\n", "utf-8-sig")
    assert load_token() == token
    (config / "token").write_text("")
    with pytest.raises(ArgumentError, match=r"the token in .*token must be"):
        load_token()
    monkeypatch.setenv("XDG_CONFIG_HOME", str(config / "token"))
    with pytest.raises(ArgumentError, match=r"cannot use .* XDG_CONFIG_HOME"):
        load_token()
    monkeypatch.setenv("TILEWRIGHT_TOKEN", "short")
    with pytest.raises(ArgumentError, match="TILEWRIGHT_TOKEN must be"):
        load_token()


@pytest.mark.parametrize("text", ["", "short", " " * 40, "tw1." + "x" * 50, f"tw1.{'x' * 43}.y"])
def test_a_weak_or_cut_token_is_refused(text):
    with pytest.raises(ArgumentError, match="32 or more"):
        load_token(text)


def test_a_wrong_token_is_named_and_no_token_travels_or_is_logged(lab):
    with Relay(lab.address) as relay:
        with pytest.raises(LinkError, match="the token is wrong") as caught:
            tw.rpc.connect_tracker(relay.address, token=WRONG)
        tw.rpc.connect_tracker(relay.address).close()
    assert caught.value.cause == lab.farm.status().failures[0].cause == "token"
    seen = relay.sent.decode("latin-1") + lab.tracker.log + lab.server.log
    assert TOKEN not in seen
    assert WRONG not in seen
    with lab.farm.request(lab.key) as session:
        session.zeros([1])
        assert "TILEWRIGHT_TOKEN" not in lab.server.workers[0].environ()


def test_a_server_with_a_wrong_token_says_so_and_ends(lab):
    with farms.server(lab.address, "k", "n", TILEWRIGHT_TOKEN=WRONG) as server:
        assert server.process.wait(120) == 1
        assert server.log.startswith(f"error: cannot connect to {lab.address}: the token is wrong")


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (lambda hello: protocol.Welcome(hello.proof, 1), "does not hold the token"),
        (lambda _: protocol.Goodbye("token", "one\x1b\nline"), "one  line"),
    ],
)
def test_a_listener_that_lacks_the_token_is_not_believed(answer, message):
    def pretend():
        with listener.accept()[0] as connection:
            (peer := Peer(connection)).head()
            peer.send(b"HTTP/1.1 101 x\r\nUpgrade: tilewright/1\r\n\r\n")
            peer.send(frame(protocol.Challenge(bytes(32))))
            peer.send(frame(answer(peer.receive())))
            peer.file.close()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=pretend).start()
        with pytest.raises(LinkError, match=message):
            tw.rpc.connect_tracker(*listener.getsockname(), token=TOKEN)


def test_another_version_is_named_at_both_ends(lab, monkeypatch):
    with peer_of(lab.address, "tilewright/0") as peer:
        assert b" 426 " in peer.reply
    assert lab.farm.status().failures[0].cause == "version"
    monkeypatch.setattr("tilewright.rpc.dialling.UPGRADE", "tilewright/99")
    with pytest.raises(LinkError, match="speaks version tilewright/1, and this end tilewright/99"):
        tw.rpc.connect_tracker()


VISIT = frame(protocol.Visit("me"))
FETCH = frame(protocol.Ask(0, protocol.Fetch(0)))
ACQUIRE = frame(protocol.Acquire(0, "none"))


@pytest.mark.parametrize(
    ("authenticated", "data", "cause"),
    [
        (False, LENGTH.pack(0), "malformed"),
        (False, LENGTH.pack(2000), "oversized"),
        (False, VISIT, "unexpected"),
        (False, frame(protocol.Heartbeat()), "unexpected"),
        (True, LENGTH.pack(0), "malformed"),
        (True, LENGTH.pack(2**32 - 1), "oversized"),
        (True, frame(b"\xc1 noise"), "malformed"),
        (True, frame(b"\x81\xa1x" + b"\x91" * 100_000), "malformed"),
        (True, frame(protocol.Visit("\x1b[2J")), "malformed"),
        (True, FETCH, "unexpected"),
        (True, VISIT + ACQUIRE + ACQUIRE, "unexpected"),
        (True, VISIT + ACQUIRE + FETCH, "unexpected"),
        (True, VISIT + frame(protocol.Acquire(0, "k", seconds=float("nan"))), "malformed"),
        (True, frame(DEVICE) + VISIT, "unexpected"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_closes_only_its_connection(lab, authenticated, data, cause):
    link = lab.farm.client._current.link
    with peer_of(lab.address) as peer:
        if authenticated:
            peer.authenticate()
        peer.send(data)
        assert peer.parting_cause() == cause
    status = lab.farm.status()
    assert (len(status.devices), status.queues, link.error) == (1, (), None)
    assert "Traceback" not in lab.tracker.log


def test_the_decoder_gives_a_message_or_a_named_error():
    key, rng, piece = "0" * 64, random.Random(0), memoryview(b"abc")
    incident = protocol.Incident(1.0, "a", "b", "c")
    samples = [
        protocol.Welcome(bytes(32), 2.0),
        protocol.Goodbye("silent", "text"),
        protocol.Acquire(1, "k", "i", -3, 5.0),
        protocol.Granted(1, DEVICE, 2),
        protocol.Status((protocol.DeviceStatus(DEVICE, "::1", None, 3),), (), (incident,)),
        protocol.Ask(1, protocol.Run(Stored(key, (3,), "uint8"), {key: 3}, 1.0)),
        protocol.Ask(1, protocol.Put(key, 0, piece)),
        protocol.Answer(1, protocol.Piece(piece, 3)),
        protocol.Answer(1, Failed("crash", "text")),
    ]
    assert [decode(encode(each)) for each in samples] == samples
    huge = [bytes([kind]) + b"\xff" * 4 for kind in b"\xc6\xc9\xdb\xdd\xdf"]  # lengths that lie
    outcomes = set()
    for _ in range(20_000):
        data = bytearray(encode(rng.choice(samples)))
        for _ in range(rng.randint(1, 3)):
            start = rng.randrange(len(data) + 1)
            noise = rng.choice([rng.randbytes(rng.randrange(4)), rng.choice(huge), data[:start]])
            data[start : start + rng.choice([0, 1, 1, 1, 5, 1000])] = noise
        try:
            message = decode(bytes(data))
        except LinkError as error:
            outcomes.add(error.cause)
        else:
            assert isinstance(message, Message)
            assert encode(decode(encode(message))) == encode(message)
            outcomes.add("message")
    assert outcomes == {"message", "malformed"}


def test_strangers_who_say_nothing_do_not_keep_others_out(lab):
    strangers = [socket.create_connection(endpoint(lab.address), 120) for _ in range(530)]
    try:
        assert strangers[0].recv(1) == b""
        tw.rpc.connect_tracker().close()
    finally:
        for each in strangers:
            each.close()


def page(address, authorization=None, query=""):
    headers = {"Authorization": authorization} if authorization else {}
    request = urllib.request.Request(f"http://{address}/{query}", headers=headers)
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as reply:
            return reply.status, reply.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()


def test_the_status_page_needs_the_token_and_shows_names_as_text(lab):
    for refused in (None, f"Bearer {WRONG}", "Basic \xe9", "Basic", "Bearer"):
        status, text = page(lab.address, refused, "?token=" + TOKEN.replace(" ", "+"))
        assert (status, "board" in text) == (401, False)
    basic = "Basic " + base64.b64encode(f"anyone:{TOKEN}".encode()).decode()
    with simulated(lab.address, TOKEN, "<script>&", 1), lab.farm.request(lab.key):
        for accepted in (basic, f"Bearer {TOKEN}"):
            status, text = page(lab.address, accepted)
            assert status == 200
            assert "&lt;script&gt;&amp;" in text
            assert "<script" not in text
            assert "leased to " in text
    farms.until(lambda: len(farms.names(lab.farm)) == 1)


def test_a_tracker_listens_on_loopback_alone_and_a_server_not_at_all(lab):
    def listening(daemon):
        found = psutil.Process(daemon.process.pid).net_connections()
        return {each.laddr.ip for each in found if each.status == psutil.CONN_LISTEN}

    assert {"127.0.0.1"} <= listening(lab.tracker) <= {"127.0.0.1", "::1"}
    assert not listening(lab.server)


def test_a_join_token_brings_tls_and_pins_the_certificate(config):
    with farms.tracker() as tracker, Relay(tracker.address) as relay:
        token = join_token(Token(TOKEN))
        tw.rpc.connect_tracker(relay.address, token=token.reveal()).close()
        assert relay.sent.startswith(b"\x16\x03")
        assert b"Visit" not in relay.sent
        for other, cause in [
            (Token(TOKEN, "x" * 43), "certificate"),
            (Token(WRONG, token.pin), "token"),
        ]:
            with pytest.raises(LinkError) as caught:
                tw.rpc.connect_tracker(tracker.address, token=other.reveal())
            assert caught.value.cause == cause
        assert "Traceback" not in tracker.log


def has_ipv6():
    with suppress(OSError), socket.create_server(("::1", 0), family=socket.AF_INET6):
        return True
    return False


@pytest.mark.skipif(not has_ipv6(), reason="needs IPv6")
def test_localhost_is_either_loopback(lab):
    tw.rpc.connect_tracker(f"[::1]:{endpoint(lab.address)[1]}").close()
    with farms.tracker("--host", "::1") as tracker:
        tw.rpc.connect_tracker("localhost", endpoint(tracker.address)[1]).close()


def test_addresses():
    texts = ["lab", "lab:1", "10.0.0.7:2", "[::1]:3", "[::1]"]
    assert [str(Address.parse(x)) for x in texts] == ["lab:9190", *texts[1:4], "[::1]:9190"]
    for text in ["", ":1", "lab:x", "lab:70000", "::1", "http://lab:1", "me@lab", "[::1"]:
        with pytest.raises(ArgumentError, match="cannot read the address"):
            Address.parse(text)
    assert Address.of("[::1]", 3) == Address.of("::1", 3) == Address.parse("[::1]:3")
    for text in ["lab:9190", "[::1]:9190", "http://lab"]:
        with pytest.raises(ArgumentError, match="no scheme and no port"):
            Address.of(text, 3)
