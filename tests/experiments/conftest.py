import pytest

from sb3_twotimescale.experiments import comparison, tasks


class InlinePool:
    """Executes the workers' tasks in the test process, which has already imported torch."""

    def __init__(self):
        self.trained_runs = []

    def map(self, task_name, runs):
        task = getattr(tasks, task_name)
        for run in runs:
            if task_name == "train":
                self.trained_runs.append(run)
            yield run, task(run)

    def close(self):
        pass


@pytest.fixture
def pool(monkeypatch):
    pool = InlinePool()
    monkeypatch.setattr(comparison, "LocalPool", lambda worker_count: pool)
    return pool


@pytest.fixture
def no_figures(monkeypatch):
    monkeypatch.setattr("sb3_twotimescale.experiments.outputs.draw_plots", lambda *_: [])
