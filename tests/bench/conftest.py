import pytest

from vrambench.bench.benchmark import open_benchmark
from vrambench.bench.predictions import prediction_row
from vrambench.bench.running import run_rule


@pytest.fixture(scope="session")
def every():
    return open_benchmark(track="every")


@pytest.fixture
def copied(every):
    """The source labels of the 400 queries, as rows."""
    return [prediction_row(each) for each in run_rule("source_label", every.narrowed("all"))]
