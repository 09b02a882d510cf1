"""The `opforge` command: finds the subcommand, and turns errors into messages and exit statuses."""

from __future__ import annotations

import importlib
import io
import os
import re
import sys
from collections.abc import Iterable, Sequence
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup, TyperOption

from opforge.core.errors import BadInput, ToolCrash, Unsupported
from opforge.core.spelling import ON_COMMAND_LINE
from opforge.core.system.progress import TRACKER

from .option_values import convert_plainly
from .output import complain, progress, say

# Each command's module, function and summary. Only the one that is asked for is imported.
COMMANDS = {
    "run": ("run", "run", "Run one call or a program, checked and timed."),
    "check": ("check", "check", "Check ops on drawn calls, valid and invalid."),
    "bench": ("bench", "bench", "Time a call or a workload beside other libraries."),
    "lower": ("lower", "lower", "Print a program or one call as TOSA or StableHLO."),
    "export": ("export", "export", "Write ops as C, or for PyTorch, ExecuTorch or Vulkan."),
    "new": ("new", "new", "Start an op of your own, with its reference."),
    "gen": ("gen", "gen", "Generate checks, kernels and tests from the registry."),
    "list": ("browse", "list_ops", "List the ops."),
    "show": ("browse", "show", "Show an op's schema, rules and generated source."),
    "cache": ("cache", "cache", "Show what the cache holds, or clear it."),
    "doctor": ("doctor", "doctor", "Check the compiler, the cache and the rest of the set-up."),
}
WRONG, BAD_INPUT, UNSUPPORTED = 1, 2, 3
INTERRUPTED, PIPE_CLOSED = 130, 141  # as a shell reports SIGINT and SIGPIPE

_NEGATIVE_NUMBER = re.compile(r"-(\.?\d|(inf|infinity|nan)(,|$))", re.IGNORECASE)


class _Group(TyperGroup):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        convert_plainly(self, ctx)
        return super().parse_args(ctx, args)


class _Command(TyperCommand):
    """Takes negative numbers as arguments, while any other unknown option is still an error."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        convert_plainly(self, ctx)
        take_values = {
            name
            for param in self.params
            if isinstance(param, TyperOption) and not param.is_flag
            for name in param.opts
        }
        # A leading blank hides the minus sign from the parser. Words are stripped when read.
        hidden = [
            f" {word}" if _NEGATIVE_NUMBER.match(word) and before not in take_values else word
            for before, word in zip(["", *args], args, strict=False)
        ]
        return super().parse_args(ctx, hidden)

    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            # Typer would exit 1, which means a wrong result. Python flushes stdout once more.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            raise typer.Exit(PIPE_CLOSED) from None
        except EOFError as error:  # which typer would take for the end of a prompt
            raise RuntimeError(f"EOFError: {error}") from error


def _print_version(wanted: bool) -> None:
    if wanted:
        from opforge.api.health import version

        print(f"opforge {version()}")
        raise typer.Exit


def _root(
    context: typer.Context,
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
    debug: Annotated[
        bool, typer.Option("--debug", help="Show tracebacks. It may come anywhere on the line.")
    ] = False,
) -> None:
    """Write a tensor op once; generate its kernels, shape checks and tests.

    \b
      opforge run split_with_sizes_copy 128x2304 768,768,768 dim=1
      opforge run convolution        a generated call, printed for you to edit
      opforge show gelu

    Exit status: 0 fine, 1 wrong or stale, 2 bad input, 3 unsupported.
    """
    if context.invoked_subcommand is None:
        print(context.get_help())


def _application(names: Iterable[str]) -> typer.Typer:
    application = typer.Typer(
        cls=_Group,
        rich_markup_mode=None,  # help is full of brackets, and rich is slow to import
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    )
    application.callback(invoke_without_command=True)(_root)
    for name in names:
        module, function, summary = COMMANDS[name]
        command = getattr(importlib.import_module(f".{module}", __package__), function)
        application.command(name, cls=_Command, short_help=summary)(command)
    return application


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs a command line, by default the process's own, and returns its exit status."""
    words = list(sys.argv[1:] if arguments is None else arguments)
    end = words.index("--") if "--" in words else len(words)
    debug = "--debug" in words[:end]
    words[:end] = [word for word in words[:end] if word != "--debug"]
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # the terminal may know only ASCII
    earlier = ON_COMMAND_LINE.set(True)
    # The other commands that compile have bars of their own.
    tracker = TRACKER.set(progress if words[:1] in (["run"], ["export"]) else None)
    try:
        names = words[:1] if words and words[0] in COMMANDS else COMMANDS
        command = typer.main.get_command(_application(names))
        status = int(command.main(words, prog_name="opforge", standalone_mode=False) or 0)
    except KeyboardInterrupt:
        status = INTERRUPTED
    except Exception as error:
        if debug:
            import traceback

            say(traceback.format_exc().rstrip(), stream=sys.stderr)
        message, status = _explain(error)
        complain(message)
        _drop_unwritable_output()
    finally:
        ON_COMMAND_LINE.reset(earlier)
        TRACKER.reset(tracker)
    if status == INTERRUPTED:
        from opforge.core.system.cache_upkeep import sweep_after_kill

        sweep_after_kill()  # workers were killed, perhaps while they compiled
    return status


def _drop_unwritable_output() -> None:
    """Python flushes once more as it exits, and would replace the status if that failed."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _explain(error: Exception) -> tuple[str, int]:
    match error:
        case BadInput():
            return str(error), BAD_INPUT
        case Unsupported():
            return str(error), UNSUPPORTED
        case ToolCrash():
            return str(error), WRONG
        case typer.TyperException():
            context = getattr(error, "ctx", None)
            command = context.command_path if context else "opforge"
            return f"{error.format_message()}\nSee `{command} --help`.", BAD_INPUT
        case MemoryError():
            return f"past the limit of available memory. {error}".strip(), BAD_INPUT
        case OSError(filename=name, strerror=cause) if cause:
            return (f"{name}: {cause}" if name else cause), BAD_INPUT
    return f"unexpected {type(error).__name__}: {error}\nAdd --debug to see where.", WRONG
