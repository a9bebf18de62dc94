"""The node cases that fail, by family, with the reason. A listed case that passes fails the test."""

RANDOM_STREAM = "The expected values are draws from NumPy's global random stream."
SPELLED_OUT = "The expanded graph takes Log of a sum that has rounded to 1."
HALF_ROUNDING = "Rounding to float16 after each node of the expanded graph ends just outside the tolerance."
OVERHANG = "The expected averages count cells beyond the padding, where ceil_mode lets a window overhang."
GELU_TAIL = "Native erf is good to 2e-7, which in GELU's far negative tail is more than the relative tolerance."
FFT_NOISE = "The expected values hold the rounding error of NumPy's float32 FFT, 2e-7, where the exact result is 0."

KNOWN_FAILURES = {
    "attention": {"test_attention_4d_causal_fp16_expanded": HALF_ROUNDING},
    "averagepool": {"test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": OVERHANG},
    "bernoulli": {
        f"test_bernoulli{variant}{form}": RANDOM_STREAM
        for variant in ("", "_double", "_seed")
        for form in ("", "_expanded")
    },
    "dft": {"test_dft_inverse_opset19": FFT_NOISE},
    "geglu": {
        f"test_geglu{variant}{form}": GELU_TAIL for variant in ("", "_approximate_none") for form in ("", "_expanded")
    },
    "logsoftmax": {
        f"test_logsoftmax_small_log_probability_float{bits}_axis_{axis}_expanded{version}": SPELLED_OUT
        for bits in (16, 32, 64)
        for axis in (0, 1, -1)
        for version in ("", "_ver18")
    },
}

BY_CHANCE = {*KNOWN_FAILURES["bernoulli"], *KNOWN_FAILURES["geglu"]}
"""These may pass: ten coin tosses now and then come out as expected, and the last bit of erf depends on the CPU."""


def known_failures(family, backend):
    """Return the cases of a family that fail on a backend. Compiled models round float16 only where it matters."""
    listed = KNOWN_FAILURES.get(family, {})
    if backend == "reference":
        return {name for name, reason in listed.items() if reason not in (GELU_TAIL, FFT_NOISE)}
    return {name for name, reason in listed.items() if reason != HALF_ROUNDING}
