"""Call reward functions as TRL's GRPOTrainer does: a whole batch at once, with each data column as a keyword."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence, Set
from copy import deepcopy
from itertools import islice
from typing import Any

from reprotune import UserError
from reprotune.episodes.protocol import Transcript
from reprotune.exits import without_secrets
from reprotune.formats.records import column_key
from reprotune.formats.storage import Row
from reprotune.rewards.trainer_state import TrainerState
from reprotune.user_code.calling import abandon, awaited, calling, keywords_for, load_named, started, unfilled

SUPPLIED = ("prompts", "completions", "completion_ids", "replies", "trainer_state", "log_metric", "log_extra")
Values = list[float | None]


class Function:
    """`name` is `FILE:FUNCTION`. `params` are further keywords, the same for every row."""

    def __init__(self, name: str, params: Row | None = None) -> None:
        self._params = params or {}
        self.name, (self._path, self._function) = name, load_named(name, "task.rewards")

    def require(self, columns: Collection[str]) -> None:
        known = {*SUPPLIED, *map(column_key, columns)}
        for name in self._params:
            if column_key(name) in known or name not in keywords_for(self._function, [name]).values():
                raise UserError(f"{self.name} cannot take the param `{name}`. Give it a keyword that no column has.")
        if missing := unfilled(self._function, [*known, *self._params]):
            raise UserError(
                f"{self.name} needs `{missing}`, and the data has no such column, only "
                f"{', '.join(map(repr, columns))}. A reward takes `completions`, `prompts` and columns, as lists."
            )

    def start(self, keywords: Row, objects: Row) -> Any:
        """The function's result, or what to await for it. It gets copies of `keywords`, since it may change them."""
        keywords = keywords | self._params | objects
        given = {name: keywords[source] for name, source in keywords_for(self._function, keywords).items()}
        given = {name: value if name in objects else deepcopy(value) for name, value in given.items()}
        with calling(self._path, self.name, "reward"):
            return started(self._function(**given))

    def finish(self, result: Any, count: int) -> Values:
        """The values in what `start` returned. A generator's code runs only now, and might never end."""
        with calling(self._path, self.name, "reward"):
            result = awaited(result)
            entries = list(islice(result, count + 1)) if _is_ordered(result) else []
            try:
                values = [None if value is None else float(value + 0) for value in entries]
            except (TypeError, ValueError):
                values = []
        if len(values) != count:
            raise UserError(
                f"{self.name} must return a number or None for each completion, as a list of {count}, "
                f"not {without_secrets(repr(result)):.80}"
            )
        return values


def _is_ordered(result: Any) -> bool:
    """Iterating over a dict, a set, bytes or a data frame can give numbers too, but not one for each completion."""
    is_other = isinstance(result, Mapping | Set | str | bytes | bytearray) or hasattr(result, "columns")
    return isinstance(result, Iterable) and not is_other and getattr(result, "ndim", 1) > 0


def call_all(
    functions: Sequence[Function], batch: Sequence[Transcript], chat: bool, objects: Row
) -> tuple[list[Values], Row]:
    """Each function's values, and the means of what they gave to `log_metric`. Async ones run side by side."""
    logged = defaultdict(list)
    keywords: Row = {"replies": [row.last_message for row in batch]}  # unless the data has a column of that name
    for name in batch[0].example.facts["columns"]:
        keywords[name] = [row.example.facts["columns"][name] for row in batch]
    keywords |= {
        "prompts": [row.messages[: row.opening] if chat else row.example.prompt[-1]["content"] for row in batch],
        "completions": [row.trl_messages or row.messages[row.opening :] if chat else row.whole_reply for row in batch],
        "completion_ids": [list(row.tokens) for row in batch],
    }
    extras = {
        "log_metric": lambda name, value: logged[str(name)].append(float(value)),
        "log_extra": lambda column, values: None,
    }
    objects, results = objects | {"trainer_state": TrainerState(batch[0].progress)}, []
    try:
        for function in functions:
            results.append(function.start(keywords | extras, objects))
        values = [function.finish(result, len(batch)) for function, result in zip(functions, results, strict=True)]
    except UserError:
        abandon(results)
        raise
    return values, {name: sum(found) / len(found) for name, found in logged.items()}
