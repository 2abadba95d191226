import pytest
from harness import save_model_that_ends


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return save_model_that_ends(tmp_path_factory.mktemp("model-that-ends"))
