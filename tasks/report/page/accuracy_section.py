"""The part of a run's page that shows the comparison with float32."""

from collections.abc import Collection, Iterator, Sequence

from ....data.results import AccuracyFigures, KeepDtypeFigures, LayerMetrics, OutputMetrics, TensorMetrics
from ....data.storage.run_directory import KEEP_DTYPE_FILE
from ..text import format_count
from .components import (
    Axis,
    Block,
    Card,
    Cards,
    Cell,
    Column,
    Command,
    Figure,
    NodeLinks,
    Point,
    ScatterChart,
    Section,
    Status,
    Table,
)
from .document import format_page_time

_METRIC_COLUMNS = [
    Column("Result"),
    *(Column(title, "number") for title in ("Cosine", "Distance", "KL", "Max error")),
]


def _list_metric_cells(row: TensorMetrics) -> list[Cell]:
    status = Status("Passed", "passed") if row.max_error is not None else Status("Not compared", "neutral")
    status = Status(row.failure, "failed") if row.failure else status
    return [status, row.cosine, row.distance, row.divergence, row.max_error]


def _build_output_table(title: str, outputs: Sequence[OutputMetrics]) -> Table:
    rows = [[row.name, *_list_metric_cells(row)] for row in sorted(outputs, key=lambda row: not row.failure)]
    return Table(title, [Column("Output"), *_METRIC_COLUMNS], rows)


def _build_layer_blocks(layers: Sequence[LayerMetrics]) -> Iterator[Block]:
    points = [
        Point(index, row.distance, row.name, "Failed" if row.failure else "Passed")
        for index, row in enumerate(layers, 1)
        if row.distance
    ]
    if points:
        x_axis, y_axis = Axis("Layer, in execution order", "count"), Axis("Distance", is_logarithmic=True)
        note = "A layer whose distance is zero or undefined has no point."
        yield ScatterChart("Error by layer", x_axis, y_axis, points, note=note)
    columns = [Column("#", "count"), Column("Layer"), Column("Op"), *_METRIC_COLUMNS, Column("Overflow")]
    rows = [
        [index, NodeLinks([row.name]), row.op, *_list_metric_cells(row), row.overflow.lower()]
        for index, row in sorted(enumerate(layers, 1), key=lambda item: not item[1].failure)
    ]
    yield Table("Layers", columns, rows, "Layers that fail come first.")


def _build_keep_dtype_card(keep_dtype: KeepDtypeFigures, latency_us: float | None, has_file: bool) -> Card:
    detail = "" if latency_us is None else f"{format_page_time(latency_us)} without the list"
    blocks: list[Block] = [_build_output_table("Outputs with the list", keep_dtype.outputs)]
    if has_file:
        blocks.insert(
            0, Command("Flag, with a path relative to this report", f"--keep_dtype={KEEP_DTYPE_FILE}")
        )
    return Card(
        f"Keep {format_count(len(keep_dtype.nodes), 'node')} in the model's data type",
        Figure("Latency", keep_dtype.latency_us, "time", detail),
        "The model was run again with this --keep_dtype list.",
        f"{format_count(len(keep_dtype.aicpu_nodes), 'node')} then run on the AI CPU."
        if keep_dtype.aicpu_nodes
        else "",
        keep_dtype.nodes,
        blocks,
    )


def list_accuracy_figures(accuracy: AccuracyFigures) -> Iterator[Figure]:
    for label, rows in (("Outputs that fail", accuracy.outputs), ("Layers that fail", accuracy.layers)):
        yield Figure(label, sum(bool(row.failure) for row in rows), "count", f"Of {len(rows):,}")
    if accuracy.sample_count > 1:
        detail = f"Of {accuracy.sample_count:,}; the worst is {accuracy.worst_sample}"
        yield Figure("Samples that fail", len(accuracy.failed_samples), "count", detail)


def build_accuracy_section(accuracy: AccuracyFigures, file_names: Collection[str]) -> Section:
    answer = f"In {accuracy.precision}, " + (
        "every output matches float32." if accuracy.passed else "the outputs do not match float32."
    )
    if accuracy.first_bad_node:
        answer += f" The first layer that fails is {accuracy.first_bad_node}."
    blocks: list[Block] = [_build_output_table("Outputs", accuracy.outputs)]
    if accuracy.cure:
        card = _build_keep_dtype_card(accuracy.cure, accuracy.latency_us, KEEP_DTYPE_FILE in file_names)
        blocks.append(Cards([card]))
    blocks += _build_layer_blocks(accuracy.layers)
    if accuracy.quantization:
        columns = [Column("Tensor"), Column("Kind"), Column("Distance", "number", True)]
        rows = [[row.name, row.kind, row.distance, row.saturated_fraction] for row in accuracy.quantization]
        blocks.append(Table("Quantization errors", [*columns, Column("Saturated", "percent")], rows))
    return Section("Are the outputs right?", answer, blocks, "Accuracy")
