"""The inputs of one `llm` command, and the cached evaluation of its deployments."""

from functools import partial

from ....data.chips.profiles import load_chip
from ....data.errors import ErrorCode, InvalidInputError
from ....data.options.llm import LlmJob, select_expansion_mode
from ....data.options.parallelism import Parallelism
from ....data.results import BUDGET_CHECK, ORDERING_CHECK, SkippedCheck
from ....data.storage.store import Store
from ...execution.candidates import CandidatePool, run_analysis
from ...execution.request import StageRunner
from ...ingest.frontends.huggingface.config import read_model_config
from ...partition.splits import check_split
from ...report.text import format_count
from .arguments import format_vllm_command, list_flags
from .evaluation import (
    Evaluation,
    SmallestDeployment,
    create_finding,
    evaluate_deployment,
    evaluate_smallest_deployment,
)
from .results import Deployment, LlmResult, Point, describe_deployment
from .text import format_deployment
from .workload import read_workload

_MEMORY_CHECK, _TIMING_CHECK = "device memory", "timing"
_CAPACITY_MARGIN = 0.9  # for the error of the predicted capacity
# What these flags mean is in the other arguments of an evaluation, or does not affect it.
_UNKEYED_FLAGS = {
    "model": None,
    "output": None,
    "overwrite": False,
    "request_lengths": None,
    "soc_version": "",
}


class LlmInputs:
    """The constructor reads every file, and rejects invalid input."""

    def __init__(self, job: LlmJob) -> None:
        if not job.model:
            raise InvalidInputError(
                ErrorCode.BAD_FLAG, "MODEL is missing. Give a config.json, or its directory."
            )
        self.job, self.chip = job, load_chip(job.soc_version)
        self.config, self.workload = read_model_config(job.model), read_workload(job)
        self.expansion_mode = select_expansion_mode(job, self.chip.family)
        self.request_tokens = job.max_model_len or self.workload.longest_request
        if self.request_tokens < self.workload.longest_request:
            raise InvalidInputError(
                ErrorCode.BAD_FLAG,
                f"--max_model_len is {job.max_model_len:,}, and the longest request has "
                f"{self.workload.longest_request:,} tokens. Raise it, or remove it.",
            )
        if not job.search:
            check_split(self.config, job.parallelism)

    def evaluate_job(self, job: LlmJob, runner: StageRunner, store: Store) -> Evaluation:
        """`job` is that of the command, or one deployment of its search."""
        sweeps_concurrency = self.job.search and not (job.concurrency or job.request_rate)
        keyed_job = job.model_copy(update=_UNKEYED_FLAGS)
        evaluate = partial(evaluate_deployment, self.config, keyed_job, self.workload, sweeps_concurrency)
        label = format_deployment(describe_deployment(job, self.config.quantization))
        return run_analysis(label, evaluate, Evaluation, self.chip, runner, store)

    def add_commands[Typed: Deployment](self, deployment: Typed, job: LlmJob) -> Typed:
        """Add the command lines of `job`, with the split and the concurrency of `deployment`."""
        changes = {name: getattr(deployment, name) for name in Parallelism._fields}
        # vLLM does not start unless its KV cache holds one request of --max-model-len tokens.
        model_len = self.request_tokens
        if isinstance(deployment, Point):
            changes["concurrency"] = deployment.concurrency
            if not job.max_model_len:
                capacity = int(_CAPACITY_MARGIN * deployment.kv_cache_tokens)
                model_len = max(model_len, min(capacity, self.config.max_position_embeddings or 0))
        job = job.model_copy(update=changes)
        uses_aiv = self.expansion_mode == "aiv" and deployment.device_count > 1
        return deployment.replace(
            flags=list_flags(job),
            vllm_command=format_vllm_command(job, model_len),
            vllm_environment={"HCCL_OP_EXPANSION_MODE": "AIV"} if uses_aiv else {},
        )

    def find_smallest_deployment(self, job: LlmJob, pool: CandidatePool) -> tuple[Deployment | None, str]:
        """Return the smallest deployment that fits with the quantization of `job`, and advice."""
        keyed_job = job.model_copy(update=_UNKEYED_FLAGS)
        evaluate = partial(evaluate_smallest_deployment, self.config, keyed_job, self.request_tokens)
        (result,) = pool.evaluate_candidates(
            [partial(run_analysis, "smallest deployment", evaluate, SmallestDeployment, self.chip)]
        )
        if not (deployment := result.deployment):
            return None, "No split was found that fits. Use --quantization, shorter requests or another chip."
        split_flags = list_flags(LlmJob(**{name: getattr(deployment, name) for name in Parallelism._fields}))[
            2:
        ]
        count = format_count(deployment.device_count, "device")
        advice = f"The smallest deployment that fits has {count}: {' '.join(split_flags)}."
        return self.add_commands(deployment, job), advice

    def describe_result(self, is_timed: bool) -> LlmResult:
        """Return the fields, checks and findings that do not depend on the deployment."""
        job, position_limit = self.job, self.config.max_position_embeddings
        findings, checks = [], [_MEMORY_CHECK]
        skipped = [
            SkippedCheck(check="numerics", reason="`llm` reads no weights. `npuflow run` computes logits.")
        ]
        if position_limit and self.request_tokens > position_limit:
            message = (
                f"A request has {self.request_tokens:,} tokens, and max_position_embeddings is "
                f"{position_limit:,}. vLLM rejects it unless the model's rope scaling is extended."
            )
            findings.append(create_finding(ErrorCode.CONTEXT_TOO_LONG, "warning", message))
        if is_timed:
            checks += [ORDERING_CHECK, _TIMING_CHECK]
            if job.max_tpot_ms and all(output_tokens == 1 for _, output_tokens in self.workload.lengths):
                reason = "--max_tpot_ms needs a request with more than one output token."
                skipped.append(SkippedCheck(check=BUDGET_CHECK, reason=reason))
            elif job.max_ttft_ms or job.max_tpot_ms:
                checks.append(BUDGET_CHECK)
        input_tokens, output_tokens = self.workload.mean_lengths
        return LlmResult(
            model=str(job.model),
            chip=self.chip.name,
            input_tokens=input_tokens,
            output_tokens=output_tokens,
            max_ttft_ms=job.max_ttft_ms,
            max_tpot_ms=job.max_tpot_ms,
            shortfall_bytes=None,
            smallest_deployment=None,
            checks=tuple(checks),
            skipped=tuple(skipped),
            findings=tuple(findings),
        )
