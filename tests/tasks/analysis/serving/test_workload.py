import pytest

from npuflow.data.errors import InvalidInputError
from npuflow.data.options.llm import LlmJob
from npuflow.tasks.analysis.serving.workload import read_workload


def read_lengths(tmp_path, content):
    (tmp_path / "requests.csv").write_bytes(content)
    return read_workload(LlmJob(request_lengths=tmp_path / "requests.csv")).lengths


@pytest.mark.parametrize(
    "content",
    [
        b"input_tokens,output_tokens\n1200,30\n7,1\n",
        b"Requests of Monday\r\n\r\nOutput Tokens;Input Tokens\r\n30;1200\r\n;\r\n1;7\r\n",
        b'TIMESTAMP,ContextTokens,GeneratedTokens\n0,"1,200",30.0\n1,7,1\n',
        "prompt_len\toutput_len\n1200\t30\n7\t1".encode("utf-16"),
    ],
)
def test_table_variants_give_equal_lengths(tmp_path, content):
    assert read_lengths(tmp_path, content) == ((1200, 30), (7, 1))


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        (b"", "is empty"),
        (b"input_tokens,output_tokens\n", "no requests"),
        (b"input_tokens,tokens\n1,2\n", "no column output_tokens"),
        (b"input_tokens,prompt_len,output_tokens\n1,2,3\n", "both mean input_tokens"),
        (b"input_tokens,output_tokens\n5,5\n1.200,2\n", "input_tokens of request 2 is '1.200'"),
        (b"input_tokens,output_tokens\n5,0\n", "output_tokens of request 1 is '0'"),
        (b"input_tokens,output_tokens\n5\n6,6\n", "output_tokens of request 1 is ''"),
    ],
)
def test_invalid_table_is_rejected(tmp_path, content, expected_message):
    with pytest.raises(InvalidInputError, match=f"--request_lengths .*{expected_message}"):
        read_lengths(tmp_path, content)


def list_output_tokens(token_limit=10_000, **flags):
    job = LlmJob(input_tokens=100, output_tokens=50, **flags)
    return [request.output_tokens for request in read_workload(job).create_requests(job, token_limit)]


def test_only_sustained_closed_loop_varies_output_lengths():
    lengths = list_output_tokens(concurrency=8, request_count=81)
    assert (sum(lengths), min(lengths), max(lengths)) == (81 * 50, 40, 60)
    assert max(list_output_tokens(token_limit=153, concurrency=8)) == 53
    for flags in (
        {"concurrency": 1},
        {"concurrency": 8, "request_count": 8},
        {"concurrency": 8, "random_range_ratio": 0},
        {"request_rate": 3},
    ):
        assert set(list_output_tokens(**flags)) == {50}
