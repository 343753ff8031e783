import pytest
from audit.launchers import audit_script


@pytest.fixture
def audit(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    return audit_script
