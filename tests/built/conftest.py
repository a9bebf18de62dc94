import pytest
from built_models import classifier

import glassine


@pytest.fixture(scope="session")
def shipped(tmp_path_factory):
    """The classifier, built for the default targets."""
    path = tmp_path_factory.mktemp("built") / "classifier.glassine"
    glassine.build(classifier().SerializeToString(), path)
    return path
