"""The server of `lockstep bench decode --http`. Its worker is that command, at the other end of standard input."""

import socket
import sys

import msgspec

from lockstep.cluster.process import WorkerHandle
from lockstep.frontend.frontend import Frontend
from lockstep.frontend.text import FrontendSettings
from lockstep.protocol.settings import Settings
from lockstep.server.run import listen, serve_on
from lockstep.server.service import ServerSettings, Service


def main(encoded_settings: str) -> None:
    settings = msgspec.json.decode(encoded_settings, type=Settings)
    server_settings = ServerSettings(port=0)
    frontend = Frontend(settings, FrontendSettings(), WorkerHandle(socket.socket(fileno=0)))
    with listen(server_settings) as listener:
        print(f"http://{server_settings.host}:{listener.getsockname()[1]}", flush=True)
        serve_on(listener, Service(frontend, server_settings, settings.model_path))


if __name__ == "__main__":
    main(*sys.argv[1:])
