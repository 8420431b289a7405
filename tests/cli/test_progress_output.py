"""The progress lines that commands write when stderr is not a terminal."""

from types import SimpleNamespace

from rpd_plugin.execution import progress


def test_remaining_time_is_not_estimated_during_startup(monkeypatch, capsys):
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=iter([0, 40, 100]).__next__))
    progress_bar = progress.ProgressBar()
    progress_bar(1, 100, "encoding")
    progress_bar(25, 100, "pgd")
    assert capsys.readouterr().err.splitlines() == ["  1% encoding", " 25% 05:00 left, pgd"]
