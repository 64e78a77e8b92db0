"""What a request can refer to: a run's modes and their options, and classes learned from a few labeled episodes."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import torch
from jaxtyping import Float
from sklearn.linear_model import LogisticRegression
from torch import Tensor

from gpl.data.trajectory import Trajectory
from gpl.errors import RequestError
from gpl.plans.space import PlanSpace
from gpl.requests.constraint import PlanConstraint, PlanCostFn
from gpl.requests.decision_options import index_options, qualify_option
from gpl.task import IMAGE
from gpl.utils.validation import match_choice

FEATURE_SCALE = 3  # Scaling the plans up weakens the penalty on the weights.
MAX_SOLVER_ITERATIONS = 1000
MIN_CLASS_COUNT = 2
MAX_DESCRIPTION_LENGTH = 1000
CAMERA_PREFIX = f"{IMAGE}s."


@dataclass(frozen=True, eq=False)
class PlanClassifier:
    """A logistic regression on normalized plans.

    Attributes:
        space: The run's plan space.
        names: The name of each class.
        weight: The coefficients of each class's logit.
        bias: The intercept of each class's logit.
    """

    space: PlanSpace
    names: list[str]
    weight: Float[Tensor, "plan class"]
    bias: Float[Tensor, "class"]

    @classmethod
    def from_examples(cls, space: PlanSpace, plans: Float[Tensor, "episode plan"], labels: Sequence[str]) -> Self:
        """Fit a classifier.

        Args:
            space: The run's plan space.
            plans: The normalized plan of each example.
            labels: The class name of each example.
        """
        model = LogisticRegression(class_weight="balanced", max_iter=MAX_SOLVER_ITERATIONS)
        model.fit(FEATURE_SCALE * plans, labels)
        weight = torch.from_numpy(FEATURE_SCALE * model.coef_.T).float()
        bias = torch.from_numpy(model.intercept_).float()
        if len(bias) == 1:  # For two classes, scikit-learn omits the first logit, which is 0.
            weight = torch.cat([torch.zeros_like(weight), weight], -1)
            bias = torch.cat([torch.zeros_like(bias), bias], -1)
        return cls(space, model.classes_.tolist(), weight, bias)

    def make_cost_function(self, class_names: Collection[str]) -> PlanCostFn:
        """Return the function that computes the negative log odds that a plan is in any of `class_names`.

        Raises:
            RequestError: If `class_names` has all of the classes, or none.
        """
        is_requested = torch.tensor([name in class_names for name in self.names])
        if is_requested.all() or not is_requested.any():
            raise RequestError(f"A request must allow some of the classes {', '.join(self.names)}, not all or none.")

        def compute_negative_log_odds(plans: Tensor) -> Tensor:
            logits = self.space.normalize_plans(plans) @ self.weight + self.bias
            return logits[:, ~is_requested].logsumexp(1) - logits[:, is_requested].logsumexp(1)

        return compute_negative_log_odds


@dataclass(frozen=True)
class RequestContext:
    """The run against which requests are compiled.

    Attributes:
        space: The run's plan space.
        match_trajectory: Returns a trajectory's mode index and normalized plan, or None if it matches no mode.
        classes: The classifier of each learned class, by class name.
        mapped_cameras: The keys of the cameras that have a plan-to-pixel map, or None if the run's weights are not
            loaded. A request by pixel is then only checked for its syntax.
        descriptions: The user's words for some of the modes and classes, by name, for free-text requests.
    """

    space: PlanSpace
    match_trajectory: Callable[[Trajectory], tuple[int, Tensor] | None] = lambda _: None
    classes: Mapping[str, PlanClassifier] = field(default_factory=dict)
    mapped_cameras: Sequence[str] | None = None
    descriptions: Mapping[str, str] = field(default_factory=dict)

    @property
    def names(self) -> list[str]:
        """The names of the modes, the classes and the decisions' options, without duplicates."""
        return list(dict.fromkeys([*self.space.modes, *self.classes, *index_options(self.space.modes)]))

    def match_name(self, text: str) -> str:
        """Return the one of `names` that `text` refers to, or raise `RequestError` if there is none."""
        normalized_names = {name.casefold() for name in self.names}
        # The error for an unknown name lists only the modes and classes, whose names show the options.
        choices = self.names if text.strip().casefold() in normalized_names else [*self.space.modes, *self.classes]
        return match_choice(text, choices, "mode", RequestError)

    def get_modes(self, name: str) -> set[str]:
        """Return the mode called `name`, or else the modes that take the option `name`.

        Raises:
            RequestError: If several decisions have that option.
        """
        if name in self.space.modes:
            return {name}
        modes_by_decision = index_options(self.space.modes)[name]
        if len(modes_by_decision) > 1:
            qualified_names = " or ".join(repr(qualify_option(name, number)) for number in sorted(modes_by_decision))
            raise RequestError(f"The option {name!r} is ambiguous: several decisions have it. Write {qualified_names}.")
        (modes,) = modes_by_decision.values()
        return modes

    def match_camera(self, name: str | None) -> str:
        """Return the key of the camera that a request by pixel refers to.

        Args:
            name: One of `mapped_cameras`, with or without its prefix. None selects the only one.

        Raises:
            RequestError: If the run has no plan-to-pixel map for that camera, or `name` is None and it has several.
        """
        cameras = self.mapped_cameras
        if cameras is None:
            return name or ""
        if not cameras:
            raise RequestError(
                "This run has no plan-to-pixel map, since its fit found no keypoint that follows the plans. "
                "Request a mode, or fit again on demos in which a fixed camera sees the object at varied positions."
            )
        if name is None:
            if len(cameras) > 1:
                raise RequestError(
                    f"Name the pixel's camera, as in `pixel X,Y in CAMERA`. Choose from: {', '.join(cameras)}."
                )
            return cameras[0]
        keys_by_name = {key.removeprefix(CAMERA_PREFIX): key for key in cameras}
        short_name = name.removeprefix(CAMERA_PREFIX)
        return keys_by_name[match_choice(short_name, keys_by_name, "camera with a plan-to-pixel map:", RequestError)]

    def allow_all_modes(
        self, text: str, limits: tuple[PlanCostFn, ...] = (), costs: tuple[PlanCostFn, ...] = ()
    ) -> PlanConstraint:
        """Return a constraint with this `text`, `limits` and `costs` that allows every mode."""
        all_modes = frozenset(range(len(self.space.modes)))
        return PlanConstraint(text, all_modes, limits, costs)

    def classify_trajectory(self, episode: Trajectory) -> tuple[int, Float[Tensor, "plan"]]:
        """Return the mode index and the normalized plan of `episode`.

        Raises:
            RequestError: If it matches no mode.
        """
        match = self.match_trajectory(episode)
        if match is None:
            raise RequestError(
                f"An example of {episode.task!r} matches none of this run's modes, so no plan can reproduce it. "
                "Pass a complete, successful episode."
            )
        return match

    def with_descriptions(self, descriptions: Mapping[str, str]) -> Self:
        """Return a copy with further descriptions, which replace any of the same name. An empty one removes it.

        Args:
            descriptions: Text by the name of a mode or a class.

        Raises:
            RequestError: If a name is unknown, or a description is not text or is too long.
        """
        if not isinstance(descriptions, Mapping):
            raise RequestError(f"descriptions must map mode names to text, and is a {type(descriptions).__name__}.")
        new_descriptions = dict(self.descriptions)
        for name, text in descriptions.items():
            matched_name = match_choice(str(name), [*self.space.modes, *self.classes], "mode", RequestError)
            if not isinstance(text, str) or len(text) > MAX_DESCRIPTION_LENGTH:
                raise RequestError(
                    f"The description of {matched_name!r} must be text of at most {MAX_DESCRIPTION_LENGTH} characters."
                )
            new_descriptions[matched_name] = " ".join(text.split())
        return replace(self, descriptions={name: text for name, text in new_descriptions.items() if text})

    def with_classes(self, examples: Mapping[str, Sequence[Trajectory]]) -> Self:
        """Return a copy with one new classifier, whose classes replace any of the same name.

        Args:
            examples: The example episodes of each class, by class name.

        Raises:
            RequestError: If there are fewer than two classes, a class is empty or has a mode's name, or an example
                matches no mode.
        """
        self._check_classes(examples)
        plans = []
        labels = []
        for name, episodes in examples.items():
            for episode in episodes:
                _, plan = self.classify_trajectory(episode)
                plans.append(plan)
                labels.append(name)

        classifier = PlanClassifier.from_examples(self.space, torch.stack(plans), labels)
        new_classes = dict.fromkeys(examples, classifier)
        return replace(self, classes={**self.classes, **new_classes})

    def _check_classes(self, examples: Mapping[str, Sequence[Trajectory]]) -> None:
        example_counts = {name: len(episodes) for name, episodes in examples.items()}
        if len(example_counts) < MIN_CLASS_COUNT or 0 in example_counts.values():
            raise RequestError(
                f"Label episodes of at least two classes, with at least one episode each, not {example_counts}."
            )
        mode_names = {mode.casefold() for mode in self.space.modes}
        for name in examples:
            if name.strip().casefold() in mode_names:
                raise RequestError(f"{name!r} is already a mode of this run. Give the class another name.")
