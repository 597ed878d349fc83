import pytest

from tests.ascend.backend import ascend_backend
from tests.ascend.contract import CHIPS


@pytest.fixture(params=CHIPS)
def chip(request):
    return request.param


@pytest.fixture
def ascend(chip, monkeypatch):
    """The backend on that chip, with its self-check on."""
    with ascend_backend(monkeypatch, chip) as backend:
        yield backend
