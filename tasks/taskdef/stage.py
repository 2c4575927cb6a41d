"""Generates each stream's task list, and the contexts and edges of each FFTS+ task."""

from ...data.tables.findings import Finding
from ...data.tables.program import ArgsRequest, ContextDraft, ContextEdge, TaskDraft
from ..stage import StageContext
from .builder import TaskDefBuilder
from .streams import StreamLowering


def run(context: StageContext) -> None:
    builder = TaskDefBuilder(context.tables)
    StreamLowering(builder, context.job, context.chip).lower_program()
    context.out.write_rows(TaskDraft, builder.tasks, share=True)
    context.out.write_rows(ArgsRequest, builder.requests, share=True)
    context.out.write_rows(ContextDraft, builder.contexts, share=True)
    context.out.write_rows(ContextEdge, builder.edges, share=True)
    context.out.write_rows(Finding, builder.findings)
