"""What both of our HTTP servers need: a port, and request bodies of a bounded size."""

import socket
from typing import Any

from support.errors import UserError, require


def listen(host: str, port: int) -> socket.socket:
    """Take the port. Do it before loading an index, so that a mistake shows at once."""
    for module in ("fastapi", "uvicorn"):
        require(module, "serve")
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError) as error:
        raise UserError(f"cannot listen on {host}:{port} ({error}); choose another port or host") from None


def base_url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


async def read_body(request: Any, limit: int) -> bytes | None:
    """None if it is over `limit` bytes. They are counted as they arrive: a length header may be absent."""
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > limit:
            return None
    return bytes(body)
