"""The same classifier guidance on the plan and on the action chunk, in `two-cubes`.

The plan condition has the paper's plain head and executes one sample, so neither mode-first sampling nor selection
helps it. The action condition has a LoRA of its own, fitted at the same budget with the plan always masked.
"""

from copy import copy
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import one_hot, pad

from common.cache import Episodes
from common.runs import (
    TASK_MODES,
    collect_over_seeds,
    fit_other_heads,
    load_default_run,
    load_or_fit,
    record_dataset,
    run_each_mode,
    run_test_episodes,
    tag_episodes,
)
from common.tables import (
    compute_follow_rate,
    compute_success_rate,
    format_columns,
    group_episodes,
    publish_plot,
    publish_section,
)
from gpl.backbone import Prefix, stack_contexts
from gpl.inference.agent import Agent
from gpl.models.guidance import ModeClassifier
from gpl.nn import flow
from gpl.nn.loop import run_training
from gpl.nn.rng import seed_initialization
from lerobot_policy_gpl.fit_job import FitJob

TASK = "two-cubes"
SCENE_COUNT = 34
GUIDANCE_WEIGHTS = (0, 0.5, 1, 2, 4, 8)


def fit_chunk_classifier(agent: Agent, job: FitJob) -> ModeClassifier:
    """Fit a classifier of noisy action chunks, on the frames and with the settings of the plan's classifier."""
    frames = job.planner_trainer.frames
    config = job.config.head
    spec = agent.backbone.spec
    raw_actions, _ = job.training_data.table.get_action_chunks(frames.rows, spec.chunk)
    actions = agent.interface.action.normalize(raw_actions)
    chunks = pad(actions, (0, spec.max_action - actions.shape[-1])).flatten(1)
    frame_weights = job.training_data.weights[frames.rows]
    with seed_initialization(job.config.seed):
        classifier = ModeClassifier(config, agent.backbone.context_width, chunks.shape[1], len(agent.modes))

    def compute_losses(step: int, generator: torch.Generator) -> dict[str, Tensor]:
        indices = torch.multinomial(frame_weights, config.batch, replacement=True, generator=generator).numpy()
        raw_context = stack_contexts([frames.tokens[index] for index in indices])
        context = agent.fitted.planner.summary.standardize_context(raw_context)
        modes = torch.from_numpy(frames.modes[indices, None])
        noise = classifier.sample_noise(config.batch, generator)
        return {"classifier": classifier.compute_loss(context, chunks[indices, None], modes, noise)}

    weights = dict(classifier.named_parameters())
    optimizer = torch.optim.AdamW(weights.values(), config.learning_rate, weight_decay=config.weight_decay)
    run_training(compute_losses, weights, [optimizer], config.steps, "Fitting the chunk classifier", job.config.seed)
    return classifier.requires_grad_(False)


def make_action_guided_agent(agent: Agent, classifier: ModeClassifier, mode: str, weight: float) -> Agent:
    """Return an agent that ignores its plan, and adds the classifier's gradient to the action expert's velocity."""

    def make_velocity(prefix: Prefix, state: Tensor, *_: object) -> flow.Velocity:
        context = agent.fitted.planner.summary.standardize_context(prefix.context)
        unguided_velocity = agent.backbone.denoiser(prefix, state)
        mode_indices = torch.full((len(state),), agent.modes.index(mode))
        requested_mask = one_hot(mode_indices, len(agent.modes)).bool()
        add_guidance = classifier.make_guidance(context, torch.ones_like(requested_mask), requested_mask, weight)
        guidance_velocity = add_guidance(lambda chunks, time: torch.zeros_like(chunks))

        def compute_velocity(chunks: Tensor, time: Tensor) -> Tensor:
            return unguided_velocity(chunks, time) + guidance_velocity(chunks.flatten(2), time).view_as(chunks)

        return compute_velocity

    executor = copy(agent.fitted.executor)
    executor.make_velocity = make_velocity  # type: ignore[method-assign, assignment]
    return Agent(agent.backbone, agent.interface, replace(agent.fitted, executor=executor))


def evaluate_guidance(seed: int) -> Episodes:
    dataset = record_dataset(TASK)
    agents, job = fit_other_heads(load_default_run(TASK, seed), dataset, ["plain"])
    plan_free_config = {"seed": seed, "executor": {"plan_dropout": np.nextafter(1, 0)}}
    plan_free_agent = load_or_fit("pi0-nano", dataset, f"no plan {seed}", config=plan_free_config)
    classifier = fit_chunk_classifier(plan_free_agent, job)
    episodes = []
    for weight in GUIDANCE_WEIGHTS:
        results = run_each_mode(agents["plain"], TASK, SCENE_COUNT, seed, draws=1, steering=weight)
        episodes += tag_episodes(results, condition="On the plan", weight=weight)
        for mode in TASK_MODES[TASK]:
            guided_agent = make_action_guided_agent(plan_free_agent, classifier, mode, weight)
            results = run_test_episodes(guided_agent, TASK, SCENE_COUNT, seed)
            episodes += tag_episodes(results, condition="On the action chunk", weight=weight, requested_mode=mode)
    return episodes


def main() -> None:
    curves = {}
    columns = {}
    for condition, episodes in group_episodes(collect_over_seeds(evaluate_guidance), "condition").items():
        groups = group_episodes(episodes, "weight")
        curves[condition] = {weight: compute_follow_rate(groups[weight]) for weight in groups}
        columns[f"{condition}: followed and succeeded"] = curves[condition]
        columns[f"{condition}: any success"] = {weight: compute_success_rate(groups[weight]) for weight in groups}
    plot = publish_plot("guidance", "Guidance weight", "Followed and succeeded", curves)
    publish_section("guidance", plot, format_columns("Guidance weight", columns))


if __name__ == "__main__":
    main()
