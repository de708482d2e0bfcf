"""Keeps a spreadsheet from running a name in a CSV log as a formula."""

import re

# A spreadsheet runs a cell that starts like a formula, unless an apostrophe comes first. If it
# assumes another separator than the comma, it ignores our quotes and starts a cell after each one.
_CELL_START = r"(?:^|(?<=[,;|\t\r\n]))"
_FORMULA_START = r"""(?=[=+\-@'"\t\r])"""
# After a space only `=` is guarded, so that a name such as "seed -1" stays as it is.
_EQUALS = r"""(?=['"]*=)"""
_NEEDS_GUARD = re.compile(rf"{_CELL_START}{_FORMULA_START}|(?<= ){_EQUALS}")
_GUARD = re.compile(rf"{_CELL_START}'{_FORMULA_START}|(?<= )'{_EQUALS}")


def with_guard(text: str) -> str:
    """Puts an apostrophe wherever a spreadsheet could see the start of a formula."""
    return _NEEDS_GUARD.sub("'", text)


def without_guard(cell: str) -> str:
    return _GUARD.sub("", cell)
