"""Sends requests to the server on loopback."""

import contextlib
import itertools
import json
from collections.abc import AsyncIterator
from http import HTTPStatus
from typing import Any, NamedTuple

import aiohttp

from cgcheck.core.secrets import masked
from cgcheck.core.text import abridged
from cgcheck.diagnose.real.requests import Request
from cgcheck.diagnose.real.server import Server

_FOR_AN_ANSWER = aiohttp.ClientTimeout(total=5)


class Refused(Exception):
    """The server has answered with an error."""

    def __init__(self, path: str, status: int, text: str) -> None:
        with contextlib.suppress(ValueError, LookupError, TypeError):
            text = str(json.loads(text)["error"]["message"])
        super().__init__(f"{path} gave {status}: {abridged(masked(' '.join(text.split())), 200)}")
        self.status = status


class Route(NamedTuple):
    model: str
    """The base model's name, or an adapter's."""
    data_rank: int | None = None


class Client:
    def __init__(self, session: aiohttp.ClientSession) -> None:
        self._session, self._numbers = session, itertools.count()

    async def is_ready(self) -> bool:
        with contextlib.suppress(aiohttp.ClientError, TimeoutError):
            async with self._session.get("/health", timeout=_FOR_AN_ANSWER) as response:
                return response.ok
        return False

    async def models(self) -> list[str]:
        """The base model's name, and then those of its adapters."""
        async with self._session.get("/v1/models") as response:
            listed = (await _answer("/v1/models", response))["data"]
        return [listed[0]["id"], *(each["id"] for each in listed if each.get("parent"))]

    async def send(self, request: Request, route: Route, name: str = "") -> Any:
        """Cancelling it aborts the request. Its `name` becomes a part of the request's id."""
        headers = {"X-Request-Id": f"{name}{next(self._numbers)}"}
        if route.data_rank is not None:
            headers["X-data-parallel-rank"] = str(route.data_rank)
        body = request.body | {"model": route.model}
        content: dict[str, Any] = {"json": body}
        if request.audio:
            form = aiohttp.FormData({key: str(value) for key, value in body.items()})
            form.add_field("file", request.audio, filename="tones.wav", content_type="audio/wav")
            content = {"data": form}
        async with self._session.post(request.path, headers=headers, **content) as response:
            return await _answer(request.path, response)


@contextlib.asynccontextmanager
async def connected(server: Server) -> AsyncIterator[Client]:
    """Each request gets a connection of its own, since the server closes idle ones."""
    async with aiohttp.ClientSession(
        server.address,
        connector=aiohttp.TCPConnector(limit=0, force_close=True),
        headers={"Authorization": f"Bearer {server.key}"},
        timeout=aiohttp.ClientTimeout(total=None),
    ) as session:
        yield Client(session)


async def _answer(path: str, response: aiohttp.ClientResponse) -> Any:
    if response.status != HTTPStatus.OK:
        raise Refused(path, response.status, await response.text())
    return await response.json()
