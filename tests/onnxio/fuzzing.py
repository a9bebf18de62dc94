"""Damaged models, which must be read or refused with a `GlassineError`, and never do anything else.

    python tests/onnxio/fuzzing.py FOLDER -max_total_time=300

runs atheris (`pip install atheris`) with its corpus in FOLDER, and keeps there one input for each kind of failure.
"""

import contextlib
import random
import sys
import traceback
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

if __name__ == "__main__":
    import resource

    import atheris

    sys.path.insert(0, str(Path(__file__).parents[1]))
    with atheris.instrument_imports(include=["glassine"]):
        import glassine.onnxio
        import glassine.passes

from generator.cases import plain_case

import glassine

NUMBERS = (
    0,
    1,
    -1,
    2,
    3,
    -2,
    5,
    7,
    8,
    9,
    16,
    64,
    1 << 20,
    (1 << 31) - 1,
    -(1 << 31),
    1 << 40,
    (1 << 63) - 1,
    -(1 << 63),
)
OPERATORS = sorted({schema.name for schema in onnx.defs.get_all_schemas()})
NESTED = """
<ir_version: 10, opset_import: ["": 17, "local": 1]>
net (float[n, 2] x, bool flag, int64 count) => (float[n, 2] y, float[m, n, 2] steps) <float[2] w = {1, 2}> {
    a = local.Scale <factor = 2.0> (x)
    b = If (flag) <
        then_branch = yes () => (float[n, 2] p) { p = Add(a, w) },
        else_branch = no () => (float[n, 2] q) { q = local.Unknown <names = ["a"]> (a) }>
    y, steps = Loop (count, flag, b) <body = turn (int64 i, bool go, float[n, 2] s) => (bool on, float[n, 2] t, u) {
        on = Identity(go)
        t = Mul(s, x)
        u = Neg(t)
    }>
}
<domain: "local", opset_import: ["": 17]>
Scale <factor> (x) => (y) { k = Constant <value_float: float = @factor> () y = Mul(x, k) }
"""


def originals(count):
    """Return small valid models, as bytes."""
    models = [onnx.parser.parse_model(NESTED), *(plain_case(seed).model for seed in range(count))]
    return [data for model in models if len(data := model.SerializeToString()) < 4096]


def damage_bytes(data, chance):
    """Overwrite, drop or repeat a few bytes."""
    at, length = chance.randrange(len(data)), chance.randint(1, 8)
    middle = chance.choice([b"", chance.randbytes(length), data[at : at + length] * 2, b"\xff" * length])
    return data[:at] + middle + data[at + length :] if chance.random() < 0.5 else _flip(data, at, chance)


def _flip(data, at, chance):
    return data[:at] + bytes([data[at] ^ 1 << chance.randrange(8)]) + data[at + 1 :]


def damage_field(data, chance):
    """Change or remove one field. The result is still well-formed protobuf, so it gets far into the reader."""
    model = onnx.ModelProto.FromString(data)
    fields = list(_fields(model))
    texts = [getattr(owner, field.name) for owner, field in fields if field.name in ("name", "op_type")]
    owner, field = chance.choice(fields)
    choices = {
        field.CPPTYPE_STRING: OPERATORS if field.name == "op_type" else ["", *texts],
        field.CPPTYPE_FLOAT: (0.0, -1.0, 1e30, float("inf"), float("nan")),
    }
    new = chance.choice(choices.get(field.cpp_type, NUMBERS))
    with contextlib.suppress(TypeError, ValueError, AttributeError):  # the field cannot hold it
        if field.name == "raw_data" and len(owner.raw_data) >= 8:
            owner.raw_data = chance.choice(NUMBERS).to_bytes(8, "little", signed=True) + owner.raw_data[8:]
        elif field.is_repeated:
            held = getattr(owner, field.name)
            at, draw = chance.randrange(len(held)), chance.random()
            if draw < 0.25:
                del held[at]
            elif draw < 0.5:
                held.append(held[at])
            else:
                held[at] = new
        elif field.message_type or chance.random() < 0.2:
            owner.ClearField(field.name)
        else:
            setattr(owner, field.name, new.encode() if field.type == field.TYPE_BYTES else new)
    return model.SerializeToString()


def _fields(message):
    for field, held in message.ListFields():
        yield message, field
        for inner in (held if field.is_repeated else [held]) if field.message_type else ():
            yield from _fields(inner)


def exercise(data):
    """Read, optimise and write a model. Return whether it was accepted."""
    try:
        glassine.onnxio.to_bytes(glassine.optimize(glassine.load(data)))
    except glassine.errors.PassError:
        raise  # a built-in pass broke
    except glassine.GlassineError:
        return False
    return True


def main():
    folder = Path(sys.argv[1])
    (folder / "corpus").mkdir(parents=True, exist_ok=True)
    for index, data in enumerate(originals(300)):
        (folder / "corpus" / f"{index}.onnx").write_bytes(data)

    def mutate(data, limit, seed):
        with contextlib.suppress(DecodeError, IndexError):
            if seed % 4:
                return damage_field(data, random.Random(seed))[:limit]
        return atheris.Mutate(data, limit)

    def attempt(data):
        try:
            exercise(data)
        except Exception as error:
            place = traceback.extract_tb((error.__cause__ or error).__traceback__)[-1]
            (folder / f"{type(error).__name__}-{Path(place.filename).stem}-{place.lineno}.onnx").write_bytes(data)

    resource.setrlimit(resource.RLIMIT_AS, (4 << 30, 4 << 30))  # so that greed raises an error, and the run goes on
    limits = ["-timeout=10", "-rss_limit_mb=4096", f"-artifact_prefix={folder}/"]
    atheris.Setup([sys.argv[0], str(folder / "corpus"), *limits, *sys.argv[2:]], attempt, custom_mutator=mutate)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
