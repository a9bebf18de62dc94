"""The node cases that fail on both backends, by family, with the reason. A listed case that passes fails the test."""

RANDOM_STREAM = "The expected values are draws from NumPy's global random stream."

KNOWN_FAILURES = {
    "bernoulli": {
        f"test_bernoulli{variant}{form}": RANDOM_STREAM
        for variant in ("", "_double", "_seed")
        for form in ("", "_expanded")
    },
}

BY_CHANCE = {name for name, reason in KNOWN_FAILURES["bernoulli"].items() if reason == RANDOM_STREAM}
"""Ten coin tosses now and then come out as expected, so these may pass."""
