"""Batches the requests of all connections into shared backbone passes, which run on one worker thread."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import numpy as np
from jaxtyping import Float

from gpl.inference.agent import Agent
from gpl.inference.episode import Episode
from gpl.task import Observation
from lerobot_policy_gpl.serving.metrics import ServerMetrics

# The longest wait for the clients of the previous batch, as a fraction of that batch's duration.
BATCH_TIMEOUT_FRACTION = 0.25

type Chunk = Float[np.ndarray, "chunk action"]


@dataclass(eq=False)
class _PendingRequest:
    client: object
    observation: Observation
    episode: Episode
    future: asyncio.Future[Chunk]

    def set_result(self, result: Chunk | Exception) -> None:
        if self.future.done():  # Its connection handler was canceled.
            return
        if isinstance(result, Exception):
            self.future.set_exception(result)
        else:
            self.future.set_result(result)


class RequestBatcher:
    """Queues chunk requests, and computes them in batches while `process_requests` runs.

    Args:
        agent: The agent that all connections share.
        batch_size: The maximum number of requests in one backbone pass.
        metrics: Receives the size of each pass.
    """

    def __init__(self, agent: Agent, batch_size: int, metrics: ServerMetrics) -> None:
        self.agent = agent
        self.batch_size = batch_size
        self._metrics = metrics
        self._worker = ThreadPoolExecutor(max_workers=1)
        self._request_arrived = asyncio.Event()
        self._queue: list[_PendingRequest] = []

    async def run_in_worker[T](self, function: Callable[..., T], *arguments: object) -> T:
        """Return `function(*arguments)`, called on the worker thread between two batches."""
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(self._worker, function, *arguments)

    async def request_chunk(self, client: object, observation: Observation, episode: Episode) -> Chunk:
        """Queue a request, and return its chunk of actions.

        Args:
            client: A hashable that identifies the connection.
            observation: The current observation, with the policy's keys.
            episode: The connection's episode.

        Raises:
            Refusal: If `observation` is invalid, or no sampled plan satisfies the episode's request.
        """
        episode.check_observation(observation)  # An invalid one is rejected before it can delay a batch.
        future = asyncio.get_running_loop().create_future()
        self._queue.append(_PendingRequest(client, observation, episode, future))
        self._request_arrived.set()
        return await future

    async def process_requests(self) -> None:
        """Compute batches until this coroutine is canceled."""
        previous_clients: set[object] = set()
        deadline = 0.0
        while True:
            batch = await self._collect_batch(previous_clients, deadline)
            start_time = time.monotonic()
            results = await self.run_in_worker(self._predict_batch, batch)
            for request in batch:
                request.set_result(results[request])
            previous_clients = {request.client for request in batch}
            end_time = time.monotonic()
            deadline = end_time + BATCH_TIMEOUT_FRACTION * (end_time - start_time)

    def stop_worker(self) -> None:
        """Wait for the current batch, and end the worker thread."""
        self._worker.shutdown()

    async def _collect_batch(self, expected_clients: set[object], deadline: float) -> list[_PendingRequest]:
        """Dequeue at least one request, after waiting until `deadline` for those of `expected_clients`."""
        await self._wait_until(lambda: bool(self._queue))
        # Without this wait, the clients split into two groups whose batches alternate.
        with suppress(TimeoutError):
            async with asyncio.timeout(deadline - time.monotonic()):
                await self._wait_until(partial(self._is_batch_complete, expected_clients))
        batch = self._queue[: self.batch_size]
        del self._queue[: self.batch_size]
        return batch

    def _is_batch_complete(self, expected_clients: set[object]) -> bool:
        if len(self._queue) >= self.batch_size:
            return True
        return expected_clients <= {request.client for request in self._queue}

    async def _wait_until(self, predicate: Callable[[], bool]) -> None:
        while not predicate():
            self._request_arrived.clear()
            await self._request_arrived.wait()

    def _predict_batch(self, batch: Sequence[_PendingRequest]) -> dict[_PendingRequest, Chunk | Exception]:
        """Return each request's chunk or error. Only requests with equal image shapes can share a pass."""
        groups = defaultdict(list)
        for request in batch:
            observation = request.observation
            image_shapes = tuple(observation[key].shape for key in self.agent.interface.used_cameras)
            groups[image_shapes].append(request)
        results: dict[_PendingRequest, Chunk | Exception] = {}
        for group in groups.values():
            results |= self._predict_group(group)
        return results

    def _predict_group(self, group: Sequence[_PendingRequest]) -> dict[_PendingRequest, Chunk | Exception]:
        """Run one pass. If it fails, bisect `group`, so that the error reaches only the client that caused it.

        A failed pass changes no episode, so the other requests get the same results as without it.
        """
        observations = [request.observation for request in group]
        episodes = [request.episode for request in group]
        try:
            chunks = self.agent.predict_chunks(observations, episodes)
        except Exception as error:
            if len(group) == 1:
                return {group[0]: error}
            midpoint = len(group) // 2
            return self._predict_group(group[:midpoint]) | self._predict_group(group[midpoint:])
        self._metrics.batch_size.observe(len(group))
        return dict(zip(group, chunks, strict=True))
