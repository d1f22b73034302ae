import asyncio
import threading
from contextlib import closing

from asgiref.sync import async_to_sync

from tests.support.processes import PATIENCE
from tests.support.services import Redis
from webapp.server.layer import EmbeddedLayer, RedisLayer

WAKE, OTHER = {"type": "wake"}, {"type": "other"}


@async_to_sync
async def run(test):
    await asyncio.wait_for(test, PATIENCE)


async def member(layer, *groups):
    channel = await layer.new_channel()
    for group in groups:
        await layer.group_add(group, channel)
    return channel


def test_a_slow_socket_loses_no_kind_of_message_and_an_ended_one_is_forgotten():
    layer = EmbeddedLayer()

    async def socket():
        channel = await member(layer, "a", "b")
        sender = threading.Thread(
            target=lambda: [layer.announce(["a", "b"], m) for m in [WAKE] * 999 + [OTHER]]
        )
        sender.start()
        sender.join()
        assert [await layer.receive(channel), await layer.receive(channel)] == [WAKE, OTHER]

    run(socket())
    assert not layer.groups and not layer.inboxes


def test_wake_ups_cross_processes_and_outlast_a_restart_of_redis(tmp_path):
    async def sockets(redis):
        here, there = RedisLayer(redis.url), RedisLayer(redis.url)
        early = await member(here, "job-1")
        while not here.redis.pubsub_numsub(here.topic)[0][1]:
            await asyncio.sleep(0.01)
        there.announce(["job-1"], OTHER)
        while await here.receive(early) != OTHER:
            pass

        await member(there, "job-3")
        while not here.has_listeners("job-3"):
            await asyncio.sleep(0.01)
        assert not here.has_listeners("job-4")

        redis.kill()
        late, signed_in = await member(here, "job-2"), await member(here, "user-1")
        here.announce(["job-2"], OTHER)
        assert await here.receive(late) == OTHER  # within a process, Redis is not needed
        redis.start()
        assert await here.receive(early) == WAKE
        assert await here.receive(signed_in) == {"type": "recheck"}
        there.announce(["job-1"], OTHER)
        while await here.receive(early) != OTHER:
            pass
        here.stopped = there.stopped = True

    with closing(Redis(tmp_path)) as redis:
        run(sockets(redis))
