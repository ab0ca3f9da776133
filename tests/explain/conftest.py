import pytest

from tracediff.explain import hypothesis


@pytest.fixture(autouse=True)
def no_guess_may_raise(monkeypatch):
    """For users such a guess is dropped, which would hide a bug in it."""
    monkeypatch.setattr(hypothesis, "GUESS_ERRORS", ())
