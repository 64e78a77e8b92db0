"""`RequestBatcher`, without a socket."""

import asyncio

import numpy as np

from gpl.errors import RequestError
from lerobot_policy_gpl.serving.batcher import RequestBatcher
from lerobot_policy_gpl.serving.metrics import ServerMetrics
from support.agents import predict_first_chunk


async def request_chunks(agent, observation, episodes):
    """Return each episode's chunk or exception. All requests are queued before the first batch starts."""
    batcher = RequestBatcher(agent, batch_size=len(episodes), metrics=ServerMetrics())
    requests = [batcher.request_chunk(client, observation, episode) for client, episode in enumerate(episodes)]
    results = asyncio.gather(*requests, return_exceptions=True)
    batching_task = asyncio.create_task(batcher.process_requests())
    try:
        return await results
    finally:
        batching_task.cancel()
        batcher.stop_worker()


def test_failing_request_does_not_affect_the_rest_of_its_batch(agent, make_observation, tmp_path, monkeypatch):
    observation = make_observation()
    batch_sizes = []
    predict_chunks = agent.predict_chunks

    def record_batch_size(observations, episodes):
        batch_sizes.append(len(episodes))
        return predict_chunks(observations, episodes)

    agent.steer("left")
    expected_chunk = predict_first_chunk(agent, observation)
    monkeypatch.setattr(agent, "predict_chunks", record_batch_size)
    valid_episodes = [agent.episode(0) for _ in range(3)]
    failing_episode = agent.episode(0)
    failing_episode.steer("near 5,5 within 0.01")
    with agent.adapting(tmp_path / "outcomes.db") as store:
        *chunks, error = asyncio.run(request_chunks(agent, observation, [*valid_episodes, failing_episode]))
        stored_ids = [row["id"] for row in store.query_plans()]

    assert batch_sizes == [4, 2, 2, 1, 1]
    assert isinstance(error, RequestError)
    assert stored_ids == [episode.plan_id for episode in valid_episodes]
    for episode, chunk in zip(valid_episodes, chunks, strict=True):
        assert episode.backbone_calls == 1
        np.testing.assert_allclose(chunk, expected_chunk, atol=1e-4)
