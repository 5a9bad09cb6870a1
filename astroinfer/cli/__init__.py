"""The command line. Commands import their work when called, so ``--help`` is instant."""

import gc
import io
import os
import sys
from contextlib import suppress
from importlib import import_module
from pkgutil import iter_modules

import click

from astroinfer.cli.output import BAD_INPUT
from astroinfer.errors import InputError
from astroinfer.files import track_inputs
from astroinfer.runtime.scope import claim_process


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="astroinfer")
def cli() -> None:
    """Bayesian inference and observation planning for astronomers.

    Exit status: 0 done, 2 bad input, 3 ran but did not converge.
    """


for module in iter_modules(__path__):
    for command in getattr(import_module(f"{__name__}.{module.name}"), "COMMANDS", ()):
        cli.add_command(command)


def main() -> None:
    """Run a command; bad input gets one message and no traceback."""
    # Our matrices are small, so BLAS's idle threads would only use CPU time that the chains need.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    gc.set_threshold(200_000)  # imports and tracing make many long-lived objects
    claim_process()
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # the locale's encoding may lack a label's characters
            stream.reconfigure(errors="backslashreplace")
    try:
        with track_inputs():
            cli(prog_name="astroinfer")
    except InputError as error:
        _exit_with_error(str(error))
    except OSError as error:
        subject = error.filename or "Input or output failed"
        _exit_with_error(f"{subject}: {error.strerror or error}. Check the path and the free disk space.")
    except MemoryError:
        _exit_with_error("Out of memory. Use fewer rows or a lower --ess, or a machine with more memory.")
    finally:
        gc.freeze()  # skips the garbage collection at exit


def _exit_with_error(message: str) -> None:
    """Print `message` and exit with status 2, even if standard output or standard error is unwritable."""
    with suppress(OSError):
        click.echo(f"Error: {message}", err=True)
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:  # the interpreter's final flush would fail again
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    sys.exit(BAD_INPUT)
