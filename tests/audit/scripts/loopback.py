"""Importing this keeps `env://` on 127.0.0.1. By default its store listens on every interface."""

import os
import socket
from importlib import import_module
from urllib.parse import parse_qsl, urlparse

from torch.distributed import TCPStore


def rendezvous(url, **_):
    given = {**os.environ, **dict(parse_qsl(urlparse(url).query.upper()))}
    rank, ranks, port = (int(given[name]) for name in ("RANK", "WORLD_SIZE", "MASTER_PORT"))
    listening = None if rank else socket.create_server(("127.0.0.1", port)).detach()
    yield TCPStore("127.0.0.1", port, ranks, not rank, master_listen_fd=listening), rank, ranks


os.environ["GLOO_SOCKET_IFNAME"] = "lo"
import_module("torch.distributed.rendezvous")._rendezvous_handlers["env"] = rendezvous
