import pytest


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    """Keeps unpacked archives out of the real cache."""
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("YOLOX_DISTILL_CACHE", str(folder))
    return folder
