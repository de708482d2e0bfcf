"""Gets a PDDL file, however it was saved, through plado's parser."""

import codecs
import re
from typing import Any

from keras_noisy._common import checks
from keras_noisy._common.paths import PathLike, read_bytes

_UNSUPPORTED = {
    "forall": "quantifiers",
    "exists": "quantifiers",
    "or": "disjunctions",
    "imply": "disjunctions",
    "either": "unions of types",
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


def parse(path: PathLike, kind: str, most_words: int | None = None) -> Any:
    """Returns plado's syntax tree of the "domain" or "problem" that the file defines."""
    parser = checks.import_extra("plado.parser", "planning")
    text = _read(path)
    if most_words is not None and len(text.split(maxsplit=most_words)) > most_words:
        raise ValueError(
            f"it is too large, with over {most_words:,} words. Use fewer objects, or raise "
            "`max_actions`, which raises this limit too."
        )
    text = _definition(text, kind)
    for match in re.finditer(r"\(\s*([^\s()?]+)", text):
        if match[1] in _UNSUPPORTED:
            where = f"line {_line(text, match.start())} has `{match[1]}`"
            raise unsupported(f"{where}, and {_UNSUPPORTED[match[1]]}")
    # What a file uses decides whether it is read, not what it declares.
    text = re.sub(r"\(\s*:requirements[^()]*\)", lambda match: "\n" * match[0].count("\n"), text)
    text = re.sub(r"(?<=\s)-(?=[a-z])", "- ", text)  # As in `?x -block`.
    text = re.sub(r"(:effect\s*\()(?=\s*\))", r"\1and", text)
    try:
        return getattr(parser, f"parse_{kind}")(parser.LookaheadStreamer(parser.tokenize(text)))
    except (ValueError, StopIteration, RecursionError) as error:
        detail = re.sub(r"<Token <.*?> (.*?) @(\d+):\d+>", r"\1 in line \2", str(error))
        raise ValueError(f"it is not valid PDDL. {detail}") from None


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


def _definition(text: str, kind: str) -> str:
    """Blanks all but one `define`. plado would ignore whatever follows a stray parenthesis."""
    found, depth, start = [], 0, 0
    for match in re.finditer(r"[()]|[^\s()]+", text):
        if not depth:
            start = match.start()
            if not re.match(r"\(\s*(define|in-package)\b", text[start : start + 200]):
                raise ValueError(
                    f"line {_line(text, start)} has {match[0]!r:.40} outside any `(define ...)`. "
                    "Look for a `)` too many before it, or start a comment with `;`."
                )
        depth += {"(": 1, ")": -1}.get(match[0], 0)
        if not depth and re.match(rf"\(\s*define\s*\(\s*{kind}\b", text[start : match.end()]):
            found.append("\n" * text.count("\n", 0, start) + text[start : match.end()])
    if depth:
        raise ValueError(f"the `(` in line {_line(text, start)} is never closed. Add a `)`.")
    if len(found) != 1:
        raise ValueError(
            f"it must hold one `(define ({kind} ...))`, and holds {len(found)}. Pass the domain's "
            "file first, and then one problem's."
        )
    return found[0]


def _line(text: str, position: int) -> int:
    return text.count("\n", 0, position) + 1
