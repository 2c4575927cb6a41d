"""The requests of a workload: their lengths, and their arrival times."""

import re
from itertools import accumulate, cycle, islice
from pathlib import Path
from random import Random
from typing import NamedTuple

from ....data.errors import ErrorCode, InvalidInputError
from ....data.limits import MAX_REQUEST_TOKENS, MAX_REQUESTS, check_limit
from ....data.options.llm import LlmJob
from .scheduler import Request

_DEFAULT_INPUT_TOKENS, _DEFAULT_OUTPUT_TOKENS = 1024, 256
_REQUESTS_PER_CLIENT, _POISSON_REQUEST_COUNT = 10, 1000
_OUTPUT_SPREAD = 0.2
# The names that vLLM's benchmarks and the public traces use, without case and separators.
_COLUMN_NAMES = {
    "input_tokens": r"(input|prompt|request|context)(tokens?|lens?|lengths?)|isl",
    "output_tokens": r"(output|completion|response|generated)(tokens?|lens?|lengths?)|osl",
}
_INTEGER = re.compile(r"(?P<grouped>\d{1,3}(?:[, \u00a0\u202f']\d{3})+)|(?P<plain>\d{1,12})(?:[.,]00?)?")

Lengths = tuple[int, int]
"""The input tokens and the output tokens of a request."""


class Workload(NamedTuple):
    """The lengths of the requests. They do not depend on the load, so a search compiles one set of plans."""

    lengths: tuple[Lengths, ...]  # repeated in this order
    range_ratio: float = 0.0
    is_table: bool = False

    def _get_range(self, token_count: int) -> tuple[int, int]:
        deviation = int(token_count * self.range_ratio)
        return token_count - deviation, token_count + deviation

    @property
    def shortest_prompt(self) -> int:
        return self._get_range(min(input_tokens for input_tokens, _ in self.lengths))[0]

    @property
    def longest_prompt(self) -> int:
        return self._get_range(max(input_tokens for input_tokens, _ in self.lengths))[1]

    @property
    def longest_request(self) -> int:
        return sum(self._get_range(token_count)[1] for token_count in max(self.lengths, key=sum))

    @property
    def mean_lengths(self) -> tuple[float, float]:
        input_total, output_total = map(sum, zip(*self.lengths, strict=True))
        return input_total / len(self.lengths), output_total / len(self.lengths)

    def count_requests(self, job: LlmJob) -> int:
        if job.request_count or self.is_table:
            return job.request_count or len(self.lengths)
        if job.request_rate:
            return _POISSON_REQUEST_COUNT
        return min(_REQUESTS_PER_CLIENT * (job.concurrency or 1), MAX_REQUESTS)

    def is_static_batch(self, job: LlmJob) -> bool:
        return not job.request_rate and self.count_requests(job) <= (job.concurrency or 1)

    def _desynchronize_clients(
        self, requests: list[Request], token_limit: int, group_size: int, rng: Random
    ) -> None:
        """Vary the output lengths, and keep their sum.

        With equal lengths the clients would finish and prefill together in every round, as real ones do not.
        """
        input_tokens, output_tokens = self.lengths[0]
        spread = min(int(_OUTPUT_SPREAD * output_tokens), token_limit - input_tokens - output_tokens)
        for start in range(0, len(requests) - 2 * group_size + 1, 2 * group_size):
            deviation = rng.randint(-spread, spread)
            for index in range(start, start + group_size):
                requests[index].output_tokens += deviation
                requests[index + group_size].output_tokens -= deviation

    def create_requests(
        self, job: LlmJob, token_limit: int, independent_replica_count: int = 1
    ) -> list[Request]:
        """No request exceeds `token_limit`. In a closed loop, the simulation sets the arrival times.

        Independent replicas get equal output lengths, so that only one of them is simulated.
        """
        rng, lengths = Random(job.seed), islice(cycle(self.lengths), self.count_requests(job))
        if self.range_ratio:
            lengths = ([rng.randint(*self._get_range(count)) for count in pair] for pair in lengths)
        requests = [Request(input_tokens, output_tokens) for input_tokens, output_tokens in lengths]
        if job.request_rate:
            intervals_us = (1e6 * rng.expovariate(job.request_rate) for _ in requests[1:])
            for request, arrival_us in zip(requests, accumulate(intervals_us, initial=0.0), strict=True):
                request.arrival_us = arrival_us
        elif (
            job.random_range_ratio is None
            and not self.is_table
            and 1 < (job.concurrency or 1) < len(requests)
        ):
            self._desynchronize_clients(requests, token_limit, independent_replica_count, rng)
        return requests


def _create_table_error(path: Path, problem: str) -> InvalidInputError:
    return InvalidInputError(ErrorCode.BAD_REQUEST_LENGTHS, f"--request_lengths {path}: {problem}")


def _parse_token_count(path: Path, column: str, row_number: int, cell: object) -> int:
    match = _INTEGER.fullmatch(str(cell).strip())
    token_count = int(re.sub(r"\D", "", match["grouped"] or match["plain"])) if match else 0
    if not 1 <= token_count <= MAX_REQUEST_TOKENS:
        raise _create_table_error(
            path,
            f"{column} of request {row_number} is {cell or ''!r}. "
            f"Write an integer from 1 to {MAX_REQUEST_TOKENS:,}, or remove the row.",
        )
    return token_count


def _read_lengths(path: Path) -> tuple[Lengths, ...]:
    from ..predict.files import read_table

    advice = "Give a CSV or Parquet table with the columns input_tokens and output_tokens, a row per request."
    try:
        table = read_table(path)
    except InvalidInputError as error:
        cause = error.message.removeprefix(str(path)).lstrip(": ").rpartition(". ")[0]
        raise _create_table_error(path, f"{cause}. {advice}") from error
    check_limit(f"The number of requests in {path}", table.num_rows, MAX_REQUESTS)
    columns = []
    for column, pattern in _COLUMN_NAMES.items():
        names = [
            name for name in table.column_names if re.fullmatch(pattern, re.sub(r"[\W_]", "", name.lower()))
        ]
        if len(names) != 1:
            problem = f"{' and '.join(names)} both mean {column}" if names else f"it has no column {column}"
            raise _create_table_error(path, f"{problem}. {advice}")
        cells = enumerate(table[names[0]].to_pylist(), 1)
        columns.append([_parse_token_count(path, names[0], row_number, cell) for row_number, cell in cells])
    if not table.num_rows:
        raise _create_table_error(path, f"it has no requests. {advice}")
    return tuple(zip(*columns, strict=True))


def read_workload(job: LlmJob) -> Workload:
    if job.request_lengths:
        return Workload(_read_lengths(job.request_lengths)[: job.request_count], is_table=True)
    lengths = job.input_tokens or _DEFAULT_INPUT_TOKENS, job.output_tokens or _DEFAULT_OUTPUT_TOKENS
    return Workload((lengths,), job.random_range_ratio or 0.0)
