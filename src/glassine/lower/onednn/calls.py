"""The native side of a oneDNN step: find the variant for a task's sizes, and make its calls on this thread.

`glassine.onednn.site` describes the words that are read here.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from glassine import dims
from glassine.dtypes import i32, i64
from glassine.jit import Number, Tensor, fail_if, loop, number, scratch, select, variable, when
from glassine.jit.control import call, forever, give
from glassine.jit.launch import Launch, Resident, invoke, routine
from glassine.jit.system import atomic_add, atomic_load
from glassine.jit.tensor import memory
from glassine.lower.onednn.post_ops import MOST_POST_OPS
from glassine.onednn.header import ARGUMENTS, ENUMS
from glassine.onednn.site import ALIGNMENT, NOWHERE, OPERANDS, SERVICES, WORKSPACE, Header, Request, Site

_MOST_ARGUMENTS = len(ARGUMENTS) + MOST_POST_OPS
_OUT_OF_MEMORY = ENUMS["out_of_memory"]

_SITE = dims.symbol("site", "onednn")
"""Stands for the site's address while a kernel is traced, so that equal steps share their code."""


def bound(launch: Launch, site: Site) -> Launch:
    """Tell a launch of a kernel that calls `execute` which site is its own."""
    return replace(
        launch, arguments=tuple(Resident(site) if word == _SITE else word for word in launch.arguments), keep=site
    )


def execute(operands: Sequence[Tensor], padding: Sequence[Any] = ()) -> None:
    """In a kernel: run the site's operation on these operands, unless one is empty."""
    sizes = [size for operand in operands for size in operand.shape]
    key = _stored([*sizes, *padding])
    places = _stored([0] * OPERANDS + [operand.address() for operand in operands])
    filled = number(True)
    for size in sizes:
        filled = filled & (number(size) > 0)
    with when(filled):
        spare = scratch(i64, 1 + max(2 * _MOST_ARGUMENTS, len(Request)))
        status = invoke(_execute(), _SITE, key.address(), key.shape[0], places.address(), spare.address())
        fail_if(status == _OUT_OF_MEMORY, "oneDNN ran out of memory")
        fail_if(status != 0, 'oneDNN refused it with status {}\nhint: compile with backend="jit"', status)


def _stored(values: Sequence[Any]) -> Tensor:
    words = scratch(i64, len(values))
    for index, value in enumerate(values):
        words[index] = value
    return words


class _Services:
    """The functions that a site offers, by name."""

    def __init__(self, site: Tensor) -> None:
        self._addresses = memory(site[int(Header.SERVICES)])

    def __getitem__(self, name: str) -> Number:
        return self._addresses[SERVICES.index(name)]

    def word(self, name: str, *arguments: Any) -> Number:
        return call(self[name], *arguments)

    def integer(self, name: str, *arguments: Any) -> Number:
        """Call a function that returns a C int, which leaves the upper half of the word undefined."""
        return self.word(name, *arguments).to(i32).to(i64)


@routine
def _execute(address: Number, key: Number, length: Number, places: Number, spare: Number) -> None:
    site = memory(address)
    services, users = _Services(site), site.address(int(Header.USERS))
    with forever():
        atomic_add(users, 1)
        table = memory(atomic_load(site.address(int(Header.TABLE))))
        for index in loop(table[0]):
            variant, differences = memory(table[1 + index]), variable(0)
            for word in loop(length):
                differences.set(differences | (variant[2 + word] ^ memory(key)[word]))
            with when(differences == 0):
                status = _run(services, variant, length, memory(places), memory(spare))
                atomic_add(users, -1)
                give(status)
        atomic_add(users, -1)
        status = _ask(services, memory(spare), address, key, length, places)
        with when(status != 0):
            give(status)


def _ask(services: _Services, request: Tensor, *question: Number) -> Number:
    """Have Python add a variant, and wait."""
    done = services.word("allocate_lock")
    for field, word in zip(Request, (*question, done, _OUT_OF_MEMORY), strict=True):
        request[int(field)] = word
    with when(done != 0):
        services.word("acquire_lock", done, 1)
        with when(services.word("start_new_thread", services["answer"], request.address()) != -1):
            services.word("acquire_lock", done, 1)
        services.word("release_lock", done)
        services.word("free_lock", done)
    return request[int(Request.STATUS)]


def _run(services: _Services, variant: Tensor, length: Number, places: Tensor, spare: Tensor) -> Number:
    """Make a variant's calls, with a workspace and a stream of their own and with OpenMP held to this thread."""
    block = services.word("malloc", variant[0] + ALIGNMENT)
    places[NOWHERE], places[WORKSPACE] = 0, (block + (ALIGNMENT - 1)) & -ALIGNMENT
    status, threads = variable(select(block == 0, _OUT_OF_MEMORY, 0), i64), variable(1)
    with when(services["get_threads"] != 0):
        threads.set(services.integer("get_threads"))
    with when(threads != 1):
        services.word("set_threads", 1)

    def attempt(name: str, *arguments: Any) -> None:
        with when(status == 0):
            status.set(services.integer(name, *arguments))

    spare[0] = 0  # the stream; the arguments follow it
    attempt("stream_create", spare.address(), services["engine"], ENUMS["stream_in_order"])
    position = variable(2 + length)
    for _ in loop(variant[1]):
        primitive, count = variant[position], variant[position + 1]
        for index in loop(count):
            role, layout, place, offset = (variant[position + 2 + 4 * index + word] for word in range(4))
            spare[1 + 2 * index], spare[2 + 2 * index] = role, 0
            attempt("memory_create", spare.address(2 + 2 * index), layout, services["engine"], places[place] + offset)
        attempt("primitive_execute", primitive, spare[0], count, spare.address(1))
        attempt("stream_wait", spare[0])
        for index in loop(count):
            with when(spare[2 + 2 * index] != 0):
                services.word("memory_destroy", spare[2 + 2 * index])
        position += 2 + 4 * count

    with when(spare[0] != 0):
        services.word("stream_destroy", spare[0])
    with when(threads != 1):
        services.word("set_threads", threads)
    services.word("free", block)
    return status.snapshot()
