"""Who may use the server, and how much they may send."""

import asyncio
import hmac
import ipaddress
from dataclasses import dataclass
from urllib.parse import urlsplit

from starlette.requests import ClientDisconnect, Request

from mtf_lib.serving.errors import ApiError

_BODY_SECONDS = 60
# What nginx logs for a client that has left.
CLIENT_LEFT = 499


def is_loopback(host: str) -> bool:
    """Whether a name or an address is sure to mean this machine alone."""
    try:
        return host.lower() == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def _host_name(header: str) -> str:
    """The name in a Host header, without its port."""
    try:
        return urlsplit(f"//{header}").hostname or ""
    except ValueError:
        return ""


@dataclass(frozen=True)
class Guards:
    """Checks requests.

    Attributes:
        is_local: With no `api_key`, only programs of this machine are meant to be answered.
    """

    api_key: str | None = None
    is_local: bool = True
    max_body_bytes: int = 2**22

    def check_client(self, request: Request) -> None:
        """Refuses a request without the key. With no key, refuses one that another site has made.

        Any page in a browser can send requests to loopback, and can even point its own name at it.
        """
        headers = request.headers
        if self.api_key:
            scheme, _, key = headers.get("authorization", "").partition(" ")
            is_right = hmac.compare_digest(key.strip().encode("latin-1"), self.api_key.encode())
            if not (is_right and scheme.lower() == "bearer"):
                message = "Give this server's key, as the header 'Authorization: Bearer KEY'."
                raise ApiError(message, code="invalid_api_key", status=401)
            return
        host = headers.get("host", "localhost")
        if self.is_local and not is_loopback(_host_name(host)):
            message = "Ask for localhost. Under another name, it needs --api_key or --no_api_key."
            raise ApiError(message, code="forbidden_host", status=403)
        if "origin" in headers and headers["origin"].partition("://")[2] != host:
            raise ApiError(
                "Another site's page may not use it.", code="forbidden_origin", status=403
            )

    async def _read(self, request: Request) -> bytes:
        content = bytearray()
        declared = request.headers.get("content-length", "")
        self._check_size(int(declared) if declared.isdecimal() else 0)
        async for chunk in request.stream():
            content += chunk
            self._check_size(len(content))
        return bytes(content)

    def _check_size(self, size: int) -> None:
        if size > self.max_body_bytes:
            message = f"A request's body may have at most {self.max_body_bytes:,} bytes."
            raise ApiError(message, code="request_too_large", status=413)

    async def body(self, request: Request) -> bytes:
        """A request's body, unless it is too large or too slow to come."""
        try:
            return await asyncio.wait_for(self._read(request), _BODY_SECONDS)
        except asyncio.TimeoutError:
            raise ApiError(f"The body took more than {_BODY_SECONDS} s.", status=408) from None
        except ClientDisconnect:
            raise ApiError("The client has left.", status=CLIENT_LEFT) from None
