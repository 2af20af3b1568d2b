import pytest

from nonlin.studies.table_task import TableTask


@pytest.fixture
def trained(monkeypatch):
    """Every run that a table's task trains in this process."""
    runs, train = [], TableTask.train

    def spy(task, job):
        results = train(task, job)
        runs.extend(job)
        return results

    monkeypatch.setattr(TableTask, "train", spy)
    return runs
