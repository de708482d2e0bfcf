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
    new_names: dict[str, str] = {}
    # Equal problems in one `fit` share an owner, so each first looks under its own name.
    for name, blank in blanks.items():
        if name in data and _belongs_to(data[name], blank):
            new_names[name] = name
    for name, blank in blanks.items():
        owned = [old for old in data if old not in new_names and _belongs_to(data[old], blank)]
        if owned and blank.owner is not None and name not in new_names.values():
            new_names[owned[0]] = name
    for name, blank in blanks.items():
        if name in data and name not in new_names and name not in new_names.values():
            # A file from before 0.3 records no owners, only names.
            is_older = data[name].owner is None and data[name].layout == blank.layout
            if is_older or name in by_name:
                require_same(name, data[name], blank, "This agent")
                new_names[name] = name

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
    if stored.layout != blank.layout:
        raise ValueError(
            f"{source} already has data under the name {name!r}, from a problem with other spaces "
            "or wiring. Give this one a name of its own: `kn.Problem(..., name=...)`."
        )


def _belongs_to(examples: Examples, blank: Examples) -> bool:
    return examples.owner == blank.owner and examples.layout == blank.layout
