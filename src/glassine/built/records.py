"""A program as a table of values in JSON, under names that belong to the file format and not to our classes.

An entry of the table is null, a boolean, an integer, a string, or a list: the name of a kind, then the positions of
earlier entries. The last entry is the root. A kind keeps its fields for good. It may gain one at the end, in a new
version of the format, if the class has a default that suits the older files.
"""

from __future__ import annotations

import dataclasses
import importlib
import importlib.util
import json
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from glassine import dims
from glassine.built.container import Blob, Container, Writer
from glassine.dtypes import DType, string
from glassine.errors import SchemaError, UnsupportedError
from glassine.jit.compiler import Code
from glassine.jit.targets import Target

if TYPE_CHECKING:
    from glassine.runtime.calls import OperatorName


class Kind(NamedTuple):
    """A kind of record: the class that holds it today, and that class's fields in the order of the file."""

    home: str
    fields: str
    dropped: str = ""
    """The fields that no run reads."""


_STEP = "name inputs outputs origins after operator detail decision flops"

KINDS = {
    "symbol": Kind("dims:Symbol", "name tag"),
    "operation": Kind("dims:Apply", "operation arguments low high"),
    "polynomial": Kind("dims:Expr", "terms"),
    "tensor type": Kind("dtypes:TensorType", "dtype known_shape", dropped="contents"),
    "sequence type": Kind("dtypes:SequenceType", "element"),
    "optional type": Kind("dtypes:OptionalType", "element"),
    "map type": Kind("dtypes:MapType", "key element"),
    "guard": Kind("guards:Guard", "left relation right problem shown assumed where operands"),
    "origin": Kind("origin:Origin", "index name op"),
    "view": Kind("jit.tensor:Tensor", "base dtype shape strides offset"),
    "address": Kind("jit.launch:Address", "slot offset written"),
    "launch": Kind("jit.launch:Launch", "name code arguments iterations cost scratch failures"),
    "bid": Kind("runtime.decision:Bid", "candidate format cycles reason"),
    "decision": Kind("runtime.decision:Decision", "winner kernel precision notes losers units"),
    "slot": Kind("runtime.plan:Slot", "type constant view origins"),
    "native step": Kind("runtime.plan:NativeStep", f"{_STEP} launches temporaries in_place binds updates"),
    "numpy step": Kind("runtime.plan:PythonStep", f"{_STEP} function"),
    "if step": Kind("runtime.plan:IfStep", f"{_STEP} then otherwise"),
    "loop step": Kind("runtime.plan:LoopStep", f"{_STEP} body carried"),
    "plan": Kind("runtime.plan:Plan", "steps inputs outputs slots guards executor views"),
    "call": Kind("runtime.calls:OperatorCall", "operator attributes inputs outputs name origins"),
    "value": Kind("runtime.calls:ValueInfo", "name type"),
    "region": Kind("runtime.calls:Region", "name nodes inputs outputs captures"),
    "region node": Kind("runtime.calls:RegionNode", "call inputs after"),
    "filled slot": Kind("runtime.program:FilledSlot", "name sizes"),
    "compute": Kind("runtime.program:Compute", "step results predicted_bytes before after"),
    "member": Kind("runtime.program:Member", "entry waits dying"),
    "stretch": Kind("runtime.program:Stretch", "members"),
    "grow": Kind("runtime.program:Grow", "arena size keep"),
    "edge": Kind("runtime.program:Edge", "step starts"),
    "poll": Kind("runtime.program:Poll", ""),
    "launch failure": Kind("runtime.program:LaunchFailure", "register indirect"),
    "guard failure": Kind("runtime.program:GuardFailure", "guard known"),
    "size mismatch": Kind("runtime.program:SizeMismatch", "where problem shown"),
    "program": Kind(
        "runtime.program:Program",
        "plan instructions requests registers pointers codes launches steps flags slots inputs symbols addresses "
        "constants homes exclusive borrowed arenas transient interpreter worker",
    ),
}

_NAMES = {f"glassine.{kind.home}": name for name, kind in KINDS.items()}
_DEEP = 32
"""A size nested more deeply than this is written from the inside out, to spare the stack."""


def write(root: object, writer: Writer) -> Blob:
    """Store `root` with its arrays and its code, and return the blob of the table."""
    encoder = _Encoder(writer)
    encoder.add([root])
    return writer.add_bytes(json.dumps(encoder.table, separators=(",", ":")).encode())


def read(blob: Blob, container: Container, target: Target | None = None, threads: int = 1) -> Any:
    """Return what `write` stored. Its code is for `target`, and its arrays are checked views of the file."""
    decoder = _Decoder(container, target)
    values: list[Any] = []
    at, keep = values.__getitem__, values.append
    for entry in json.loads(container.read(blob)):
        keep(decoder[entry[0]](*map(at, entry[1:])) if type(entry) is list else entry)
    container.check_arrays(decoder.arrays, threads)
    return values[-1][0]


def needs_ml_dtypes(dtype: DType) -> bool:
    """Say whether NumPy alone has no arrays of this type."""
    return dtype is not string and not hasattr(np, dtype.numpy_name)


