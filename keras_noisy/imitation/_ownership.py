"""Decides which stored examples each problem of a `fit` goes on with."""

from collections.abc import Collection

from keras_noisy.imitation._dataset import Examples, Labels


def reassigned(data: Labels, blanks: Labels, by_name: Collection[str] = ()) -> Labels:
    """Returns `data` with each problem's own examples, and no others, under that problem's name.

    Examples that had such a name and belong to another problem are kept under a numbered name.

    Args:
        data: The stored examples. Those that a problem takes get it as their owner.
        blanks: For each problem's name, an `Examples` with its owner and its spaces.
        by_name: The problems that, if they own no examples, take those under their name.
    """
    new_names = _match(data, blanks, by_name)
    result: Labels = {}
    for old, examples in data.items():
        if old in new_names:
            examples.owner = blanks[new_names[old]].owner
            result[new_names[old]] = examples
        elif old not in blanks:
            result[old] = examples
        elif examples:
            result[free_name(old, {*data, *blanks, *result})] = examples
    return result


def free_name(name: str, taken: Collection[str]) -> str:
    """Returns `name` with the lowest number, from 2, that is not taken."""
    number = 2
    while f"{name}_{number}" in taken:
        number += 1
    return f"{name}_{number}"


def require_same(name: str, stored: Examples, blank: Examples, source: str) -> None:
    if stored.form != blank.form:
        raise ValueError(
            f"{source} already has data under the name {name!r}, from a problem with other spaces "
            "or wiring. Give this one a name of its own: `kn.Problem(..., name=...)`."
        )


def _match(data: Labels, blanks: Labels, by_name: Collection[str]) -> dict[str, str]:
    """Returns the problem that takes each stored entry, for those that one takes."""
    takers: dict[str, str] = {}
    # Equal problems in one `fit` share an owner, so each first looks under its own name.
    for name, blank in blanks.items():
        if name in data and _belongs_to(data[name], blank):
            takers[name] = name
    # A problem's examples may be under another name, since an earlier `fit` moved them aside.
    for name, blank in blanks.items():
        owned = [old for old in data if old not in takers and _belongs_to(data[old], blank)]
        if owned and blank.owner is not None and name not in takers.values():
            takers[owned[0]] = name
    for name, blank in blanks.items():
        if name not in data or name in takers or name in takers.values():
            continue
        # Examples with no owner go to the problem of their name.
        is_unowned = data[name].owner is None and data[name].form == blank.form
        if is_unowned or name in by_name:
            require_same(name, data[name], blank, "This agent")
            takers[name] = name
    return takers


def _belongs_to(examples: Examples, blank: Examples) -> bool:
    return examples.owner == blank.owner and examples.form == blank.form
