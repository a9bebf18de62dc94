import os

import pytest

from glassine import onednn
from glassine.onednn.library import SETTING


@pytest.fixture
def cache():
    """A cache of the test's own. The test is skipped where there is no oneDNN, unless one was named."""
    if not onednn.status():
        (pytest.fail if os.environ.get(SETTING) else pytest.skip)(f"oneDNN: {onednn.status()}")
    with onednn.using(onednn.PrimitiveCache()) as own:
        yield own
