"""Call a built library through ctypes, as a C program would."""

import ctypes
from ctypes import POINTER, byref, c_char, c_char_p, c_double, c_int, c_int64, c_size_t, c_void_p

import numpy as np

from glassine.dtypes import DType

OK, ARGUMENT, INPUT, SHAPE, RUN, MEMORY, TIMEOUT, BUSY, UNSUPPORTED = range(9)


class Error(ctypes.Structure):
    _fields_ = (("status", c_int), ("message", c_char * 1020))


class Port(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p), ("dtype", c_int), ("rank", c_int), ("shape", POINTER(c_int64)),
        ("size_names", POINTER(c_char_p)), ("element_bytes", c_size_t), ("has_default", c_int),
    )  # fmt: skip


class Tensor(ctypes.Structure):
    _fields_ = (("dtype", c_int), ("rank", c_int), ("shape", POINTER(c_int64)), ("data", c_void_p))

    @staticmethod
    def of(array):
        return Tensor(DType.of(array.dtype).code, array.ndim, (c_int64 * array.ndim)(*array.shape), array.ctypes.data)

    def copy(self):
        dtype, shape = DType.of(self.dtype).numpy, self.shape[: self.rank]
        return np.frombuffer(ctypes.string_at(self.data, int(np.prod(shape)) * dtype.itemsize), dtype).reshape(shape)


class Options(ctypes.Structure):
    _fields_ = (("threads", c_int), ("memory_limit", c_int64), ("timeout", c_double))


class Failed(Exception):
    def __init__(self, error):
        super().__init__(error.message.decode())
        self.status = error.status


class Library:
    def __init__(self, path, prefix):
        self.path, self._loaded, self._prefix = path, ctypes.CDLL(str(path)), prefix
        self.inputs, self.outputs = self._ports("inputs"), self._ports("outputs")

    def function(self, name, result=c_int):
        found = self._loaded[f"{self._prefix}_{name}"]
        found.restype = result
        return found

    def call(self, name, *arguments):
        status = self.function(name)(*arguments, byref(error := Error(-1, b"stale")))
        assert status == error.status
        if status != OK:
            raise Failed(error)
        assert error.message == b""

    def _ports(self, side):
        ports = self.function(side, POINTER(Port))(byref(count := c_size_t()))
        return {port.name.decode(): port for port in ports[: count.value]}


class Instance:
    def __init__(self, library, **options):
        self.library, self.handle = library, c_void_p()
        library.call("create_instance", byref(Options(**options)), byref(self.handle))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.library.function("free_instance", None)(self.handle)

    @property
    def target(self):
        return self.library.function("target", c_char_p)(self.handle).decode()

    def call(self, feed):
        """Run on arrays or `Tensor`s, and return `Tensor`s in the instance's memory."""
        given = [feed.get(name, Tensor()) for name in self.library.inputs]
        inputs = (Tensor * len(given))(*(x if isinstance(x, Tensor) else Tensor.of(x) for x in given))
        outputs = (Tensor * len(self.library.outputs))()
        self.library.call("run", self.handle, inputs, c_size_t(len(inputs)), outputs, c_size_t(len(outputs)))
        return dict(zip(self.library.outputs, outputs))

    def run(self, feed):
        return {name: tensor.copy() for name, tensor in self.call(feed).items()}
