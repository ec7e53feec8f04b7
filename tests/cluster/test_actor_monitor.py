from unittest.mock import Mock

import ray

from kvrelay.cluster import actor_monitor

ALREADY_OVER_S = -1.0


def test_an_actor_that_never_finishes_starting_is_restarted(monkeypatch):
    monkeypatch.setattr(ray, "get", Mock(side_effect=ray.exceptions.GetTimeoutError))
    monkeypatch.setattr(ray, "kill", kill := Mock())
    monitor = actor_monitor.ActorMonitor("decode-0", Mock)

    monkeypatch.setattr(actor_monitor, "REPORT_TIMEOUT_S", ALREADY_OVER_S)
    monitor.submit("start")
    monitor.collect()
    kill.assert_not_called()

    monkeypatch.setattr(actor_monitor, "START_TIMEOUT_S", ALREADY_OVER_S)
    monitor.submit("start")
    monitor.collect()
    kill.assert_called_once_with(monitor.actor, no_restart=False)
