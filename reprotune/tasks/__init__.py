"""What to learn: records to messages, episodes, rewards and metrics."""

from pathlib import Path

from reprotune.formats.examples import settled
from reprotune.formats.task_params import TaskParams
from reprotune.tasks.calibration.task import Calibration
from reprotune.tasks.classify.task import Classify
from reprotune.tasks.custom.task import Custom
from reprotune.tasks.memory_routing import MemoryRouting
from reprotune.tasks.protocol import Task
from reprotune.tasks.reasoning import Reasoning


def open_task(params: TaskParams, prepared: Path | None = None) -> Task:
    """`prepared` supplies what `preprocess` has inferred from the data, such as the labels."""
    params = settled(params, prepared) if prepared else params
    match params.name:
        case "memory-routing":
            return MemoryRouting(reward=params.reward)
        case "classify":
            return Classify(params)
        case "custom":
            return Custom(params)
        case "calibration":
            return Calibration(params)
        case "reasoning":
            return Reasoning(params)
