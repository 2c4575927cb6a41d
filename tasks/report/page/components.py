"""The components of a page. tools/page/src/types.ts declares the same records for the script that draws them.

Every string is shown as plain text. A label that `terms.TERMS` defines gets its explanation automatically.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, dataclass_transform

from ....data.results import Verdict

Format = Literal["text", "count", "number", "time", "milliseconds", "size", "percent", "change", "rate"]
"""`time` is in microseconds, `size` in bytes and `rate` per second. `percent` and `change` are fractions."""

Level = Literal["passed", "failed", "incomplete", "neutral"]


@dataclass_transform()
def _declare_component[Component: type](component: Component) -> Component:
    """Every run imports this module, so only `__init__` is generated, and no docstring."""
    component.__doc__ = component.__doc__ or component.__name__
    return dataclass(component, eq=False, repr=False)  # pyright: ignore[reportReturnType]


@_declare_component
class Link:
    text: str
    path: str  # relative to the page, with "/" as the separator


@_declare_component
class Status:
    text: str
    level: Level


def create_status(verdict: Verdict) -> Status:
    return Status(verdict.capitalize(), verdict.value)


@_declare_component
class Code:
    """Text with a button that copies it."""

    text: str


@_declare_component
class NodeLinks:
    """Each name selects its node in the timeline, the op table and the graph."""

    names: Sequence[str]


@_declare_component
class PlanLink:
    """Shows the plan with this index in `Page.plans`."""

    text: str
    plan: int


Cell = str | float | None | Link | Status | Code | NodeLinks | PlanLink
"""A number has the format of its column. None reads as "unknown", and "" leaves the cell empty."""


@_declare_component
class Column:
    title: str
    format: Format = "text"
    has_bars: bool = False


@_declare_component
class Table:
    """It can be sorted. A long table also has a filter, and shows its rows in pages."""

    title: str
    columns: Sequence[Column]
    rows: Sequence[Sequence[Cell]]
    note: str = ""


@_declare_component
class Figure:
    label: str
    value: str | float | None  # None reads as "unknown"; `detail` then gives the reason
    format: Format = "text"
    detail: str = ""


@_declare_component
class Figures:
    items: Sequence[Figure]


@_declare_component
class Paragraph:
    text: str


@_declare_component
class Command:
    """A command line with a button that copies it. Quote its arguments with `shlex.join`."""

    label: str
    text: str


@_declare_component
class Card:
    """A recommendation, with one figure and any further blocks."""

    title: str
    figure: Figure
    text: str
    note: str = ""
    nodes: Sequence[str] = ()
    blocks: Sequence[Block] = ()


@_declare_component
class Cards:
    items: Sequence[Card]


@_declare_component
class Bar:
    label: str
    value: float
    series: str = ""  # bars with the same label are stacked, and each series has a color


@_declare_component
class BarChart:
    title: str
    format: Format
    bars: Sequence[Bar]
    note: str = ""


@_declare_component
class Axis:
    title: str
    format: Format = "number"
    is_logarithmic: bool = False


@_declare_component
class Point:
    x: float
    y: float
    label: str = ""  # shown in the tooltip
    series: str = ""


@_declare_component
class Line:
    """A line whose label is the name of a series has the color of that series."""

    label: str
    points: Sequence[tuple[float, float]]


@_declare_component
class ScatterChart:
    title: str
    x: Axis
    y: Axis
    points: Sequence[Point]
    lines: Sequence[Line] = ()
    note: str = ""


@_declare_component
class PlanChart:
    """A view of the selected plan's data. Only the sections of a plan view can contain it."""

    view: Literal["timeline", "ops", "roofline", "memory"]


@_declare_component
class SideBySide:
    """Its blocks share a row if the window is wide enough."""

    blocks: Sequence[Block]


@_declare_component
class RankTimeline:
    """One timeline with the ops of all `Page.plans`, which are the ranks of a cluster."""


Block = (
    SideBySide
    | RankTimeline
    | Paragraph
    | Figures
    | Table
    | Command
    | Cards
    | BarChart
    | ScatterChart
    | PlanChart
)


@_declare_component
class Section:
    title: str  # the user's question
    answer: str  # one or two sentences
    blocks: Sequence[Block] = ()
    short_title: str = ""  # for the navigation bar


@_declare_component
class PlanView:
    """The timeline, graph, memory and advice of one plan: a run, a gear or a rank."""

    label: str
    content: str  # the text of the file that the report stage wrote
    gear: str = ""  # the label that findings use for this plan


@_declare_component
class Page:
    """`render_page` adds the verdict, the findings and the checks of a result, before `sections`."""

    title: str
    subtitle: str
    figures: Sequence[Figure] = ()
    sections: Sequence[Section] = ()
    plans: Sequence[PlanView] = ()  # the sections of the selected plan follow `sections`
    selected_plan: int = 0
