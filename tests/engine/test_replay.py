"""Warming a phase up."""

from types import SimpleNamespace

from lockstep.runner.replay import Phase


def test_only_the_largest_size_and_those_without_a_recording_need_to_run():
    calls = []

    def record(work):
        work()
        _, size = calls.pop()
        return lambda: calls.append(("replayed", size))

    phase = Phase(SimpleNamespace(record=record), lambda size: calls.append(("run", size)), 20, 12, padded=True)
    phase.warm_up(runs_each=False)
    assert calls == [("run", 20), ("run", 16)]
    assert phase.num_recorded == phase.num_recordings_when_warm
    phase(9)
    assert calls[2:] == [("replayed", 12)]
