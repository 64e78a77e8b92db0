"""`doctor`: whether this machine can run GPL and its simulators, and the fix for each failed check."""

import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import PackageNotFoundError, requires, version

import torch
from packaging.requirements import Requirement

from gpl.utils.validation import match_choice
from gpl_tasks import render_check
from gpl_tasks.catalog import SIMULATORS
from gpl_tasks.sims.installation import PREREQUISITES

REPORTED_PACKAGES = ("lerobot", "torch", "mujoco")
BYTES_PER_GIGABYTE = 1e9
RENDER_TIMEOUT_SECONDS = 300
MAX_CAUSE_LENGTH = 200
RENDER_TASKS = {
    "tabletop": "two-cubes",
    "libero": "libero/two-bowls@small",
    "simpler": "simpler/two-cubes@small",
    "robocasa": "robocasa/two-drawers@small",
}
OPENGL_FIX = (
    "Set MUJOCO_GL=egl with a GPU. Without one, `apt install libosmesa6 libgl1 libglib2.0-0` and set MUJOCO_GL=osmesa"
)
VULKAN_FIX = (
    "Install a Vulkan driver. With no GPU, install mesa-lavapipe from conda-forge, "
    "and set VK_ICD_FILENAMES to its lvp_icd file"
)
RENDER_FIXES = {
    "tabletop": "Install GPL again: make install",
    "libero": OPENGL_FIX,
    "simpler": VULKAN_FIX,
    "robocasa": f"Check that ROBOCASA_PYTHON has robocasa and lerobot[remote]. {OPENGL_FIX}",
}


@dataclass(frozen=True)
class CheckResult:
    """The result of one check. Its fields are the keys of `gpl doctor --json`.

    Attributes:
        part: The component: `device`, `versions`, `tabletop` or a simulator's name.
        what: A description of the result.
        ok: Whether the check passed.
        mend: The fix, if it failed.
        optional: Whether the failure is that of a simulator that is neither installed nor requested.
    """

    part: str
    what: str
    ok: bool
    mend: str | None = None
    optional: bool = False


def doctor(simulators: Sequence[str] = ()) -> list[CheckResult]:
    """Check the device, the package versions and the simulators. Each installed simulator is started and rendered.

    Args:
        simulators: The simulators to check. By default, all of them and the tabletop.

    Returns:
        The result of each check.

    Raises:
        ConfigError: If a name in `simulators` is unknown.
    """
    requested_simulators = [match_choice(name, SIMULATORS, "simulator") for name in simulators]
    results = [_check_device(), _check_versions()]
    if not requested_simulators:
        results.append(_check_rendering("tabletop"))
    for simulator in requested_simulators or SIMULATORS:
        results += _check_simulator(simulator, is_requested=bool(requested_simulators))
    return results


def _check_device() -> CheckResult:
    if not torch.cuda.is_available():
        return CheckResult("device", "CPU only, which suits the nano bases; a full-size one needs a GPU", ok=True)
    properties = torch.cuda.get_device_properties(0)
    memory_gigabytes = properties.total_memory / BYTES_PER_GIGABYTE
    description = f"{torch.cuda.device_count()} × {properties.name}, {memory_gigabytes:.0f} GB"
    return CheckResult("device", description, ok=True)


def _check_versions() -> CheckResult:
    requirements = [Requirement(text) for text in requires("lerobot_policy_gpl") or ()]
    unmet_requirements = [f"'{requirement}'" for requirement in requirements if not _is_satisfied(requirement)]
    description = ", ".join(f"{name} {version(name)}" for name in REPORTED_PACKAGES)
    if unmet_requirements:
        fix = f"Run: pip install {' '.join(unmet_requirements)}"
        return CheckResult("versions", description, ok=False, mend=fix)
    return CheckResult("versions", description, ok=True)


def _is_satisfied(requirement: Requirement) -> bool:
    if requirement.marker is not None:  # It belongs to an extra.
        return True
    try:
        installed_version = version(requirement.name)
    except PackageNotFoundError:
        return False
    return requirement.specifier.contains(installed_version, prereleases=True)


def _check_simulator(simulator: str, is_requested: bool) -> list[CheckResult]:
    """Return a result for each unmet prerequisite or, if there is none, the result of rendering."""
    prerequisites = list(PREREQUISITES[simulator]())
    has_package = prerequisites[0].is_met
    is_optional = not is_requested and not has_package
    failures = [
        CheckResult(
            simulator, f"lacks {prerequisite.description}", ok=False, mend=prerequisite.fix, optional=is_optional
        )
        for prerequisite in prerequisites
        if not prerequisite.is_met
    ]
    return failures or [_check_rendering(simulator)]


def _check_rendering(component: str) -> CheckResult:
    """Render a task of `component` in a subprocess, since a faulty graphics driver can crash the interpreter."""
    command = [sys.executable, "-m", render_check.__name__, RENDER_TASKS[component]]
    fix = RENDER_FIXES[component]
    try:
        process = subprocess.run(command, input="", capture_output=True, text=True, timeout=RENDER_TIMEOUT_SECONDS)
    except subprocess.TimeoutExpired:
        return CheckResult(component, f"did not render within {RENDER_TIMEOUT_SECONDS} seconds", ok=False, mend=fix)
    if process.returncode == 0:
        return CheckResult(component, "resets, steps and renders", ok=True)
    if process.returncode < 0:  # A signal ended it.
        cause = "it crashed"
    else:
        last_line = process.stderr.strip().rpartition("\n")[2]
        cause = last_line[:MAX_CAUSE_LENGTH]
    return CheckResult(component, f"does not render: {cause}", ok=False, mend=fix)
