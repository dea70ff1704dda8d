"""Plants a fault in a function of the product, for one test."""

import inspect
import textwrap


def plant(monkeypatch, function, before, after):
    source = textwrap.dedent(inspect.getsource(function))
    scope = dict(function.__globals__)
    assert before in source
    source = source[source.index("def ") :]  # a decorator would register the copy
    exec(f"from __future__ import annotations\n{source.replace(before, after)}", scope)
    monkeypatch.setattr(function, "__code__", scope[function.__name__].__code__)
