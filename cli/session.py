"""What surrounds every command: the libraries' settings, signals, error messages and the exit status."""

import logging
import os
import signal
import sys
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import typer

from mmtool.cli.console import LogHandler, console, say
from mmtool.core.errors import MmtoolError, UsageError, describe

FAILED, WRONG_USAGE, SOME_ERRORS, INTERRUPTED = 1, 2, 3, 130


@contextmanager
def command(*, quiet: bool, debug: bool, resumable: bool = True) -> Iterator[None]:
    _set_up_messages(quiet, debug)
    for stop in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(stop) != signal.SIG_IGN:  # as under nohup
            signal.signal(stop, signal.default_int_handler)
    try:
        yield
    except typer.Exit:
        raise
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit fails again
    except KeyboardInterrupt:
        say("Interrupted." + (" Finished work is saved: run the same command to go on." if resumable else ""), "yellow")
        raise typer.Exit(INTERRUPTED) from None
    except Exception as error:
        if debug:
            say(traceback.format_exc().rstrip())
        if isinstance(error, MmtoolError):
            say(f"Error: {error}", "red")
        elif isinstance(error, OSError) and error.errno and error.filename:
            say(f"Error: {error.filename}: {describe(error)}.", "red")
        else:
            say(f"Error: {describe(error)} ({type(error).__name__}).\nAdd --debug to see where it happened.", "red")
        raise typer.Exit(WRONG_USAGE if isinstance(error, UsageError) else FAILED) from None


def _set_up_messages(quiet: bool, debug: bool) -> None:
    log = logging.getLogger("mmtool")
    log.handlers, log.propagate = [LogHandler()], False
    log.setLevel(logging.DEBUG if debug else logging.WARNING if quiet else logging.INFO)
    defaults = {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_UPDATE_DOWNLOAD_COUNTS": "0", "TOKENIZERS_PARALLELISM": "false"}
    if not debug:
        defaults |= {"TRANSFORMERS_VERBOSITY": "error", "HF_HUB_VERBOSITY": "error", "DATASETS_VERBOSITY": "error"}
        warnings.simplefilter("ignore")
        warnings.filterwarnings("default", message=".*is registered twice")
    # The libraries' own bars are worth showing only for a slow download on a terminal.
    defaults |= {"TQDM_DELAY": "2"} if console.is_terminal and not quiet else {"HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    for name, value in defaults.items():
        os.environ.setdefault(name, value)
