import os
import runpy
import tempfile

# Nothing in a test may reach a real service: the Hub points at a closed loopback port until a test starts one.
os.environ.update(
    HF_ENDPOINT="http://127.0.0.1:9",
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_UPDATE_DOWNLOAD_COUNTS="0",
    HF_HUB_DISABLE_XET="1",
    HF_HUB_DISABLE_PROGRESS_BARS="1",
    WANDB_MODE="offline",
    WANDB_BASE_URL="http://127.0.0.1:9",
    WANDB_ERROR_REPORTING="false",
    TINKER_BASE_URL="http://127.0.0.1:9",
    TINKER_TELEMETRY="0",
    DVC_NO_ANALYTICS="1",
    OMP_NUM_THREADS="1",
    HF_HOME=tempfile.mkdtemp(prefix="reprotune-tests-"),
)
_SITE = os.path.join(os.path.dirname(os.path.abspath(__file__)), "site")
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), _SITE]))
runpy.run_path(os.path.join(_SITE, "sitecustomize.py"))
for name in ("HF_TOKEN", "HF_TOKEN_PATH", "HUGGING_FACE_HUB_TOKEN", "WANDB_API_KEY"):
    os.environ.pop(name, None)
for name in ("TINKER_API_KEY", "TINKER_CREDENTIAL_CMD"):
    os.environ.pop(name, None)
