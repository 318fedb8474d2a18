"""The docstrings of pardev._core, whose one source is its stub."""

from __future__ import annotations

import ast
import functools
from collections.abc import Iterator
from pathlib import Path


def _walk(body: list[ast.stmt], prefix: str = "") -> Iterator[tuple[str, str]]:
    for node in body:
        if isinstance(node, ast.ClassDef | ast.FunctionDef):
            if text := ast.get_docstring(node):
                yield prefix + node.name, text
            yield from _walk(node.body, f"{node.name}.")


@functools.cache
def _read_stub() -> dict[str, str]:
    try:
        source = Path(__file__).with_name("_core.pyi").read_bytes()
    except OSError:  # A bundler may have left it out.
        return {}
    return dict(_walk(ast.parse(source).body))


def docstring(name: str) -> str:
    """What the stub says of a name such as "ParallelDevice.run"."""
    return _read_stub().get(name, "")
