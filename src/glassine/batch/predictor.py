"""A model as a function from rows to rows."""

from __future__ import annotations

import functools
import inspect
import os
import sys
import uuid
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any

import numpy as np
import pyarrow as pa

from glassine import api
from glassine.api import Model
from glassine.api.inputs import Port
from glassine.batch import mapping
from glassine.batch.cells import cells_of
from glassine.batch.columns import column_of, element_type, from_numpy
from glassine.dtypes import MapType, SequenceType, TensorType
from glassine.errors import GlassineError, InputError, OptionError, UnsupportedError, did_you_mean
from glassine.ir import Graph

ERROR = "_error"
POOLS = ("mean", "first")
_MASK = "attention_mask"

Row = dict[str, np.ndarray]


@dataclass(frozen=True)
class Layout:
    """How the columns of a table meet the model."""

    inputs: dict[str, TensorType]
    feeds: dict[str, list[str]]
    """The columns that make each input."""
    carried: dict[str, str]
    """The columns to carry, each with its name in the result."""
    outputs: dict[str, TensorType | MapType]
    """A map is a row of a ZipMap's result."""


@dataclass(frozen=True)
class _Order:
    """A request to compile a model. Copies are equal, so a process compiles once however many it receives."""

    source: object = field(compare=False)
    options: Mapping[str, Any] = field(compare=False)
    token: uuid.UUID = field(default_factory=uuid.uuid4)

    def compile(self) -> Model:
        return api.compile(self.source, **{**self.options, "threads": self.options.get("threads") or _ray_cpus()})


_compile_once = functools.lru_cache(maxsize=4)(_Order.compile)


def _ray_cpus() -> int | None:
    """Return the CPUs that Ray gave this worker, if this is one."""
    ray = sys.modules.get("ray")
    if ray is None or not ray.is_initialized():
        return None
    context = ray.get_runtime_context()
    if context.get_task_id() is None and context.get_actor_id() is None:
        return None
    return max(int(context.get_assigned_resources().get("CPU", 1)), 1)


