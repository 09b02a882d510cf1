"""`python -m opforge` is the `opforge` command."""

from .cli.main import main

if __name__ == "__main__":
    raise SystemExit(main())
