"""The words by which a free-text request can refer to each of a run's modes, classes and options."""

import re
from collections.abc import Sequence
from itertools import takewhile

from gpl.requests.context import RequestContext
from gpl.requests.lexicon import (
    ALTERNATIVE,
    CLAUSE_BOUNDARY,
    FIRST_STEP_WORDS,
    FUNCTION_WORDS,
    LAST_STEP_WORDS,
    NEGATION,
    OPTIONAL_WORDS,
    PLACEMENT_WORDS,
    QUANTIFIER,
)
from gpl.requests.words import correct_spelling, find_synonyms, rewrite_idioms, split_words, stem_word

NUMBERED_WORD_PATTERN = re.compile(r"([^\W\d]+)(\d+)")
NAME_TOKEN_PREFIX = "#"  # `split_words` never returns it, so such a token cannot be typed.
IGNORED_STEMS = frozenset(map(stem_word, PLACEMENT_WORDS | OPTIONAL_WORDS | FIRST_STEP_WORDS | LAST_STEP_WORDS))

type Term = frozenset[str]
"""The stems that one word of a request may stand for. It is empty for a word that distinguishes nothing."""


class NameIndex:
    """The stems of each name and its description.

    Args:
        context: The run's names, descriptions and tasks.

    Attributes:
        choices: The names of the modes and the classes.
    """

    def __init__(self, context: RequestContext) -> None:
        self.choices = [*context.space.modes, *context.classes]
        task_words = [split_words(task) for task in context.space.tasks]
        task_stems = [set(map(stem_word, words)) for words in task_words]
        self._task_stems: set[str] = set().union(*task_stems)
        shared_stems = set.intersection(*task_stems) if task_stems else set()
        generic_stems = shared_stems.union(map(stem_word, PLACEMENT_WORDS), *map(find_synonyms, shared_stems))

        self._known_words = {word for words in task_words for word in words}
        self._name_stems: dict[str, list[str]] = {}
        self._stems: dict[str, list[str]] = {}
        self._tokens: dict[str, str] = {}  # by the words of a name or a description that has several
        for name in context.names:
            description = context.descriptions.get(name, "")
            description_stems = [stem for stem in _list_stems(description) if stem not in generic_stems]
            self._name_stems[name] = _list_stems(name)
            self._stems[name] = [*self._name_stems[name], *description_stems]
            for words in (split_words(name), split_words(description)):
                self._known_words.update(words)
                if len(words) > 1:
                    self._add_phrase(" ".join(words), name)
        self._vocabulary = {stem for stems in self._stems.values() for stem in stems}

    def _add_phrase(self, phrase: str, name: str) -> None:
        token = self._tokens.setdefault(phrase, f"{NAME_TOKEN_PREFIX}{len(self._tokens)}")
        self._stems[name].append(token)

    def split_request(self, text: str) -> list[str]:
        """Return the words of a request, with one token for each whole name or description of several words."""
        words: list[str] = []
        for word in split_words(text):
            numbered_word = NUMBERED_WORD_PATTERN.fullmatch(word)
            if numbered_word and word not in self._known_words:
                words += numbered_word.groups()
            elif words and words[-1] + word in self._known_words:
                words[-1] += word
            else:
                words.append(word)
        joined_words = " ".join(words)
        for phrase in sorted(self._tokens, key=len, reverse=True):
            joined_words = re.sub(rf"(?<!\S){re.escape(phrase)}(?!\S)", self._tokens[phrase], joined_words)
        return rewrite_idioms(joined_words.split())

    def look_up_word(self, word: str) -> Term | None:
        """Return what a word of `split_request` stands for, or None if it is unknown."""
        if word in FUNCTION_WORDS:
            return frozenset()
        term = self._look_up_stem(stem_word(word))
        if term is None:
            return self._look_up_stem(stem_word(correct_spelling(word, self._known_words)))
        return term

    def _look_up_stem(self, stem: str) -> Term | None:
        if stem in self._vocabulary:
            return frozenset([stem])
        if stem in self._task_stems:
            return frozenset()
        synonyms = find_synonyms(stem)
        if synonyms & self._vocabulary:
            return frozenset(synonyms & self._vocabulary)
        return frozenset() if stem in IGNORED_STEMS or synonyms & self._task_stems else None

    def find_names(self, terms: Sequence[Term]) -> list[str]:
        """Return the names that consist of exactly `terms`, or else the choices that have all of them."""
        names = [name for name, stems in self._stems.items() if all(term.intersection(stems) for term in terms)]
        stems = frozenset().union(*terms)
        exact_names = [name for name in names if self._is_whole_name(name, stems)]
        return exact_names or [name for name in names if name in self.choices]

    def _is_whole_name(self, name: str, stems: frozenset[str]) -> bool:
        has_token = any(stem.startswith(NAME_TOKEN_PREFIX) for stem in stems)
        name_stems = self._name_stems[name]
        return has_token or (bool(name_stems) and stems.issuperset(name_stems))

    def is_in_order(self, name: str, terms: Sequence[Term]) -> bool:
        """Return whether `terms` are the words of `name`, in its order."""
        stems = self._name_stems[name]
        return len(stems) == len(terms) and all(stem in term for stem, term in zip(stems, terms, strict=True))


def _list_stems(text: str) -> list[str]:
    """Return the stems of a name or a description, without the negated part of any clause."""
    stems = []
    for clause in " ".join(rewrite_idioms(split_words(text))).split(CLAUSE_BOUNDARY):
        for word in takewhile(lambda word: word != NEGATION, clause.split()):
            if word not in FUNCTION_WORDS and word not in (ALTERNATIVE, QUANTIFIER):
                stems.append(stem_word(word))
    return stems
