"""`reprotune.json`: what a release is, and the explicit list of its files."""

from dataclasses import dataclass, field
from pathlib import Path

from reprotune import UserError
from reprotune.formats.storage import Row, digest_file, read_versioned, write_versioned

NAME = "reprotune.json"


@dataclass(frozen=True)
class Release:
    """`params` holds the sections that using the model needs. `files` maps each other file to its SHA-256.

    `json_tools_only` is how the weights have learned tool calls. Release 0.5.0 knew no other way, and did not store it.
    `temperature` calibrates a classifier's probabilities. `versions` are of the libraries that trained it.
    """

    base: dict[str, str]
    params: Row
    gate_failures: list[str]
    files: dict[str, str]
    json_tools_only: bool = True
    temperature: float = 1.0
    versions: dict[str, str] = field(default_factory=dict)

    def seal(self, folder: Path) -> None:
        """Write it into the folder, with all files that are there."""
        paths = sorted(path for path in folder.rglob("*") if path.is_file())
        files = {path.relative_to(folder).as_posix(): digest_file(path) for path in paths}
        write_versioned(folder / NAME, vars(self) | {"files": files})

    @classmethod
    def read(cls, folder: Path) -> "Release":
        if not (folder / NAME).is_file():
            raise UserError(
                f"{folder} is not a release: it has no {NAME}. Run `dvc repro`, or name a release's folder."
            )
        return cls(**read_versioned(folder / NAME))

    def verify(self, folder: Path) -> None:
        for name, expected in self.files.items():
            if not (folder / name).is_file() or digest_file(folder / name) != expected:
                raise UserError(
                    f"{folder / name} has changed since the release was made. Run `dvc repro -f -s release`."
                )
