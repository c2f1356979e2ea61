import pytest

from rnnt.errors import UserError
from rnnt.runs import lock
from rnnt.system import files


def test_on_remote_storage_a_live_lease_refuses_and_a_dead_one_does_not(monkeypatch):
    monkeypatch.setattr(lock, "HEARTBEAT_SECONDS", 0.3)
    with lock.exclusive("ram://leased"):
        with pytest.raises(UserError, match="Another trainer"), lock.exclusive("ram://leased"):
            pass
        left_by_a_kill = files.read_text("ram://leased/lock")
    assert not files.exists("ram://leased/lock")
    files.write("ram://leased/lock", left_by_a_kill)
    with lock.exclusive("ram://leased"):
        assert files.read_text("ram://leased/lock") != left_by_a_kill
