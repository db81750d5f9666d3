"""A grader in the JSON format of OpenAI's fine-tuning and evals, as a reward."""

import ast
import json
import math
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from reprotune import UserError
from reprotune.episodes.protocol import Transcript
from reprotune.formats.examples import calls_of
from reprotune.formats.extras import require_extra
from reprotune.formats.params import Params
from reprotune.formats.storage import Row
from reprotune.model.endpoint import Endpoint
from reprotune.rewards.judge import Verdict, json_answer
from reprotune.user_code.calling import blaming, calling

Grader = Callable[[Sequence[Row]], list[Verdict]]  # each row holds the namespaces `item` and `sample`
_VARIABLE = re.compile(r"\{\{\s*(.*?)\s*\}\}")
_CHECKS: dict[str, Callable[[str, str], bool]] = {
    "eq": lambda given, reference: given == reference,
    "ne": lambda given, reference: given != reference,
    "neq": lambda given, reference: given != reference,
    "like": lambda given, reference: reference in given,
    "ilike": lambda given, reference: reference.casefold() in given.casefold(),
}
_METRICS = ("fuzzy_match", "bleu", "gleu", *(f"rouge_{size}" for size in "12345l"))
_FUNCTIONS = {"min": min, "max": max, "abs": abs} | {
    n: getattr(math, n) for n in ("floor", "ceil", "exp", "sqrt", "log")
}
_ARITHMETIC = ast.Expression | ast.BinOp | ast.UnaryOp | ast.Call | ast.Load | ast.operator | ast.unaryop
_SAMPLE = ("output_text", "output_json", "output_tools", "choices")


class _Absent(Exception):
    """The reply lacks what a template asks for, such as a tool call."""


def load_grader(path: Path, run: Params) -> Callable[[Sequence[Transcript]], list[Verdict]]:
    """The file holds a grader, or a request with one under `grader`."""
    try:
        given = json.loads(path.read_bytes())
        grader = _built(given.get("grader", given), path, run)
    except UserError:
        raise
    except KeyError as error:
        raise UserError(f"{path}: a grader lacks its {error}. Add it.") from None
    except (ValueError, TypeError, AttributeError, SyntaxError) as error:
        raise UserError(f"{path} is not a grader: {error}. Fix it.") from None
    return lambda rows: grader([{"item": _item(row), "sample": _sample(row)} for row in rows])


def _built(given: Row, path: Path, run: Params) -> Grader:
    match kind := given["type"]:
        case "string_check" | "text_similarity":
            measure = _one_of(_CHECKS, given["operation"], path) if kind == "string_check" else _similarity(given, path)
            texts = given["input"], given["reference"]
            return _each(lambda row: float(measure(*(_filled(text, row) for text in texts))))
        case "python":
            return _python(given["source"], path)
        case "score_model":
            return _score_model(given, run)
        case "multi":
            parts = {name: _built(part, path, run) for name, part in given["graders"].items()}
            return _multi(parts, given["calculate_output"], path)
    raise UserError(
        f"{path}: {kind} graders are not supported. Use string_check, text_similarity, score_model, python or multi."
    )


def _one_of(known: Any, name: str, path: Path) -> Any:
    if name not in known:
        raise UserError(f"{path}: {name} is not supported. Use one of {', '.join(known)}.")
    return known[name]


def _each(grade: Callable[[Row], float]) -> Grader:
    def one(row: Row) -> Verdict:
        try:
            return Verdict(grade(row))
        except _Absent as absent:
            return Verdict(0.0, str(absent))

    return lambda rows: list(map(one, rows))


def _similarity(given: Row, path: Path) -> Callable[[str, str], float]:
    metric = _one_of(dict(zip(_METRICS, _METRICS, strict=True)), given["evaluation_metric"], path)
    require_extra("graders", "A text_similarity grader")
    from nltk.translate import bleu_score, gleu_score
    from rapidfuzz import fuzz, utils
    from rouge_score.rouge_scorer import RougeScorer

    if metric == "fuzzy_match":
        return lambda text, reference: fuzz.WRatio(text, reference, processor=utils.default_process) / 100
    if metric == "gleu":
        return lambda text, reference: gleu_score.sentence_gleu([reference.split()], text.split())
    if metric == "bleu":
        smooth = bleu_score.SmoothingFunction().method1
        return lambda text, reference: bleu_score.sentence_bleu(
            [reference.split()], text.split(), smoothing_function=smooth, auto_reweigh=True
        )
    scorer = RougeScorer([name := "rouge" + metric[-1].upper()], tokenizer=_Words())
    return lambda text, reference: scorer.score(reference, text)[name].fmeasure


class _Words:
    """rouge-score's own tokenizer drops every letter outside a to z."""

    def tokenize(self, text: str) -> list[str]:
        return re.findall(r"\w+", text.casefold())


