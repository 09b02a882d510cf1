"""Other people's kernels, in the shape of a backend, so that they can be checked or can judge."""

from __future__ import annotations

import importlib
import importlib.util
import re

from opforge.core.errors import BadInput, Unsupported, did_you_mean
from opforge.core.spelling import option
from opforge.core.system.requirements import require_recent

from ..implementation import Implementation as Implementation
from .callables import TENSORS as TENSORS
from .callables import NamedCallable as NamedCallable
from .callables import NamedFunction as NamedFunction
from .callables import tensors_of as tensors_of

# By the name under which the library is imported: our module for it, and the class there.
_CLASSES = {"torch": ("pytorch", "PyTorch"), "executorch": ("executorch", "ExecuTorch")}
LIBRARIES = tuple(_CLASSES)
JUDGES = ("reference", "torch")


def is_compiled(word: str) -> bool:
    """Whether it names a C file or a shared library."""
    return re.search(r"\.(c|dylib|so(\.\d+)*)$", word) is not None


def require_impl(word: str) -> None:
    """Refuses what can be seen to be wrong without running anybody's code."""
    if isinstance(word, NamedCallable):
        return
    if word in LIBRARIES:
        require_recent(word)
        if importlib.util.find_spec(word) is None:
            raise Unsupported(f"{word} is not installed; pip install 'opforge[{word}]' adds it")
    elif is_compiled(word):
        from .compiled_library import locate as locate_file

        locate_file(word)
    elif ":" in word or word.endswith(".py"):
        from .function import locate

        locate(word)
    else:
        forms = f"; it takes {', '.join(LIBRARIES)}, file.py:function, kernel.c or lib.so"
        hint = did_you_mean(word, LIBRARIES) or forms
        raise BadInput(f"{option('impl')} does not know '{word}'{hint}")


def require_judge(word: str) -> None:
    if ":" in word or word.endswith(".py"):
        from .function import locate

        locate(word, "against")
    elif word not in JUDGES:
        hint = (
            did_you_mean(word, JUDGES) or f"; it takes {' or '.join(JUDGES)}, or file.py:function"
        )
        raise BadInput(f"{option('against')} does not know '{word}'{hint}")
    if word in LIBRARIES:
        require_impl(word)


def load_impl(word: str) -> Implementation:
    """Imports the library or runs the user's file."""
    require_impl(word)
    if is_compiled(word):
        from .compiled import Compiled

        return Compiled(word)
    if word not in LIBRARIES:
        from .function import Function

        return Function(word)
    module, impl_class = _CLASSES[word]
    try:
        make = getattr(importlib.import_module(f".{module}", __name__), impl_class)
        impl: Implementation = make(word)
    except (ImportError, OSError) as error:
        raise Unsupported(f"cannot load {word}: {error}") from error
    return impl
