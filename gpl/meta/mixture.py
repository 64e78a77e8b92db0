"""Several systems as one, so that a meta-policy trains on all of them and does not specialize to any."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from gpl.errors import ConfigError
from gpl.meta.mdp import OptionResult, System

SYSTEM_RNG_STREAM = 5  # Separates the choice of a system from other random numbers that derive from an episode's seed.


class MixtureEpisode(NamedTuple):
    """An episode of one of a mixture's systems."""

    system: System
    episode: Any


class SystemMixture:
    """Implements `System`. Each episode runs in one of `systems`, sampled uniformly.

    Raises:
        ConfigError: If the systems differ in their signals or options.
    """

    def __init__(self, systems: Sequence[System]) -> None:
        self.systems = systems
        self.options = systems[0].options
        self.signals = systems[0].signals
        for system in systems:
            if list(system.options) != list(self.options) or list(system.signals) != list(self.signals):
                raise ConfigError("The systems of a mixture must have the same signals and options.")

    def begin(self, seed: int) -> MixtureEpisode:
        """Start an episode in the system that `seed` selects."""
        rng = np.random.default_rng([seed, SYSTEM_RNG_STREAM])
        system = self.systems[int(rng.integers(len(self.systems)))]
        return MixtureEpisode(system, system.begin(seed))

    def sense(self, episodes: Sequence[MixtureEpisode]) -> Float[np.ndarray, "episode signal"]:
        """Return each episode's signals, with one call to each system."""

        def sense_rows(system: System, rows: list[int]) -> Any:
            return system.sense([episodes[row].episode for row in rows])

        return np.stack(self._map_systems(episodes, sense_rows))

    def carry_out(self, episodes: Sequence[MixtureEpisode], options: Sequence[int]) -> list[OptionResult]:
        """Execute each episode's option, with one call to each system."""

        def execute_rows(system: System, rows: list[int]) -> Sequence[OptionResult]:
            return system.carry_out([episodes[row].episode for row in rows], [options[row] for row in rows])

        return self._map_systems(episodes, execute_rows)

    def _map_systems[T](
        self, episodes: Sequence[MixtureEpisode], compute_rows: Callable[[System, list[int]], Sequence[T]]
    ) -> list[T]:
        """Call `compute_rows` for each system that has episodes, and return the results in the order of `episodes`."""
        results: dict[int, T] = {}
        for system in self.systems:
            rows = [row for row, episode in enumerate(episodes) if episode.system is system]
            if rows:
                results.update(zip(rows, compute_rows(system, rows), strict=True))
        return [results[row] for row in range(len(episodes))]
