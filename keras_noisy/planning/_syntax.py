"""Decodes and normalises a PDDL file, and parses it with plado."""

import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from keras_noisy._common import checks
from keras_noisy._common.paths import PathLike, local_copy
from keras_noisy._common.text import decode
from keras_noisy.planning import _limits

#: A part of plado's syntax tree. plado is optional, so its classes cannot be named here.
Node = Any

#: Joins the members of an `either` into the name of a type.
EITHER = "___or___"
_UNSUPPORTED = {
    "forall": "quantifiers",
    "exists": "quantifiers",
    "or": "disjunctions",
    "imply": "disjunctions",
    "either": "unions of types outside parameters",
    "oneof": "outcomes without probabilities",
    "preference": "preferences",
    ":constraints": "trajectory constraints",
    ":derived": "derived predicates",
    ":durative-action": "durative actions",
    ":process": "processes",
    ":event": "events",
    **dict.fromkeys(("assign", "scale-up", "scale-down", "<", "<=", ">", ">="), "numeric fluents"),
}


class _Definition(NamedTuple):
    """The name of a `(define ...)`, and where it lies in the text."""

    name: str
    start: int
    end: int


def unsupported(feature: str) -> ValueError:
    return ValueError(
        f"{feature} are not supported. Rewrite it in STRIPS with types, equality, negative "
        "conditions, conditional and probabilistic effects, and action costs."
    )


def parse_domain(path: PathLike, max_actions: int) -> Node:
    parser = checks.import_extra("plado.parser", "planning")
    text = _read(path, max_actions)
    text = _only_definition(text, "domain", _definitions(text, "domain"))
    _limits.SCHEMAS.check(len(re.findall(r"\(\s*:action\s", text)))
    _require_short(text, _limits.DOMAIN_WORDS)
    return _parse(parser.parse_domain, _in_plados_dialect(text))


def parse_problem(path: PathLike, max_actions: int, name: str | None) -> Node:
    """Among several problems in the file, it takes the one of that `name`."""
    parser = checks.import_extra("plado.parser", "planning")
    text = _read(path, max_actions)
    found = _definitions(text, "problem")
    if len(found) > 1:
        names = [definition.name for definition in found]
        found = [definition for definition in found if definition.name == str(name).lower()]
        if len(found) != 1:
            raise ValueError(
                f"it holds {len(names)} problems: {', '.join(names):.500}. Pass `name=` with the "
                f"name of one. Received: name={name!r}"
            )
    text = _only_definition(text, "problem", found)
    _require_short(text, _limits.PROBLEM_WORDS.grown_for(max_actions))
    return _parse(parser.parse_problem, _in_plados_dialect(text))


def _in_plados_dialect(text: str) -> str:
    """Rewrites valid PDDL that plado cannot read, and refuses the features that we lack."""
    text = _rewrite(text, ":metric", _bracketed_metric)
    text = _rewrite(text, ":init", _plain_facts)
    for section in (":predicates", ":functions", ":action"):
        text = _rewrite(text, section, lambda part: _rewrite(part, "either", _union))
    text = re.sub(r"(\(\s*(?:in|de)crease\s+)([^\s()]+)", r"\1(\2)", text)
    for match in re.finditer(r"\(\s*([^\s()?]+)", text):
        if match[1] in _UNSUPPORTED:
            where = f"line {_line(text, match.start())} has `{match[1]}`"
            raise unsupported(f"{where}, and {_UNSUPPORTED[match[1]]}")
    # Drop `:requirements`: support depends on the features that a file uses, not those it declares.
    text = re.sub(r"\(\s*:requirements[^()]*\)", lambda match: _blank(match[0]), text)
    text = re.sub(r"(?<=\s)-(?=[a-z])", "- ", text)  # As in `?x -block`.
    return re.sub(r"(:effect\s*\()(?=\s*\))", r"\1and", text)


def _parse(read_tree: Callable[[Any], Node], text: str) -> Node:
    parser = checks.import_extra("plado.parser", "planning")
    try:
        return read_tree(parser.LookaheadStreamer(_tokens(text)))
    except (ValueError, StopIteration) as error:
        detail = re.sub(r"<Token <.*?> (.*?) @(\d+):\d+>", r"\1 in line \2", str(error))
        raise ValueError(f"it is not valid PDDL. {detail}") from None


def _require_short(text: str, limit: _limits.Limit) -> None:
    words = text.replace("(", " ").replace(")", " ").replace("?", " ?").split()
    limit.check(max(len(words), text.count("(")))  # An empty pair counts as a word.
    longest = max(words, key=len)
    _limits.WORD_LENGTH.check(len(longest), f"the word `{longest[:40]}...`")


