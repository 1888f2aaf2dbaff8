"""Makes the prefillers and decoders of a case look like one vLLM server.

A prompt goes to a prefiller for one token, then to a decoder with the `kv_transfer_params` of that answer.
If the matrix names a proxy, the proxy does that instead. docs/multi-node.md lists the routes.
"""

from __future__ import annotations

import asyncio
import contextlib
import json
import sys
import uuid
from collections.abc import AsyncIterator, Awaitable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import aiohttp
from aiohttp import web

Json = dict[str, Any]
T = TypeVar("T")

RANK_HEADER = "X-data-parallel-rank"
ROUTE_FIELD = "npu_matrix_route"  # in a request: the numbers of the prefiller's and the decoder's DP rank

_GENERATING = ("/v1/completions", "/v1/chat/completions")
_FOR_DECODERS = ("/pause", "/resume")
_FOR_ALL = ("/collective_rpc", "/reset_prefix_cache", "/v1/load_lora_adapter", "/v1/unload_lora_adapter")
_PROMPT_COUNTERS = ("vllm:prefix_cache_", "vllm:mm_cache_")  # of work that only a prefiller does
_MOST_CHOICES = 1024
_FOR_THE_DECODER_ALONE = (
    "stream",
    "stream_options",
    "max_completion_tokens",
    "min_tokens",
    "stop",
    "stop_token_ids",
)

# What vllm-ascend's recompute scheduler ends a preempted request with.
_RECOMPUTED = b'"stop_reason":"recomputed"'
_CANNOT_RECOMPUTE = (
    "The decoder preempted this request and handed it back, because `recompute_scheduler_enable` is on. "
    "Name vllm-ascend's load_balance_proxy_server_example.py under `proxy:`, which sends it again."
)


@dataclass
class Rank:
    """One DP rank of a prefiller or a decoder."""

    url: str
    dp_rank: int
    pinned: bool  # its server has other ranks too, so a request must name it
    busy: int = 0

    @property
    def headers(self) -> dict[str, str]:
        return {RANK_HEADER: str(self.dp_rank)} if self.pinned else {}

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        self.busy += 1
        try:
            yield
        finally:
            self.busy -= 1


class ErrorAnswer(Exception):
    """An error answer, which the client gets as it is."""

    def __init__(self, status: int, body: bytes) -> None:
        self.response = web.Response(status=status, body=body, content_type="application/json")


def _refusal(status: int, message: str) -> ErrorAnswer:
    print(message, flush=True)
    return ErrorAnswer(status, _error(status, message))


def _error(status: int, message: str) -> bytes:
    return json.dumps({"error": {"message": message, "code": status}}).encode()


