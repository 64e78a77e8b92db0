"""Infers the mode and the plan that an episode executed, from its states.

A trace is those states, resampled at equal distances along their path. Each mode's demos give a mean trace and its
principal directions, as in probabilistic PCA. A new trace is assigned to the mode with the smallest residual, and its
coordinates along that mode's directions give its plan.
"""

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from gpl.plans.arms import resample_path

POINT_COUNT = 24  # of a trace
MAX_RANK = 12
EPISODES_PER_DIRECTION = 3
MIN_NOISE_STD = 0.05  # in standard deviations of a state dimension
OUTLIER_THRESHOLD = 6.0  # times the mean squared residual of a mode's demos
# Of a mode's mean squared displacement, which is the residual of an arm that never moves.
MAX_RESIDUAL_FRACTION = 0.25


class TrajectoryClassifier(nn.Module):
    """One probabilistic PCA model of traces for each of `PlanSpace.groups`.

    Args:
        group_count: The number of groups.
        state_size: The number of dimensions of the state.
        plan_size: The number of dimensions of a normalized plan.

    Attributes:
        spread: The standard deviation of each state dimension, which is the unit of a trace.
        traces: Each group's mean trace.
        plans: Each group's mean normalized plan.
        directions: Each group's principal directions, as columns. Unused columns are zero.
        variances: The variance along each direction.
        noise: The variance orthogonal to the directions.
        slopes: The linear map from a trace's coordinates to its plan's offset from the mean.
    """

    def __init__(self, group_count: int, state_size: int, plan_size: int) -> None:
        super().__init__()
        trace_size = POINT_COUNT * state_size
        self.spread = nn.Buffer(torch.ones(state_size))
        self.traces = nn.Buffer(torch.zeros(group_count, trace_size))
        self.plans = nn.Buffer(torch.zeros(group_count, plan_size))
        self.directions = nn.Buffer(torch.zeros(group_count, trace_size, MAX_RANK))
        self.variances = nn.Buffer(torch.zeros(group_count, MAX_RANK))
        self.noise = nn.Buffer(torch.ones(group_count))
        self.slopes = nn.Buffer(torch.zeros(group_count, MAX_RANK, plan_size))

    def compute_trace(self, states: Float[np.ndarray, "frame state"]) -> Float[Tensor, "trace"]:
        """Return the flattened trace of `states`, which are in the dataset's units."""
        scaled_states = states / self.spread.cpu().numpy()
        points = resample_path(scaled_states, np.linspace(0, 1, POINT_COUNT))
        return torch.from_numpy(points).flatten().to(self.spread)

    def fit_group(
        self,
        group: int,
        traces: Float[Tensor, "episode trace"],
        plans: Float[Tensor, "episode plan"],
    ) -> None:
        """Fit the model of one group.

        Args:
            group: Its index in `PlanSpace.groups`.
            traces: The traces of its demos.
            plans: Their normalized plans.
        """
        episode_count, trace_size = traces.shape
        mean_trace = traces.mean(dim=0)
        mean_plan = plans.mean(dim=0)
        self.traces[group] = mean_trace
        self.plans[group] = mean_plan

        centered_traces = traces - mean_trace
        rank = min(MAX_RANK, episode_count // EPISODES_PER_DIRECTION)
        degrees_of_freedom = max(1, episode_count - rank - 1)
        _, singular_values, directions = torch.linalg.svd(centered_traces, full_matrices=False)
        variances = singular_values.square() / degrees_of_freedom
        self.directions[group, :, :rank] = directions[:rank].T
        self.variances[group, :rank] = variances[:rank]

        residual_variance = variances[rank:].sum() / trace_size
        small_sample_variance = 1 / episode_count**2  # A group with few demos accepts a wider range of traces.
        self.noise[group] = residual_variance + MIN_NOISE_STD**2 + small_sample_variance

        coordinates = centered_traces @ self.directions[group]
        covariance = coordinates.T @ (plans - mean_plan) / degrees_of_freedom
        total_variances = self.variances[group] + self.noise[group]
        self.slopes[group] = covariance / total_variances[:, None]

    def forward(
        self,
        trace: Float[Tensor, "trace"],
        groups: Int[Tensor, "candidate"],
    ) -> tuple[int, Float[Tensor, "plan"]] | None:
        """Classify one trace.

        Args:
            trace: The result of `compute_trace`.
            groups: The candidate groups.

        Returns:
            The index in `groups` of the nearest group and the normalized plan, or None if the trace is an outlier in
            that group.
        """
        centered_traces = trace - self.traces[groups]
        variances = self.variances[groups]
        total_variances = variances + self.noise[groups, None]
        coordinates = (centered_traces[:, None] @ self.directions[groups])[:, 0]
        explained_squares = (coordinates.square() * variances / total_variances).sum(dim=1)
        total_squares = centered_traces.square().sum(dim=1)
        residuals = (total_squares - explained_squares) / len(trace)

        best_index = int(residuals.argmin())
        group = int(groups[best_index])
        if residuals[best_index] > self._compute_max_residual(group):
            return None
        plan = self.plans[group] + coordinates[best_index] @ self.slopes[group]
        return best_index, plan

    def _compute_max_residual(self, group: int) -> Tensor:
        """Return the largest mean squared residual of a trace that belongs to `group`."""
        mean_points = self.traces[group].view(POINT_COUNT, -1)
        mean_squared_displacement = (mean_points - mean_points[0]).square().mean()
        return torch.minimum(OUTLIER_THRESHOLD * self.noise[group], MAX_RESIDUAL_FRACTION * mean_squared_displacement)
