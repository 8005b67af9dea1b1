import os
import sys

import psutil
import pytest
import torch

from purerl.system import crowding
from tests.helpers import wait_until


@pytest.mark.skipif(sys.platform != "linux", reason="GNU OpenMP")
def test_an_idle_team_is_kept_only_while_the_cores_are_crowded(monkeypatch):
    count = psutil.Process().num_threads
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    monkeypatch.setattr(crowding, "MOST_SECONDS_QUEUED", float("inf"))
    with crowding.yielding_when_crowded():
        calm = count()
        monkeypatch.setattr(crowding, "MOST_SECONDS_QUEUED", -1)
        wait_until(lambda: count() > calm + os.cpu_count(), 10)
        monkeypatch.setattr(crowding, "MOST_SECONDS_QUEUED", float("inf"))
        wait_until(lambda: count() <= calm, 10)
        monkeypatch.setattr(crowding, "MOST_SECONDS_QUEUED", -1)
        wait_until(lambda: count() > calm + os.cpu_count(), 10)
    wait_until(lambda: count() < calm, 10)
