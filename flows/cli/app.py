"""Registers the commands. Each is the `handle_command` of a module, which is imported only when used."""

from typing import Annotated

from cyclopts import App, Parameter

Json = Annotated[bool, Parameter(name="--json", help="Print one JSON object, and nothing else.")]


def _get_version() -> str:
    from importlib.metadata import version

    return version("npuflow")


app = App(
    name="npuflow",
    help="Compile, verify and simulate a model for an Ascend NPU, without a card or CANN.",
    version=_get_version,
    help_format="plaintext",  # Markdown would double the time that --help takes
    # Flags keep their underscores, as ATC's do.
    default_parameter=Parameter(name_transform=str, negative=()),
)
app.command(App(name="server", help="The private Prefect server."))
app.command(App(name="cache", help="The cache of stage results."))

_COMMAND_SUMMARIES = {
    "run": "Compile a model, verify the plan and simulate it.",
    "check": "List every blocker, AI CPU fallback and layout conversion.",
    "accuracy": "Compare every layer with float32, and find a --keep_dtype list.",
    "tune": "Search for the ATC settings with the best latency, throughput or memory.",
    "llm": "Predict an LLM's latency, throughput and memory, or find its best deployment.",
    "inspect": "Show a run directory or a vendor file, or one of its tables.",
    "verify": "Check a run directory or a vendor file under every legal order.",
    "simulate": "Run a run directory's program again, or time a vendor file.",
    "replan": "Plan a vendor's compiled graph again, and compare the two plans.",
    "batch": "Run many jobs in parallel.",
    "schedule": "Run a batch on a cron schedule.",
    "diff": "Compare two runs or two batches against budgets.",
    "predict": "Predict the time of each kernel in a profiler's export.",
    "compare": "Compare a plan's kernels with a profiler's export.",
    "calibrate": "Fit the cost model to measured times.",
    "ui": "Open the Prefect UI.",
    "cache_prune": "Remove cached results by size or age.",
    "server_stop": "Stop the private Prefect server.",
}
for module, summary in _COMMAND_SUMMARIES.items():
    group, _, name = module.rpartition("_")
    (app[group] if group else app).command(f"{__package__}.{module}:handle_command", name=name, help=summary)
# Only `--help` uses this entry, because `normalize_arguments` replaces `atc` with `run` or `check`.
app.command(
    f"{__package__}.run:handle_command", name="atc", help="Run a pasted ATC command; --mode=3 checks."
)
