"""Helpers that call an agent."""


def predict_first_chunk(agent, observation):
    """Return the first chunk of the episode with seed 0."""
    episode = agent.episode(seed=0)
    return agent.predict_chunks([observation], [episode])[0]
