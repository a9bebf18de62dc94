"""Run a data set through a model, in this process or on Ray Data. It needs the extra `batch`."""

from importlib.util import find_spec

from glassine.errors import UnsupportedError

if find_spec("pyarrow") is None:
    raise UnsupportedError('running a data set needs pyarrow\nhint: pip install "glassine[batch]"')

from glassine.batch.job import Summary, run
from glassine.batch.predictor import Predictor

__all__ = ["Predictor", "Summary", "run"]
