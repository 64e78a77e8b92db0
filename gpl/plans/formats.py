"""The base class and the registry of plan formats, and the formats of a dataset column and of a plan function."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
from jaxtyping import Float

from gpl.config import FitConfig
from gpl.data.table import FrameTable
from gpl.errors import ConfigError
from gpl.plans.arms import Arm
from gpl.task import ACTION, STATE
from gpl.utils.registry import Registry, import_function

MAX_PLAN_SIZE = 1024


class Format:
    """The plan of each frame of one dataset.

    A subclass sets `about`, `names` and `plans`. To make it selectable as `--plan NAME`, decorate a `FormatFactory`,
    which may be the subclass itself, with `@register_plan_format("NAME")`. An installed package declares the factory
    in the entry-point group `gpl.plan_formats` instead. A run stores only `about`, `names` and the statistics of
    `plans`, so it loads without the format's code.

    Attributes:
        about: A noun phrase for summaries and reports, such as "each arm's final pose".
        names: The name of each plan dimension, of which there are 1 to `MAX_PLAN_SIZE`. A `Cost` function reads the
            dimensions by these names. `Near` and `Away` need dimensions named `x`, `y` and optionally `z`, with a
            common prefix such as `goal.`.
        plans: One row of finite values for each row of the `FrameTable`, in any units. A plan is sampled once and
            then held, so the plan of an early frame must remain valid in the later frames of its episode.
        is_reproducible: Whether the same demos and config give the same `plans` bit for bit, on any machine. If so,
            `plans` is part of the hash that is compared when a fit resumes. Set it to False if `plans` is trained.
    """

    about: str
    names: list[str]
    plans: Float[np.ndarray, "frame plan"]
    is_reproducible: bool = True

    def waypoints(self, row: int) -> list[Float[np.ndarray, "point pose"]]:
        """Return the poses that the report of `gpl inspect` plots for `plans[row]`. Overriding it is optional.

        Returns:
            One array for each arm, with the columns and units of `Arm.pose`, or an empty list to plot nothing.
        """
        return []


type FormatFactory = Callable[[FrameTable, Sequence[Arm], FitConfig], Format]
"""Computes a format from `(table, arms, config)`: the demos, at least one moving arm, and the fit's config.

`table.state` and `table.action` have one row for each frame, and `table.spans` has each episode's slice of the rows.
The factory must not modify its arguments, and takes any random seed from `config.seed`.
"""

type PlanFunction = Callable[[Mapping[str, np.ndarray]], np.ndarray]
"""Maps one episode's columns, by name, to one plan for each frame or to one plan for the whole episode."""

PLAN_FORMATS: Registry[FormatFactory] = Registry("plan format", "gpl.plan_formats")
register_plan_format = PLAN_FORMATS.register


class PrecomputedFormat(Format):
    """Plans that a dataset column or a plan function supplies."""

    def __init__(self, about: str, names: list[str], plans: Float[np.ndarray, "frame plan"]) -> None:
        _check_plan_size(len(names), about)
        self.about = about
        self.names = names
        self.plans = plans


def normalize_format_name(name: str) -> str:
    """Return the registered spelling of a format's name. Any other value of `FitConfig.plan` is returned unchanged."""
    return PLAN_FORMATS.find_name(name) or name


def is_registered_format(name: str, columns: Sequence[str]) -> bool:
    """Return whether `name` selects a registered format (True) or one of the dataset's `columns` (False).

    Raises:
        ConfigError: If it matches both, or neither.
    """
    format_name = PLAN_FORMATS.find_name(name)
    if format_name is None and name not in columns:
        raise ConfigError(
            f"Unknown plan: the dataset has no column {name!r}, and no plan format has that name.\n"
            f"Choose a format ({', '.join(PLAN_FORMATS.names)}), a column ({', '.join(columns)}) or module:function."
        )
    if format_name is not None and (name in columns or format_name in columns):
        raise ConfigError(
            f"The plan {name!r} is ambiguous: it names both a registered plan format and a dataset column.\n"
            "Rename the column, or pass a plan function that returns the column."
        )
    return format_name is not None


def from_registry(name: str, table: FrameTable, arms: Sequence[Arm], config: FitConfig) -> Format:
    """Call a registered factory, and validate its result.

    Args:
        name: A name in `PLAN_FORMATS`.
        table: The demos.
        arms: The arms that move in the demos.
        config: The fit's config.

    Raises:
        ConfigError: If there is no such format, or the result does not meet the contract of `Format`.
        DatasetError: If a plan is not finite.
    """
    factory = PLAN_FORMATS.get(name)
    plan_format = factory(table, arms, config)

    source = f"the plan format {name!r}"
    has_attributes = all(hasattr(plan_format, attribute) for attribute in ("about", "names", "plans"))
    if not isinstance(plan_format, Format) or not has_attributes:
        raise ConfigError(f"The factory of {source} must return a Format that sets about, names and plans.")

    _check_plan_size(len(plan_format.names), source)
    plans = np.asarray(plan_format.plans)
    expected_shape = (len(table), len(plan_format.names))
    if plans.shape != expected_shape:
        raise ConfigError(f"The plans of {source} have shape {plans.shape}, not (frames, names) = {expected_shape}.")
    plan_format.plans = table.check_vectors(plans, f"The plan from {source}")
    return plan_format


def read_column_format(table: FrameTable, column: str) -> PrecomputedFormat:
    """Read the plans from a dataset column.

    Raises:
        DatasetError: If `column` is missing, or does not hold a finite vector in each frame.
    """
    plans = table.get_vectors(column)
    names = table.get_dimension_names(column, plans.shape[1])
    return PrecomputedFormat(f"the column {column!r}", names, plans)


def from_function(table: FrameTable, function: PlanFunction | str) -> PrecomputedFormat:
    """Compute the plans by calling a function on each episode.

    Args:
        table: The demos.
        function: A plan function, or its name as `module:function`.

    Raises:
        ConfigError: If `function` cannot be imported, or returns the wrong shape.
        DatasetError: If a plan is not finite.
    """
    if isinstance(function, str):
        function = import_function(function, "plan function")
    about = f"the function {getattr(function, '__name__', 'given')}"
    columns = {name: table.get_column(name) for name in table.demos.columns}
    columns |= {STATE: table.state, ACTION: table.action}

    episode_plans: list[np.ndarray] = []
    for episode_id, span in zip(table.episode_ids, table.spans, strict=True):
        episode = {name: values[span].copy() for name, values in columns.items()}
        result = np.atleast_2d(function(episode))
        frame_count = span.stop - span.start
        plan_size = episode_plans[0].shape[-1] if episode_plans else result.shape[-1]
        if result.shape not in ((1, plan_size), (frame_count, plan_size)):
            raise ConfigError(
                f"For episode {episode_id}, {about} returned shape {result.shape}, "
                f"not ({plan_size},) or ({frame_count}, {plan_size})."
            )
        episode_plans.append(np.broadcast_to(result, (frame_count, plan_size)))

    plans = table.check_vectors(np.concatenate(episode_plans), f"The plan from {about}")
    names = [f"plan[{index}]" for index in range(plans.shape[1])]
    return PrecomputedFormat(about, names, plans)


def _check_plan_size(plan_size: int, source: str) -> None:
    if not 0 < plan_size <= MAX_PLAN_SIZE:
        raise ConfigError(f"A plan must have 1 to {MAX_PLAN_SIZE} dimensions, but {source} has {plan_size}.")
