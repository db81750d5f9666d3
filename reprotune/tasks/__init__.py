"""What to learn: records to messages, episodes, rewards and metrics."""

from reprotune.formats.params import TaskParams
from reprotune.tasks.memory_routing import MemoryRouting
from reprotune.tasks.protocol import Task


def open_task(params: TaskParams) -> Task:
    return MemoryRouting(params.reward)
