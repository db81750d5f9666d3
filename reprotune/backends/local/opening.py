"""Load a model into the engine, and put the engine's troubles in terms of params."""

from reprotune.backends.loading import load_model
from reprotune.backends.local.fitting import REMEDY
from reprotune.backends.memory import explaining_memory
from reprotune.backends.protocol import Training
from reprotune.engine.model import Engine
from reprotune.formats.params import RuntimeParams
from reprotune.model.source import ModelSpec


def open_engine(spec: ModelSpec, runtime: RuntimeParams, training: Training | None = None) -> Engine:
    with explaining_memory(REMEDY):
        model = load_model(spec, runtime.device, training)
        engine = Engine(model, runtime.micro_batch_tokens, runtime.gradient_checkpointing)
    if engine.obstacle:
        print(f"This model takes the plain, slower path, because {engine.obstacle}.")
    return engine
