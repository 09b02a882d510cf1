"""Fuzzing of our parsers. Each module here, but `driver`, is one target.

A target has `probe(rng, folder)`. It makes one input from `rng`, a `random.Random`, perhaps
as a file in `folder`, and gives it to the parser. It may raise BadInput or Unsupported; any other
exception is a finding. tests/test_fuzz.py calls each target `QUICK_RUNS` times with fixed seeds.
"""
