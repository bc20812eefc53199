"""The server's socket, and running the application on it until a signal comes."""

import socket
from collections.abc import Callable

import uvicorn
from starlette.applications import Starlette

from mtf_lib.cluster.signals import StopRequest
from mtf_lib.system.errors import UserError


def bound_socket(host: str, port: int) -> socket.socket:
    """A socket that has the address, but takes no connections yet."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(
            host, port, type=socket.SOCK_STREAM
        )[0]
        bound = socket.socket(family, kind, protocol)
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        bound.bind(address)
    except (OSError, UnicodeError) as error:
        raise UserError(f"Cannot listen on {host}, port {port}: {error}.") from None
    return bound


def url_of(bound: socket.socket) -> str:
    host, port, *_ = bound.getsockname()
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def listen(
    app: Starlette, bound: socket.socket, shutdown_timeout: int, on_ready: Callable[[], None]
) -> int:
    """Serves until SIGTERM or Ctrl-C, lets running requests finish, and returns that signal."""
    config = uvicorn.Config(
        app,
        log_level="warning",
        lifespan="off",
        ws="none",
        timeout_graceful_shutdown=shutdown_timeout,
    )

    class Server(uvicorn.Server):
        async def startup(self, sockets: list[socket.socket] | None = None) -> None:
            """Says that it is ready only once it takes requests, and handles signals."""
            await super().startup(sockets)
            self.should_exit |= bool(stop.number)
            on_ready()

    # Once it has stopped, uvicorn raises its signal again, which would end the process at once.
    with StopRequest() as stop:
        try:
            bound.listen(config.backlog)
        except OSError as error:  # Another server may have started on this port meanwhile.
            raise UserError(f"Cannot listen on {url_of(bound)}: {error}.") from None
        Server(config).run([bound])
    return stop.number
