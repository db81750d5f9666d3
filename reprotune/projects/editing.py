"""Change a params file and keep its comments."""

import io
import re
from collections.abc import Mapping
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.comments import CommentedSeq
from ruamel.yaml.error import YAMLError

from reprotune import UserError
from reprotune.formats.params import flattened

_TASK = re.compile(r"^task:.*\n(?: .*\n)*", re.MULTILINE)


def _yaml() -> YAML:
    yaml = YAML()
    yaml.width, yaml.preserve_quotes = 4096, True
    yaml.indent(mapping=2, sequence=4, offset=2)
    yaml.representer.add_representer(
        type(None), lambda dumper, _: dumper.represent_scalar("tag:yaml.org,2002:null", "null")
    )
    return yaml


def with_recipe(text: str, recipe: str) -> str:
    """Each task has params of its own, so a recipe's `task` replaces the whole section. The rest are changes."""
    if task := _TASK.search(recipe):
        text = _TASK.sub(lambda _: task[0], text)
    changes = _yaml().load(_TASK.sub("", recipe))
    return with_values(text, flattened(changes))


def with_values(text: str, values: Mapping[str, Any]) -> str:
    """`values` are by dotted name."""
    yaml, written = _yaml(), io.StringIO()
    root = yaml.load(text)
    for name, value in values.items():
        section, (*path, key) = root, name.split(".")
        for part in path:
            if not isinstance(section := section.setdefault(part, {}), dict):
                raise UserError(f"{name} is not a param, since {part} has none inside it.")
        section[key] = _listed(value) if isinstance(value, list) else value
    yaml.dump(root, written)
    # A new value moves its comment, and a replaced list takes the empty line after it along.
    tidy = re.sub(r"(?m)^([^#\n\"']*[^\s#\"']) {2,}#", r"\1 #", written.getvalue())
    tidy = re.sub(r"(?m)^( .*\n)(?=\w+:)", r"\1\n", tidy)
    return tidy if yaml.load(tidy) == root else written.getvalue()  # a text of several lines may look like either


def _listed(entries: list[Any]) -> CommentedSeq:
    """A list of plain values takes one line."""
    listed = CommentedSeq(entries)
    if not any(isinstance(entry, dict) for entry in entries):
        listed.fa.set_flow_style()
    return listed


def parse_change(change: str) -> tuple[str, Any]:
    name, equals, value = change.partition("=")
    try:
        if equals:
            return name.strip(), _yaml().load(value)
    except YAMLError:
        pass
    raise UserError(f"-S {change}: write NAME=VALUE with the value as in YAML, such as 'task.labels=[spam, ham]'.")