def _tokens(text: str) -> Iterator[Any]:
    """Yields plado's tokens. Its own tokenizer is slow, and quadratic in a run of blank lines."""
    tokenizer = checks.import_extra("plado.parser.tokenizer", "planning")
    categories = {"(": tokenizer.Category.LBRACK, ")": tokenizer.Category.RBRACK}
    line = 1
    line_start = 0
    for match in re.finditer(r"\n\s*|[()]|[^\s()][^\s()?]*", text):
        word = match[0]
        column = match.start() - line_start + 1
        if word[0] == "\n":
            line += word.count("\n")
            line_start = match.start() + word.rindex("\n") + 1
            continue
        if word not in categories:
            categories[word] = tokenizer.parse_token(word, line, column).cat
        yield tokenizer.Token(categories[word], line, column, word)


def _rewrite(text: str, head: str, change: Callable[[str], str]) -> str:
    """Replaces each `(head ...)` by what `change` makes of it. Its parentheses are balanced."""
    opening = re.compile(rf"\(\s*{head}(?=[\s()])")
    parts = []
    end = 0
    while match := opening.search(text, end):
        parts.append(text[end : match.start()])
        depth = 0
        for bracket in re.compile(r"[()]").finditer(text, match.start()):
            depth += 1 if bracket[0] == "(" else -1
            end = bracket.end()
            if not depth:
                break
        parts.append(change(text[match.start() : end]))
    return "".join(parts) + text[end:]


def _blank(text: str) -> str:
    return "\n" * text.count("\n")


def _bracketed_metric(section: str) -> str:
    """PDDL allows `(:metric maximize reward)`, where plado wants `(reward)`."""
    return re.sub(r"(imize\s+)([^\s()]+)", r"\1(\2)", section)


def _plain_facts(section: str) -> str:
    if re.search(r"\(\s*probabilistic\s", section):
        raise unsupported("its `:init` has `probabilistic`, and random initial states")
    return _rewrite(section, "not", _blank)  # What is not listed is false anyway.


def _union(either: str) -> str:
    members = sorted(set(re.findall(r"[^\s()]+", either)[1:]))
    return f" {EITHER.join(members)} {_blank(either)}"


def _read(path: PathLike, max_actions: int) -> str:
    """Returns the text in lower case and without comments. Lines keep their numbers."""
    with local_copy(path) as local:
        _limits.FILE_BYTES.grown_for(max_actions).check(local.stat().st_size)
        text = decode(local.read_bytes())
    text = text.lower().replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
    return re.sub(r";.*|[\ufeff\u200b\x1a]", "", text)


def _definitions(text: str, kind: str) -> list[_Definition]:
    """Finds each "domain", or each "problem"."""
    header = re.compile(rf"\(\s*define\s*\(\s*{kind}\b\s*([^\s()]*)")
    found = []
    for start, end in _outermost(text):
        match = header.match(text, start, end)
        if match:
            found.append(_Definition(match[1], start, end))
    return found


def _only_definition(text: str, kind: str, found: list[_Definition]) -> str:
    """Blanks all but one `define`. plado would ignore whatever follows a stray parenthesis."""
    if len(found) != 1:
        raise ValueError(
            f"it must hold one `(define ({kind} ...))`, and holds {len(found)}. Pass the domain's "
            "file first, and then one problem's."
        )
    _, start, end = found[0]
    return _blank(text[:start]) + text[start:end]


def _outermost(text: str) -> Iterator[tuple[int, int]]:
    """Yields where each outermost pair of parentheses starts and ends."""
    characters = np.frombuffer(text.encode("ascii", "replace"), np.uint8)
    steps = (characters == ord("(")).astype(np.int8) - (characters == ord(")"))
    depths = np.cumsum(steps, dtype=np.int32)
    ends = np.flatnonzero((steps < 0) & (depths == 0)) + 1
    word = re.compile(r"[()]|[^\s()]+")
    opening = re.compile(r"\(\s*(define|in-package)\b")
    position = 0
    closed = 0
    while match := word.search(text, position):
        start = match.start()
        if not opening.match(text, start):
            raise ValueError(
                f"line {_line(text, start)} has {match[0]!r:.40} outside any `(define ...)`. "
                "Look for a `)` too many before it, or start a comment with `;`."
            )
        if closed == len(ends):
            raise ValueError(f"the `(` in line {_line(text, start)} is never closed. Add a `)`.")
        position = int(ends[closed])
        closed += 1
        yield start, position
    _limits.NESTING.check(int(depths.max(initial=0)))


def _line(text: str, position: int) -> int:
    return text.count("\n", 0, position) + 1
