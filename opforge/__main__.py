"""Starts the `opforge` command, which `python -m opforge` is too."""

import gc


def start() -> int:
    # Modules live as long as the process, so the cycle collector need never visit them.
    gc.disable()
    from .cli.main import main

    gc.freeze()
    gc.enable()
    return main()


if __name__ == "__main__":
    raise SystemExit(start())