class Relay:
    """Answers the requests to one case."""

    def __init__(self, session: aiohttp.ClientSession, config: Json) -> None:
        self._session = session
        self._prefillers = [Rank(**rank) for rank in config["prefill"]]
        self._decoders = [Rank(**rank) for rank in config["decode"]]
        self._proxy: str | None = config["proxy"]

    async def answer(self, request: web.Request) -> web.StreamResponse:
        try:
            if request.path in _GENERATING:
                return await self._generate(request)
            if request.path == "/metrics":
                return await self._metrics()
            if request.path == "/health":
                return await self._health(request)
            urls = _urls(self._decoders)
            if request.path in _FOR_ALL:
                urls += _urls(self._prefillers)
            elif request.path not in _FOR_DECODERS:
                urls = urls[:1]
            return await self._forward(request, urls)
        except ErrorAnswer as refusal:
            return refusal.response
        except aiohttp.ClientError as error:
            return ErrorAnswer(502, _error(502, f"A server of the pair gave no answer: {error}")).response

    async def _health(self, request: web.Request) -> web.Response:
        if self._proxy:  # proxies name their health route differently, so any answer counts
            async with self._session.get(self._proxy + "/health"):
                pass
        return await self._forward(request, _urls(self._decoders + self._prefillers))

    async def _forward(self, request: web.Request, urls: Sequence[str]) -> web.Response:
        """Send the request to each server, and return the first one's answer."""
        data = await request.read()
        headers = {"Content-Type": request.content_type}

        async def send(url: str) -> web.Response:
            sent = self._session.request(request.method, url + request.path_qs, data=data, headers=headers)
            async with sent as reply:
                await _raise_if_refused(reply)
                return web.Response(body=await reply.read(), content_type=reply.content_type)

        return (await _all([send(url) for url in urls]))[0]

    async def _metrics(self) -> web.Response:
        """Return the decoders' samples, and the prefillers' under names that begin with `prefill_`."""
        lines = []
        for line in await self._samples(self._decoders):
            if not line.startswith(_PROMPT_COUNTERS):
                lines.append(line)
        for line in await self._samples(self._prefillers):
            lines.append(line if line.startswith(_PROMPT_COUNTERS) else f"prefill_{line}")
        return web.Response(text="\n".join(lines) + "\n")

    async def _samples(self, ranks: Sequence[Rank]) -> list[str]:
        async def read(url: str) -> list[str]:
            async with self._session.get(url + "/metrics") as reply:
                await _raise_if_refused(reply)
                return (await reply.text()).splitlines()

        samples = []
        for number, lines in enumerate(await _all([read(url) for url in _urls(ranks)])):
            for line in lines:
                if line.startswith("vllm:"):
                    samples.append(line.replace("{", f'{{server="{number}",', 1))
        return samples

    async def _generate(self, request: web.Request) -> web.StreamResponse:
        try:
            body = dict(await request.json())
        except (TypeError, ValueError):  # the engine has its own words for that
            return await self._forward(request, _urls(self._decoders)[:1])
        prefillers, decoders = self._prefillers, self._decoders
        if route := body.pop(ROUTE_FIELD, None):
            prefillers, decoders = [prefillers[route[0]]], [decoders[route[1]]]
        elif (pin := request.headers.get(RANK_HEADER)) is not None:
            decoders = [rank for rank in decoders if str(rank.dp_rank) == pin]
            if not decoders:
                raise _refusal(400, f"The decoder has no DP rank {pin}.")
        async with contextlib.AsyncExitStack() as held:  # leaving it hangs up, which aborts the requests
            if _scores_prompt(body):
                sent = [self._post(held, _idlest(prefillers), request.path, body, _new_id())]
            else:
                sent = [self._hand_off(held, prefillers, decoders, request.path, one) for one in _split(body)]
            replies = await _all(sent)
            if body.get("stream"):
                return await _stream(request, replies, _copies(body))
            return await _joined(replies, _copies(body))

    async def _hand_off(
        self,
        held: contextlib.AsyncExitStack,
        prefillers: Sequence[Rank],
        decoders: Sequence[Rank],
        path: str,
        body: Json,
    ) -> aiohttp.ClientResponse:
        """Return the decoder's answer to one prompt, as soon as it begins."""
        request_id = _new_id()  # older connectors find the KV by it
        if self._proxy:
            return await self._post(held, Rank(self._proxy, 0, False), path, body, request_id)
        async with contextlib.AsyncExitStack() as prefilling:
            reply = await self._post(prefilling, _idlest(prefillers), path, _for_prefiller(body), request_id)
            transfer = (await reply.json()).get("kv_transfer_params")
        if not transfer:
            raise _refusal(502, "The prefiller answered without kv_transfer_params, so it offers no KV.")
        body = {**body, "kv_transfer_params": transfer}
        return await self._post(held, _idlest(decoders), path, body, request_id)

    async def _post(
        self, held: contextlib.AsyncExitStack, rank: Rank, path: str, body: Json, request_id: str
    ) -> aiohttp.ClientResponse:
        held.enter_context(rank.working())
        headers = {"X-Request-Id": request_id, **rank.headers}
        reply = await held.enter_async_context(
            self._session.post(rank.url + path, json=body, headers=headers)
        )
        await _raise_if_refused(reply)
        return reply


def _urls(ranks: Sequence[Rank]) -> list[str]:
    return list(dict.fromkeys(rank.url for rank in ranks))


def _idlest(ranks: Sequence[Rank]) -> Rank:
    """Return the first of the least busy, so that requests in a row meet one prefix cache."""
    return min(ranks, key=lambda rank: rank.busy)


def _new_id() -> str:
    return uuid.uuid4().hex


async def _all(calls: Sequence[Awaitable[T]]) -> list[T]:
    """Return the result of each call. If one fails, end the others first."""
    tasks = [asyncio.ensure_future(call) for call in calls]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


async def _raise_if_refused(reply: aiohttp.ClientResponse) -> None:
    if reply.status >= 400:
        raise ErrorAnswer(reply.status, await reply.read())


def _scores_prompt(body: Json) -> bool:
    """Return whether the request asks for prompt logprobs, which only the server that prefills can give.

    Given to a decoder, it would make NIXL skip the transfer and compute the prompt again.
    """
    echoes_logprobs = body.get("echo") and "prompt" in body and body.get("logprobs") is not None
    return bool(echoes_logprobs) or body.get("prompt_logprobs") is not None


def _for_prefiller(body: Json) -> Json:
    # Mooncake keeps the KV only if the request ends by its length, so nothing else may end it.
    first = {name: value for name, value in body.items() if name not in _FOR_THE_DECODER_ALONE}
    transfer = {"do_remote_decode": True, "do_remote_prefill": False}
    return {**first, "max_tokens": 1, "ignore_eos": True, "kv_transfer_params": transfer}


