"""The instruction set that plans are assembled into, and the one native interpreter that runs it.

An instruction is an opcode and four operands `a` to `d`, each the number of a register. Whatever the interpreter cannot
do itself, it *stops* for: it returns the instruction's position, and Python deals with it and says where to go on.
"""

from __future__ import annotations

from enum import IntEnum, auto

from glassine import dims
from glassine.dtypes import f32, i64, u8
from glassine.jit import Number, Tensor, at_least, at_most, cases, clamp, select, variable, when
from glassine.jit.control import call, forever, give
from glassine.jit.launch import routine
from glassine.jit.system import FAILURE_WORDS, atomic_load, checked, copy_bytes
from glassine.jit.tensor import memory

WORDS = 5
"""The length of an instruction."""
FINISHED = -1
NEVER = 1 << 62
"""A time, in nanoseconds, that no clock reaches."""
LOG_ENTRIES = 4096

CLOCK_CYCLES = 200_000
"""How much work passes between readings of the clock, which take some 100 cycles each."""
UNKNOWN_CYCLES = CLOCK_CYCLES // 4
"""What a launch that states no cost is taken to cost."""
POLL_CYCLES = 500


class Opcode(IntEnum):
    """What an instruction does."""

    RETURN = 0
    ADD = auto()  # a = b + c; like SUBTRACT and MULTIPLY, it stops on overflow
    SUBTRACT = auto()
    MULTIPLY = auto()
    DIVIDE = auto()  # a = b // c, rounded down, or 0 if c is 0
    MINIMUM = auto()
    MAXIMUM = auto()
    IF_ZERO = auto()  # a = c if b == 0 else d
    MOVE = auto()  # a = b
    LOAD_WORD = auto()  # a = what is at address b
    LOAD_BYTE = auto()
    COPY = auto()  # c bytes to address a from address b
    BIND = auto()  # a = b, and a new epoch begins if that changes a; stops if b is no size
    JUMP_IF_EQUAL = auto()  # to a, if b == c
    JUMP_IF_AT_MOST = auto()
    EXPECT_EQUAL = auto()  # stops unless a == b
    EXPECT_AT_MOST = auto()
    ASK = auto()  # stops
    LAUNCH = auto()  # the launch described from register a on; stops if it fails
    CALL = auto()  # the function at a, with the frame and the address of register b; stops unless it gives 0
    POLL = auto()  # stops if the run is cancelled or late, or Python is due a look at its signals
    MARK = auto()  # logs the time if there is a log; stops if a is not 0 or the log is full
    FLOAT_PRODUCT = auto()  # a = b * c, computed in float32; stops on overflow


class Fixed(IntEnum):
    """The registers that every program has."""

    EPOCH = 0  # counts changes of symbols and of arenas: within one epoch, no size or offset needs working out again
    CANCELLED = auto()
    DEADLINE = auto()
    WATCHED = auto()  # whether any step is observed or timed
    THREADS = auto()
    SCRATCH = auto()  # an arena: its address, then its capacity
    SCRATCH_CAPACITY = auto()
    STRIDE = auto()  # from one thread's scratch to the next's
    POOL = auto()
    DISPATCH = auto()
    CLOCK = auto()  # this and the next two are `host.Services`
    CLOCK_ID = auto()
    YIELD = auto()


class Frame(IntEnum):
    """The words that belong to one thread of interpretation."""

    REGISTERS = 0
    INSTRUCTIONS = auto()
    THREADS = auto()  # how many a launch may use
    LANE = auto()  # whose scratch is the first that it uses
    BUDGET = auto()  # cycles until the clock is read
    PERIOD = auto()  # how long Python may be kept from its signals
    DUE = auto()  # when that period ends, or 0 if it has not begun
    LOG = auto()  # the address of pairs of a position and a time, or 0
    LOGGED = auto()
    SECONDS = auto()  # room for a timespec
    NANOSECONDS = auto()


class Described(IntEnum):
    """The registers that describe a launch."""

    CODE = 0
    ITERATIONS = auto()
    COST = auto()
    FAILURE = 3
    BLOCK = FAILURE + FAILURE_WORDS


def now(registers: Tensor, timespec: Number) -> Number:
    """Read the monotonic clock, in nanoseconds, through the two words at `timespec`."""
    clock_id, words = registers[Fixed.CLOCK_ID], memory(timespec)
    call(registers[Fixed.CLOCK], select(clock_id < 0, timespec, clock_id), timespec)
    with when(clock_id < 0):  # see `host.Services`
        ticks, per_second = words[0], -clock_id
        words[0], words[1] = ticks // per_second, ticks % per_second * 1_000_000_000 // per_second
    return words[0] * 1_000_000_000 + words[1]


def cycles(launch: Tensor) -> Number:
    """Estimate the work of a described launch."""
    cost = launch[Described.COST]
    return clamp(launch[Described.ITERATIONS], 0, 1 << 24) * select(cost > 0, at_most(cost, 1 << 24), UNKNOWN_CYCLES)


