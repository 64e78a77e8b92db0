"""Infers where episodes begin, for a client that sends no episode ids. openpi's protocol has no reset message."""

from collections import deque
from collections.abc import Sequence
from statistics import median

import numpy as np
from jaxtyping import Float

# An idle interval ends an episode if it exceeds both of these.
MIN_IDLE_SECONDS = 3.0
IDLE_INTERVAL_FACTOR = 4  # times the client's median interval
INITIAL_INTERVAL_SECONDS = 5.0  # assumed until one is measured
INTERVAL_WINDOW_SIZE = 16

# Distances are Euclidean, in units of half of each state dimension's range in the demos.
MIN_DEPARTURE_DISTANCE = 0.5  # from an initial state, before a return to it counts
JUMP_RETURN_FRACTION = 0.5  # of the previous request's distance
GRADUAL_RETURN_FRACTION = 0.1  # of the episode's largest distance
MIN_RANGE_FRACTION = 1e-3  # of the widest range. A narrower dimension is treated as constant.

type State = Float[np.ndarray, "state"]


class EpisodeBoundaryDetector:
    """Tracks one connection's requests.

    A request starts an episode if its prompt has changed, the client was idle, or the robot has returned to the initial
    state of the current episode or of the connection.

    Args:
        half_ranges: Half of each state dimension's range in the demos.
    """

    def __init__(self, half_ranges: Sequence[float]) -> None:
        ranges = np.array(half_ranges, dtype=float)
        is_varying = ranges > MIN_RANGE_FRACTION * ranges.max()
        self._weights = np.divide(1, ranges, out=np.zeros_like(ranges), where=is_varying)
        self._intervals: deque[float] = deque(maxlen=INTERVAL_WINDOW_SIZE)
        self._initial_states: list[State] = []  # the connection's, and then the current episode's
        self._previous_distances = np.zeros(2)
        self._max_distances = np.zeros(2)
        self._prompt = ""
        self._reply_time = 0.0

    def starts_episode(self, state: State, prompt: str, request_time: float) -> bool:
        """Return whether a request, which arrived at `request_time` seconds, is the first of an episode."""
        if not self._initial_states or prompt != self._prompt:
            return True
        usual_interval = median(self._intervals or [INITIAL_INTERVAL_SECONDS])
        if request_time - self._reply_time > max(MIN_IDLE_SECONDS, IDLE_INTERVAL_FACTOR * usual_interval):
            return True
        if self._max_distances[-1] <= MIN_DEPARTURE_DISTANCE:
            return False
        distances = self._compute_distances(state)
        was_distant = self._previous_distances > MIN_DEPARTURE_DISTANCE
        has_jumped_back = was_distant & (distances < JUMP_RETURN_FRACTION * self._previous_distances)
        has_moved_back = distances < GRADUAL_RETURN_FRACTION * self._max_distances
        return bool((has_jumped_back | has_moved_back).any())

    def is_near_initial_state(self, state: State) -> bool:
        """Return whether `state` is so near an initial state that a reset of the scene would not be detected."""
        return bool(self._compute_distances(state).min() <= MIN_DEPARTURE_DISTANCE)

    def record_request(self, state: State, prompt: str, request_time: float, reply_time: float) -> None:
        """Add a request that was answered with actions."""
        starts_episode = self.starts_episode(state, prompt, request_time)
        if self._initial_states:
            self._intervals.append(request_time - self._reply_time)
        if starts_episode:
            connection_state = self._initial_states[0] if self._initial_states else state
            self._initial_states = [connection_state, state]
            self._max_distances = np.zeros(2)
        self._previous_distances = self._compute_distances(state)
        self._max_distances = np.maximum(self._max_distances, self._previous_distances)
        self._prompt = prompt
        self._reply_time = reply_time

    def _compute_distances(self, state: State) -> Float[np.ndarray, "2"]:
        return np.linalg.norm((state - np.array(self._initial_states)) * self._weights, axis=1)