class Predictor:
    """Runs a model on the rows of a table. It suits Ray Data's `map_batches`.

    It pickles without machine code: each process compiles for its own CPU, once, on first use. In a Ray worker,
    `threads` defaults to the CPUs that the worker was given.

    Args:
        source: Whatever `glassine.compile` takes. A path must be one that every worker can read.
        columns: The columns that make an input, in order: `{"x": ["age", "income"]}`, or a pattern, `{"x": "f*"}`,
            whose matches keep the table's order. By default, an input takes the column of its own name.
        outputs: The outputs to return. By default, all.
        keep: The columns to carry along. By default, those that feed no input.
        pool: "mean" or "first", to reduce outputs of shape [batch, length, width] over their length.
        batch_size: The most rows in one run of the model.
        options: Keywords of `glassine.compile`.
    """

    def __init__(
        self,
        source: Any,
        *,
        columns: Mapping[str, str | Sequence[str]] | None = None,
        outputs: Sequence[str] | None = None,
        keep: Sequence[str] | None = None,
        pool: str | None = None,
        batch_size: int = 32,
        **options: Any,
    ) -> None:
        known = [*inspect.signature(api.compile).parameters, *inspect.signature(Predictor).parameters]
        if unknown := next((name for name in options if name not in known), None):
            raise OptionError(f'a Predictor has no option "{unknown}"' + did_you_mean(unknown, known))
        if pool not in (None, *POOLS):
            raise OptionError(f'pool must be "mean" or "first", not {pool!r}')
        if not isinstance(batch_size, Integral) or batch_size < 1:
            raise OptionError(f"batch_size must be a whole number, 1 or more, not {batch_size!r}")
        if isinstance(source, str | os.PathLike) and os.path.isfile(source):
            source = os.path.abspath(source)
        elif isinstance(source, Graph):
            from glassine.onnxio import to_bytes  # a start from the cache does without the writer

            source = to_bytes(source)
        self._order: _Order = _Order(source, options)
        self._columns: dict[str, str | list[str]] = mapping.checked(columns)
        self._outputs: Sequence[str] | None = [outputs] if isinstance(outputs, str) else outputs
        self._keep: Sequence[str] | None = [keep] if isinstance(keep, str) else keep
        self._pool: str | None = pool
        self._batch_size: int = int(batch_size)
        self._model: Model | None = None
        self._is_copy: bool = False

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_model": None, "_is_copy": True}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"_columns": {}} | state)  # version 0.1.0 had no `columns`

    @property
    def model(self) -> Model:
        """The model, compiled for this process."""
        if self._model is None:
            self._model = _compile_once(self._order) if self._is_copy else self._order.compile()
        return self._model

    def __call__(self, batch: pa.Table | Mapping[str, Any]) -> pa.Table:
        """Return the carried columns, the outputs and `_error`, with the rows in their order.

        A row that cannot be run has null outputs, and the reason in `_error`.
        """
        table = batch if isinstance(batch, pa.Table) else pa.table({name: from_numpy(batch[name]) for name in batch})
        layout = self._arrange(table)
        cells = [cells_of(table, layout.feeds[name], kind) for name, kind in layout.inputs.items()]
        outcomes: list[Any] = [
            next((cell for cell in row if isinstance(cell, str)), None) or dict(zip(layout.inputs, row))
            for row in zip(*cells)
        ]

        # Only rows of one shape run together. With no padding, any model gives a row what it would give it alone.
        groups: dict[tuple[Any, ...], list[int]] = {}
        for index, row in enumerate(outcomes):
            if not isinstance(row, str):
                groups.setdefault(tuple(x.shape for x in row.values()), []).append(index)
        fixed = next((size for kind in layout.inputs.values() if isinstance(size := kind.shape[0], int)), None)
        for group in groups.values():
            for part in np.array_split(group, -(-len(group) // (fixed or self._batch_size))):
                for index, outcome in zip(part, self._run([outcomes[index] for index in part], layout, fixed)):
                    outcomes[index] = outcome

        result = {renamed: table[name] for name, renamed in layout.carried.items()}
        for name, kind in layout.outputs.items():
            rows = [None if isinstance(outcome, str) else outcome[name] for outcome in outcomes]
            if isinstance(kind, MapType):
                pairs = [None if row is None else list(row.item().items()) for row in rows]
                result[name] = pa.array(pairs, pa.map_(element_type(kind.key), pa.float32()))
            else:
                result[name] = column_of(rows, kind.rank - 1 - self._pools(kind), element_type(kind.dtype))
        result[ERROR] = pa.array([x if isinstance(x, str) else None for x in outcomes], pa.string())
        # The metadata of a field holds its extension type, if this process does not know that type.
        metadata = {renamed: table.field(name).metadata for name, renamed in layout.carried.items()}
        schema = pa.schema(pa.field(name, x.type, metadata=metadata.get(name)) for name, x in result.items())
        return pa.table(result, schema=schema)

    def _arrange(self, table: pa.Table) -> Layout:
        """Match the columns of `table` to the model, or say why they do not fit."""
        known = [port.name for port in self.model.inputs]
        for name in self._columns:
            if name not in known:
                near = did_you_mean(str(name), known) or f"; it has {', '.join(known)}"
                raise OptionError(f'the model has no input "{name}"{near}')
        needed = [port for port in self.model.inputs if port.default is None or port.name in self._columns]
        if not needed:
            raise UnsupportedError("the model has no inputs, so there is nothing to give it row by row")
        inputs = {port.name: _by_row(port, "input") for port in needed}
        feeds = mapping.feeding(inputs, self._columns, table)
        ports = {port.name: port for port in self.model.outputs}
        for name in self._outputs or ():
            if name not in ports:
                raise OptionError(f'the model has no output "{name}"' + did_you_mean(name, ports))
        outputs = {name: _output_type(ports[name]) for name in self._outputs or ports}
        if self._pool and not any(map(self._pools, outputs.values())):
            raise OptionError("pooling needs an output of floats with the shape [batch, length, width]")
        consumed = {name for columns in feeds.values() for name in columns}
        carried = mapping.carrying(table.column_names, self._keep, consumed, [*outputs, ERROR])
        return Layout(inputs, feeds, carried, outputs)

    def _pools(self, output: TensorType | MapType) -> bool:
        return self._pool is not None and isinstance(output, TensorType) and output.rank == 3 and output.dtype.is_float

    def _run(self, rows: list[Row], layout: Layout, fixed: int | None) -> Iterator[Row | str]:
        """Yield each row's outputs or error. A batch that fails is halved until the rows at fault are alone."""
        filled = rows + rows[-1:] * ((fixed or 0) - len(rows))
        feed = {
            name: np.stack([row[name] for row in filled], dtype=kind.dtype.numpy, casting="unsafe")
            for name, kind in layout.inputs.items()
        }
        try:
            found = self.model.run(feed)
            results = {
                name: self._pooled(found[name], feed) if self._pools(kind) else np.asarray(found[name])
                for name, kind in layout.outputs.items()
            }
        except GlassineError as error:
            if len(rows) == 1:
                yield f"{type(error).__name__}: {error}"
            else:
                yield from self._run(rows[: len(rows) // 2], layout, fixed)
                yield from self._run(rows[len(rows) // 2 :], layout, fixed)
            return
        for name, array in results.items():
            if len(array) != len(filled):
                raise UnsupportedError(
                    f'output "{name}" has {len(array)} rows for {len(filled)} rows of input; choose other outputs'
                )
        for index in range(len(rows)):
            yield {name: array[index, ...] for name, array in results.items()}

    def _pooled(self, states: np.ndarray, feed: Row) -> np.ndarray:
        mask = feed.get(_MASK)
        counted = mask != 0 if mask is not None and mask.shape == states.shape[:2] else np.ones(states.shape[:2], bool)
        if not counted.any(axis=1).all():
            raise InputError("the row has no position to pool")
        if self._pool == "first":
            return states[np.arange(len(states)), counted.argmax(axis=1)]
        return states.mean(axis=1) if counted.all() else states.mean(axis=1, where=counted[..., np.newaxis])


def _by_row(port: Port, role: str) -> TensorType:
    kind = port.type
    if not isinstance(kind, TensorType) or not kind.known_shape or kind.dtype.kind == "complex":
        advice = "; choose other outputs" * (role == "output")
        raise UnsupportedError(f"{role} {port}, is not a real tensor with an axis for the batch{advice}")
    return kind


def _output_type(port: Port) -> TensorType | MapType:
    if isinstance(port.type, SequenceType) and isinstance(port.type.element, MapType):
        return port.type.element
    return _by_row(port, "output")