@routine
def interpret(address: Number, start: Number) -> None:
    """Run instructions from `start` in the frame at `address`. Give the position of one that stops, or `FINISHED`."""
    frame = memory(address)
    r, instructions = memory(frame[Frame.REGISTERS]), memory(frame[Frame.INSTRUCTIONS])
    with when(start == 0):
        frame[Frame.BUDGET] = frame[Frame.DUE] = 0
    following = variable(start)
    with forever():
        position = following.snapshot()
        following += 1
        opcode, a, b, c, d = (instructions[position * WORDS + word] for word in range(WORDS))

        def stop_if(condition: Number, position: Number = position) -> None:
            with when(condition):
                give(position)

        for case in cases(opcode, list(Opcode)):
            match case:
                case Opcode.RETURN:
                    give(FINISHED)
                case Opcode.ADD | Opcode.SUBTRACT | Opcode.MULTIPLY:
                    r[a], overflow = checked(Opcode(case).name[:3].lower(), r[b], r[c])
                    stop_if(overflow)
                case Opcode.DIVIDE:
                    stop_if((r[b] == -(1 << 63)) & (r[c] == -1))
                    r[a] = _floor_divide(r[b], r[c])
                case Opcode.FLOAT_PRODUCT:
                    product = r[b].to(f32) * r[c].to(f32)
                    stop_if(abs(product) >= 2.0**63)
                    r[a] = product.to(i64)
                case Opcode.MINIMUM:
                    r[a] = at_most(r[b], r[c])
                case Opcode.MAXIMUM:
                    r[a] = at_least(r[b], r[c])
                case Opcode.IF_ZERO:
                    r[a] = select(r[b] == 0, r[c], r[d])
                case Opcode.MOVE:
                    r[a] = r[b]
                case Opcode.LOAD_WORD:
                    r[a] = memory(r[b])[0]
                case Opcode.LOAD_BYTE:
                    r[a] = memory(r[b], u8)[0].to(i64)
                case Opcode.COPY:
                    copy_bytes(r[a], r[b], at_least(r[c], 0))
                    frame[Frame.BUDGET] -= r[c] >> 3
                case Opcode.BIND:
                    stop_if((r[b] < 0) | (r[b] > dims.MAX_SIZE))
                    with when(r[a] != r[b]):
                        r[a] = r[b]
                        r[Fixed.EPOCH] += 1
                case Opcode.JUMP_IF_EQUAL | Opcode.JUMP_IF_AT_MOST:
                    with when(r[b] == r[c] if case == Opcode.JUMP_IF_EQUAL else r[b] <= r[c]):
                        following.set(r[a])
                case Opcode.EXPECT_EQUAL:
                    stop_if(r[a] != r[b])
                case Opcode.EXPECT_AT_MOST:
                    stop_if(r[a] > r[b])
                case Opcode.ASK:
                    give(position)
                case Opcode.LAUNCH:
                    stop_if(_launch(frame, r, memory(r.address(a))))
                case Opcode.CALL:
                    stop_if(call(r[a], address, r.address(b)) != 0)
                case Opcode.POLL:
                    stop_if(_poll(frame, r))
                case Opcode.MARK:
                    with when(frame[Frame.LOG] != 0):
                        stop_if(_log(frame, r, position))
                    stop_if(r[a] != 0)


def _floor_divide(a: Number, b: Number) -> Number:
    divisor = select(b == 0, 1, b)
    rounded_up = (a % divisor != 0) & ((a ^ divisor) < 0)
    return select(b == 0, 0, a // divisor - rounded_up.to(i64))


def _launch(frame: Tensor, r: Tensor, launch: Tensor) -> Number:
    """Run a launch on the pool, and say whether it failed."""
    launch[Described.FAILURE] = 0
    job = launch[Described.CODE], launch.address(Described.BLOCK), launch[Described.ITERATIONS], launch[Described.COST]
    scratch = r[Fixed.SCRATCH] + frame[Frame.LANE] * r[Fixed.STRIDE]
    call(r[Fixed.DISPATCH], r[Fixed.POOL], frame[Frame.THREADS], *job, scratch, r[Fixed.STRIDE])
    frame[Frame.BUDGET] -= cycles(launch)
    return launch[Described.FAILURE] != 0


def _poll(frame: Tensor, r: Tensor) -> Number:
    """Say whether Python must have a look at the run."""
    wanted = variable(atomic_load(r.address(Fixed.CANCELLED)) != 0)
    frame[Frame.BUDGET] -= POLL_CYCLES
    with when(frame[Frame.BUDGET] <= 0):
        time = now(r, frame.address(Frame.SECONDS))
        due = select(frame[Frame.DUE] == 0, time + frame[Frame.PERIOD], frame[Frame.DUE])
        ringing = time >= at_most(due, r[Fixed.DEADLINE])
        frame[Frame.DUE], frame[Frame.BUDGET] = select(ringing, 0, due), select(ringing, 0, CLOCK_CYCLES)
        wanted.set(wanted | ringing)
    return wanted


def _log(frame: Tensor, r: Tensor, position: Number) -> Number:
    """Note the time, and say whether the log is full."""
    log, count = memory(frame[Frame.LOG]), frame[Frame.LOGGED]
    log[2 * count], log[2 * count + 1] = position, now(r, frame.address(Frame.SECONDS))
    frame[Frame.LOGGED] = count + 1
    return count + 1 == LOG_ENTRIES
