"""`train_meta` and `evaluate_meta`: a meta-policy for your own run and tasks."""

import json
from collections.abc import Collection, Sequence
from contextlib import ExitStack
from hashlib import sha256
from pathlib import Path
from typing import Any

from gpl.errors import ConfigError
from gpl.evaluation.meta_comparison import Comparison, compare_schedules
from gpl.inference.agent import Agent
from gpl.inference.meta_system import SUCCESS_REWARD, AgentSystem
from gpl.meta.mixture import SystemMixture
from gpl.report import check_report, write_report
from gpl.report.replanning import build_comparison_sections
from gpl.task import EnvFactory
from gpl.utils.argument_checks import check_counts, check_meta_policy_output
from gpl.utils.validation import check_minimum
from lerobot_policy_gpl.api.load import resolve_agent
from lerobot_policy_gpl.envs import make_env_factory

DEFAULT_DECISION_COUNT = 50_000
SCENES_PER_SEED = 1_000_000  # Each value of `seed` trains on its own range of env seeds.
INITIAL_ENTROPY_COEFFICIENT = 0.02
CHECKPOINT_HASH_LENGTH = 12

type RunSource = Agent | str | Path


def train_meta(
    run: RunSource | Sequence[RunSource],
    task: str | Sequence[str],
    out: str | Path,
    *,
    shift: str | None = None,
    decisions: int = DEFAULT_DECISION_COUNT,
    price: float = SUCCESS_REWARD,
    without: Collection[str] = (),
    envs: int = 64,
    seed: int = 0,
    overwrite: bool = False,
    **loading: Any,
) -> Path:
    """Train a meta-policy with PPO. Its episodes neither use nor record outcomes.

    After an interruption, the same call resumes from its last update.

    Args:
        run: An agent, or a run's directory or Hub id. To train one policy on several runs, a list of them.
        task: The name of a task, or several. Each episode samples one of them. Several runs need one task each.
        out: The `.safetensors` file to write.
        shift: The name of a shift to apply to each task.
        decisions: The number of decisions to train on. Each takes one backbone pass.
        price: The number of backbone passes that one success is worth.
        without: The inputs to exclude: names of signals, "last option" or "history".
        envs: The number of envs that share each backbone pass.
        seed: The seed of PPO and of the training scenes.
        overwrite: Whether to replace an existing `out`.
        **loading: Options of `load`, such as `steer`. The request applies to every episode.

    Returns:
        The path of the written file.

    Raises:
        Refusal: If an argument is invalid, `out` cannot be written, or `run` is a stock base.
    """
    check_minimum(1, decisions=decisions, price=price)
    check_counts(seed=seed, batch_size=envs)
    output_path = Path(out).expanduser()
    check_meta_policy_output(output_path, overwrite)
    task_names = [task] if isinstance(task, str) else task
    sources = [run] if isinstance(run, Agent | str | Path) else run
    factory_groups = _assign_tasks([make_env_factory(name, shift) for name in task_names], len(sources))
    agents = [_make_agent_without_outcomes(source, "once", loading) for source in sources]
    if any(agent.run is None for agent in agents):
        raise ConfigError("A meta-policy needs a fitted run, and this is a stock base. Run `gpl fit`.")
    agent_keys = [(agent.fitted.id, str(agent.request), repr(agent.settings)) for agent in agents]
    arguments = [agent_keys, list(task_names), shift, decisions, price, sorted(without), envs, seed]
    checkpoint_path = _get_checkpoint_path(output_path, arguments)

    from gpl.meta import ppo  # Only training needs Stable-Baselines3.

    with ExitStack() as exit_stack:
        systems = []
        for agent, env_factories in zip(agents, factory_groups, strict=True):
            systems.append(exit_stack.enter_context(AgentSystem(agent, env_factories, price)))
        policy = ppo.train(
            SystemMixture(systems),
            decisions,
            count=envs,
            seed=seed,
            first_scene=ppo.FIRST_TRAINING_SEED + SCENES_PER_SEED * seed,
            without=without,
            entropy=INITIAL_ENTROPY_COEFFICIENT,
            checkpoint=checkpoint_path,
        )
        policy.save(output_path)
    checkpoint_path.unlink(missing_ok=True)
    return output_path


def _assign_tasks(env_factories: list[EnvFactory], run_count: int) -> list[list[EnvFactory]]:
    """Return each run's tasks: all of them for a single run, and otherwise one each."""
    if not env_factories:
        raise ConfigError("task is empty. Name at least one task to train on.")
    if run_count == 1:
        return [env_factories]
    if run_count != len(env_factories):
        raise ConfigError(f"There are {run_count} runs and {len(env_factories)} tasks. Give one task for each run.")
    return [[make_env] for make_env in env_factories]


def _get_checkpoint_path(output_path: Path, arguments: list[Any]) -> Path:
    """Return a hidden sibling of `output_path` whose name hashes `arguments`, so that only an equal call resumes."""
    digest = sha256(json.dumps(arguments).encode()).hexdigest()
    return output_path.with_name(f".{output_path.name}.unfinished-{digest[:CHECKPOINT_HASH_LENGTH]}")


def evaluate_meta(
    run: Agent | str | Path,
    task: str,
    episodes: int,
    *,
    meta: str | Path | None = None,
    shift: str | None = None,
    seed: int = 0,
    batch_size: int | None = None,
    report: str | Path | None = None,
    **loading: Any,
) -> Comparison:
    """Evaluate a meta-policy and every fixed pair of a replan rule and an action horizon, on the same scenes.

    The episodes neither use nor record outcomes.

    Args:
        run: An agent, or a run's directory or Hub id.
        task: The name of the task.
        episodes: The number of episodes for each schedule.
        meta: A meta-policy's file. The default is the bundled meta-policy.
        shift: The name of a shift to apply to the task.
        seed: The first episode's seed.
        batch_size: The number of concurrent envs, or None for the default.
        report: An HTML file to write the comparison to.
        **loading: Options of `load`, such as `steer`. The request applies to every episode.

    Returns:
        The evaluations of the meta-policy and of the fixed pairs.

    Raises:
        Refusal: If an argument is invalid, `meta` cannot be loaded, or `run` is a stock base.
    """
    check_counts(episodes, seed, batch_size)
    make_env = make_env_factory(task, shift)
    report_path = check_report(report)
    replan = "meta" if meta is None else f"meta:{meta}"
    agent = _make_agent_without_outcomes(run, replan, loading)
    comparison = compare_schedules(agent, make_env, episodes, seed, batch_size)
    if report_path:
        title = f"When to redraw, on {task}"
        subtitle = f"Backbone: {agent.backbone.identity} · Run: {agent.fitted.id} · Shift: {shift or 'none'}"
        sections = build_comparison_sections(comparison)
        write_report(report_path, title, subtitle, sections)
    return comparison


def _make_agent_without_outcomes(run: Agent | str | Path, replan: str, load_options: dict[str, Any]) -> Agent:
    """Return a copy with this replan rule and no outcome store, since its episodes are not part of a deployment."""
    agent = resolve_agent(run, **load_options)
    variant = agent.copy_with_settings(replan=replan, execute=None)
    variant.outcomes = None
    return variant
