"""Decodes and normalises a PDDL file, and parses it with plado."""

import codecs
import re
from collections.abc import Callable
from typing import Any

from keras_noisy._common import checks
from keras_noisy._common.paths import PathLike, read_bytes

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


def unsupported(feature: str) -> ValueError:
    return ValueError(
        f"{feature} are not supported. Rewrite it in STRIPS with types, equality, negative "
        "conditions, conditional and probabilistic effects, and action costs."
    )


def parse(path: PathLike, kind: str, most_words: int | None = None, name: Any = None) -> Any:
    """Returns plado's syntax tree of the "domain" or "problem" that the file defines.

    Among several, it takes the one of that `name`.
    """
    parser = checks.import_extra("plado.parser", "planning")
    text = _read(path)
    _require_short(text, most_words and most_words * max(1, text.count("define")))
    text = _definition(text, kind, name)
    _require_short(text, most_words)
    text = _rewrite(text, ":metric", _blank)  # An action's cost is read from its effects.
    text = _rewrite(text, ":init", _plain_facts)
    for section in (":predicates", ":functions", ":action"):
        text = _rewrite(text, section, lambda part: _rewrite(part, "either", _union))
    text = re.sub(r"(\(\s*(?:in|de)crease\s+)([^\s()]+)", r"\1(\2)", text)
    for match in re.finditer(r"\(\s*([^\s()?]+)", text):
        if match[1] in _UNSUPPORTED:
            where = f"line {_line(text, match.start())} has `{match[1]}`"
            raise unsupported(f"{where}, and {_UNSUPPORTED[match[1]]}")
    # Drop `:requirements`: support depends on the features that a file uses, not those it declares.
    text = re.sub(r"\(\s*:requirements[^()]*\)", lambda match: "\n" * match[0].count("\n"), text)
    text = re.sub(r"(?<=\s)-(?=[a-z])", "- ", text)  # As in `?x -block`.
    text = re.sub(r"(:effect\s*\()(?=\s*\))", r"\1and", text)
    try:
        return getattr(parser, f"parse_{kind}")(parser.LookaheadStreamer(parser.tokenize(text)))
    except (ValueError, StopIteration, RecursionError) as error:
        detail = re.sub(r"<Token <.*?> (.*?) @(\d+):\d+>", r"\1 in line \2", str(error))
        raise ValueError(f"it is not valid PDDL. {detail}") from None


def _require_short(text: str, most_words: int | None) -> None:
    if most_words is not None and len(text.split(maxsplit=most_words)) > most_words:
        raise ValueError(
            f"it is too large, with over {most_words:,} words. Use fewer objects, or raise "
            "`max_actions`, which raises this limit too."
        )


def _rewrite(text: str, head: str, change: Callable[[str], str]) -> str:
    """Replaces each `(head ...)` by what `change` makes of it. Its parentheses are balanced."""
    opening, parts, end = re.compile(rf"\(\s*{head}(?=[\s()])"), [], 0
    while match := opening.search(text, end):
        parts.append(text[end : match.start()])
        depth = 0
        for bracket in re.compile(r"[()]").finditer(text, match.start()):
            depth, end = depth + (1 if bracket[0] == "(" else -1), bracket.end()
            if not depth:
                break
        parts.append(change(text[match.start() : end]))
    return "".join(parts) + text[end:]


def _blank(text: str) -> str:
    return "\n" * text.count("\n")


def _plain_facts(section: str) -> str:
    if re.search(r"\(\s*probabilistic\s", section):
        raise unsupported("its `:init` has `probabilistic`, and random initial states")
    return _rewrite(section, "not", _blank)  # What is not listed is false anyway.


def _union(either: str) -> str:
    members = sorted(set(re.findall(r"[^\s()]+", either)[1:]))
    return f" {EITHER.join(members)} {_blank(either)}"


def _read(path: PathLike) -> str:
    """Returns the text in lower case and without comments. Lines keep their numbers."""
    data = read_bytes(path)
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if wide else "utf-8")
    except UnicodeDecodeError:
        text = data.decode("latin-1")
    text = re.sub(r"\r+\n|\r", "\n", text.lower())
    return re.sub(r";.*|[\ufeff\u200b\x1a]", "", text)


def _definition(text: str, kind: str, name: Any) -> str:
    """Blanks all but one `define`. plado would ignore whatever follows a stray parenthesis."""
    found, names, depth, start = [], [], 0, 0
    for match in re.finditer(r"[()]|[^\s()]+", text):
        if not depth:
            start = match.start()
            if not re.match(r"\(\s*(define|in-package)\b", text[start : start + 200]):
                raise ValueError(
                    f"line {_line(text, start)} has {match[0]!r:.40} outside any `(define ...)`. "
                    "Look for a `)` too many before it, or start a comment with `;`."
                )
        depth += {"(": 1, ")": -1}.get(match[0], 0)
        header = rf"\(\s*define\s*\(\s*{kind}\b\s*([^\s()]*)"
        if not depth and (defined := re.match(header, text[start : match.end()])):
            found.append("\n" * text.count("\n", 0, start) + text[start : match.end()])
            names.append(defined[1])
    if depth:
        raise ValueError(f"the `(` in line {_line(text, start)} is never closed. Add a `)`.")
    if kind == "problem" and len(found) > 1:
        if names.count(str(name).lower()) != 1:
            raise ValueError(
                f"it holds {len(found)} problems: {', '.join(names)}. Pass `name=` with the name "
                f"of one. Received: name={name!r}"
            )
        return found[names.index(name.lower())]
    if len(found) != 1:
        raise ValueError(
            f"it must hold one `(define ({kind} ...))`, and holds {len(found)}. Pass the domain's "
            "file first, and then one problem's."
        )
    return found[0]


def _line(text: str, position: int) -> int:
    return text.count("\n", 0, position) + 1
