"""Free-text requests."""

import random
from dataclasses import replace

import pytest
import yaml

from gpl.errors import RequestError
from gpl.requests import lexicon
from gpl.requests.parser import compile_requests
from support.constants import REPOSITORY_ROOT
from support.request_contexts import make_request_context

TUNING_TASKS = yaml.safe_load((REPOSITORY_ROOT / "scripts/reproduce/phrasings/tuning.yaml").read_bytes())
DRAWERS = {"mode-1": "the top drawer", "mode-2": "the bottom drawer", "mode-3": "the shelf"}


def make_context(descriptions, task="tidy up"):
    context = make_request_context()
    space = context.space.model_copy(update={"modes": tuple(descriptions), "tasks": (task,)})
    return replace(context, space=space).with_descriptions(descriptions)


def match_modes(text, context):
    try:
        constraint = compile_requests([text], context)
    except RequestError:
        return None
    return {context.space.modes[mode] for mode in constraint.modes}


@pytest.mark.parametrize("task", TUNING_TASKS, ids=lambda task: task["task"])
def test_phrasings_give_their_modes_or_are_refused(task):
    context = make_context(task["modes"], task["task"])
    expected_modes = {text: set(modes) for text, modes in task["phrasings"].items()} | dict.fromkeys(
        task["unmatchable"]
    )
    assert {text: match_modes(text, context) for text in expected_modes} == expected_modes


def test_ambiguous_text_lists_only_the_candidates():
    expected_message = r"ambiguous\. Choose from: mode-1 \(the top drawer\), mode-2 \(the bottom drawer\)\.$"
    with pytest.raises(RequestError, match=expected_message):
        compile_requests(["use the drawer"], make_context(DRAWERS))


def test_unknown_word_is_named():
    with pytest.raises(RequestError, match=r"the word 'broken'\. Choose from: mode-1"):
        compile_requests(["the shelf is broken"], make_context(DRAWERS))


def test_free_text_composes_with_positions():
    constraint = compile_requests(["near 0,0.1 and away from the drawers and pixel 3,4 in top"], make_context(DRAWERS))
    assert constraint.text == "not mode-1 or mode-2 and near 0,0.1 within 0.05 and pixel 3,4 in top"


def test_exact_name_takes_precedence_over_a_description():
    context = make_context({"left": "right of the lamp", "right": "left of the door"})
    assert match_modes("left", context) == {"left"}
    assert match_modes("the left one", context) == {"left"}


def test_part_of_a_name_is_not_an_exact_match():
    context = make_context({"keep-left": "", "turn-left": ""})
    assert match_modes("to the left", context) is None
    assert match_modes("please keep left", context) == {"keep-left"}


@pytest.mark.parametrize(
    ("descriptions", "expected_message"),
    [({"lfet": "a"}, "Choose from: left"), ({"left": 3}, "must be text"), ({"left": "a" * 1001}, "1000"), ("a", "map")],
)
def test_invalid_descriptions_raise(descriptions, expected_message):
    with pytest.raises(RequestError, match=expected_message):
        make_request_context().with_descriptions(descriptions)


def test_empty_description_removes_the_earlier_one():
    context = make_context(DRAWERS).with_descriptions({"MODE-3": " "})
    assert match_modes("the shelf", context) is None
    assert match_modes("the top one", context) == {"mode-1"}


def test_neutral_words_never_change_a_match():
    rng = random.Random(0)
    context = make_context(DRAWERS)
    neutral_words = sorted(lexicon.FUNCTION_WORDS - {"switch", "change", "instead", "and"})
    for _ in range(200):
        before, after = (" ".join(rng.choices(neutral_words, k=3)) for _ in range(2))
        assert match_modes(f"{before} shelf {after}", context) == {"mode-3"}
        assert match_modes(f"{before} not shelf {after}", context) == {"mode-1", "mode-2"}


def test_arbitrary_text_raises_only_request_errors():
    rng = random.Random(0)
    context = make_context(DRAWERS | {"(?": "\\1 [", "左": ""})
    fragments = [
        "not",
        "or",
        "and",
        ",",
        "!",
        "#0",
        "top",
        "any",
        "but",
        "mode",
        "1",
        "(?",
        "\\",
        "左",
        "pixel",
        "\0",
        "",
    ]
    matches = [match_modes(" ".join(rng.choices(fragments, k=rng.randint(1, 5))), context) for _ in range(500)]
    assert any(matches)
    assert set() not in matches
