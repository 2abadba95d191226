import pytest
from harness import save_model_that_ends
from tiny import save_tiny_model
from transformers import AutoModelForSequenceClassification


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return save_model_that_ends(tmp_path_factory.mktemp("model-that-ends"))


@pytest.fixture(scope="session")
def teacher(tmp_path_factory):
    """Wider than `model`, with the same tokenizer."""
    return str(save_tiny_model(tmp_path_factory.mktemp("teacher"), seed=1, hidden_size=48))


@pytest.fixture(scope="session")
def classifier(tmp_path_factory):
    """A random model with one output."""
    folder = tmp_path_factory.mktemp("classifier")
    return str(save_tiny_model(folder, seed=2, auto_class=AutoModelForSequenceClassification, num_labels=1))