def _python(source: str, path: Path) -> Grader:
    """As at OpenAI, a reply on which `grade` fails gets 0. A library that is missing is no fault of the reply's."""
    defined: Row = {"__name__": "grader"}
    with blaming(path):
        exec(compile(source, str(path), "exec"), defined)
    function = defined["grade"]

    def grade(row: Row) -> float:
        try:
            value = float(
                function(json.loads(json.dumps(row["sample"])), json.loads(json.dumps(row["item"], default=str)))
            )
        except (ImportError, NameError):
            raise
        except Exception as error:
            raise _Absent(f"The grader raised {type(error).__name__}.") from None
        return value if math.isfinite(value) else 0.0

    def grade_all(rows: Sequence[Row]) -> list[Verdict]:
        with calling(path, "grade", "reward"):
            return _each(grade)(rows)

    return grade_all


def _score_model(given: Row, run: Params) -> Grader:
    endpoint, (low, high) = Endpoint("judge", run.judge.url, run.runtime), given.get("range") or (0, 1)
    step = json_answer(description={"type": "string"}, conclusion={"type": "string"})["json_schema"]["schema"]
    options = {name.replace("completions", "completion"): v for name, v in (given.get("sampling_params") or {}).items()}
    settings: Row = {"response_format": json_answer(steps={"type": "array", "items": step}, result={"type": "number"})}
    settings |= options | {"model": run.judge.model or given["model"]} | run.judge.options
    messages = [(message["role"], _text_of(message["content"])) for message in given["input"]]

    def read(_: Row, answer: Row) -> Verdict:
        if not math.isfinite(result := float(answer["result"])):
            raise ValueError
        return Verdict(min(max(result, low), high), " ".join(step["conclusion"] for step in answer.get("steps", ())))

    def grade_all(rows: Sequence[Row]) -> list[Verdict]:
        requests = [
            settings | {"messages": [{"role": role, "content": _filled(text, row, "null")} for role, text in messages]}
            for row in rows
        ]
        return [answer.value or Verdict(None, answer.problem) for answer in endpoint.ask(requests, read)]

    return grade_all


def _text_of(content: Any) -> str:
    parts = content if isinstance(content, list) else [content]
    return "\n".join(part if isinstance(part, str) else part["text"] for part in parts)


def _multi(parts: dict[str, Grader], formula: str, path: Path) -> Grader:
    for node in ast.walk(tree := ast.parse(formula.replace("^", "**").strip(), mode="eval")):
        if isinstance(node, ast.Name):
            _one_of(parts | _FUNCTIONS, node.id, path)
        elif isinstance(node, ast.Constant) and isinstance(node.value, int | float):
            node.value = float(node.value)  # so that a power overflows, and does not run for ever
        elif not isinstance(node, _ARITHMETIC):
            raise UserError(f"{path}: calculate_output takes numbers, arithmetic and {', '.join(_FUNCTIONS)} alone.")
    code = compile(tree, str(path), "eval")

    def combined(verdicts: Sequence[Verdict]) -> Verdict:
        values, reason = (
            dict(zip(parts, (v.value for v in verdicts), strict=True)),
            " ".join(v.reason for v in verdicts),
        )
        if None not in values.values():
            with suppress(ArithmeticError, ValueError):
                return Verdict(float(eval(code, {"__builtins__": {}}, _FUNCTIONS | values)), reason.strip())
        return Verdict(None, reason.strip())

    return lambda rows: list(map(combined, zip(*(part(rows) for part in parts.values()), strict=True)))


def _filled(template: str, row: Row, absent: str | None = None) -> str:
    """In one pass, so that braces in a reply stay text. `absent` stands for what the reply lacks."""

    def value(found: re.Match[str]) -> str:
        namespace, *keys = re.findall(r"[^.\[\]'\"]+", found[1]) or [""]
        if namespace not in row or (namespace == "sample" and keys and keys[0] not in _SAMPLE):
            raise UserError(f"a grader names {found[0]}. Use item.COLUMN, or sample with {', '.join(_SAMPLE)}")
        held = row[namespace]
        try:
            for key in keys:
                held = held[int(key) if isinstance(held, list) else key]
        except (LookupError, TypeError, ValueError):
            if namespace == "item":
                raise UserError(f"a grader names {found[0]}, which the row lacks. Add it") from None
            if absent is None:
                raise _Absent(f"The reply has no {found[1]}.") from None
            return absent
        return held if isinstance(held, str) else json.dumps(held, ensure_ascii=False, default=str)

    return _VARIABLE.sub(value, template)


def _item(row: Transcript) -> Row:
    return {"prompt": row.example.prompt[-1]["content"], **row.example.facts["columns"]}


def _sample(row: Transcript) -> Row:
    text, calls = row.last_message["content"], calls_of(row.last_message)
    tools = [{"type": "function", "function": {"name": name, "arguments": json.dumps(given)}} for name, given in calls]
    sample = {"output_text": text, "output_tools": tools}
    sample["choices"] = [{"index": 0, "message": {"role": "assistant", "content": text, "tool_calls": tools}}]
    with suppress(ValueError, RecursionError):
        sample["output_json"] = json.loads(text)
    return sample
