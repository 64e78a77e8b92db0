"""A* search with a depth limit, where every step costs 1."""

from collections.abc import Callable, Hashable, Iterable
from heapq import heappop, heappush
from itertools import count
from math import inf


def a_star[State: Hashable, Action](
    start: State,
    successors: Callable[[State], Iterable[tuple[Action, State]]],
    distance: Callable[[State], float],
    horizon: int,
) -> list[Action]:
    """Find a shortest path to a goal, or the best path of `horizon` steps if the goal is further away.

    States deeper than `horizon` are not searched, so a truncated path can lead into a dead end.

    Args:
        start: The initial state.
        successors: Returns the `(action, next state)` pairs of a state.
        distance: An admissible heuristic: at most the number of remaining steps. It must be 0 only at a goal, and may
            be infinite in a state from which no goal is reachable.
        horizon: The largest number of actions to return.

    Returns:
        The actions to a goal, or to the state at depth `horizon` with the smallest `distance`. The list is empty if
        there is neither.
    """
    depths = {start: 0}
    parents: dict[State, tuple[Action, State]] = {}
    insertion_order = count()  # Breaks ties, so that the heap never compares states.
    # An entry is (estimated path length, heuristic, insertion index, depth, state).
    frontier = [(0.0, distance(start), next(insertion_order), 0, start)]
    while frontier:
        _, heuristic, _, depth, state = heappop(frontier)
        if depth > depths[state]:
            continue  # A shorter path to this state was found after this entry was pushed.
        if heuristic == 0 or depth == horizon:
            return _trace_actions(parents, state)
        next_depth = depth + 1
        for action, next_state in successors(state):
            if next_depth >= depths.get(next_state, inf):
                continue
            heuristic = distance(next_state)
            if heuristic < inf:
                depths[next_state] = next_depth
                parents[next_state] = (action, state)
                entry = (next_depth + heuristic, heuristic, next(insertion_order), next_depth, next_state)
                heappush(frontier, entry)
    return []


def _trace_actions[State, Action](parents: dict[State, tuple[Action, State]], state: State) -> list[Action]:
    """Return the actions that lead from the root of the search tree to `state`."""
    actions = []
    while state in parents:
        action, state = parents[state]
        actions.append(action)
    return actions[::-1]
