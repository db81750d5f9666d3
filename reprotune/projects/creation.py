"""`reprotune init`: the pipeline, a recipe's params and files, and perhaps the user's data and rewards."""

import ast
import re
import shutil
import subprocess
import sys
from contextlib import chdir, suppress
from functools import partial
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

from reprotune import UserError
from reprotune.data.prepare import prepare
from reprotune.data.reading import read_records, split_files
from reprotune.formats.params import Params, flattened, load_params, read_yaml, validated
from reprotune.projects import editing, requirements, template
from reprotune.tasks import open_task
from reprotune.training.conflicts import consistent
from reprotune.training.readiness import require_fit
from reprotune.training.teaching import still_to_ask

DEFAULT_RECIPE = "memory-routing"  # this repository's own params.yaml and sample
_SAMPLE = "data/sample.jsonl"
_RECIPES = template.ROOT / "recipes"
_README = """# A reprotune project

It was made from the `{recipe}` recipe. `params.yaml` explains every param.

```sh
reprotune check                         # validate params, data and rewards
dvc repro                               # train, evaluate and release; then open metrics/report.html
reprotune predict "Your text"
dvc exp run -n longer -S sft.epochs=4   # try an idea
reprotune compare HEAD longer           # after a commit of the first run
```

Git ignores rows under `data/`: track yours with `dvc add`.
After you install another reprotune, run `reprotune upgrade`.
"""
_WORKFLOW = ".github/workflows/reprotune.yml"
_OTHER_WEIGHTS = {"model.name", "model.path", "lora.rank"}
_ASK_FOR_GRPO = ("task.rewards", "distill.share")
_REWARD_INPUTS = {"completions", "replies", "environments"}


def recipes() -> list[str]:
    return [DEFAULT_RECIPE, *sorted(path.parent.name for path in _RECIPES.glob("*/params.yaml"))]


def create(
    folder: Path,
    recipe: str,
    data: Path | None,
    reward: Path | None,
    changes: list[str],
    environment: str | None = None,
    workflow: bool = False,
) -> None:
    """A failure leaves nothing behind."""
    if recipe not in recipes():
        raise UserError(f"There is no recipe {recipe!r}. Choose from {', '.join(recipes())}.")
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"{folder} exists and is not an empty folder. Name a new one.")
    takes = (read_yaml(own) if (own := _RECIPES / recipe / "params.yaml").exists() else {}).get("task", {})
    if reward and "rewards" not in takes:
        raise UserError("--reward is for the custom, chat, preferences and environment recipes. Add --recipe custom.")
    if environment and "environment" not in takes:
        raise UserError("--environment is for the environment recipe. Add --recipe environment.")
    if data and (not data.exists() or folder.resolve().is_relative_to(data.resolve())):
        raise UserError(f"--data {data} {'holds the project itself' if data.exists() else 'does not exist'}.")
    if not shutil.which("git"):
        raise UserError("git is not installed, and DVC needs it. Install git.")
    code = [reward] if reward else []
    if environment and "://" not in environment:
        file, named = _class_in(environment)
        code, environment = [*code, file], f"task/{file.name}:{named}"
    params = recipe_params(recipe, data, reward, environment, changes)
    made = [path for path in (folder.resolve(), *folder.resolve().parents) if not path.exists()]
    try:
        _write(folder, recipe, params, data, code)
        if workflow:
            _add_workflow(folder)
        if data or code:
            _check_data(folder, data)
        _commit(folder, recipe, data)
    except BaseException:
        for path in made[:1] or folder.iterdir():
            shutil.rmtree(path, ignore_errors=True) if not path.is_file() else path.unlink()
        for path in made[1:]:
            with suppress(OSError):  # another program may have put a file there since
                path.rmdir()
        raise


def recipe_params(
    recipe: str, data: Path | None, reward: Path | None, environment: str | None, changes: list[str]
) -> str:
    text = (template.ROOT / "params.yaml").read_text("utf-8")
    if (own := _RECIPES / recipe / "params.yaml").exists():
        text = editing.with_recipe(text, own.read_text("utf-8"))
    values: dict[str, Any] = {}
    if (data or environment) and (for_own_data := _RECIPES / recipe / "own-data.yaml").exists():
        values |= flattened(read_yaml(for_own_data))
    if data:
        values["data.path"] = _place_of(data)
    if environment:
        values["task.environment"] = environment
    if reward:
        names = [""] if reward.suffix == ".json" else [f":{name}" for name in _rewards_in(reward)]
        values["task.rewards"] = [{"name": f"task/{reward.name}{name}", "weight": 1.0} for name in names]
    given = dict(map(editing.parse_change, changes))
    if [entry["name"] for entry in values.get("task.rewards", ())] == ["word_f1"] and given.keys().isdisjoint(
        _ASK_FOR_GRPO
    ):
        values["grpo.steps"] = 0  # word overlap will do as a score, and is too crude to train on unasked
    if given.keys() & _OTHER_WEIGHTS:
        values["sft.lr"] = "auto"  # a recipe's number suits its own model
    text = editing.with_values(text, values | given)
    open_task(consistent(validated(Params, YAML(typ="safe", pure=True).load(text), "params.yaml")))
    return text


def _place_of(data: Path) -> str:
    """Under a name that no stage writes to, and that neither DVC nor git reads as a pattern."""
    name = re.sub(r"[^\w.-]+", "-", data.resolve().name if data.is_dir() else data.name).lstrip(".-")
    return f"data/{'own-' * (name.lower() in ('prepared', 'predictions', ''))}{name}"


