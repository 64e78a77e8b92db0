"""The result of an offline check, and the problems that it indicates. docs/check.md has the thresholds' calibration.

The field names of `DimensionError`, `PlanError` and `ActionError` are JSON keys.
"""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

from jaxtyping import Float
from torch import Tensor

from gpl.fitting.keypoint_search import MIN_EPISODES
from gpl.inference.projection import PlanPixel

MAX_PLAN_ERROR_RATIO = 0.3  # The median error over the demos' standard deviation.
MAX_ACTION_ERROR_RATIO = 0.9  # The error over that of a linear policy on the state.
MIN_MODE_COVERAGE = 0.8
MIN_REQUEST_FOLLOWING = 0.5
RECOMMENDED_EPISODE_COUNT = 50
MAX_LISTED_DIMENSIONS = 3


@dataclass(frozen=True)
class DimensionError:
    """The error of one plan or action dimension, in the dataset's units.

    Attributes:
        name: The dimension's name.
        error: The run's mean absolute error.
        blind_error: The mean absolute error of a prediction without images.
    """

    name: str
    error: float
    blind_error: float


@dataclass(frozen=True)
class PlanError:
    """The distance from the selected plan to the demonstrated one, in the dataset's units.

    Attributes:
        episode_count: The number of episodes that were scored.
        contact: The names of the dimensions over which the distance is measured.
        spread: The norm of the demos' standard deviations in those dimensions.
        median: The median distance.
        mean: The mean distance.
        blind_median: The median distance of an estimate without images.
        blind_mean: The mean distance of that estimate.
        dimensions: The error of each plan dimension that varies.
    """

    episode_count: int
    contact: list[str]
    spread: float
    median: float
    mean: float
    blind_median: float
    blind_mean: float
    dimensions: list[DimensionError]

    @property
    def relative(self) -> float:
        """The ratio of `median` to `spread`."""
        return self.median / self.spread


@dataclass(frozen=True)
class ActionError:
    """The error of the action chunks under the selected plans.

    Attributes:
        episode_count: The number of episodes that were scored.
        relative: The ratio of the error to that of a linear policy on the state.
        dimensions: The error of each action dimension.
    """

    episode_count: int
    relative: float
    dimensions: list[DimensionError]


@dataclass(frozen=True)
class SceneDraws:
    """One frame's images and the pixel positions of its plans.

    Attributes:
        title: The frame's name in a report.
        images: The images by camera, with values in [0, 1].
        draws: The positions of the sampled plans.
        expected: The positions of the demonstrated plan.
    """

    title: str
    images: dict[str, Float[Tensor, "3 height width"]]
    draws: list[PlanPixel]
    expected: list[PlanPixel]


