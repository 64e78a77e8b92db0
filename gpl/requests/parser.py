"""The parser of text requests, and the compilation of requests to one constraint. docs/requests.md has the grammar."""

import re
from collections.abc import Collection, Sequence
from functools import reduce
from operator import and_

from gpl.errors import RequestError
from gpl.requests.constraint import PlanConstraint
from gpl.requests.context import RequestContext
from gpl.requests.free_text import match_free_text
from gpl.requests.types import Away, Mode, Near, Not, Pixel, Request

type RequestLike = str | Request | list[str | Request] | tuple[str | Request, ...] | None

MAX_TEXT_LENGTH = 1000
AND_PATTERN = re.compile(r"&|\sand\s", re.IGNORECASE)
OR_PATTERN = re.compile(r"[|,]|\sor\s", re.IGNORECASE)
NOT_PATTERN = re.compile(r"not[\s:]+|!\s*", re.IGNORECASE)

NUMBER_REGEX = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?"
POINT_REGEX = rf"[(\[]? ?{NUMBER_REGEX}(?:(?:, ?| ){NUMBER_REGEX}){{1,2}} ?[)\]]?"
NEAR_REGEX = rf"near[ :]+({POINT_REGEX})(?: within ({NUMBER_REGEX}))?"
AWAY_REGEX = rf"away(?: from)?[ :]+({POINT_REGEX})(?: to ({POINT_REGEX}))?(?: by ({NUMBER_REGEX}))?"
PIXEL_REGEX = rf"pixel[ :]+[(\[]? ?({NUMBER_REGEX})(?: ?, ?| )({NUMBER_REGEX}) ?[)\]]?(?: (?:in|on) (.+))?"
NEAR_USAGE = "near X,Y[,Z] [within D]"
AWAY_USAGE = "away from X,Y [to X,Y] [by D]"
PIXEL_USAGE = "pixel X,Y [in CAMERA]"


def list_requests(requests: RequestLike) -> list[str | Request]:
    """Convert None, one request or a sequence of requests to a list."""
    if requests is None:
        return []
    if isinstance(requests, list | tuple):
        return list(requests)
    return [requests]


def compile_requests(requests: Sequence[str | Request], context: RequestContext) -> PlanConstraint | None:
    """Compile the conjunction of several requests.

    Args:
        requests: Request objects, or text to parse.
        context: The modes, classes and plan space of the run.

    Returns:
        The constraint, or None if `requests` is empty.

    Raises:
        RequestError: If a request is invalid for this run, or no mode satisfies all of them.
    """
    parsed_requests = []
    for request in requests:
        if isinstance(request, str):
            parsed_requests += parse_requests(request, context)
        elif isinstance(request, Request):
            parsed_requests.append(request)
        else:
            type_name = type(request).__name__
            raise RequestError(
                f"A request is text, or a Mode, Not, Near, Away, Pixel, Like or Cost, not a {type_name}."
            )
    if not parsed_requests:
        return None

    constraints = [request.build_constraint(context) for request in parsed_requests]
    constraint = reduce(and_, constraints)
    if not constraint.modes:
        mode_list = ", ".join(context.space.modes)
        raise RequestError(f"The request {constraint.text!r} leaves none of the modes {mode_list}.")
    return constraint


def parse_requests(text: str, context: RequestContext) -> list[Request]:
    """Parse text into requests, which must all hold.

    The terms that `and` joins are parsed by the grammar. If one of them is neither a position nor made of exact names,
    all terms but the positions are matched as free text. No text can name a file or a function, so `text` may come
    from an untrusted client.

    Args:
        text: The request's text.
        context: The run's names, which may contain operators such as `and`, and their descriptions.

    Raises:
        RequestError: If `text` is too long, a position is malformed, or free text is unknown or ambiguous.
    """
    if len(text) > MAX_TEXT_LENGTH:
        raise RequestError(f"A request has at most {MAX_TEXT_LENGTH} characters, not {len(text)}.")
    names = context.names
    terms = _split_operands(text, AND_PATTERN, names)
    parsed_terms = [_parse_names(term, names) or _parse_position(term) for term in terms]
    requests = [request for request in parsed_terms if request is not None]
    if len(requests) == len(terms):
        return requests

    positions = [request for request in requests if not isinstance(request, Mode)]
    free_terms = [term for term, request in zip(terms, parsed_terms, strict=True) if isinstance(request, Mode | None)]
    return [*match_free_text(" and ".join(free_terms), context), *positions]


def _split_operands(text: str, operator_pattern: re.Pattern[str], names: Collection[str]) -> list[str]:
    """Split `text` at each match of `operator_pattern` that is not inside one of `names`."""
    name_spans = []
    for name in names:
        name_spans += [match.span() for match in re.finditer(re.escape(name), text, re.IGNORECASE)]

    operands = []
    operand_start = 0
    for operator in operator_pattern.finditer(text):
        is_inside_name = any(start <= operator.start() and operator.end() <= end for start, end in name_spans)
        if not is_inside_name:
            operands.append(text[operand_start : operator.start()].strip())
            operand_start = operator.end()
    operands.append(text[operand_start:].strip())
    return operands


def _parse_names(text: str, names: Collection[str]) -> Mode | None:
    """Parse a list of exact names with an optional negation, or return None if `text` is not one."""
    normalized_names = {name.strip().casefold() for name in names}
    readings = [(Mode, text)]  # Names take precedence over keywords, since a mode may be named "not yet".
    negation = NOT_PATTERN.match(text)
    if negation:
        readings.append((Not, text[negation.end() :]))
    for request_type, operand_text in readings:
        alternatives = _split_operands(operand_text, OR_PATTERN, names)
        if all(alternative.casefold() in normalized_names for alternative in alternatives):
            return request_type(*alternatives)
    return None


def _parse_position(text: str) -> Request | None:
    """Parse a `near`, `away` or `pixel` term, or return None if `text` is not one, as `near the wall` is not."""
    keyword = re.split(r"[\s:]", text.lower())[0]
    if keyword == "pixel":
        x, y, camera = _match_term(text, PIXEL_REGEX, PIXEL_USAGE).groups()
        return Pixel(float(x), float(y), camera)
    if not any(character.isdigit() for character in text):
        return None
    if keyword == "near":
        point, distance = _parse_arguments(text, NEAR_REGEX, NEAR_USAGE)
        return Near(point, within=distance[0] if distance else None)
    if keyword == "away":
        point, corner, distance = _parse_arguments(text, AWAY_REGEX, AWAY_USAGE)
        return Away(point, to=corner or None, by=distance[0] if distance else None)
    return None


def _parse_arguments(text: str, regex: str, usage: str) -> list[list[float]]:
    """Return the numbers in each group of `regex`. An optional group that is absent has none."""
    return [_parse_numbers(group) for group in _match_term(text, regex, usage).groups("")]


def _match_term(text: str, regex: str, usage: str) -> re.Match[str]:
    normalized_text = " ".join(text.replace("−", "-").split())
    match = re.fullmatch(regex, normalized_text, re.IGNORECASE)
    if match is None:
        raise RequestError(
            f"Cannot parse the request {text!r}. Write `{usage}`, with points for decimals and no units."
        )
    return match


def _parse_numbers(text: str) -> list[float]:
    return [float(number) for number in re.findall(NUMBER_REGEX, text, re.IGNORECASE)]
