"""Tokens, TLS and bad input, against a tracker of the tests' own."""

import asyncio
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
from tilewright.rpc.addresses import Address, tracker_address
from tilewright.rpc.credentials import Token, dialler_context, listener_context, load_token
from tilewright.rpc.messages import Description, Failed, Message, Stored
from tilewright.rpc.protocol import LinkError, decode, encode
from tilewright.rpc.socket_link import LENGTH, SocketLink, secured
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

    def ask(self, proof, version=protocol.UPGRADE):
        self.send(
            f"GET /rpc HTTP/1.1\r\nHost: x\r\nUpgrade: {version}\r\nProof: {proof}\r\n\r\n".encode()
        )
        return self.head()

    def receive(self):
        while True:
            message = decode(self.file.read(LENGTH.unpack(self.file.read(4))[0]))
            if not isinstance(message, protocol.Heartbeat):
                return message

    def parting_cause(self):
        while not isinstance(message := self.receive(), protocol.Goodbye):
            pass
        with suppress(ConnectionResetError):
            assert self.file.read() == b""
        return message.cause


@contextmanager
def peer_of(address, secured=True):
    connection = socket.create_connection(endpoint(address), 120)
    with dialler_context().wrap_socket(connection) if secured else connection as connection:
        peer = Peer(connection)
        if secured:
            peer.proof = Token(TOKEN).proof("dialler", connection.getpeercert(binary_form=True))
        with peer.file:
            yield peer


@contextmanager
def stand_in(answer, secured=True):
    """A listener without the token, whose `answer` gets the proof that it was sent."""

    def serve():
        with suppress(OSError), listener.accept()[0] as connection:
            if not secured:
                connection.recv(4096)
                connection.sendall(answer(None))
                return
            with listener_context()[0].wrap_socket(connection, server_side=True) as inner:
                with (peer := Peer(inner)).file:
                    proof = peer.head().decode().partition("Proof: ")[2].split()[0]
                peer.send(answer(proof))

    with socket.create_server(("127.0.0.1", 0)) as listener:
        (thread := threading.Thread(target=serve, daemon=True)).start()
        yield f"127.0.0.1:{listener.getsockname()[1]}"
        thread.join()


