"""The hub's sockets, opened in this process as a browser or a machine would open them."""

from asgiref.sync import async_to_sync, sync_to_async
from channels.testing import WebsocketCommunicator

from webapp.asgi import application

PATIENCE = 60


def socket(path, browser=None, token=None, origin="http://hub"):
    headers = {"host": "hub", "origin": origin}
    if browser:
        headers["cookie"] = f"sessionid={browser.cookies['sessionid'].value}"
    if token:
        headers["authorization"] = f"Bearer {token}"
    pairs = [(name.encode(), value.encode()) for name, value in headers.items() if value is not None]
    return WebsocketCommunicator(application, path, pairs)


async def closing(communicator):
    """Waits for the hub to close it, and returns the code."""
    while (message := await communicator.receive_output(PATIENCE))["type"] != "websocket.close":
        pass
    await communicator.disconnect(timeout=PATIENCE)
    return message.get("code")


@async_to_sync
async def closed_by(event, *arguments, **how):
    communicator = socket(*arguments, **how)
    assert (await communicator.connect(PATIENCE))[0]
    assert await communicator.receive_nothing()
    await sync_to_async(event)()
    return await closing(communicator)
