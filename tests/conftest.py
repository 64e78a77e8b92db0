import os
import shutil
from pathlib import Path

import pytest
import torch
from filelock import FileLock

import lerobot_policy_gpl as gpl
from gpl.rollout import add_task_text
from gpl_cli.main import main
from lerobot_policy_gpl.envs import make_env_factory
from support.constants import VARIANT_TASK
from support.datasets import copy_without_labels


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")


@pytest.fixture(scope="session")
def shared_data():
    if "GPL_TEST_DATA" not in os.environ:
        pytest.skip("GPL_TEST_DATA does not name the directory of real checkpoint metadata and datasets")
    return Path(os.environ["GPL_TEST_DATA"])


@pytest.fixture(scope="session")
def make_env():
    return make_env_factory("two-cubes")


@pytest.fixture(scope="session")
def build_once(tmp_path_factory):
    """Return a function `(name, write)` that calls `write(path)` once for all workers, and returns the path.

    The results last for the session, or in the directory GPL_TEST_CACHE until it is deleted. Tests only read them.
    """
    session_directory = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        session_directory = session_directory.parent
    cache_directory = Path(os.environ.get("GPL_TEST_CACHE", session_directory / "shared"))

    def build_artifact(name, write):
        directory = cache_directory / name
        directory.mkdir(parents=True, exist_ok=True)
        path = directory / "artifact"
        with FileLock(directory / "lock"):
            if not (directory / "complete").exists():
                shutil.rmtree(path, ignore_errors=True)
                write(path)
                (directory / "complete").touch()
        return path

    return build_artifact


@pytest.fixture(scope="session")
def dataset(build_once):
    return build_once("dataset", lambda path: gpl.record("two-cubes", 50, path))


@pytest.fixture(scope="session")
def unlabelled_dataset(dataset, build_once):
    return build_once("unlabelled", lambda path: copy_without_labels(dataset, path))


@pytest.fixture(scope="session")
def variant_dataset(build_once):
    """Demos of a scene that no base has seen, with a `mode` and a `plan` column."""
    return build_once("variant_dataset", lambda path: gpl.record(VARIANT_TASK, 30, path))


@pytest.fixture(scope="session")
def tiny_dataset(build_once):
    return build_once("tiny_dataset", lambda path: gpl.record("two-cubes", 4, path))


@pytest.fixture(scope="session")
def run(dataset, build_once):
    """A real fit, short but long enough to steer."""
    config = {"head": {"steps": 1000}}
    return build_once("run", lambda path: gpl.fit("pi0-nano", dataset, path, config=config, steps=300))


@pytest.fixture
def agent(run):
    return gpl.load(run)


@pytest.fixture
def make_observation(make_env):
    def observe(seed=0):
        with make_env() as env:
            return add_task_text(env, env.reset(seed=seed)[0])

    return observe


@pytest.fixture
def run_cli(capsys):
    def call(*words):
        capsys.readouterr()
        status = main([str(word) for word in words])
        return status, *capsys.readouterr()

    return call


@pytest.fixture
def run_cli_expecting_error(run_cli):
    """Run a command that must be refused in one or two lines with status 2, and give those lines."""

    def call(*words):
        status, out, err = run_cli(*words)
        assert (status, out) == (2, ""), err
        message = err[err.index("gpl: ") :]
        assert len(message.splitlines()) <= 2 and "Encoding" not in err
        return message

    return call


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)
