"""Splitting and comparing the words of free-text requests, names and descriptions."""

import re
from collections.abc import Collection
from functools import cache
from unicodedata import normalize

from gpl.requests.lexicon import CLAUSE_BOUNDARY, NEGATION, REWRITE_RULES, SYNONYM_GROUPS

TOKEN_PATTERN = re.compile(r"[^\W_]+|[,;.!?:]| [-–—]+ |[—|≠¬~^]")
NEGATION_SIGN_PATTERN = re.compile(r"(?<![\w!?])!+(?=\s*\w)")
BOUNDARY_CHARACTERS = ",;.!?:-–—"
SUFFIX_PATTERN = re.compile(r"(?<=\w\w\w)(most|ing|est|ed|er)$")
PLURAL_PATTERN = re.compile(r"(?<=\w\w[^s])s$")
ENDING_PATTERN = re.compile(r"(?<=\w\w)e$|(?<=([^\W\d]))\1$")  # a silent e, or the second of a double letter
MIN_TRANSPOSITION_LENGTH = 5  # letters of a word. Misspelling a shorter one too often gives another word.
MIN_OMISSION_LENGTH = 6


def split_words(text: str) -> list[str]:
    """Return the case-folded words of `text`, with `CLAUSE_BOUNDARY` for each punctuation mark."""
    normalized_text = NEGATION_SIGN_PATTERN.sub(f"{NEGATION} ", normalize("NFKC", text).casefold())
    tokens = TOKEN_PATTERN.findall(normalized_text)
    return [token if token.strip().strip(BOUNDARY_CHARACTERS) else CLAUSE_BOUNDARY for token in tokens]


def rewrite_idioms(words: list[str]) -> list[str]:
    """Return `words` after `REWRITE_RULES`, which remove idioms and give each operator one spelling."""
    for pattern, replacement in REWRITE_RULES:
        words = re.sub(rf"(?<!\S)(?:{pattern})(?!\S)", replacement, " ".join(words)).split()
    return words


def stem_word(word: str) -> str:
    """Remove inflections, so that `slide`, `slides` and `sliding` have one stem."""
    for pattern in (PLURAL_PATTERN, SUFFIX_PATTERN, ENDING_PATTERN):
        word = pattern.sub("", word)
    return word


def find_synonyms(stem: str) -> set[str]:
    """Return the stems of every synonym group that has `stem`."""
    return {synonym for group in _stem_synonym_groups() if stem in group for synonym in group}


@cache
def _stem_synonym_groups() -> list[set[str]]:
    return [set(map(stem_word, group)) for group in SYNONYM_GROUPS]


def correct_spelling(word: str, known_words: Collection[str]) -> str:
    """Return the only one of `known_words` that `word` is a typo of, or else `word`."""
    corrections = [known_word for known_word in known_words if _is_typo(word, known_word)]
    return corrections[0] if len(corrections) == 1 else word


def _is_typo(word: str, known_word: str) -> bool:
    """Accept two swapped letters, or one that is omitted or doubled, after the first. A replaced letter is not one."""
    if len(known_word) < MIN_TRANSPOSITION_LENGTH or not known_word.isalpha():
        return False
    for index in range(1, len(known_word)):
        before, letter, after = known_word[:index], known_word[index], known_word[index + 1 :]
        typos = [before + after[:1] + letter + after[1:], before + 2 * letter + after]
        if len(known_word) >= MIN_OMISSION_LENGTH:
            typos.append(before + after)
        if word in typos:
            return True
    return False
