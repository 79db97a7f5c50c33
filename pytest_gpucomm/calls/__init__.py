"""The engine that calls a library and checks the results. Both suites and the tests between hosts use it.

The engine keeps three questions apart.

- What does a call do? An `Operation` says which buffers a call takes, and which data each must hold before and after
  it. `collectives.py` and `transfers.py` define the operations.
- Which calls are made, and when? A schedule is a function that returns a list of `Batch`es. A batch names calls that
  are in flight together, their sizes and offsets, and the delays that upset their timing. A schedule depends only on
  the seed and on what the library promises, so every rank computes the same list. `schedules/` has the schedules.
- How is a call made and checked? `CallEngine` runs any list of batches: it prepares the buffers, starts the calls,
  waits for them, and checks them.

Nothing in this package imports pytest.
"""