def _statements(file: Path) -> list[ast.stmt]:
    try:
        return ast.parse(file.read_bytes()).body
    except SyntaxError as error:
        raise UserError(f"{file}, line {error.lineno}: not valid Python ({error.msg}).") from None


def _class_in(given: str) -> tuple[Path, str]:
    """From `FILE.py:CLASS`, or from a file with one class that has a `start` or a `reset`."""
    if named := re.fullmatch(r"(.+\.py):(\w+)", given):
        return Path(named[1]), named[2]
    classes = [node for node in _statements(Path(given)) if isinstance(node, ast.ClassDef)]
    found = [node.name for node in classes if {"start", "reset"} & {getattr(part, "name", "") for part in node.body}]
    if len(found) != 1:
        raise UserError(f"{given} has {len(found)} classes with `start` or `reset`. Name yours as {given}:CLASS.")
    return Path(given), found[0]


def _rewards_in(file: Path) -> list[str]:
    """The public functions that take `completions`, `replies` or `environments`, found without running the file."""
    functions = [node for node in _statements(file) if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)]
    names = [
        function.name
        for function in functions
        if not function.name.startswith("_")
        and _REWARD_INPUTS & {given.arg for given in function.args.args + function.args.kwonlyargs}
    ]
    if not names:
        raise UserError(f"{file} has no reward. Write one as `def reward(completions, **kwargs)`, returning a list.")
    return names


def _write(folder: Path, recipe: str, params: str, data: Path | None, code: list[Path]) -> None:
    files = template.pipeline()[0] | {name: (template.ROOT / name).read_text("utf-8") for name in template.STARTERS}
    files |= {"params.yaml": params, "README.md": _README.format(recipe=recipe)}
    has_rows = (_RECIPES / recipe / "data").is_dir()
    home = _RECIPES / recipe if has_rows else template.ROOT
    patterns = [] if data else ["data/*.*"] if has_rows else [_SAMPLE]
    if has_rows:  # a recipe's code comes along for as long as params name it
        patterns += [f"task/{file.name}" for file in home.glob("task/*.py") if f"task/{file.name}:" in params]
    own = [path for pattern in patterns for path in sorted(home.glob(pattern))]
    files |= {path.relative_to(home).as_posix(): path.read_text("utf-8") for path in own}
    in_git = "".join(f"!/{name}\n" for name in files if name.startswith("data/"))
    files[".gitignore"] = files[".gitignore"].replace(f"!/{_SAMPLE}\n", in_git)
    for name, text in files.items():
        template.write_text(folder / name, text)
    template.accept_installed(folder)
    requirements.pin(folder)
    for file in code:
        shutil.copyfile(file, folder / "task" / file.name)
    if data:
        for source in data.iterdir() if data.is_dir() else [data]:
            target = folder / _place_of(data) / source.relative_to(data)
            if source.is_file() and not source.name.startswith(".") and source.suffix != ".dvc":
                target.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(source, target)


def _add_workflow(folder: Path) -> None:
    text = (_RECIPES / "workflow.yml").read_text("utf-8")
    python = f'python-version: "{sys.version_info.major}.{sys.version_info.minor}"'  # the pins were made for it
    template.write_text(folder / _WORKFLOW, re.sub(r"python-version: .*", python, text))
    print(f"Wrote {_WORKFLOW}. It needs a DVC remote to fetch your rows and earlier results from.")
    if not requirements.names_reprotune(folder):
        print(f"reprotune was installed from this machine, so add its git URL to {requirements.NAME} for the workflow.")


def _check_data(folder: Path, data: Path | None) -> None:
    """Do what `preprocess` will do, and write nothing. Rows for a remote environment are only read."""
    try:
        with chdir(folder):
            params = load_params(Path("params.yaml"))
            task = open_task(params)
            if task.is_remote:
                files = split_files(Path(params.data.path)).values()
                count = sum(1 for file in files for _ in read_records(file, task.columns, params.data.encoding))
                print(f"Read {count} rows. `reprotune check` tries them on the environment's server.")
                return
            if pending := still_to_ask(task, params, {}):
                return print(pending)
            prepared = prepare(task, params.data, ["validation"])
            require_fit(prepared, params)
    except UserError as error:
        message = str(error).replace(_place_of(data), str(data)) if data else str(error)
        named = re.search(r"\b(?:[Ss]et|[Rr]aise|[Cc]hange|in) ((?:task|data|sft|grpo)\.\w+)", message)
        hint = f" To set a param, run init again with `-S {named[1]}=VALUE`." if named else ""
        raise UserError(f"{message}\nNo project was made.{hint}") from None
    print(prepared.describe())


def run_in(folder: Path, *command: str) -> None:
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    if done.returncode:
        raise UserError(f"`{' '.join(command)}` failed: {(done.stderr or done.stdout).strip()}")


def _commit(folder: Path, recipe: str, data: Path | None) -> None:
    run = partial(run_in, folder)
    run("git", "init", "--quiet")
    if data:
        run(sys.executable, "-m", "dvc", "add", _place_of(data))
    if subprocess.run(["git", "var", "GIT_COMMITTER_IDENT"], cwd=folder, capture_output=True, check=False).returncode:
        # DVC's experiments are commits too, and need one as much as this commit does.
        run("git", "config", "user.name", "reprotune")
        run("git", "config", "user.email", "reprotune@example.invalid")
        print("git knows no name for you, so this project commits as `reprotune`. Change that in its .git/config.")
    run("git", "add", "--all")
    run("git", "commit", "--quiet", "--message", f"Start from the {recipe} recipe")
