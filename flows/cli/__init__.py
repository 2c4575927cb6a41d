"""The command line. Exit codes: 0 passed, 1 failed, 2 invalid input, 3 internal error, 4 incomplete."""

import atexit
import gc
import os
import re
import sys
from collections.abc import Sequence

from ...data.errors import CodedError, ErrorCode, InvalidInputError
from ...data.process.gc_control import freeze_imports
from .app import app

_EXIT_INTERRUPTED = 130


def discard_stdout() -> None:
    """Call after the reader has closed standard output, so that the flush at exit does not fail."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _format_validation_error(error: BaseException | None) -> str:
    """Return the message for invalid flag values, or "" if `error` has another cause."""
    from pydantic import ValidationError

    if not isinstance(error, ValidationError) or not re.search(
        r"\b(Job|LlmJob|TuneJob|Batch|Budgets|WorkerOptions)\b", error.title
    ):
        return ""
    messages = []
    for detail in error.errors():
        prefix = f"--{detail['loc'][0]}: " if detail["loc"] else ""
        messages.append(f"{prefix}{detail['msg'].removeprefix('Value error, ')}.")
    return " ".join(messages)


def _load_command(arguments: Sequence[str]) -> Sequence[str]:
    """Import the module of the command, and return `arguments` in npuflow's spelling."""
    if arguments and arguments[0] in ("run", "check", "accuracy", "compare", "tune", "atc"):
        from .atc_arguments import normalize_arguments

        arguments = normalize_arguments(arguments)
    elif arguments and arguments[0] == "llm":
        from .llm import normalize_vllm_arguments

        arguments = normalize_vllm_arguments(arguments)
    app.parse_commands(arguments)
    return arguments


def _run_command(arguments: Sequence[str]) -> int:
    from cyclopts import CycloptsError

    with freeze_imports():
        arguments = _load_command(arguments)
    try:
        return app(list(arguments), exit_on_error=False, print_error=False, result_action="return_value") or 0
    except CycloptsError as error:
        raise InvalidInputError(
            ErrorCode.BAD_FLAG, _format_validation_error(error.__cause__) or f"{error}\nSee `npuflow --help`."
        ) from error
    except ValueError as error:
        if not (problems := _format_validation_error(error)):
            raise
        raise InvalidInputError(ErrorCode.BAD_FLAG, problems) from error
    except BrokenPipeError:
        # The output of --help. A command's result keeps its exit code; see `render_result`.
        discard_stdout()
        return 0
    except OSError as error:
        prefix = f"{error.filename}: " if error.filename else ""
        advice = "Check the path, its permissions and the free space there and in NPUFLOW_HOME."
        raise InvalidInputError(
            ErrorCode.FILE_ERROR, f"{prefix}{error.strerror or error}. {advice}"
        ) from error
    except MemoryError as error:
        raise InvalidInputError(
            ErrorCode.HOST_OUT_OF_MEMORY, "This machine ran out of memory. Use smaller shapes, or no input."
        ) from error


def _report_error(error: CodedError, as_json: bool) -> int:
    from ...data.results import EXIT_INTERNAL_ERROR, EXIT_INVALID_INPUT, Result
    from .formatting import print_json

    print(f"npuflow: {error.message}", file=sys.stderr)
    if as_json:
        print_json(Result.from_error(error))
    return EXIT_INVALID_INPUT if isinstance(error, InvalidInputError) else EXIT_INTERNAL_ERROR


def execute_command(arguments: Sequence[str]) -> int:
    try:
        return _run_command(arguments)
    except KeyboardInterrupt:
        return _EXIT_INTERRUPTED
    except InvalidInputError as error:
        return _report_error(error, "--json" in arguments)
    except Exception as error:
        import traceback

        traceback.print_exc()
        return _report_error(
            CodedError(ErrorCode.INTERNAL_ERROR, f"Internal error: {error!r}"), "--json" in arguments
        )


def main() -> None:
    # The garbage collections at interpreter shutdown would add tens of milliseconds to every command.
    atexit.register(gc.freeze)
    # Otherwise pydantic reads the entry points of every installed package.
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "__all__")
    sys.exit(execute_command(sys.argv[1:]))
