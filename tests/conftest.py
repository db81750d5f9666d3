import pytest
import torch
from hypothesis import settings

from tests import tiny
from tests.hub import TOKEN, serve
from tests.runs import Run

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")

LONGEST = [
    "processes",
    "interruptions",
    "pipeline",
    "loop",
    "families",
    "trl",
    "projects",
    "preferences",
    "environment",
    "tinker",
]


def pytest_collection_modifyitems(items):
    """The longest files go first, so that the workers end together."""
    order = {f"test_{name}.py": place for place, name in enumerate(LONGEST)}
    items.sort(key=lambda item: order.get(item.path.name, len(order)))


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("llama"))


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    return request.param


@pytest.fixture
def run(tmp_path, llama):
    return Run(tmp_path, llama)


@pytest.fixture(scope="session")
def trained(tmp_path_factory, llama):
    """A run whose SFT has learned the answer format, so that GRPO's rewards are mixed."""
    done = Run(tmp_path_factory.mktemp("trained"), llama)
    done.sft(sft={"steps": 60, "batch_size": 8, "lr": 1e-2, "validate_every": 60})
    done.save_state()
    return done


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """The loopback Hub, for this process and the commands that it starts."""
    from huggingface_hub import constants, hf_api
    from transformers.utils import hub as of_transformers

    with serve() as server:
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub-cache"))
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub-cache"))
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", server.url + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(hf_api.api, "endpoint", server.url)
        monkeypatch.setattr(of_transformers.hf_api(), "endpoint", server.url)
        yield server
