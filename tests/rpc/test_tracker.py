"""Leases and queues, with simulated devices."""

import asyncio
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from types import SimpleNamespace

import pytest

import tilewright as tw
from benchmarks.rpc import echoes, simulated
from tests.rpc.farms import TOKEN, until
from tilewright.errors import RPCError
from tilewright.rpc import NoDevice
from tilewright.rpc.client import Client
from tilewright.rpc.messages import Description
from tilewright.rpc.protocol import Join, LinkError
from tilewright.rpc.tracker import Tracker
from tilewright.target import NAMED


async def join(tracker, name):
    link = await tracker.dial()
    link.send(Join("k", name, name, Description(NAMED["aarch64"], 1), "", ""))
    return link


async def settle():
    """Links in memory need turns of the loop, and no time."""
    for _ in range(50):
        await asyncio.sleep(0)


def order_of_service(requests, devices=1, keep=False):
    """Who gets a device in turn, of (client, priority) pairs that all wait before there is one."""

    async def play():
        tracker, served = Tracker(), []
        clients = {name: Client(tracker.dial) for name, _ in requests}

        async def use(name, priority):
            lease = await clients[name].lease("k", None, priority, None, 1000)
            served.append(name)
            if not keep:
                lease.release()

        tasks = []
        for request in requests:
            tasks.append(asyncio.create_task(use(*request)))
            await settle()
        for number in range(devices):
            await join(tracker, str(number))
        await (settle() if keep else asyncio.wait(tasks))
        return "".join(served)

    return asyncio.run(play())


def test_clients_take_turns_however_much_each_asks_for():
    assert order_of_service([("a", 0)] * 5 + [("b", 0)] * 2 + [("c", 0)]) == "abcabaaa"


def test_a_higher_priority_goes_first():
    assert order_of_service([("a", 0), ("b", -1), ("c", 5), ("c", 5), ("a", 1)]) == "ccaab"


def test_devices_are_shared_evenly_and_each_has_one_holder():
    served = order_of_service([("a", 0)] * 9 + [("b", 0)] * 9, devices=6, keep=True)
    assert Counter(served) == {"a": 3, "b": 3}


def test_a_device_that_connects_again_replaces_its_dead_link_and_nothing_is_left_behind():
    async def play():
        client = Client((tracker := Tracker()).dial)
        await join(tracker, "board")
        lease = await client.lease("k", None, 0, None, 1000)
        link = await join(tracker, "board")
        with pytest.raises(LinkError, match="board was lost: it connected again"):
            await lease.run(b"", [], None)
        assert [each.holder for each in tracker.status().devices] == [None]
        link.close(LinkError("closed", ""))
        await settle()
        assert (tracker._devices, tracker._queues) == ({}, {})

    asyncio.run(play())


def test_the_trackers_limit_ends_a_lease_that_asks_for_more():
    async def play():
        client = Client((tracker := Tracker(max_lease=0.05)).dial)
        await join(tracker, "board")
        first = await client.lease("k", None, 0, 1000, 1000)
        await client.lease("k", None, 0, None, 1000)
        with pytest.raises(LinkError, match=r"expired after 0\.05 s"):
            await first.run(b"", [], None)

    asyncio.run(play())


@pytest.fixture
def crowd(lab):
    with ExitStack() as stack:
        yield SimpleNamespace(
            add=lambda *given, **named: stack.enter_context(
                simulated(lab.address, TOKEN, "crowd", *given, **named)
            ),
            pool=lambda: stack.enter_context(tw.rpc.open_pool("crowd")),
            jobs=lambda: {x.device.name: x.jobs for x in lab.farm.status().devices},
        )
    until(lambda: len(lab.farm.status().devices) == 1)


def test_each_job_of_many_clients_runs_once_and_gets_its_own_reply(crowd):
    names, pools = crowd.add(30, 0.005), [crowd.pool() for _ in range(5)]
    assert pools[0].width == 30
    with ThreadPoolExecutor(60) as threads:
        assert all(threads.map(lambda n: echoes(pools[n % 5], n), range(600)))
    assert sum(crowd.jobs()[name] for name in names) == 600


def test_unlike_devices_under_one_key_are_never_mixed(lab, crowd):
    odd, usual = crowd.add(1, threads=8), crowd.add(2, 0.005, threads=4)
    with pytest.warns(UserWarning, match=f"leaving out {min(odd)}"):
        pool = crowd.pool()
    assert (pool.width, pool.description.threads, lab.farm.describe("crowd").threads) == (2, 4, 4)
    usual |= crowd.add(1, threads=4)
    odd |= crowd.add(5, threads=8)  # now the most, but the pool has chosen
    with ThreadPoolExecutor(8) as threads:
        assert all(threads.map(partial(echoes, pool), range(40)))
    assert pool.width == 3
    assert [sum(crowd.jobs()[name] for name in names) for names in (usual, odd)] == [40, 0]


def test_an_unknown_key_is_told_with_the_known_ones(lab, monkeypatch):
    monkeypatch.setattr("tilewright.rpc.client.JOINING_SECONDS", 0)
    with pytest.raises(NoDevice, match=r"no device has the key 'pi'; the keys are \['lab:rack"):
        lab.farm.request("pi")


def test_a_lease_expires_and_the_next_client_gets_the_device(lab):
    session = lab.farm.request(lab.key, session_timeout=0.3)
    lab.farm.request(lab.key, wait=120).close()
    with pytest.raises(RPCError, match=r"the lease expired after 0\.3 s"):
        session.zeros([1])
