"""The output directory of `llm`."""

import json

from ....data.options.llm import LlmJob
from ....data.storage.run_directory import REPORT, SUMMARY, create_timestamped_directory
from ....data.storage.user_files import write_user_files
from .page import render_llm_page
from .results import LlmResult


def write_output[Typed: LlmResult](job: LlmJob, result: Typed) -> Typed:
    """Return `result` with the path of its directory."""
    directory = (job.output or create_timestamped_directory(f"{job.model_name}-llm")).resolve()
    with write_user_files(directory, job.overwrite) as transaction:
        (transaction.staging_directory / SUMMARY).write_text(json.dumps(result.to_dict(), indent=1), "utf-8")
        (transaction.staging_directory / REPORT).write_bytes(render_llm_page(result, job.model_name))
    return result.replace(output_directory=str(directory))
