"""The size limits of npuflow's inputs. Each is far above what real models need."""

from .errors import ErrorCode, InvalidInputError

MAX_NODES = 2_000_000
MAX_NESTING = 16
MAX_RANK = 25
MAX_WORLD_SIZE = 4096  # the ranks of a cluster of which only one is compiled and timed
MAX_SIMULATED_RANKS = 64
MAX_COLLECTIVE_TASKS = 2_000_000  # copies and notifies, over all simulated ranks
MAX_TENSOR_BYTES = 1 << 40
MAX_LAYERS = 1024
MAX_STEP_TOKENS = 1 << 20
MAX_PARALLEL_SIZE = 1024
MAX_REQUESTS = 100_000
MAX_REQUEST_TOKENS = 1 << 21  # of the input, and of the output
MAX_PROMPT_CHUNKS = 1_000_000  # the input tokens of all requests, divided by the token budget of a step
MAX_JSON_BYTES = 1 << 28
MAX_TUNED_BATCH_SIZES = 64
MAX_TUNED_CHIPS = 32
MAX_TUNED_SELECTIONS = 5000  # with --exhaustive
MAX_DISTINCT_REAL_SHAPES = 20_000


def check_limit(quantity_name: str, value: int, limit: int) -> None:
    if value > limit:
        raise InvalidInputError(
            ErrorCode.TOO_LARGE,
            f"{quantity_name} is {value:,}, and npuflow's limit is {limit:,}. Use a smaller model or input.",
        )
