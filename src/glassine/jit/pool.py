"""The one thread pool, which all models share.

A job is a kernel's range of iterations, cut into tasks. Each thread gets a contiguous share, so that it meets the same
data from step to step, and steals from the far end of the others' shares when its own runs out. A share is one word,
claimed from by compare-and-swap, and a thread reads the job only after it has claimed a task of it. So a job ends when
its tasks are done, whoever did them: a worker that is asleep or paused holds up nothing but a task that it has begun.

The pool serves one job at a time. A caller that finds it busy does its own work alone.
"""

from __future__ import annotations

import ctypes
import os
import threading
from typing import Any

import numpy as np

from glassine.dtypes import i64
from glassine.jit.compiler import Code
from glassine.jit.control import branch, call, forever, give, loop, variable, when
from glassine.jit.launch import routine
from glassine.jit.numbers import Number, at_least, at_most, clamp, select
from glassine.jit.system import atomic_add, atomic_load, atomic_store, atomic_swap, compare_and_swap, relax
from glassine.jit.tensor import Tensor, memory

MAX_THREADS = 256
SHARED_CYCLES = 12_000
"""Cheaper jobs stay on the caller: handing over costs about a microsecond, and moves the data to another cache."""
WAKE_CYCLES = 60_000
"""Cheaper jobs do not wake a sleeping worker, which would come too late."""
TASK_CYCLES = 4_000
TASKS_PER_THREAD = 64
SPINS = 1_000
"""How often a thread polls before it sleeps: some 20 µs, which bridges the serial steps of a run.

Four times as many cost a tenth of the speed when another process wants one of the cores (`benchmarks server`).
"""

# The pool's memory, in words. What different threads write lies in different cache lines.
_LINE = 16
_BUSY, _ACQUIRE, _RELEASE = 0, 1, 2
_CODE, _BLOCK, _ITERATIONS, _TASKS, _SCRATCH, _STRIDE = range(_LINE, _LINE + 6)
_PENDING = 2 * _LINE
_STATES = 3 * _LINE
_SHARE, _ASLEEP, _LOCK, _POOL, _INDEX = range(5)  # of a thread's state; thread 0 is the caller
# A share is the next task, the end of its tasks and the job's thread count, in fields of this many bits.
_FIELD = 20


def _state_of(pool: Tensor, index: Any) -> Tensor:
    return memory(pool.address(_STATES + index * _LINE))


def _fields(share: Number) -> list[Number]:
    return [(share >> (field * _FIELD)) & ((1 << _FIELD) - 1) for field in range(3)]


def _has_tasks(state: Tensor) -> Number:
    first, end, _ = _fields(atomic_load(state.address(_SHARE)))
    return first < end


def _wake(pool: Tensor, state: Tensor) -> None:
    with when(atomic_load(state.address(_ASLEEP)) != 0), when(atomic_swap(state.address(_ASLEEP), 0) != 0):
        call(pool[_RELEASE], state[_LOCK])


def _wait(pool: Tensor, state: Tensor, ready: Any) -> None:
    """Spin, then sleep, until `ready()`. Whoever clears the thread's asleep flag must release its lock once."""
    spins = variable(0)
    with forever() as leave:
        leave(ready())
        relax()
        spins += 1
        with when(spins > SPINS):
            spins.set(0)
            atomic_store(state.address(_ASLEEP), 1)
            with when(ready()):
                leave(atomic_swap(state.address(_ASLEEP), 0) != 0)
            call(pool[_ACQUIRE], state[_LOCK], 1)


def _work(pool: Tensor, me: Any, threads: Number) -> None:
    """Do tasks until none is left to claim."""
    for turn in loop(threads):
        share = _state_of(pool, (me + turn) % threads).address(_SHARE)
        with forever() as leave:
            seen = atomic_load(share)
            first, end, job_threads = _fields(seen)
            leave((first >= end) | (job_threads <= me))
            # The owner takes a quarter of what is left at a time; a thief takes one task.
            count = select(turn == 0, at_least((end - first) >> 2, 1), 1)
            with when(compare_and_swap(share, seen, select(turn == 0, seen + count, seen - (1 << _FIELD)))):
                task = select(turn == 0, first, end - 1)
                each, extra = pool[_ITERATIONS] // pool[_TASKS], pool[_ITERATIONS] % pool[_TASKS]
                begin, stop = (t * each + at_most(t, extra) for t in (task, task + count))
                call(pool[_CODE], pool[_BLOCK], begin, stop, pool[_SCRATCH] + me * pool[_STRIDE])
                with when(atomic_add(pool.address(_PENDING), -count) == count):
                    _wake(pool, _state_of(pool, 0))


