"""Sampling, steering and acting through `Agent`."""

import numpy as np
import pytest
import torch

import lerobot_policy_gpl as gpl
from gpl.evaluation import experiments
from gpl.evaluation.closed_loop import evaluate_agent
from support.agents import predict_first_chunk
from support.constants import CAMERA


def test_samples_cover_both_modes_on_new_layouts(agent, make_env):
    scenes = experiments.sample_scenes(agent, make_env, range(40))
    assert experiments.compute_mode_coverage(scenes).value >= 0.9
    assert experiments.compute_invalid_fraction(scenes) <= 0.1


@pytest.mark.parametrize(("request_text", "mode"), [(" Left", "left"), ("RIGHT ", "right")])
def test_requested_mode_is_executed(run, request_text, mode):
    results = gpl.evaluate(run, "two-cubes", 20, steer=request_text).episodes
    assert {result.planned_mode for result in results} == {mode}
    executed_modes = [result.executed_mode for result in results if result.success]
    assert executed_modes.count(mode) >= 17


def test_unknown_mode_error_lists_the_modes(run, run_cli_expecting_error):
    message = run_cli_expecting_error("eval", run, "--task", "two-cubes", "--steer", "lfet")
    assert "'lfet'. Choose from: left, right" in message


def test_stock_base_rejects_a_request(run_cli_expecting_error):
    message = run_cli_expecting_error("eval", "pi0-nano", "--task", "two-cubes", "--steer", "left")
    assert "gpl fit" in message


def test_act_raises_if_all_samples_are_in_another_mode(agent, make_observation, monkeypatch):
    planner = agent.fitted.planner
    sample_plans = planner.sample_plans
    right_constraint = agent.variant("right").request

    def sample_right_plans(context, state, tasks, constraints, *arguments):
        return sample_plans(context, state, tasks, [right_constraint], *arguments)

    monkeypatch.setattr(planner, "sample_plans", sample_right_plans)
    agent.steer("left")
    with pytest.raises(gpl.Refusal, match="No draw met the request 'left'"):
        agent.episode().act(make_observation())


def test_steering_works_in_inference_mode(run, make_observation):
    expected = predict_first_chunk(gpl.load(run, steer="left"), make_observation())
    with torch.inference_mode():
        actual = predict_first_chunk(gpl.load(run, steer="left"), make_observation())
    np.testing.assert_array_equal(actual, expected)


def test_new_request_applies_at_the_next_action(agent, make_observation):
    episode = agent.episode(0)
    for mode in ("left", "right", "left"):
        agent.steer(mode)
        episode.act(make_observation())
        assert episode.mode == mode


def test_variant_has_independent_request_and_settings(agent):
    agent.steer("left")
    variant = agent.variant("right", draws=4)
    assert str(agent.request) == "left"
    assert agent.settings.draws == 16
    assert str(variant.request) == "right"
    assert variant.settings.draws == 4
    assert variant.backbone is agent.backbone


def test_load_and_variant_reject_an_unknown_scorer(run, agent):
    with pytest.raises(gpl.Refusal, match="Unknown scorer 'best'"):
        gpl.load(run, settings=gpl.Settings(scorer="best"))
    with pytest.raises(gpl.Refusal, match="Unknown scorer 'best'"):
        agent.variant(scorer="best")


@pytest.mark.parametrize(
    ("replan", "expected_steps"), [("once", [0]), ("every:3", [0, 3, 6]), ("every:1", list(range(8)))]
)
def test_plan_is_resampled_on_schedule_in_the_same_mode(agent, make_observation, replan, expected_steps):
    agent = agent.variant(replan=replan)
    for seed in range(3):
        observation = make_observation(seed)
        episode = agent.episode(seed)
        resampling_steps = []
        modes = set()
        for step in range(8):
            previous_plan = episode.plan
            episode.act(observation)
            modes.add(episode.mode)
            if episode.plan is not previous_plan:
                resampling_steps.append(step)
        assert resampling_steps == expected_steps
        assert len(modes) == 1


def test_samples_and_both_guidance_branches_share_one_vlm_pass(agent, make_observation):
    batch_sizes = []

    def record_batch_size(module, inputs, output):
        batch_sizes.append(len(inputs[0]))

    agent.backbone.vlm.embed_tokens.register_forward_hook(record_batch_size)
    episode = agent.variant("left", guidance=2, execute=4).episode()
    for _ in range(8):
        episode.act(make_observation())
    assert batch_sizes == [1, 1]
    assert episode.backbone_calls == 2


def test_replacing_an_episode_mid_chunk_does_not_affect_the_rest_of_the_batch(agent, make_observation):
    agent = agent.variant(execute=4)
    observations = [make_observation(1), make_observation(2)]
    unbatched_episode = agent.episode(1)
    batched_episode = agent.episode(1)
    other_episode = agent.episode(2)
    for step in range(6):
        if step == 2:
            other_episode = agent.episode(3)
        actual, _ = agent.act(observations, [batched_episode, other_episode])
        expected = unbatched_episode.act(observations[0])
        np.testing.assert_allclose(actual, expected, atol=1e-4)
    assert batched_episode.backbone_calls == 2
    assert other_episode.backbone_calls == 1
    assert other_episode.state.plan_age == 4


def test_scenes_depend_on_neither_the_policy_nor_the_batch_size(agent, make_env):
    def evaluate(policy, batch_size):
        return evaluate_agent(policy, make_env, 6, 7, batch_size, video_count=6)

    def get_field(evaluation, name):
        return [getattr(result, name) for result in evaluation.episodes]

    unbatched = evaluate(agent, batch_size=1)
    batched = evaluate(agent, batch_size=4)
    unguided = evaluate(agent.variant(execute=8, guidance=0), batch_size=3)
    assert get_field(unbatched, "steps") != get_field(unguided, "steps")
    assert get_field(unbatched, "planned_mode") == get_field(batched, "planned_mode")
    for evaluation in (unbatched, batched, unguided):
        assert list(evaluation.videos) == list(range(7, 13))
        for seed, video in evaluation.videos.items():
            expected_frame = unbatched.videos[seed][0]
            np.testing.assert_array_equal(video[0][CAMERA], expected_frame[CAMERA])


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("replan", "every:0"),
        ("replan", "often"),
        ("execute", "0"),
        ("execute", "9"),
        ("episodes", "0"),
        ("seed", "-1"),
        ("batch-size", "0"),
        ("steering", "nan"),
        ("draws", "5000"),
        ("shift", "rain"),
        ("report", "x.json"),
    ],
)
def test_invalid_option_error_names_the_value(run, run_cli_expecting_error, option, value):
    message = run_cli_expecting_error("eval", run, "--task", "two-cubes", f"--{option}={value}")
    assert value in message
