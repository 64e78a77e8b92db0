"""How often free-text requests give the right modes, on model-written phrasings that the matcher was not tuned on."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from common.cache import REPOSITORY_ROOT
from common.tables import publish_section
from gpl.errors import RequestError
from gpl.nn.normalization import Normalizer
from gpl.plans.space import PlanSpace
from gpl.report.markdown import format_markdown_table
from gpl.requests.context import RequestContext
from gpl.requests.parser import compile_requests

PHRASING_DIRECTORY = Path(__file__).with_name("phrasings")
PAGE = REPOSITORY_ROOT / "docs" / "requests.md"


def make_context(task: dict[str, Any]) -> RequestContext:
    """Return the context of a run with the text, the modes and the descriptions of one entry of a phrasing file."""
    scale = Normalizer(center=(0,), spread=(1,))
    space = PlanSpace(
        about="", names=("x",), scale=scale, varying=(0,), modes=task["modes"].keys(), tasks=(task["task"],)
    )
    return RequestContext(space).with_descriptions(task["modes"])


def match_modes(text: str, context: RequestContext) -> set[str] | None:
    """Return the modes that `text` allows, or None if it is refused."""
    try:
        constraint = compile_requests([text], context)
    except RequestError:
        return None
    assert constraint is not None
    return {context.space.modes[mode] for mode in constraint.modes}


def iter_matches(filename: str) -> Iterator[tuple[str, set[str] | None, set[str] | None]]:
    """Yield each text of a phrasing file, its expected modes and its matched modes. None stands for a refusal."""
    for task in yaml.safe_load((PHRASING_DIRECTORY / filename).read_bytes()):
        context = make_context(task)
        for text, expected_modes in task["phrasings"].items():
            yield text, set(expected_modes), match_modes(text, context)
        for text in task["unmatchable"]:
            yield text, None, match_modes(text, context)


def format_table() -> str:
    counts: dict[str, Counter[str]] = {"Names modes": Counter(), "Ambiguous, or names no mode": Counter()}
    for _, expected_modes, modes in iter_matches("test.yaml"):
        kind = "Ambiguous, or names no mode" if expected_modes is None else "Names modes"
        if modes is None:
            counts[kind]["refused"] += 1
        else:
            counts[kind]["right" if modes == expected_modes else "wrong"] += 1
    rows = [[kind, count.total(), count["right"], count["refused"], count["wrong"]] for kind, count in counts.items()]
    return format_markdown_table(["Text", "Phrasings", "Right modes", "Refused", "Wrong modes"], rows)


if __name__ == "__main__":
    publish_section("free-text", format_table(), page=PAGE)