@routine
def serve(address: Number) -> None:
    """Run the main loop of the worker whose state is at `address`."""
    state = memory(address)
    pool = memory(state[_POOL])
    with forever():
        _wait(pool, state, lambda: _has_tasks(state))
        _work(pool, state[_INDEX], _fields(atomic_load(state.address(_SHARE)))[2])


@routine
def dispatch(
    address: Number, threads: Number, code: Number, block: Number, iterations: Number, cost: Number, scratch: Number,
    stride: Number,
) -> None:  # fmt: skip
    """Run `iterations` of a kernel on up to `threads` threads. Thread t gets the scratch at `scratch + t * stride`."""
    pool = memory(address)
    with when(iterations <= 0):
        give()
    cycles = at_most(iterations, 1 << 30) * clamp(cost, 0, 1 << 30)
    threads = at_most(at_most(threads, iterations), cycles // (SHARED_CYCLES // 2))
    shared = variable(False)
    with when(threads > 1):
        shared.set(compare_and_swap(pool.address(_BUSY), 0, 1))
    with when(stride > 0):
        for thread in loop(select(shared, threads, 1)):
            memory(scratch + thread * stride)[0] = 0  # see `memo`
    for sharing in branch(shared):
        if not sharing:
            call(code, block, 0, iterations, scratch)
            continue
        tasks = at_most(clamp(cycles // TASK_CYCLES, threads, threads * TASKS_PER_THREAD), iterations)
        job = {_CODE: code, _BLOCK: block, _ITERATIONS: iterations, _TASKS: tasks, _SCRATCH: scratch, _STRIDE: stride}
        for word, value in {**job, _PENDING: tasks}.items():
            pool[word] = value
        for thread in loop(threads):
            first, end = thread * tasks // threads, (thread + 1) * tasks // threads
            state = _state_of(pool, thread)
            atomic_store(state.address(_SHARE), first | (end << _FIELD) | (threads << 2 * _FIELD))
            with when(cycles >= WAKE_CYCLES):
                _wake(pool, state)
        _work(pool, 0, threads)
        _wait(pool, _state_of(pool, 0), lambda: atomic_load(pool.address(_PENDING)) == 0)
        atomic_store(pool.address(_BUSY), 0)


class Pool:
    """The pool's memory and its workers: native threads that never touch the interpreter.

    Threads and locks come from CPython's own portable layer, whose functions need no GIL.
    """

    def __init__(self) -> None:
        words = _STATES + MAX_THREADS * _LINE
        # Never freed, since workers may read it until the process ends.
        block = _python("PyMem_RawMalloc", ctypes.c_void_p, ctypes.c_size_t)(8 * (words + _LINE))
        self.address: int = block + -block % (8 * _LINE)
        self._words = np.frombuffer(memoryview((ctypes.c_int64 * words).from_address(self.address)), i64.numpy)
        self.reset()

    def reset(self) -> None:
        """Forget all workers and any job, as a forked child must."""
        self.threads = 0
        self._lock = threading.Lock()
        self._words[:] = 0
        for word, name in ((_ACQUIRE, "PyThread_acquire_lock"), (_RELEASE, "PyThread_release_lock")):
            self._words[word] = ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p).value

    def reserve(self, threads: int, worker: Code | None = None) -> None:
        """Start enough workers for jobs of `threads` threads, the caller included. Call it before `dispatch`.

        `worker` is the code of `serve`, if the caller has it compiled already.
        """
        if threads <= self.threads:
            return
        with self._lock:
            for index in range(self.threads, min(threads, MAX_THREADS)):
                lock = _python("PyThread_allocate_lock", ctypes.c_void_p)()
                _python("PyThread_acquire_lock", ctypes.c_int, ctypes.c_void_p, ctypes.c_int)(lock, 1)
                state = _STATES + index * _LINE
                self._words[[state + _LOCK, state + _POOL, state + _INDEX]] = lock, self.address, index
                if index:  # if the system refuses a thread, the others steal its share
                    start = _python("PyThread_start_new_thread", ctypes.c_ulong, ctypes.c_void_p, ctypes.c_void_p)
                    start((worker or serve()).pin(), self.address + 8 * state)
                self.threads = index + 1


def _python(name: str, result: Any, *parameters: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, *parameters)((name, ctypes.pythonapi))


pool = Pool()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=pool.reset)
