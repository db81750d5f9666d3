"""The versions of the libraries that decide a result. Fingerprints cover only reprotune's own code."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version

Versions = dict[str, str]
_LIBRARIES = ("reprotune", "torch", "transformers", "tokenizers", "peft", "trl")


def installed() -> Versions:
    """A library that runs from a checkout, without being installed, has no version."""
    found = {}
    for name in _LIBRARIES:
        with suppress(PackageNotFoundError):
            found[name] = version(name)
    return found


def differences(runs: Mapping[str, Mapping[str, Versions]]) -> Iterator[str]:
    """A sentence for each library in which runs differ. A run has versions for each kind of work that recorded any."""
    for name in _LIBRARIES:
        works_by_phrase: dict[str, list[str]] = {}
        for work in ("training", "evaluation"):
            used: dict[str, list[str]] = {}
            for run, works in runs.items():
                if found := works.get(work, {}).get(name):
                    used.setdefault(found, []).append(run)
            if len(used) > 1:
                phrase = "; ".join(f"{found} in {', '.join(names)}" for found, names in used.items())
                works_by_phrase.setdefault(phrase, []).append(work)
        for phrase, kinds in works_by_phrase.items():
            yield f"The version of {name} differs in {' and '.join(kinds)}: {phrase}."
