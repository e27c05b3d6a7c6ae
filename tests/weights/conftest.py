import pytest

from suture.graph import files


@pytest.fixture
def mapped(monkeypatch):
    """Treats every file as a large one, which is mapped."""
    monkeypatch.setattr(files, "COPIED_BYTES", 0)
