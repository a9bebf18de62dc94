"""The `.glassine` file: programs, packed weights and object code for several targets. `docs/format.md` specifies it.

| Module | Job |
|---|---|
| `container` | The bytes of the file: its version, its index, and checked blobs |
| `records` | A program as a table of values, under names that belong to the format |
| `reading` | Opening a file, and choosing its target for this CPU |
| `writing` | Filling a file with programs |
"""
