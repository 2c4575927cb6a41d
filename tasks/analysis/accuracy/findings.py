"""Builds the findings and the skipped checks of an accuracy comparison."""

from collections.abc import Iterator

from ....data.errors import ErrorCode
from ....data.results import ACCURACY_CHECK
from ....data.storage.run_directory import KEEP_DTYPE_FILE
from ....data.tables.findings import Finding, Skipped
from .analyzer import AccuracyAnalyzer, Evaluation
from .keep_dtype_search import KeepDtypeResult

_SMALL_MODEL_NODE_COUNT = 20  # up to this size, any list covers a large part of the model
_MAX_LISTED_NAMES = 5


def _format_names(names: list[str]) -> str:
    omitted_count = len(names) - _MAX_LISTED_NAMES
    listed_names = ", ".join(map(repr, names[:_MAX_LISTED_NAMES]))
    return f"{listed_names} and {omitted_count:,} more" if omitted_count > 0 else listed_names


def _describe_latency(baseline: Evaluation, result: KeepDtypeResult) -> str:
    before_us, after_us = baseline.latency_us, result.evaluation.latency_us
    if not before_us:
        return f"The latency with the list is {after_us:,.1f} us."
    assert after_us is not None
    ratio = after_us / before_us
    return (
        f"The list changes the latency from {before_us:,.1f} us to {after_us:,.1f} us ({ratio:,.2f} times)."
    )


def _describe_remedy(analyzer: AccuracyAnalyzer, baseline: Evaluation, result: KeepDtypeResult | None) -> str:
    if not result:
        return (
            "No --keep_dtype list fixes this: it also fails when every node keeps its dtype. "
            "Check --output_type, or try --precision_mode_v2 cube_fp16in_fp32out."
        )
    remedy = (
        f"Every sample passes with {KEEP_DTYPE_FILE} as --keep_dtype. {_describe_latency(baseline, result)}"
    )
    if 2 * len(result.lines) > len(analyzer.graph.layer_by_node) > _SMALL_MODEL_NODE_COUNT:
        remedy += " The error is spread over most nodes; consider another --precision_mode_v2."
    return remedy


def build_comparison_finding(
    analyzer: AccuracyAnalyzer, output_names: list[str], baseline: Evaluation, result: KeepDtypeResult | None
) -> Finding | None:
    failed_layers = (layer for layer in baseline.layers if layer.metrics.failure)
    layer = next((layer for layer in failed_layers if layer.key.node == baseline.first_failed_layer), None)
    # Without a failed comparison, the first failed layer is the one that raised the run's error.
    first_node = layer.step.name if layer else baseline.first_failed_layer
    nodes, cause = (first_node,) if first_node else (), ""
    if layer:
        cause = f" The first node that fails is {first_node!r} ({layer.step.op}): {layer.metrics.failure}."
    if baseline.passed:
        message = f"The outputs pass, but some intermediate layers do not.{cause}"
        return Finding(ErrorCode.LAYER_DIFFERS, "note", message, nodes) if layer else None
    worst, scope = baseline.worst_sample, ""
    name, metrics = max(
        zip(output_names, worst.outputs, strict=True), key=lambda pair: pair[1].get_severity()
    )
    if analyzer.samples.has_named_samples:
        failed_count = sum(not sample.passed for sample in baseline.samples)
        scope = (
            f" for sample {analyzer.samples.names[worst.sample_index]!r} "
            f"(the worst; failed samples: {failed_count:,} of {len(baseline.samples):,})"
        )
    message = (
        f"Output {name!r} fails under {analyzer.job.precision_mode_v2}{scope}: {metrics.failure}.{cause} "
        + _describe_remedy(analyzer, baseline, result)
    )
    if metrics.failure.startswith("shape"):
        message += " The shape depends on values; use --out_nodes to compare the tensors that determine it."
    return Finding(ErrorCode.ACCURACY_FAILED, "error", message, nodes)


def build_fallback_finding(baseline: Evaluation, result: KeepDtypeResult) -> Finding:
    message = (
        f"{KEEP_DTYPE_FILE} moves {_format_names(result.fallback_nodes)} to the AI CPU, because the AI Core "
        f"has no kernel for the original dtype. {_describe_latency(baseline, result)} The search found no "
        "list that passes on the AI Core. Try --precision_mode_v2 cube_fp16in_fp32out, or rescale the "
        "model's values to fit float16."
    )
    return Finding(ErrorCode.KEEP_DTYPE_FALLBACK, "warning", message, tuple(result.fallback_nodes))


def generate_skipped_comparisons(analyzer: AccuracyAnalyzer, output_names: list[str]) -> Iterator[Skipped]:
    if not analyzer.has_compared_values:
        reason = (
            "Every output is empty in float32, so no value was compared. Use an --input that gives results."
        )
        yield Skipped(ACCURACY_CHECK, reason)
    if analyzer.nan_outputs:
        sample_index, output_index = analyzer.nan_outputs[0]
        reason = (
            f"Output {output_names[output_index]!r} of sample {analyzer.samples.names[sample_index]!r} "
            "is entirely NaN in float32, so it has no reference values. Check --input and the model."
        )
        yield Skipped(ACCURACY_CHECK, reason)
