"""Small registries for tests."""

import textwrap

import opforge


def write(folder, text, name="my_ops.yaml"):
    path = folder / name
    path.write_text(textwrap.dedent(text).lstrip("\n"))
    return path


def load(folder, text):
    return opforge.load(write(folder, text))
