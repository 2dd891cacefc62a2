"""A new user: the wheel, in an empty environment with Python 3.12 and the newest JAX, from another directory."""

import json
import os
import re
import shutil
import subprocess
import sys

import pytest

from tests import support

pytestmark = pytest.mark.slow


def run(*command, cwd=None):
    env = {name: value for name, value in os.environ.items() if not name.startswith(("JAX_", "PYTHONPATH"))}
    done = subprocess.run(command, cwd=cwd, env=env | {"JAX_PLATFORMS": "cpu"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def empty_environment(folder):
    python = shutil.which("python3.12")
    if python and subprocess.run([python, "-c", "import ensurepip"], capture_output=True).returncode == 0:
        run(python, "-m", "venv", folder)
    elif conda := shutil.which("micromamba") or shutil.which("conda"):
        run(
            conda,
            "create",
            "--yes",
            "--prefix",
            folder,
            "--override-channels",
            "-c",
            "conda-forge",
            "python=3.12",
            "pip",
        )
    else:
        assert not os.environ.get("CI"), "CI needs python3.12, micromamba or conda"
        pytest.skip("needs python3.12, micromamba or conda")


def test_the_wheel_trains_resumes_and_exports(tmp_path):
    empty_environment(tmp_path / "env")
    python, jaxllama = (tmp_path / "env" / "bin" / name for name in ("python", "jaxllama"))
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, support.ROOT)
    run(python, "-m", "pip", "install", "--no-compile", *tmp_path.glob("*.whl"))
    assert list(tmp_path.glob("env/lib/python3.12/site-packages/jaxllama/py.typed"))

    flags = ["--config=tiny", "--config.train.steps=100", "--config.run_dir=runs/example"]
    first = run(jaxllama, "train", *flags, "--config.stop.every_steps=50", cwd=tmp_path)
    assert first.stderr == "" and "\r" not in first.stdout
    assert json.loads(run(jaxllama, "plan", *flags, "--json", cwd=tmp_path).stdout)["sources"]

    example = re.search(r"```python\n(.*?)```", (support.ROOT / "docs" / "python.md").read_text(), re.DOTALL)[1]
    done = run(python, "-c", example, cwd=tmp_path)
    assert "resuming from" in done.stderr and "absl" not in done.stderr
    assert done.stdout.startswith("finished at step 100\n")
    losses = support.column(tmp_path / "runs" / "example", kind="eval")
    assert losses[100] < losses[0] - 1.5
    assert list(tmp_path.glob("example-hf/*.safetensors"))
    shutil.rmtree(tmp_path / "env")  # pytest would keep its gigabyte