@pytest.fixture
def config(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    return tmp_path / "tilewright"


def test_a_token_is_made_on_first_use_for_its_owner_alone(config):
    token = load_token()
    assert token == load_token()
    assert len(token.secret) >= 32
    assert token.secret not in repr(token)
    modes = {path.name: stat.S_IMODE(path.stat().st_mode) for path in config.iterdir()}
    assert modes == {"token": 0o600}
    (config / "token").chmod(0o644)
    with pytest.raises(ArgumentError, match="other users have access"):
        load_token()


def test_a_token_is_read_as_editors_save_it_and_a_bad_one_is_traced(config, monkeypatch):
    token = load_token()
    (config / "token").write_text(token.secret + "\r\n", "utf-8-sig")
    assert load_token() == token
    (config / "token").write_text("")
    with pytest.raises(ArgumentError, match=r"the token in .*token must have"):
        load_token()
    monkeypatch.setenv("XDG_CONFIG_HOME", str(config / "token"))
    with pytest.raises(ArgumentError, match=r"cannot use .* XDG_CONFIG_HOME"):
        load_token()
    monkeypatch.setenv("TILEWRIGHT_TOKEN", "short")
    with pytest.raises(ArgumentError, match="TILEWRIGHT_TOKEN must have"):
        load_token()


@pytest.mark.parametrize("text", ["", "short", " " * 40, "x" * 31])
def test_a_weak_or_cut_token_is_refused(text):
    with pytest.raises(ArgumentError, match="32 or more"):
        load_token(text)


def test_a_wrong_token_is_named_and_no_token_travels_or_is_logged(lab):
    with Relay(lab.address) as relay:
        with pytest.raises(LinkError, match="the token is wrong") as caught:
            tw.rpc.connect_tracker(relay.address, token=WRONG)
        tw.rpc.connect_tracker(relay.address).close()
    assert caught.value.cause == lab.farm.status().failures[0].cause == "token"
    assert relay.sent.startswith(b"\x16\x03") and b"Visit" not in relay.sent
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


SWITCHING = f"HTTP/1.1 101 x\r\nUpgrade: {protocol.UPGRADE}\r\nHeartbeat: 1\r\nProof: {{}}\r\n\r\n"


@pytest.mark.parametrize(
    ("reply", "secured", "message"),
    [
        (SWITCHING, True, "does not hold the token"),
        (SWITCHING.replace("{}", "\xe9"), True, "does not hold the token"),
        ("HTTP/1.1 404 x\r\n\r\n", True, "not a Tilewright tracker"),
        ("no\x1b\r\nheader\r\n\r\n", True, "not a Tilewright tracker"),
        ("x" * 20_000, True, "not a Tilewright tracker"),
        (SWITCHING, False, "not a Tilewright tracker"),
        ("", False, "closed the connection"),
    ],
    ids=range(7),
)
def test_a_listener_that_lacks_the_token_is_not_believed(reply, secured, message):
    listener = stand_in(lambda proof: reply.format(proof).encode(), secured)
    with listener as address, pytest.raises(LinkError, match=message):
        tw.rpc.connect_tracker(address, token=TOKEN)


def test_a_proof_that_went_to_another_listener_does_not_open_the_tracker(lab):
    replies = []

    def pass_on(proof):
        with peer_of(lab.address) as peer:
            replies.append(peer.ask(proof))
        return replies[0] + b"\r\n"

    with stand_in(pass_on) as address, pytest.raises(LinkError, match="the token is wrong"):
        tw.rpc.connect_tracker(address)
    assert b" 403 " in replies[0] and b"Proof" not in replies[0]


def test_the_trackers_proof_is_worth_nothing_from_another_listener(lab):
    with peer_of(lab.address) as peer:
        reply = peer.ask(peer.proof) + b"\r\n"
    assert b" 101 " in reply
    with stand_in(lambda _: reply) as address, pytest.raises(LinkError, match="does not hold"):
        tw.rpc.connect_tracker(address)


def test_another_version_is_named_at_both_ends(lab, monkeypatch):
    with peer_of(lab.address) as peer, peer_of(lab.address, secured=False) as plain:
        assert b" 426 " in peer.ask(peer.proof, "tilewright/0")
        assert b" 426 " in plain.ask(peer.proof)
    strangers = [each for each in lab.farm.status().failures if each.source == "127.0.0.1"]
    assert [each.cause for each in strangers] == ["version"]
    monkeypatch.setattr("tilewright.rpc.dialling.UPGRADE", "tilewright/99")
    with pytest.raises(LinkError, match=f"{tw.__version__}' and this is 'tilewright/99'"):
        tw.rpc.connect_tracker()


VISIT = frame(protocol.Visit("me"))
FETCH = frame(protocol.Ask(0, protocol.Fetch()))
ACQUIRE = frame(protocol.Acquire(0, "none"))


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (LENGTH.pack(0), "malformed"),
        (LENGTH.pack(2**32 - 1), "oversized"),
        (frame(b"\xc1 noise"), "malformed"),
        (frame(b"\x81\xa1x" + b"\x91" * 100_000), "malformed"),
        (frame(protocol.Visit("\x1b[2J")), "malformed"),
        (FETCH, "unexpected"),
        (VISIT + ACQUIRE + ACQUIRE, "unexpected"),
        (VISIT + ACQUIRE + FETCH, "unexpected"),
        (VISIT + frame(protocol.Acquire(0, "k", seconds=float("nan"))), "malformed"),
        (frame(DEVICE) + VISIT, "unexpected"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_closes_only_its_connection(lab, data, cause):
    link = lab.farm.client._current.link
    with peer_of(lab.address) as peer:
        peer.ask(peer.proof)
        peer.send(data)
        assert peer.parting_cause() == cause
    status = lab.farm.status()
    assert (len(status.devices), status.queues, link.error) == (1, (), None)
    assert "Traceback" not in lab.tracker.log


def test_a_write_to_a_peer_that_has_gone_harms_no_other_connection():
    """OpenSSL has one queue of errors for a thread, and so for all of a tracker's connections."""

    async def linked(listener):
        near = socket.create_connection(listener.getsockname())
        ends = secured(near, dialler_context()), secured(listener.accept()[0], context)
        await asyncio.gather(*(end.wait_for_handshake() for end in ends))
        return ends

    async def scene(listener):
        gone, forsaken = await linked(listener)
        client, tracker = (SocketLink(end, "peer", 1e6) for end in await linked(listener))
        with client.closing(), tracker.closing():
            gone.close()
            while not forsaken.closed():
                forsaken.write(b"x")
            receiving = asyncio.create_task(tracker.receive())
            await asyncio.sleep(0)  # it finds nothing to read, and asks OpenSSL why
            client.send(protocol.Survey())
            return await receiving

    context, _ = listener_context()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        assert asyncio.run(scene(listener)) == protocol.Survey()


def test_the_decoder_gives_a_message_or_a_named_error():
    key, rng, piece = "0" * 64, random.Random(0), memoryview(b"abc")
    incident = protocol.Incident(1.0, "a", "b", "c")
    samples = [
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
    password = Token(TOKEN).page_password
    with pytest.raises(LinkError, match="the token is wrong"):
        tw.rpc.connect_tracker(token=password)
    basic = "Basic " + base64.b64encode(f"anyone:{password}".encode()).decode()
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


def has_ipv6():
    with suppress(OSError), socket.create_server(("::1", 0), family=socket.AF_INET6):
        return True
    return False


@pytest.mark.skipif(not has_ipv6(), reason="needs IPv6")
def test_localhost_is_either_loopback(lab):
    tw.rpc.connect_tracker(f"[::1]:{endpoint(lab.address)[1]}").close()
    with farms.tracker("--host", "::1") as tracker:
        tw.rpc.connect_tracker("localhost", endpoint(tracker.address)[1]).close()


def test_addresses(monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_TRACKER", "9190\r\n")
    with pytest.raises(ArgumentError, match=r"TILEWRIGHT_TRACKER: .* write localhost:9190"):
        tracker_address()
    texts = ["lab", "lab:1", "10.0.0.7:2", "[::1]:3", "[::1]"]
    assert [str(Address.parse(x)) for x in texts] == ["lab:9190", *texts[1:4], "[::1]:9190"]
    for text in ["", ":1", "lab:x", "lab:70000", "::1", "http://lab:1", "me@lab", "[::1"]:
        with pytest.raises(ArgumentError, match="cannot read the address"):
            Address.parse(text)
    assert Address.of("[::1]", 3) == Address.of("::1", 3) == Address.parse("[::1]:3")
    for text in ["lab:9190", "[::1]:9190", "http://lab"]:
        with pytest.raises(ArgumentError, match="no scheme and no port"):
            Address.of(text, 3)