@dataclass(frozen=True)
class OfflineCheck:
    """A run's results on a dataset. A metric is None if no episode was available to measure it.

    Attributes:
        plan_format: The description of the run's plan format.
        training_episode_count: The number of the run's demos, or None if it does not record them.
        unlike_episode_count: The number of episodes that were skipped because they match no mode of the run.
        keypoint_cameras: The camera of each keypoint.
        blank_cameras: The cameras whose images do not change.
        plan_error: The error of the plans.
        mode_coverage: The fraction of first frames whose sampled plans include the demonstrated mode.
        action_error: The error of the actions.
        request_following: By mode, the fraction of demos whose actions are predicted better when it is requested.
        scenes: Example frames for a report.
    """

    plan_format: str
    training_episode_count: int | None
    unlike_episode_count: int
    keypoint_cameras: list[str]
    blank_cameras: list[str]
    plan_error: PlanError | None
    mode_coverage: float | None
    action_error: ActionError | None
    request_following: dict[str, float]
    scenes: list[SceneDraws]

    @property
    def problems(self) -> list[str]:
        """A message for each failed criterion. The list is empty if the run passes."""
        return [
            *self._iter_data_problems(),
            *self._iter_plan_problems(),
            *self._iter_action_problems(),
        ]

    def _iter_data_problems(self) -> Iterator[str]:
        for camera in self.blank_cameras:
            yield f"The image of {camera} is constant. Check the camera, or exclude it with --rename {camera}=."
        if self.training_episode_count is not None and self.training_episode_count < MIN_EPISODES:
            yield (
                f"The run has {self.training_episode_count} demos, too few to locate anything in the images. "
                f"That requires at least {MIN_EPISODES}, and about {RECOMMENDED_EPISODE_COUNT} for a reliable run."
            )
        scored_count = self.plan_error.episode_count if self.plan_error else 0
        if self.unlike_episode_count > scored_count:
            yield (
                f"{self.unlike_episode_count} episodes match no mode of the run and were not scored. "
                "Check that the dataset is of the same robot and task."
            )

    def _iter_plan_problems(self) -> Iterator[str]:
        error = self.plan_error
        if error and error.relative > MAX_PLAN_ERROR_RATIO:
            cause = "" if self.keypoint_cameras else " No camera has a keypoint that predicts the plans."
            yield (
                f"The plans miss by a median of {error.median:.3g}, which is {error.relative:.0%} of the demos' "
                f"standard deviation, and an image-blind estimate by {error.blind_median:.3g}.{cause} "
                "Add demos, or point a fixed camera at the objects."
            )
        if self.mode_coverage is not None and self.mode_coverage < MIN_MODE_COVERAGE:
            yield f"The sampled plans include the demonstrated mode in only {self.mode_coverage:.0%} of the scenes."

    def _iter_action_problems(self) -> Iterator[str]:
        if self.action_error is None:
            yield "The actions were not checked, because no episode was held out of training. Check on other demos."
        elif not self.action_error.relative <= MAX_ACTION_ERROR_RATIO:  # NaN fails too.
            yield (
                f"The action error is {self.action_error.relative:.0%} of that of a linear policy with no camera and "
                "no plan. Add demos or training steps."
            )
        for mode, fraction in self.request_following.items():
            if fraction < MIN_REQUEST_FOLLOWING:
                yield f"The predicted actions follow a request for {mode} in only {fraction:.0%} of its demos."

    def format_summary(self) -> dict[str, str]:
        """Return the main metrics as text, by label."""
        summary = {}
        if self.plan_error:
            summary.update(_format_plan_error(self.plan_error))
        summary["Keypoints"] = ", ".join(self.keypoint_cameras) or "none"
        if self.mode_coverage is not None:
            summary["Mode coverage"] = (
                f"the sampled plans include the demonstrated mode in {self.mode_coverage:.0%} of scenes"
            )
        if self.action_error:
            summary["Action error"] = (
                f"{self.action_error.relative:.0%} of an image-blind linear policy's, "
                f"over {self.action_error.episode_count} episodes"
            )
        if self.request_following:
            mode_texts = [f"{mode} {fraction:.0%}" for mode, fraction in self.request_following.items()]
            summary["Requests followed"] = ", ".join(mode_texts)
        if self.training_episode_count is None:
            summary["Held out"] = (
                "unknown, because this run does not record its demos. On those, the errors are underestimated"
            )
        return summary

    def format_text(self) -> str:
        """Return the summary and the problems as lines for a terminal."""
        lines = [f"{label}: {value}" for label, value in self.format_summary().items()]
        lines += [f"Problem: {problem}" for problem in self.problems]
        if not self.problems:
            lines.append("The offline check found no problem.")
        return "\n".join(lines)

    def to_json(self) -> dict[str, Any]:
        """Return the value that `gpl eval --dataset --json` prints."""
        return {
            "problems": self.problems,
            "plan_error": asdict(self.plan_error) if self.plan_error else None,
            "mode_coverage": self.mode_coverage,
            "action_error": asdict(self.action_error) if self.action_error else None,
            "request_following": self.request_following,
            "keypoint_cameras": self.keypoint_cameras,
            "unlike_episode_count": self.unlike_episode_count,
        }


def _format_plan_error(error: PlanError) -> dict[str, str]:
    if len(error.contact) <= MAX_LISTED_DIMENSIONS:
        dimension_list = ", ".join(error.contact)
    else:
        dimension_list = f"{error.contact[0]} to {error.contact[-1]}"
    return {
        "Plan error": (
            f"median {error.median:.3g}, mean {error.mean:.3g} over {error.episode_count} episodes, "
            f"in the units of {dimension_list}"
        ),
        "Image-blind plan error": f"median {error.blind_median:.3g}, mean {error.blind_mean:.3g}",
    }
