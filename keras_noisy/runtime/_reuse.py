"""Lets equal graphs share one compilation.

TensorFlow never frees what XLA has compiled, tens of megabytes for each agent, and knows a function
by its name alone. Variables are arguments of a function, so one agent can call another's.
"""

import collections
import hashlib
import threading
from typing import Any

_MOST_FUNCTIONS = 32
# These hold names, which differ between equal agents and change no result.
_NAMES = {"_class", "_gradient_op_type", "_user_specified_name"}

_KNOWN: collections.OrderedDict[bytes, Any] = collections.OrderedDict()
_LOCK = threading.Lock()


def earliest_equal(concrete: Any) -> Any:
    """Returns the `inference_fn` of the first concrete function that computed the same."""
    definition = concrete.function_def
    library = {x.signature.name: x for x in concrete.graph.as_graph_def().library.function}
    key = _fingerprint(definition, library)
    with _LOCK:
        _KNOWN[key] = function = _KNOWN.pop(key, concrete.inference_fn)
        if len(_KNOWN) > _MOST_FUNCTIONS:
            _KNOWN.popitem(last=False)
    return function


def _fingerprint(function: Any, library: dict[str, Any]) -> bytes:
    """Hashes a `FunctionDef`, with numbers in place of names."""
    signature, nodes = function.signature, function.node_def
    numbers = {x.name: number for number, x in enumerate((*signature.input_arg, *nodes))}

    def source(text: str) -> Any:
        name, _, output = text.removeprefix("^").partition(":")
        return text[0] == "^", numbers[name], output

    def attribute(value: Any) -> Any:
        if called := [value.func] if value.HasField("func") else value.list.func:
            return [(_fingerprint(library[x.name], library), attributes(x)) for x in called]
        return value.SerializeToString(deterministic=True)

    def attributes(owner: Any) -> Any:
        return [(key, attribute(owner.attr[key])) for key in sorted(set(owner.attr) - _NAMES)]

    parts = [
        attributes(function),
        [(index, attributes(function.arg_attr[index])) for index in sorted(function.arg_attr)],
        [argument.type for argument in signature.input_arg],
        [source(function.ret[output.name]) for output in signature.output_arg],
        sorted(numbers[name] for name in function.control_ret.values()),
    ]
    for node in nodes:
        op = _fingerprint(library[node.op], library) if node.op in library else node.op
        parts.append([op, node.device, sorted(source(x) for x in node.input if x[0] == "^")])
        parts.append([[source(x) for x in node.input if x[0] != "^"], attributes(node)])
    return hashlib.sha256(repr(parts).encode()).digest()
