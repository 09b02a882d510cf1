"""The targets: for each, which template makes which file, and the helpers that they may call."""

from .body import BODY
from .c import C
from .glsl import GLSL
from .mlir import MLIR
from .python import PYTHON
from .steps import STEPS
from .tests import TESTS
from .texture import TEXTURE
from .triton import TRITON

TARGETS = (
    PYTHON,
    BODY,
    STEPS,
    C,
    GLSL,
    TEXTURE,
    TRITON,
    MLIR,
    TESTS,
)
