"""Matching free text, such as `not the left cube`, to a run's modes and classes.

The text is split into phrases at `or` and at negations. A phrase refers to the names that have all of its words, in
the name or its description. An unknown word refuses the request, since it may reverse the meaning.
"""

from dataclasses import dataclass, field

from gpl.errors import RequestError
from gpl.requests.context import RequestContext
from gpl.requests.lexicon import ALTERNATIVE, CLAUSE_BOUNDARY, FIRST_STEP_WORDS, LAST_STEP_WORDS, NEGATION, QUANTIFIER
from gpl.requests.name_index import NameIndex, Term
from gpl.requests.types import Mode, Not, Request

MAX_QUOTED_LENGTH = 80  # characters of a request in an error message
MAX_LISTED_NAMES = 30


@dataclass
class _Phrase:
    """Words that describe the same modes.

    Attributes:
        terms: The words that distinguish modes, in order.
        allows_several: Whether it has a word such as `any`.
        first_step_index: The number of terms before the latest word such as `first`.
        last_step_index: The number of terms before the earliest word such as `finally`, if there is one.
    """

    terms: list[Term] = field(default_factory=list)
    allows_several: bool = False
    first_step_index: int = 0
    last_step_index: int | None = None

    @property
    def is_chronological(self) -> bool:
        """Whether no word says that the steps have another order than `terms`."""
        ends_with_last_step = self.last_step_index is None or self.last_step_index >= len(self.terms) - 1
        return self.first_step_index <= 1 and ends_with_last_step


def match_free_text(text: str, context: RequestContext) -> list[Request]:
    """Return the `Mode` and `Not` requests that `text` stands for.

    Args:
        text: A request in English.
        context: The run's names, descriptions and tasks.

    Raises:
        RequestError: If `text` has an unknown word, matches no name, or is ambiguous. The message has the candidates.
    """
    return _Matcher(text, context).build_requests()


class _Matcher:
    def __init__(self, text: str, context: RequestContext) -> None:
        self.text = text
        self.descriptions = context.descriptions
        self.index = NameIndex(context)

    def build_requests(self) -> list[Request]:
        requested_phrases, negated_phrases = self._split_phrases()
        excluded_names = [name for phrase in negated_phrases for name in self._match_phrase(phrase)]
        requests: list[Request] = [Not(*excluded_names)] if excluded_names else []
        if len(requested_phrases) == 1 and not requested_phrases[0].terms and requests:
            return requests

        names = []
        for phrase in requested_phrases:
            matched_names = self._match_phrase(phrase)
            candidates = [name for name in matched_names if name not in excluded_names] or matched_names
            if len(candidates) > 1 and not phrase.allows_several:
                raise RequestError(
                    f"The request {self._quote_text()} is ambiguous. Choose from: {self._format_names(candidates)}."
                )
            names += candidates
        return [Mode(*names), *requests]

    def _split_phrases(self) -> tuple[list[_Phrase], list[_Phrase]]:
        """Return the requested alternatives and the negated ones. A negation extends to the end of its clause."""
        requested_phrases = [_Phrase()]
        negated_phrases: list[_Phrase] = []
        phrases = requested_phrases
        for word in self.index.split_request(self.text):
            if word == NEGATION:
                phrases = negated_phrases
                phrases.append(_Phrase())
            elif word == CLAUSE_BOUNDARY:
                phrases = requested_phrases
            elif word == ALTERNATIVE:
                if phrases is requested_phrases and negated_phrases:
                    raise self._make_unknown_error("it is unclear which of its alternatives are negated")
                phrases.append(_Phrase())
            else:
                self._add_word(phrases[-1], word)
        return requested_phrases, negated_phrases

    def _add_word(self, phrase: _Phrase, word: str) -> None:
        if word == QUANTIFIER:
            phrase.allows_several = True
            return
        term = self.index.look_up_word(word)
        if term is None:
            raise self._make_unknown_error(f"no name or description has the word {word[:MAX_QUOTED_LENGTH]!r}")
        if term:
            phrase.terms.append(term)
        elif word in FIRST_STEP_WORDS:
            phrase.first_step_index = len(phrase.terms)
        elif word in LAST_STEP_WORDS and phrase.last_step_index is None:
            phrase.last_step_index = len(phrase.terms)

    def _match_phrase(self, phrase: _Phrase) -> list[str]:
        if not phrase.terms:
            raise self._make_unknown_error("it has a part that names no mode")
        names = self.index.find_names(phrase.terms)
        if not names:
            raise self._make_unknown_error("no single name or description has all of its words")
        ordered_names = [name for name in names if self.index.is_in_order(name, phrase.terms)]
        return ordered_names if ordered_names and phrase.is_chronological else names

    def _make_unknown_error(self, reason: str) -> RequestError:
        choices = self._format_names(self.index.choices)
        return RequestError(f"Unknown mode {self._quote_text()}: {reason}. Choose from: {choices}.")

    def _quote_text(self) -> str:
        return repr(self.text[:MAX_QUOTED_LENGTH])

    def _format_names(self, names: list[str]) -> str:
        labels = []
        for name in names[:MAX_LISTED_NAMES]:
            labels.append(f"{name} ({self.descriptions[name]})" if name in self.descriptions else name)
        if len(names) > MAX_LISTED_NAMES:
            labels.append(f"and {len(names) - MAX_LISTED_NAMES} more")
        return ", ".join(labels)
