"""The settings that hold for every session of this process."""

fallback = False
"""Whether a model that glassine refuses runs on the real package."""

strict = False
"""Whether models are compiled with `strict=True`."""

padding = "keep"
"""The `padding` with which models are compiled."""

shared_threads = 0
"""The threads of a session whose options turn `use_per_session_threads` off. 0 is every core."""
