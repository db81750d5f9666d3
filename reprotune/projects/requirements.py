"""A project's `requirements.txt`: reprotune and the libraries under it, at the versions that are installed."""

import json
import re
from collections.abc import Iterator
from importlib.metadata import PackageNotFoundError, distribution, version
from pathlib import Path
from urllib.parse import urlsplit

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from reprotune.projects import template

NAME = "requirements.txt"
_HEADING = "# The libraries that this project runs with. `reprotune upgrade` updates these pins, and keeps other lines."
_NO_SOURCE = "# reprotune was installed from this machine. For other machines, add: reprotune @ git+URL@COMMIT"
_PLATFORM = re.compile(r"\b(platform_|sys_platform|os_name|python_|implementation_)")


def pin(project: Path) -> bool:
    """Write the pins, and keep the user's own lines. Returns whether the file has changed."""
    file = project / NAME
    before = file.read_text("utf-8") if file.exists() else ""
    pins = {name: f"{name}=={version(name).partition('+')[0]}" for name in sorted(_libraries())}
    if source := _own_source():
        pins = {"reprotune": source} | pins
    own = [line for line in before.splitlines() if line not in (_HEADING, _NO_SOURCE) and _named(line) not in pins]
    has_source = source or any(_named(line) == "reprotune" for line in own)
    text = "\n".join([_HEADING, *[_NO_SOURCE] * (not has_source), *pins.values(), *own]) + "\n"
    template.write_text(file, text)
    return text != before


def names_reprotune(project: Path) -> bool:
    return any(_named(line) == "reprotune" for line in (project / NAME).read_text("utf-8").splitlines())


def _named(line: str) -> str:
    return canonicalize_name(re.split(r"[^\w.-]", line.strip(), maxsplit=1)[0])


def _own_source() -> str | None:
    """A path on this machine is left out, and so is a password or token in a URL."""
    if not (recorded := distribution("reprotune").read_text("direct_url.json")):
        return f"reprotune=={version('reprotune')}"
    origin = json.loads(recorded)
    url = urlsplit(origin["url"])
    if url.scheme == "file":
        return None
    host = url.netloc if url.netloc.startswith("git@") else url.netloc.rpartition("@")[2]
    address, vcs = url._replace(netloc=host, query="").geturl(), origin.get("vcs_info")
    return f"reprotune @ {vcs['vcs']}+{address}@{vcs['commit_id']}" if vcs else f"reprotune @ {address}"


def _libraries() -> set[str]:
    """A library that only some platforms need, such as CUDA's, is left to pip, so that the file installs anywhere."""
    extras = distribution("reprotune").metadata.get_all("Provides-Extra") or []
    whole = [extra for extra in extras if extra != "dev" and all(map(_is_installed, _needs("reprotune", extra)))]
    waiting, seen = [("reprotune", extra) for extra in ["", *whole]], set[tuple[str, str]]()
    while waiting:
        seen.add(entry := waiting.pop())
        for need in filter(_is_installed, _needs(*entry)):
            waiting += {(str(canonicalize_name(need.name)), extra) for extra in ["", *need.extras]} - seen
    return {name for name, _ in seen} - {"reprotune"}


def _needs(name: str, extra: str) -> Iterator[Requirement]:
    for need in map(Requirement, distribution(name).requires or []):
        if not need.marker or (not _PLATFORM.search(str(need.marker)) and need.marker.evaluate({"extra": extra})):
            yield need


def _is_installed(need: Requirement) -> bool:
    try:
        return bool(version(need.name))
    except PackageNotFoundError:
        return False
