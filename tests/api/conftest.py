import pytest

from tests.support.answers import Models


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return Models(tmp_path_factory.mktemp("formats"))
