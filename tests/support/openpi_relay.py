"""Relays messages through the real openpi-client, in a separate virtual environment.

Usage: openpi_relay.py URL TOKEN. Each line of standard input and output is one msgpack message in hexadecimal.
"""

import sys

from openpi_client import msgpack_numpy
from openpi_client.websocket_client_policy import WebsocketClientPolicy

url, token = sys.argv[1:]
client = WebsocketClientPolicy(url, api_key=token)
for line in sys.stdin:
    request = msgpack_numpy.unpackb(bytes.fromhex(line))
    reply = client.infer(request)
    print(msgpack_numpy.packb(reply).hex(), flush=True)
