import pytest

from tests.dumps.cases import Case, exported_cnn


@pytest.fixture(scope="session")
def cnn(tmp_path_factory):
    return Case(*exported_cnn(), tmp_path_factory.mktemp("cnn") / "cnn.h5")


@pytest.fixture
def case_of(tmp_path):
    return lambda model, feeds: Case(model, feeds, tmp_path / "case.h5")
