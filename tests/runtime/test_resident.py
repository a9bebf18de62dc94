import pickle
from dataclasses import replace

import numpy as np

from glassine import dims
from glassine.dtypes import TensorType, i64
from glassine.jit import Tensor, kernel
from glassine.jit.launch import Resident
from glassine.jit.tensor import memory
from glassine.runtime import Executor, NativeStep, Plan, Slot
from glassine.runtime.assemble import assemble


@kernel
def read(y, address):
    y[0] = memory(address)[0]


def test_a_resident_argument_follows_its_object_through_a_pickle():
    launch = read.launch(Tensor.dense("y", i64, (1,)), place := dims.symbol("place"))
    word = Word(np.array([7]))
    launch = replace(launch, arguments=tuple(Resident(word) if x == place else x for x in launch.arguments))
    step = NativeStep(name="read", outputs=("y",), launches=(launch,))
    program = assemble(Plan(steps=(step,), outputs=("y",), slots={"y": Slot(TensorType(i64, (1,)))}))
    copied = pickle.loads(pickle.dumps(program))
    word.array[0] = 8
    assert [Executor(each).run()["y"].item() for each in (program, copied)] == [8, 7]


class Word:
    def __init__(self, array):
        self.array = array

    @property
    def address(self):
        return self.array.ctypes.data