def _copies(body: Json) -> int:
    """Return how many choices to make of each prompt. An `n` that the engine must refuse is left to it."""
    count = body.get("n")
    if isinstance(count, int) and 1 < count <= _MOST_CHOICES and body.get("temperature") != 0:
        return count
    return 1


def _split(body: Json) -> list[Json]:
    """Return a request for each choice, in their order. One hand-off carries the KV of one sequence."""
    bodies = [body]
    prompt = body.get("prompt")
    if isinstance(prompt, list) and prompt and not isinstance(prompt[0], int):
        bodies = [{**body, "prompt": each} for each in prompt]
    count = _copies(body)
    if count == 1:
        return bodies
    choices = []
    for one in bodies:
        for index in range(count):
            choice = {**one, "n": 1}
            if isinstance(body.get("seed"), int):
                choice["seed"] += index  # as vLLM seeds the children of a request
            choices.append(choice)
    return choices


async def _joined(replies: Sequence[aiohttp.ClientResponse], copies: int) -> web.Response:
    """Return one answer with the choices of all."""
    texts = [await reply.read() for reply in replies]
    if any(_RECOMPUTED in text for text in texts):
        raise _refusal(502, _CANNOT_RECOMPUTE)
    if len(texts) == 1:
        return web.Response(body=texts[0], content_type="application/json")
    answers = [json.loads(text) for text in texts]
    choices = [{**answer["choices"][0], "index": index} for index, answer in enumerate(answers)]
    usage = _sum_usage([answer["usage"] for answer in answers], copies)
    return web.json_response({**answers[0], "choices": choices, "usage": usage})


def _sum_usage(usages: Sequence[Json], copies: int) -> Json:
    """Return the usage of all. A prompt counts once, however many choices were made of it."""
    prompts = sum(usage["prompt_tokens"] for usage in usages) // copies
    answers = sum(usage["completion_tokens"] for usage in usages)
    return {"prompt_tokens": prompts, "completion_tokens": answers, "total_tokens": prompts + answers}


async def _stream(
    request: web.Request, replies: Sequence[aiohttp.ClientResponse], copies: int
) -> web.StreamResponse:
    """Pass on the events of all replies as one stream."""
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await response.prepare(request)
    totals: list[Json] = []  # the last event of each reply, if the request asks for its usage
    done = []
    stream_id = _new_id()  # each reply has its own, and a client expects one

    async def send(data: bytes) -> None:
        await response.write(b"data: " + data + b"\n\n")

    async def copy(index: int, reply: aiohttp.ClientResponse) -> None:
        async for data in _events(reply):
            if data == b"[DONE]":
                done.append(index)
            elif _RECOMPUTED in data:
                await send(_error(502, _CANNOT_RECOMPUTE))
            elif len(replies) == 1:
                await send(data)
            elif (event := json.loads(data)).get("choices") == []:
                totals.append(event)
            else:
                for choice in event.get("choices", ()):
                    choice["index"] = index
                await send(json.dumps({**event, "id": stream_id}).encode())

    with contextlib.suppress(ConnectionError):  # the client has left
        try:
            await _all([copy(index, reply) for index, reply in enumerate(replies)])
        except aiohttp.ClientError as error:
            await send(_error(502, f"The stream of a server of the pair broke off: {error}"))
        if totals:
            usage = _sum_usage([event["usage"] for event in totals], copies)
            await send(json.dumps({**totals[0], "id": stream_id, "usage": usage}).encode())
        if len(done) == len(replies):
            await send(b"[DONE]")
    return response


async def _events(reply: aiohttp.ClientResponse) -> AsyncIterator[bytes]:
    """Yield the data of each event. aiohttp's own lines have a limit, which a prompt's token IDs can pass."""
    rest = b""
    async for chunk in reply.content.iter_any():
        *lines, rest = (rest + chunk).split(b"\n")
        for line in lines:
            if line.startswith(b"data:"):
                yield line.removeprefix(b"data:").strip()


async def application(config: Json) -> web.Application:
    # No connection is kept: vLLM closes one without notice when it is idle, and after some refusals.
    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    no_timeout = aiohttp.ClientTimeout()  # the harness keeps the deadlines
    session = aiohttp.ClientSession(connector=connector, timeout=no_timeout)
    app = web.Application(client_max_size=1 << 30)
    app.router.add_route("*", "/{path:.*}", Relay(session, config).answer)
    app.on_cleanup.append(lambda _: session.close())
    return app


def main() -> None:
    config = json.loads(sys.argv[1])
    print(f"This is the relay's log. Each server has its own, in a folder beside it. {config}", flush=True)
    web.run_app(
        application(config),
        host="127.0.0.1",
        port=config["port"],
        backlog=4096,
        handler_cancellation=True,  # a client that leaves aborts its request on the server, too
        shutdown_timeout=0.1,
    )


if __name__ == "__main__":
    main()
