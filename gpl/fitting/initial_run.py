"""The run that a fit continues from: its settings, its robot and its action expert."""

import logging
from operator import attrgetter
from typing import Any

import numpy as np
import torch

from gpl.config import AUTO, CLUSTER, FitConfig
from gpl.data.layout import RobotLayout
from gpl.data.robot import RobotInterface
from gpl.data.table import FrameTable
from gpl.errors import ConfigError, DatasetError
from gpl.models.executor import Executor
from gpl.plans.autoencoder import LEARNED_FORMAT
from gpl.plans.sketch import PATH_DESCRIPTION, PATH_FORMAT, SKETCH_FORMAT
from gpl.runs.stored_run import UNKNOWN, StoredRun
from gpl.task import PLAN

logger = logging.getLogger(__name__)

# These config keys determine the shapes or the meaning of the inherited weights.
FIXED_KEYS = (
    "relative_actions",
    "base_inputs",
    "encoder",
    "executor.scope",
    "executor.lora_rank",
    "executor.lora_targets",
)
# These refer to the earlier fit's datasets or to their size.
UNINHERITED_KEYS: dict[str, Any] = {
    "episodes": True,
    "labels": True,
    "names": True,
    "executor": {"steps", "reuse"},
    "new_scene": {"steps"},
}


class InitialRun(StoredRun):
    """What a fit inherits from a run."""

    @property
    def layout(self) -> RobotLayout:
        """The robot that the datasets must be of."""
        return RobotLayout.from_interface(f"The run {self.name}", self.manifest.interface, self.manifest.dataset)

    def get_config_layer(self, requested: FitConfig) -> dict[str, Any]:
        """Return the run's config, as the layer below the user's, with `auto` resolved as it was in the run.

        Raises:
            ConfigError: If the run's plans come from a function, and `requested` does not set `plan`.
        """
        config = self.manifest.config
        has_plan_function = ":" in config.plan or config.plan == "function"
        if has_plan_function and "plan" not in requested.model_fields_set:
            raise ConfigError(
                f"The plans of {self.name} come from {self.manifest.plans.about}, and a run's code is never imported. "
                "Pass it again with --plan."
            )
        layer = config.model_dump(mode="json", exclude=UNINHERITED_KEYS)
        if config.plan == AUTO:
            layer["plan"] = self._find_default_format()
        if config.labels:  # They replaced any mode column.
            layer["modes"] = CLUSTER
        layer["robot"] = "known" if self.manifest.interface.action_range is None else "new"
        return layer

    def check_config(self, config: FitConfig) -> None:
        """Raise `ConfigError` if `config` differs from the run's in one of `FIXED_KEYS`."""
        for key in FIXED_KEYS:
            get_value = attrgetter(key)
            if get_value(config) != get_value(self.manifest.config):
                raise ConfigError(
                    f"The weights of {self.name} need `{key}: {get_value(self.manifest.config)}`, but the config has "
                    f"{get_value(config)}. Remove that setting, or fit without --init."
                )

    def check_episodes(self, table: FrameTable) -> None:
        """Warn if `table` lacks some of the run's episodes, and raise `DatasetError` if it has only new rollouts."""
        known_count = np.count_nonzero(self.find_recorded_modes(table) != UNKNOWN)
        if known_count == 0 and table.is_rollout.all():
            raise DatasetError(f"This fit would have rollouts alone. Add the demos of {self.name} with --dataset.")
        if known_count < self.episode_count:
            missing_count = self.episode_count - known_count
            logger.warning(f"{missing_count} episodes of {self.name} are in no dataset. To keep them, add --dataset.")

    def inherit_interface(self, interface: RobotInterface) -> RobotInterface:
        """Return `interface` with the normalizers that the run's weights were trained with.

        Raises:
            ConfigError: If it has a camera in another slot than the run.
        """
        initial = self.manifest.interface
        if interface.used_cameras != initial.used_cameras:
            raise ConfigError(
                f"The run {self.name} reads the cameras {initial.used_cameras}, and this fit would read "
                f"{interface.used_cameras}. Remove --rename, or fit without --init."
            )
        return interface.model_copy(update={"state": initial.state, "action": initial.action})

    def format_summary(self, table: FrameTable) -> list[str]:
        """Return the lines that say how the episodes of `table` relate to the run's."""
        prefix = f"Initial run: {self.name} ({self.manifest.id})"
        if not self.episode_count:
            return [f"{prefix}. It does not record its demos, so none is held out"]
        known_count = np.count_nonzero(self.find_recorded_modes(table) != UNKNOWN)
        new_count = len(table.starts) - known_count
        return [f"{prefix}. This fit has {known_count} of its {self.episode_count} episodes, and {new_count} new ones"]

    @torch.no_grad()
    def copy_expert_weights(self, executor: Executor) -> None:
        """Load the action expert's weights. The projector is not loaded, since a refit changes its inputs."""
        for name, weight in executor.weights.items():
            if not name.startswith("projector."):
                weight.copy_(self.weights[f"executor.{name}"])

    def _find_default_format(self) -> str:
        """A run stores only the description of the format that `auto` selected."""
        description = self.manifest.plans.about
        if PATH_DESCRIPTION in description:  # It also contains the name of the sketch format.
            return PATH_FORMAT
        return next((name for name in (SKETCH_FORMAT, LEARNED_FORMAT) if name in description), PLAN)
