"""Calls a flow for a command, on the user's Prefect API or the private server."""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, suppress
from typing import TYPE_CHECKING, NoReturn

from ...data.process.gc_control import freeze_imports
from ...data.results import EXIT_INVALID_INPUT, FlowResult
from .formatting import log_message

if TYPE_CHECKING:
    from ...tasks.execution.candidates import Evaluator


def exit_on_server_loss() -> NoReturn:
    """Exit at once, because Prefect would retry for many minutes. Every write is safe against a crash."""
    log_message(
        "npuflow: The private Prefect server was stopped. Run the command again; finished stages are cached."
    )
    os._exit(EXIT_INVALID_INPUT)


def prefetch_flow_stages(evaluate: Evaluator[object]) -> AbstractContextManager[object]:
    """Start computing the stages of a flow that the block will pass to `call_flow`."""
    with freeze_imports():
        from ...tasks.execution.prefetch import prefetch_stages
        from ..orchestration.connection import create_host_directory

    # This reports an unwritable NPUFLOW_HOME before the store fails on it.
    create_host_directory()
    return prefetch_stages(evaluate)


def call_flow[Typed: FlowResult](start_flow: Callable[[], object], result_type: type[Typed]) -> Typed:
    """Return the typed result of the flow that `start_flow` imports and calls once Prefect is configured."""
    with ExitStack() as stack:
        with freeze_imports():
            from ..orchestration.connection import connect_api

            connection = stack.enter_context(connect_api(log_message, exit_on_server_loss))
            from ..orchestration.states import FLOW_RESULT, VerdictError

        results = []
        with FLOW_RESULT.set(results), suppress(VerdictError):
            start_flow()
        (result,) = results
        assert isinstance(result, result_type) and result.flow_run_id
        return result.replace(flow_run_url=connection.get_flow_run_url(result.flow_run_id))
