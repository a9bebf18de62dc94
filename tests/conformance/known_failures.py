"""The node cases that fail on both backends, by family, with the reason. A listed case that passes fails the test."""

RANDOM_STREAM = "The expected values are draws from NumPy's global random stream."
SPELLED_OUT = "The expanded graph takes Log of a sum that has rounded to 1."
HALF_ROUNDING = "Rounding to float16 after each node of the expanded graph ends just outside the tolerance."
OVERHANG = "The expected averages count cells beyond the padding, where ceil_mode lets a window overhang."

KNOWN_FAILURES = {
    "attention": {"test_attention_4d_causal_fp16_expanded": HALF_ROUNDING},
    "averagepool": {"test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": OVERHANG},
    "bernoulli": {
        f"test_bernoulli{variant}{form}": RANDOM_STREAM
        for variant in ("", "_double", "_seed")
        for form in ("", "_expanded")
    },
    "logsoftmax": {
        f"test_logsoftmax_small_log_probability_float{bits}_axis_{axis}_expanded{version}": SPELLED_OUT
        for bits in (16, 32, 64)
        for axis in (0, 1, -1)
        for version in ("", "_ver18")
    },
}

BY_CHANCE = set(KNOWN_FAILURES["bernoulli"])
"""Ten coin tosses now and then come out as expected, so these may pass."""
