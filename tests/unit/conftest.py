"""These tests need no torch, and start no job."""

import pytest


@pytest.fixture(autouse=True)
def no_job(monkeypatch):
    monkeypatch.setattr("windtunnel.runtime.session.supervise", lambda *_: pytest.fail("A unit test started a job."))
