"""The hub's sockets, opened in this process as a browser or a machine would open them."""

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
