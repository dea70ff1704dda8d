"""Fills in the files of `templates/`."""

from importlib import resources

import jinja2

from hwexport.targets.training import c_source


def _included(name: str) -> str:
    return (resources.files("hwexport.targets.c") / "include" / name).read_text("utf-8")


_ENVIRONMENT = jinja2.Environment(
    loader=jinja2.PackageLoader("hwexport.targets.c"),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    keep_trailing_newline=True,
)
_ENVIRONMENT.globals["include"] = _included
_ENVIRONMENT.globals["shared"] = c_source


def filled(template: str, **values: object) -> str:
    return _ENVIRONMENT.get_template(template).render(values)
