"""The lists and dicts of arrays that one collective takes."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from pardev._errors import invalid


class Flat(NamedTuple):
    """A call's arrays, in an order that is the same on every rank."""

    inputs: list[Any]
    outs: list[Any]  # Each None, for a call without `out`.
    names: list[str]  # Empty for a list.
    rebuild: Callable[[list[Any]], Any]  # Gives results the form of the inputs.


def _flatten_list(xs: list[Any], out: object) -> Flat:
    if out is None:
        return Flat(xs, [None] * len(xs), [], list)
    if not isinstance(out, list | tuple) or len(out) != len(xs):
        raise invalid(f"out must be a list of {len(xs)} arrays, as the input is")
    return Flat(xs, list(out), [], list)


def _flatten_dict(xs: Mapping[Any, Any], out: object) -> Flat:
    own_order = list(xs)
    for key in own_order:
        if not isinstance(key, str | int):
            raise invalid(f"a key must be a str or an int, not {type(key).__name__}")
    keys = sorted(own_order, key=ascii)
    if out is None:
        outs = [None] * len(keys)
    elif isinstance(out, Mapping) and out.keys() == xs.keys():
        outs = [out[key] for key in keys]
    else:
        raise invalid("out must be a dict with the keys of the input")

    def rebuild(results: list[Any]) -> dict[Any, Any]:
        return dict.fromkeys(own_order) | dict(zip(keys, results, strict=True))

    return Flat([xs[key] for key in keys], outs, list(map(ascii, keys)), rebuild)


def flatten(xs: object, out: object) -> Flat:
    if isinstance(xs, Mapping):
        flat = _flatten_dict(xs, out)
    elif isinstance(xs, list | tuple):
        flat = _flatten_list(list(xs), out)
    else:
        raise invalid(f"expected a list or a dict of arrays, not {type(xs).__name__}")
    for index, (x, place) in enumerate(zip(flat.inputs, flat.outs, strict=True)):
        if x is None or (place is None and out is not None):
            name = flat.names[index] if flat.names else index
            raise invalid(f"entry {name} is None; leave it out on every rank")
    return flat
