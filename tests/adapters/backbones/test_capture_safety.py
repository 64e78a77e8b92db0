"""What a CUDA graph requires of a pass, checked on a CPU: no value is read on the host, and none is copied from it."""

import pytest
import torch
from lerobot.datasets import LeRobotDataset
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import default_collate

import lerobot_policy_gpl as gpl
from gpl.nn.compilation import ExecutionPath
from gpl.nn.runner import PassRunner
from lerobot_policy_gpl.backbones import devices
from lerobot_policy_gpl.modeling_gpl import GPLPolicy
from support.constants import CAMERA, QUICK_FIT_CONFIG
from support.small_models import save_encoder, save_multi_task_dit_base, save_smolvla_base

aten = torch.ops.aten
# These return a Python value, give a shape that depends on values, or make a tensor from Python data.
HOST_OPERATORS = {aten._local_scalar_dense, aten.equal, aten.nonzero, aten.masked_select, aten.lift_fresh}
PASS_NAMES = ("_encode_images", "prefix_cache", "_sample_plans", "_compute_signals", "_integrate_flow", "_run_backward")


class HostAccessRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operators = set()

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        is_indexing = operator.overloadpacket in (aten.index, aten.index_put_)
        has_mask_index = is_indexing and any(index is not None and index.dtype == torch.bool for index in arguments[1])
        if operator.overloadpacket in HOST_OPERATORS or has_mask_index:
            self.operators.add(str(operator))
        return operator(*arguments, **(options or {}))


@pytest.fixture
def use_captured_path(monkeypatch):
    """Put every backbone that is loaded on the captured path."""
    monkeypatch.setattr(devices, "choose_fastest_path", lambda *_: ExecutionPath.CAPTURED)


@pytest.fixture
def host_accesses(use_captured_path, monkeypatch):
    """The host operators of each pass by its function's name, recorded when a GPU would capture it."""
    accesses = {}
    build_pass = PassRunner._build_pass

    def build_and_record_pass(runner, function, arguments):
        static_pass = build_pass(runner, function, arguments)
        with HostAccessRecorder() as recorder:
            static_pass.run()
        accesses.setdefault(function.__name__, set()).update(recorder.operators)
        return static_pass

    def compute_one_hot(indices, class_count):
        """PyTorch's `one_hot` reads the indices to check their range, but only on a CPU."""
        return (indices[..., None] == torch.arange(class_count)).long()

    indices = torch.tensor([1, 0])
    assert torch.equal(compute_one_hot(indices, 3), torch.nn.functional.one_hot(indices, 3))
    monkeypatch.setattr("gpl.models.heads.one_hot", compute_one_hot)
    monkeypatch.setattr(PassRunner, "_build_pass", build_and_record_pass)
    return accesses


@pytest.fixture(scope="module")
def pi05_run(tiny_dataset, tmp_path_factory):
    directory = tmp_path_factory.mktemp("run")
    config = QUICK_FIT_CONFIG | {"head": {"steps": 2, "frames": 16}}
    gpl.fit("pi05-nano", tiny_dataset, directory, config=config, device="cpu")
    return directory


def prepare_base(name, directory):
    """Return the `base` argument of `fit`, after saving a small checkpoint unless `name` is a bundled base."""
    if name == "smolvla":
        return save_smolvla_base(directory, add_image_special_tokens=True)
    if name == "multi_task_dit":
        return save_multi_task_dit_base(directory, statistics={CAMERA: {"mean": torch.rand(3), "std": torch.ones(3)}})
    if name == "encoder":
        return save_encoder("dinov2", directory / "base")
    return name


def run_every_pass(agent, observation):
    agent.variant(guidance=2, replan="meta", denoising_steps=2).episode(0).act(observation)


@pytest.mark.parametrize(
    "function", [lambda x: x * x.sum().item(), lambda x: x + torch.tensor([1.0]), lambda x: x[x > 0][None]]
)
def test_recorder_detects_host_access(function, host_accesses):
    runner = PassRunner(torch.device("cpu"), ExecutionPath.CAPTURED)
    runner(function, torch.ones(1, 2))
    assert host_accesses["<lambda>"]


@pytest.mark.parametrize(
    ("base_name", "head"),
    [("pi0-nano", "mode-first"), ("pi05-nano", "plain"), ("smolvla", "winner-take-all"), ("multi_task_dit", "plain")],
)
def test_no_pass_of_a_fit_or_an_episode_accesses_the_host(
    base_name, head, host_accesses, tiny_dataset, tmp_path, make_observation
):
    config = QUICK_FIT_CONFIG | {"head": {"steps": 2, "frames": 8, "kind": head}}
    agent = gpl.fit(prepare_base(base_name, tmp_path), tiny_dataset, tmp_path / "run", config=config, device="cpu")
    run_every_pass(agent, make_observation())
    assert host_accesses == {name: set() for name in PASS_NAMES}


@pytest.mark.parametrize("base_name", ["pi0-nano", "encoder"])
def test_no_pass_with_keypoints_accesses_the_host(
    base_name, host_accesses, variant_dataset, tmp_path, make_observation
):
    config = QUICK_FIT_CONFIG | {"episodes": range(12), "scene": "new", "head": {"steps": 2, "frames": 24}}
    agent = gpl.fit(prepare_base(base_name, tmp_path), variant_dataset, tmp_path / "run", config=config, device="cpu")
    run_every_pass(agent, make_observation())
    assert agent.fitted.manifest.estimator.keypoint_cameras == (0,)
    assert {"_encode_images", "_sample_plans", "_integrate_flow", "_run_backward"} <= host_accesses.keys()
    assert not any(host_accesses.values())


def test_no_task_batch_size_or_request_builds_a_pass_after_warm_up(pi05_run, use_captured_path, make_observation):
    agent = gpl.load(pi05_run, device="cpu").variant(replan="meta", denoising_steps=2)
    agent.warm_up(3)
    build_count = agent.backbone.runner.build_count
    max_length = agent.backbone.prompt_lengths[-1]
    cases = [(1, 0, None), (2, max_length // 2, "left"), (3, max_length - 20, "right")]
    for batch_size, word_count, request in cases:
        observation = make_observation() | {"task": "pick" + " cube" * word_count}
        episodes = [agent.episode(seed) for seed in range(batch_size)]
        agent.steer(request)
        chunks = agent.predict_chunks([observation] * batch_size, episodes)
        assert len(chunks) == batch_size
    assert build_count > 0
    assert agent.backbone.runner.build_count == build_count


def test_lerobot_training_gets_the_eager_gradients_from_a_captured_pass(pi05_run, use_captured_path, tiny_dataset):
    dataset = LeRobotDataset("local/demos", tiny_dataset)
    policy = GPLPolicy.from_pretrained(pi05_run, dataset_meta=dataset.meta)
    batch = default_collate([dataset[index] for index in (0, 5, 20)])

    def compute_gradients(reduction):
        torch.manual_seed(0)
        loss, _ = policy.forward(batch, reduction)
        return torch.autograd.grad(loss.mean(), list(policy.trained))

    captured_gradients = compute_gradients("mean")  # Only the mean goes through the runner.
    eager_gradients = compute_gradients("none")
    assert policy.gradient_pass.runner.build_count == 1
    torch.testing.assert_close(captured_gradients, eager_gradients)


def test_lerobot_policy_builds_its_passes_before_its_first_action(pi05_run, use_captured_path, make_observation):
    agent = GPLPolicy.from_pretrained(pi05_run).agent
    build_count = agent.backbone.runner.build_count
    agent.episode(0).act(make_observation())
    assert build_count > 0
    assert agent.backbone.runner.build_count == build_count
