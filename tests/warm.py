"""A `python` that forks DVC's stages and our commands from a process which has imported the libraries already.

Those imports, and undoing them at exit, are most of a tiny stage's time. A forked stage has the streams, limits and
process group of a real one, and imports the project's own code afresh.
"""

import atexit
import json
import os
import resource
import runpy
import select
import signal
import socket
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

COMMAND = ("-c", "from reprotune.cli import main; main()")
_IMPORTED = """peft.tuners.lora.bnb transformers.models.llama.modeling_llama sklearn.linear_model typer pydantic.main
    pydantic.fields pydantic.types ruamel.yaml dotenv llguidance.hf sklearn.feature_extraction.text"""


@cache
def folder_with_python(name):
    """Each `name` has a server, and so a hash seed, of its own. It ends with this process."""
    folder = Path(tempfile.mkdtemp(prefix="reprotune-warm-"))
    with socket.socket(socket.AF_UNIX) as door:
        door.bind(str(folder / "door"))
        door.listen()
        lifeline, _held = os.pipe()
        command = [sys.executable, __file__, "serve", str(door.fileno())]
        subprocess.Popen(command, stdin=lifeline, stdout=subprocess.DEVNULL, pass_fds=[door.fileno()], process_group=0)
    (folder / "python").write_text(f'#!/bin/sh\nexec "{sys.executable}" "{__file__}" "{folder}/door" "$@"\n')
    (folder / "python").chmod(0o755)
    return folder


def _call(door, *arguments):
    # The Hub's client reads its address when it is imported, so `push` starts afresh.
    if arguments[:2] not in (("-m", "stages"), COMMAND) or arguments[2] == "push":
        os.execv(sys.executable, [sys.executable, *arguments])
    for number in (signal.SIGINT, signal.SIGTERM):  # the stage gets them itself, and this waits for it
        signal.signal(number, signal.SIG_IGN)
    request = [arguments, os.getcwd(), dict(os.environ), os.getpgrp(), resource.getrlimit(resource.RLIMIT_FSIZE)]
    with socket.socket(socket.AF_UNIX) as line:
        line.connect(door)
        socket.send_fds(line, [json.dumps(request).encode()], [0, 1, 2])
        sys.exit(int(line.recv(16)))


def _serve(descriptor):
    import gc
    import importlib

    os.environ["TRANSFORMERS_VERBOSITY"] = "error"
    for name in _IMPORTED.split():
        importlib.import_module(name)

    gc.freeze()
    door = socket.socket(fileno=int(descriptor))
    while door in select.select([door, 0], [], [])[0]:
        with door.accept()[0] as line:
            if not os.fork():
                message, streams, *_ = socket.recv_fds(line, 2**20, 3)
                if not (stage := os.fork()):
                    return _run(streams, *json.loads(message))
                status = os.waitstatus_to_exitcode(os.waitpid(stage, 0)[1])
                try:
                    line.send(b"%d" % status)
                finally:
                    os._exit(0)


def _run(streams, arguments, folder, environment, group, limit):
    os.setpgid(0, group)
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
    sys.stdout = open(1, "w", closefd=False)  # noqa: SIM115
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    resource.setrlimit(resource.RLIMIT_FSIZE, limit)
    sys.argv[1:], sys.path[0] = arguments[2:], folder
    try:
        if arguments[0] == "-c":
            exec(arguments[1])
        else:
            runpy.run_module("stages", run_name="__main__", alter_sys=True)
    except SystemExit as end:
        if not isinstance(end.code, int):
            raise
        atexit._run_exitfuncs()
        sys.stdout.flush()
        os._exit(end.code)


if __name__ == "__main__":
    _serve(sys.argv[2]) if sys.argv[1] == "serve" else _call(*sys.argv[1:])
