"""A seeded differential fuzzer, which compares `leanops.convert` of generated blocks with the stock blocks.

Run it with `PYTHONPATH=python:tests/python/support python -m fuzzer --seeds 0 5000`.

A seed becomes a case (`cases`), whose block is written (`draft`) from `spellings` of the patterns and from `hazards`
between them. Each form of the block is run (`runs`), and what the runs saw is compared (`comparison`).
"""
