import pytest

from _dp_nn.graphs import export_cache


@pytest.fixture(autouse=True)
def exports(tmp_path_factory, monkeypatch):
    """An empty cache of exports, in place of the user's."""
    folder = tmp_path_factory.mktemp("cache") / "exports"
    monkeypatch.setattr(export_cache, "folder", lambda: folder)
    return folder