class _Encoder:
    def __init__(self, writer: Writer) -> None:
        self.table: list[Any] = []
        self._writer = writer
        self._by_contents: dict[tuple[Any, ...], int] = {}
        self._by_identity: dict[int, tuple[int, object]] = {}
        """Each object is kept with its position, so that no other can take its `id`."""
        self._nested: set[dims.Apply] = set()

    def add(self, item: Any) -> int:
        """Return the position of `item`, which is appended unless the table has its equal."""
        if item is None or type(item) in (bool, str):
            return self._entry((type(item), item), item)
        if isinstance(item, int):
            return self._entry((int, item), int(item))
        if id(item) not in self._by_identity:
            name, *parts = self._describe(item)
            entry = [name, *map(self.add, parts)]
            key = (id(item),) if name.endswith(" step") else tuple(entry)  # steps are told apart by identity
            self._by_identity[id(item)] = self._entry(key, entry), item
        return self._by_identity[id(item)][0]

    def _entry(self, key: tuple[Any, ...], entry: object) -> int:
        position = self._by_contents.setdefault(key, len(self.table))
        if position == len(self.table):
            self.table.append(entry)
        return position

    def _describe(self, item: Any) -> tuple[Any, ...]:
        """Return the name of an object's kind, then its parts."""
        home = f"{type(item).__module__}:{type(item).__name__}"
        if isinstance(item, dims.Apply) and item.depth > _DEEP:
            for inner in (x for argument in item.arguments for x in dims.operations_in(argument, self._nested)):
                self._nested.add(inner)
                self.add(inner)
        if home in _NAMES:
            return _NAMES[home], *_fields(item, KINDS[_NAMES[home]])
        if home == "glassine.runtime.calls:OperatorName":
            return "operator", item.domain, item.name
        match item:
            case np.ndarray() if DType.of(item.dtype) is string:
                return "objects", item.shape, *item.ravel().tolist()
            case np.ndarray():
                return "array", DType.of(item.dtype), item.shape, *self._writer.add_array(item)
            case np.generic():
                return "scalar", np.asarray(item)
            case tuple() | list() if type(item) in (tuple, list):
                return type(item).__name__, *item
            case Mapping():
                return "map", *(part for pair in item.items() for part in pair)
            case frozenset():
                return "set", *sorted(item)
            case float():
                return "float", repr(item)
            case complex():
                return "complex", item.real, item.imag
            case bytes():
                return "bytes", item.hex()
            case range() | slice():
                return type(item).__name__, item.start, item.stop, item.step
            case DType():
                return "element type", item.code
            case Code():
                return "code", item.key, item.callees, *self._writer.add_bytes(item.image)
        if item is Ellipsis:
            return ("ellipsis",)
        raise UnsupportedError(f"a built file cannot hold a {type(item).__module__}.{type(item).__qualname__}")


def _fields(record: Any, kind: Kind) -> list[Any]:
    stored = kind.fields.split()
    for field in dataclasses.fields(record) if dataclasses.is_dataclass(record) else ():
        if field.name not in (*stored, *kind.dropped.split()):
            default = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
            if getattr(record, field.name) != default:
                raise UnsupportedError(f"a built file cannot hold the {field.name} of a {type(record).__name__}")
    return [getattr(record, name) for name in stored]


class _Decoder(dict[str, Callable[..., Any]]):
    """What makes each kind from its parts. A class is imported when the first record needs it."""

    def __init__(self, container: Container, target: Target | None) -> None:
        self._container, self._target = container, target
        self.arrays: list[Blob] = []
        self.update(
            {
                "tuple": lambda *parts: parts,
                "list": lambda *parts: list(parts),
                "map": lambda *parts: dict(zip(parts[::2], parts[1::2])),
                "set": lambda *parts: frozenset(parts),
                "float": float,
                "complex": complex,
                "bytes": bytes.fromhex,
                "range": range,
                "slice": slice,
                "ellipsis": lambda: ...,
                "element type": DType.of,
                "array": self._array,
                "objects": lambda shape, *elements: np.fromiter(elements, object, len(elements)).reshape(shape),
                "scalar": lambda array: array[()],
                "code": self._code,
                "operator": self._operator,
            }
        )

    def __missing__(self, name: str) -> Callable[..., Any]:
        if name not in KINDS:
            raise self._container.damaged(f'it holds a record of the unknown kind "{name}"')
        module, _, attribute = KINDS[name].home.partition(":")
        make, fields = getattr(importlib.import_module(f"glassine.{module}"), attribute), KINDS[name].fields.split()
        is_in_order = list(getattr(make, "__match_args__", ())[: len(fields)]) == fields
        self[name] = make if is_in_order else lambda *parts: make(**dict(zip(fields, parts)))
        return self[name]

    def _array(self, dtype: DType, shape: tuple[int, ...], *place: int) -> np.ndarray:
        self.arrays.append(blob := Blob(*place))
        # Native code needs only the address. A file whose Python side needs such elements has been refused by now.
        is_opaque = needs_ml_dtypes(dtype) and importlib.util.find_spec("ml_dtypes") is None
        return np.ndarray(shape, f"u{dtype.itemsize}" if is_opaque else dtype.numpy, self._container.view(blob))

    def _code(self, key: str, callees: tuple[Code, ...], *place: int) -> Code:
        assert self._target is not None
        return Code(key, self._target, callees, "", self._container.read(Blob(*place)))

    def _operator(self, domain: str, name: str) -> OperatorName:
        from glassine.cache.image import import_operator
        from glassine.runtime.calls import OperatorName

        try:
            return OperatorName.of(import_operator(name, domain))
        except SchemaError as error:
            raise UnsupportedError(
                f'{self._container.name} runs the operator "{name}" of the domain "{domain}" in Python; '
                "import the module that registers it before you open the file"
            ) from error
