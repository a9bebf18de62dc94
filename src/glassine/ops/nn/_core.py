from glassine.ir import lookup


def __getattr__(name):
    if name.startswith("_"):
        raise AttributeError(name)
    return lambda *inputs, **attributes: lookup(name)(*inputs, **attributes)
