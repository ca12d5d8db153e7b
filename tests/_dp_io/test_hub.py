"""What users are told when a model cannot be found. The Hub's real client talks to a mock transport."""

import logging
from pathlib import Path

import huggingface_hub
import pytest
from huggingface_hub.utils import _http, httpx

from _dp_io import checkpoints
from _dp_io.hub import locate, look_for

COMMIT = "0" * 40
CONFIG = b"{}"


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """Makes `answer(request)` the Hub, and returns the list of the requests that it gets."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)

    def serve(answer):
        requests = []
        transport = httpx.MockTransport(lambda request: requests.append(request) or answer(request))
        huggingface_hub.set_client_factory(lambda: httpx.Client(transport=transport))
        return requests

    yield serve
    huggingface_hub.set_client_factory(_http.default_client_factory)


def ordinary(request):
    """A model whose only file is its config.json."""
    path, headers = request.url.path, {"X-Repo-Commit": COMMIT, "ETag": "abc"}
    if "/tree/" in path:
        return httpx.Response(200, json=[{"type": "file", "path": "config.json", "size": 2, "oid": "abc"}])
    if path.startswith("/api/models/"):
        return httpx.Response(200, json={"id": "owner/model", "sha": COMMIT})
    if path.endswith("/config.json"):
        return httpx.Response(200, headers=headers, content=CONFIG)
    return httpx.Response(404, headers=headers | {"X-Error-Code": "EntryNotFound"})


def failing(status, message="", code=""):
    return lambda _: httpx.Response(status, headers={"X-Error-Message": message, "X-Error-Code": code})


def gated(status):
    """Anyone may list a gated model's files, but not read them."""
    return lambda request: (
        ordinary if request.url.path.startswith("/api/") else failing(status, code="GatedRepo")
    )(request)


def unreachable(request):
    raise httpx.ConnectError("Name or service not known")


@pytest.mark.parametrize(
    ("answer", "advice"),
    [
        (failing(401, "Invalid username or password."), "not found .* check the spelling .* private, log in"),
        (failing(404, code="RepoNotFound"), "not found .* check the spelling"),
        (gated(401), "is gated: ask for access .* HF_TOKEN"),
        (gated(403), "is gated: ask for access"),
        (failing(401, "Invalid credentials in Authorization header"), "rejected your token"),
        (failing(403, "Access to this resource is disabled."), "could not be fetched .* is disabled"),
        (unreachable, "could not be fetched .* Name or service not known"),
    ],
)
def test_a_failure_of_the_hub_is_one_line_that_names_its_cause(hub, answer, advice):
    hub(answer)
    with pytest.raises(FileNotFoundError, match=rf"^model 'owner/model' .*{advice}.*\Z"):
        locate("owner/model", [checkpoints.WEIGHTS])


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        ("weights", "is a file; give the folder"),
        ("runs/model.safetensors", "is a file; give the folder"),
        ("link", "is a link to gone, which does not exist"),
        ("runs/adaptd", "runs has no 'adaptd'"),
        ("model.onnx", "has no 'model.onnx'"),
        (Path("adaptd"), "has no 'adaptd'"),
        *(
            (name, "neither an existing folder nor a Hub id")
            for name in ("./adaptd", "../adaptd", "/no/such", "~/adaptd", "a/b/c", "adaptd/", r"runs\adaptd")
        ),
    ],
)
def test_a_local_path_is_never_looked_up(hub, model, cause):
    requests = hub(ordinary)
    Path("runs").mkdir()
    Path("runs/model.safetensors").touch()
    Path("weights").touch()
    Path("link").symlink_to("gone")
    with pytest.raises(OSError, match=cause):
        locate(model, [checkpoints.WEIGHTS])
    assert requests == []


@pytest.mark.parametrize("model", ["owner/model", "model-without-owner", "timm/resnet18.a1_in1k"])
def test_a_cached_id_still_loads_beside_a_folder_named_as_its_owner(hub, model):
    hub(ordinary)
    folder = locate(model, ["config.json"])
    Path(model).parent.mkdir(exist_ok=True)
    assert locate(model, ["config.json"]) == folder
    assert (folder / "config.json").read_bytes() == CONFIG


def test_asking_for_a_file_that_a_model_lacks_prints_nothing(hub, caplog, monkeypatch):
    hub(ordinary)
    monkeypatch.setattr(logging.getLogger("huggingface_hub"), "propagate", True)
    assert look_for("owner/model", "privacy.json") == (None, True)
    assert caplog.messages == []
