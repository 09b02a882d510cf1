"""Where the built-in registry, the templates and the generated files are."""

from pathlib import Path

CORE = Path(__file__).resolve().parent
_PACKAGE = CORE.parent
GENERATOR = _PACKAGE / "generator"
DATA = _PACKAGE / "_data" if (_PACKAGE / "_data").is_dir() else _PACKAGE
REGISTRY = DATA / "ops.yaml"
TEMPLATES = DATA / "templates"
GENERATED = _PACKAGE / "generated"
