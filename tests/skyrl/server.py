"""SkyRL's Tinker server on loopback, behind a proxy that fills its gaps to the hosted service."""

import io
import json
import os
import re
import signal
import socket
import subprocess
import tarfile
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import httpx
from tinker.proto.tinker_public_pb2 import ForwardBackwardRequest

from tests import tiny

INSTALLED = tiny.ROOT / ".venv/skyrl/env"
MODEL = "lab/tiny"


@contextmanager
def skyrl(folder):
    """Serves the model at `folder`/MODEL under that name, and yields its address."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    # JAX compiles anew for each shape, so batches get one size and the compiler is told to hurry.
    sizes = {"sample_max_num_sequences": 8, "train_micro_batch_size": 1}
    config = json.dumps({"max_lora_adapters": 10, "max_lora_rank": 8, **sizes})
    command = ["uv", "run", "--no-project", "-m", "skyrl.tinker.api", "--host", "127.0.0.1", "--port", str(port)]
    command += ["--base-model", MODEL, "--backend", "jax", "--backend-config", config]
    command += ["--checkpoints-base", str(folder / "saved"), "--database-url", f"sqlite:///{folder}/skyrl.db"]
    environment = {"VIRTUAL_ENV": str(INSTALLED), "PATH": f"{INSTALLED}/bin:{os.environ['PATH']}", "UV_OFFLINE": "1"}
    environment |= {"JAX_PLATFORMS": "cpu", "HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1", "COLUMNS": "200"}
    environment |= {"JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
    with (log := folder / "skyrl.log").open("w") as output:
        server = subprocess.Popen(
            command, cwd=folder, env=os.environ | environment, stdout=output, stderr=output, start_new_session=True
        )
    try:
        deadline = time.monotonic() + 300
        while "Starting background engine" not in log.read_text():
            assert server.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.5)
        yield f"http://127.0.0.1:{port}"
    finally:
        os.killpg(server.pid, signal.SIGKILL)


class Proxy(ThreadingHTTPServer):
    """`lives` has each saved state's time to live, which SkyRL does not keep."""

    request_queue_size = 256

    def __init__(self, upstream):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.upstream = httpx.Client(base_url=upstream, timeout=None, limits=httpx.Limits(max_connections=None))
        self.ids, self.exports, self.lives, self.sessions = {}, {}, {}, {}

    def post(self, name, **body):
        return self.upstream.post(f"/api/v1/{name}", json=body)

    def wait(self, future):
        while self.post("retrieve_future", request_id=future["request_id"]).status_code == 408:
            pass

    def create(self, **body):
        created = self.post("create_model", **body).json()
        self.sessions[created["model_id"]] = body["session_id"]
        return created

    def load(self, session, path, optimizer):
        """SkyRL only loads into a model that exists, and names that model itself. Returns the name and the future."""
        info = self.post("weights_info", tinker_path=path).json()
        lora = {"rank": info["lora_rank"], **{key: info[key] for key in ("train_attn", "train_mlp", "train_unembed")}}
        self.wait(created := self.create(session_id=session, base_model=info["base_model"], lora_config=lora))
        model = created["model_id"]
        return model, self.post("load_weights", model_id=model, path=path, optimizer=optimizer).json()

    def twin(self, model, name):
        """SkyRL samples an older snapshot by loading it over its model's own weights, so one gets a model to itself."""
        self.wait(self.post("save_weights", model_id=model, path=name).json())
        twin, future = self.load(self.sessions[model], f"tinker://{model}/weights/{name}", False)
        self.wait(future)
        return twin

    def handle_error(self, *_):
        """A killed stage hangs up."""


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def route(self):
        answer = self.answer(unquote(self.path), self.rfile.read(int(self.headers.get("Content-Length", 0))))
        if not isinstance(answer, httpx.Response):
            answer = httpx.Response(200, **{"content" if isinstance(answer, bytes) else "json": answer})
        self.send_response(answer.status_code)
        self.send_header("Content-Type", answer.headers.get("Content-Type", "application/octet-stream"))
        self.send_header("Content-Length", str(len(answer.content)))
        self.end_headers()
        self.wfile.write(answer.content)

    def answer(self, path, body):
        proxy, name = self.server, path.removeprefix("/api/v1/")
        if name == "forward_backward":
            message = ForwardBackwardRequest.FromString(body)
            message.model_id = proxy.ids.get(message.model_id, message.model_id)
            return self.forward(message.SerializeToString())
        asked = json.loads(body or "{}")
        if "model_id" in asked:
            asked["model_id"] = proxy.ids.get(asked["model_id"], asked["model_id"])
        if name == "create_model":
            return proxy.create(**asked)
        if name == "load_weights":
            model, future = proxy.load(asked["session_id"], asked["path"], asked["optimizer"])
            proxy.ids[f"{asked['session_id']}:train:{asked['model_seq_id']}"] = model
            return future
        if name == "save_weights_for_sampler" and asked.get("path"):
            asked["model_id"] = proxy.twin(asked["model_id"], asked["path"])
        if name == "save_weights":
            proxy.lives[f"tinker://{asked['model_id']}/weights/{asked['path']}"] = asked.get("ttl_seconds")
        if name == "save_weights_external":  # its archive of a sampler's weights has the same files
            future = proxy.post("save_weights_for_sampler", model_id=asked["model_id"], path=asked["path"]).json()
            proxy.exports[future["request_id"]] = f"tinker://{asked['model_id']}/external_weights/{asked['path']}"
            return future
        if name == "retrieve_future" and asked["request_id"] in proxy.exports:
            done = self.forward(body)
            return done if done.is_error else {"path": proxy.exports[asked["request_id"]]}
        return self.answer_path(name, asked) or self.forward(json.dumps(asked) if body else b"")

    def answer_path(self, name, asked):
        proxy = self.server
        if found := re.fullmatch(r"training_runs/(.+)/checkpoints/external_weights/(.+)/external_weights_urls", name):
            files = ("adapter_config.json", "adapter_model.safetensors")
            urls = {file: f"{proxy.url}/files/{found[1]}/{found[2]}/{file}" for file in files}
            return {"urls": urls, "expires": "2100-01-01T00:00:00Z"}
        if found := re.fullmatch(r"/files/(.+)/(.+)/(.+)", name):
            archive = proxy.upstream.get(f"/api/v1/training_runs/{found[1]}/checkpoints/{found[2]}/download")
            with tarfile.open(fileobj=io.BytesIO(archive.content)) as files:
                return files.extractfile(next(file for file in files if file.name.endswith(found[3]))).read()
        if found := re.fullmatch(r"training_runs/(.+)/checkpoints/(.+)/ttl", name):
            proxy.lives[f"tinker://{found[1]}/{found[2]}"] = asked["ttl_seconds"]
            return httpx.Response(204)
        if found := re.fullmatch(r"sessions/(.+)/finish", name):
            for model in [model for model, session in proxy.sessions.items() if session == found[1]]:
                proxy.post("unload_model", model_id=model)
            return httpx.Response(204)
        return None

    def forward(self, body):
        headers = {name: self.headers[name] for name in ("Content-Type", "Accept") if name in self.headers}
        return self.server.upstream.request(self.command, self.path, content=body, headers=headers)

    do_GET = do_POST = do_PUT = do_DELETE = route


@contextmanager
def serve(folder):
    with skyrl(folder) as upstream, Proxy(upstream) as proxy:
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        yield proxy
        proxy.shutdown()
