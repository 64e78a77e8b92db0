"""`evaluate_offline`: evaluation of a run on a dataset, with no simulator and no robot."""

import logging
from pathlib import Path
from typing import Any

from gpl.evaluation.offline import OfflineChecker
from gpl.evaluation.offline_result import OfflineCheck
from gpl.fitting.prefix_cache import PrefixCache
from gpl.inference.agent import Agent
from gpl.report import check_report
from gpl.report.plans import write_check_report
from lerobot_policy_gpl.api.load import resolve_agent
from lerobot_policy_gpl.dataset import load_table

logger = logging.getLogger(__name__)


def evaluate_offline(
    run: Agent | str | Path, dataset: str | Path, *, report: str | Path | None = None, **loading: Any
) -> OfflineCheck:
    """Check a run's plans and actions on episodes that it was not trained on.

    Args:
        run: An agent, or the first argument of `load`.
        dataset: A LeRobot dataset's directory or Hub id. It may be the one that the run was fitted on. The run's
            config selects its columns and its frames, except that `episodes` does not apply.
        report: An HTML file to write, with the plans drawn on the camera images.
        loading: Options of `load`.

    Returns:
        The result. Its `problems` is empty if the run passes.

    Raises:
        Refusal: If `run` is a stock base, or the dataset is not of the run's robot.
    """
    report_path = check_report(report)
    agent = resolve_agent(run, **loading)
    config = agent.fitted.manifest.config
    table = load_table(dataset, config.model_copy(update={"episodes": None}))
    for exclusion in table.exclusions:
        logger.info(exclusion)
    cache = PrefixCache(agent.backbone, table, agent.interface, config.cache_gb)
    check = OfflineChecker(agent, cache).run_check()
    if report_path:
        write_check_report(report_path, agent, check, str(dataset))
    return check
