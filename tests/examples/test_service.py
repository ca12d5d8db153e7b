"""The service example, started as its docstring says."""

import json
import os
import re
import signal
import subprocess
import sys
import urllib.error
import urllib.request
from pathlib import Path

import pytest

import tta_jax

ROOT = Path(__file__).parents[2]
MODEL = ROOT / "tests/tta_jax/restarts/data/model"


def test_it_predicts_exports_and_learns_from_its_last_window_at_shutdown(tmp_path):
    command = [sys.executable, "-m", "uvicorn", "examples.service:app", "--port", "0"]
    settings = {"MODEL": MODEL, "STATE": tmp_path / "state", "EXPORTS": tmp_path / "exports"}
    with subprocess.Popen(
        command, cwd=ROOT, env=os.environ | settings, stderr=subprocess.PIPE, text=True
    ) as server:
        try:
            address = next(
                found[0] for line in server.stderr if (found := re.search(r"http://127[\d.:]+", line))
            )
            direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

            def post(path, body):
                return json.load(direct.open(address + path, body))

            photo = (ROOT / "tests/tta_jax/golden/tall.png").read_bytes()
            answer, exported = post("/predict?id=a", photo), post("/export", b"")
            with pytest.raises(urllib.error.HTTPError, match="422"):
                post("/predict?id=b", b"not an image")
            with pytest.raises(ValueError, match="in use by another run"):
                tta_jax.LiveAdapter(tmp_path / "state", model=MODEL, epsilon=4)
        finally:
            server.send_signal(signal.SIGINT)
            server.communicate()
    assert json.loads(Path(exported["out"], "privacy.json").read_text())["epsilon"] == pytest.approx(4)
    with tta_jax.LiveAdapter(tmp_path / "state", model=MODEL, epsilon=4) as live:
        assert live.predict([photo], ["a"])[0].confidence != answer["confidence"]
