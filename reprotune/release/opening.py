"""Find a release and its base model, and open them with the params that the release stores."""

import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from reprotune import UserError
from reprotune.backends import open_sampler
from reprotune.backends.protocol import Frozen
from reprotune.chat.tokens import Chat
from reprotune.formats.params import Params, load_params
from reprotune.model.setup import open_chat
from reprotune.model.source import ADAPTER_CONFIG, LOCAL, ModelSpec, Source, is_whole, loading
from reprotune.release.manifest import Release


@dataclass(frozen=True)
class Opened:
    """Everything of a release but its weights."""

    folder: Path
    manifest: Release
    params: Params
    source: Source
    chat: Chat

    @classmethod
    def of(cls, release: str, base: str | None = None, trust_remote_code: bool = False) -> "Opened":
        manifest = Release.read(folder := _fetch(release))
        params = Params.model_validate(manifest.params)
        if is_whole(folder):
            source = Source(str(folder), None, trust_remote_code)
        else:
            source = base_of(manifest, folder, base, trust_remote_code)
        return cls(folder, manifest, params, source, open_chat(source, params.model, folder, manifest.json_tools_only))

    def sampler(self, untrained: Source | None = None) -> Frozen:
        """With `untrained`, that model takes the place of the release's weights."""
        source, weights = (untrained, None) if untrained else (self.source, self.folder)
        return open_sampler(ModelSpec.of(self.params.model, source, weights, self.params.backend), self.params.runtime)


def _fetch(release: str) -> Path:
    """What looks like a path is never looked up on the Hub, where a stranger could own that name."""
    path = Path(release)
    if path.exists() or len(path.parts) != 2 or path.parent.exists() or path.parts[0] == "models":
        return path
    from huggingface_hub import snapshot_download

    with loading(f"the release {release}"):
        return Path(snapshot_download(release, ignore_patterns=["merged/*", "gguf/*"]))


def base_of(release: Release, folder: Path, base: str | None, trust_remote_code: bool) -> Source:
    """The model that the release in `folder` was trained from. `base` is where a local one lies now."""
    if release.base["name"] != LOCAL:
        if base:
            raise UserError(f"This release was trained on {release.base['name']} from the Hub. Give no base folder.")
        return Source(release.base["name"], release.base["revision"], trust_remote_code)
    places = [base] if base else []
    if not base and not is_whole(folder):
        places.append(json.loads((folder / ADAPTER_CONFIG).read_text("utf-8"))["base_model_name_or_path"])
    if not base:  # a release holds no path outside its project, but that project's params do
        with suppress(UserError):
            places.append(load_params(Path("params.yaml")).model.path)
    for place in places:
        source = Source(place, None, trust_remote_code)
        if Path(place).is_dir() and source.identity() == release.base:
            return source
    where = places[0] if places else "model.path"
    raise UserError(f"{where} is not the local model that this release was trained on. Give its folder as `base`.")
