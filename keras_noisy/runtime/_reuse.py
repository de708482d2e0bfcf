"""Lets equal graphs share one compilation.

TensorFlow never frees what XLA has compiled, tens of megabytes for each agent, and knows a function
by its name alone. Variables are arguments of a function, so one agent can call another's.
"""

import collections
import hashlib
import threading
from typing import Any, TypeAlias

import tensorflow as tf

ConcreteFunction: TypeAlias = tf.types.experimental.ConcreteFunction
#: A message of TensorFlow's protocol buffers, which have no public types.
Message = Any

_MOST_FUNCTIONS = 32
# These hold names, which differ between equal agents and change no result.
_NAMES = {"_class", "_gradient_op_type", "_user_specified_name"}

_KNOWN: collections.OrderedDict[bytes, Any] = collections.OrderedDict()
_LOCK = threading.Lock()


def earliest_equal(concrete: ConcreteFunction) -> Any:
    """Returns the `inference_fn` of the first concrete function that computed the same."""
    definition = concrete.function_def
    library = {x.signature.name: x for x in concrete.graph.as_graph_def().library.function}
    key = _fingerprint(definition, library)
    with _LOCK:
        function = _KNOWN.setdefault(key, concrete.inference_fn)
        _KNOWN.move_to_end(key)
        if len(_KNOWN) > _MOST_FUNCTIONS:
            _KNOWN.popitem(last=False)
    return function


def _fingerprint(function: Message, library: dict[str, Message]) -> bytes:
    """Hashes a `FunctionDef`, with numbers in place of names."""
    signature = function.signature
    nodes = function.node_def
    numbers = {x.name: number for number, x in enumerate((*signature.input_arg, *nodes))}

    def source(text: str) -> tuple[bool, int, str]:
        # TensorFlow writes an input as "node:output", and a control input as "^node".
        name, _, output = text.removeprefix("^").partition(":")
        return text[0] == "^", numbers[name], output

    def attribute(value: Message) -> object:
        called = [value.func] if value.HasField("func") else value.list.func
        if called:
            return [(_fingerprint(library[x.name], library), attributes(x)) for x in called]
        return value.SerializeToString(deterministic=True)

    def attributes(owner: Message) -> object:
        return [(key, attribute(owner.attr[key])) for key in sorted(set(owner.attr) - _NAMES)]

    parts: list[object] = [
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
