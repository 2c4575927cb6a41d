"""--fusion_switch_file: which of npuflow's fusions are disabled."""

from enum import Enum
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

from pydantic import BeforeValidator, TypeAdapter, ValidationError

from ...data.errors import ErrorCode, InvalidInputError
from ...data.options.text_files import read_list_file, read_text
from ...data.tables.findings import Finding

_FLAG = "--fusion_switch_file"
_ALL = "ALL"
_Group = Literal["GraphFusion", "UBFusion"]
_State = Annotated[Literal["on", "off"], BeforeValidator(lambda value: str(value).lower())]
_Switches = dict[_Group, dict[str, _State]]


class Fusion(Enum):
    """A fusion's group in the switch file, followed by the names of the vendor's corresponding passes."""

    LAYER_NORM = ("GraphFusion", "LayerNormONNXFusionPass", "LayerNormONNXMULFusionPass")
    GELU = ("GraphFusion", "GeluONNXFusionPass")
    CONV_BATCH_NORM = ("GraphFusion", "ConvBatchnormFusionPass")
    CONV_SCALE = ("GraphFusion", "AConv2dMulFusion")
    CONV_BIAS = ("GraphFusion", "TBEConvAddFusion")
    CONV_PADDING = ("GraphFusion", "PadConv2dFusionPass")
    CONCAT_QUANTIZER = ("GraphFusion", "ConcatQuantFusionPass")
    MATMUL_BIAS = ("GraphFusion", "MatMulBiasAddFusionPass")
    MATMUL_TRANSPOSE = ("GraphFusion", "BatchMatMulFusionPass", "BatchMatMulTransposeFusionPass")
    OTHER_GRAPH_FUSION = ("GraphFusion",)
    CONV_ELEMENTWISE = ("UBFusion", "TbeCommonRules0FusionPass")
    MATMUL_ELEMENTWISE = (
        "UBFusion",
        "ATbeMatmulElemwiseFusionPass",
        "TbeBatchMatmulElementWiseFusionPass",
        "TbeFullyconnectionElemwiseDequantFusionPass",
    )
    TRANSPOSE_AFTER_MATMUL = (
        "UBFusion",
        "MatmulConfusiontransposeUbFusion",
        "BatchMatmulConfusiontransposeUbFusion",
    )
    AIPP_CONV = ("UBFusion", "TbeAippCommonFusionPass")
    ELEMENTWISE_CHAIN = ("UBFusion", "AutomaticUbFusion", "TbeEltwiseFusionPass")


class FusionSwitches(NamedTuple):
    disabled: frozenset[Fusion] = frozenset()
    findings: tuple[Finding, ...] = ()


def _parse_json(path: Path, text: str) -> _Switches:
    try:
        content = TypeAdapter(dict[str, object]).validate_json(text)
        return TypeAdapter(_Switches).validate_python(content.get("Switch", content))
    except ValidationError as error:
        detail = error.errors()[0]
        location = "".join(f"{part}: " for part in detail["loc"] if part != "[key]")
        raise InvalidInputError(
            ErrorCode.BAD_FUSION_SWITCH_FILE,
            f"{_FLAG} {path}: {location}{detail['msg']}. Write it as "
            '{"Switch": {"GraphFusion": {"ConvBatchnormFusionPass": "off"}, "UBFusion": {"ALL": "off"}}}.',
        ) from error


def _parse_lines(path: Path, lines: list[tuple[int, str]]) -> _Switches:
    states = {}
    for line_number, line in lines:
        name, _, state = (part.strip() for part in line.partition(":"))
        if not name or state.lower() not in ("on", "off"):
            raise InvalidInputError(
                ErrorCode.BAD_FUSION_SWITCH_FILE,
                f"Line {line_number} of {_FLAG} {path} is {line!r}. Write PassName:on or PassName:off.",
            )
        states[name] = state.lower()
    return {"GraphFusion": states, "UBFusion": states}


def _is_disabled(fusion: Fusion, switches: _Switches) -> bool:
    """A pass's own switch overrides ALL. Of several passes for one fusion, any one disables it."""
    group, *pass_names = fusion.value
    states = switches.get(group, {})
    return "off" in ([states[name] for name in pass_names if name in states] or [states.get(_ALL)])


def _report_unknown_passes(switches: _Switches, is_grouped: bool) -> tuple[Finding, ...]:
    groups_by_pass = {name: fusion.value[0] for fusion in Fusion for name in fusion.value[1:]}
    unknown_names = {
        name: None
        for group, states in switches.items()
        for name in states
        if name != _ALL and (name not in groups_by_pass or (is_grouped and groups_by_pass[name] != group))
    }
    message = (
        f"Not modelled: {', '.join(unknown_names)} in {_FLAG} (npuflow has no such fusion in that group, so "
        "the time on a card may differ)."
    )
    return (Finding(ErrorCode.FLAG_NOT_MODELLED, "warning", message),) if unknown_names else ()


def read_fusion_switches(path: Path | None) -> FusionSwitches:
    """Read either of ATC's formats: JSON, or one `PassName:off` on each line."""
    if not path:
        return FusionSwitches()
    lines = read_list_file(path, _FLAG)
    is_json = bool(lines) and lines[0][1].startswith("{")
    switches = _parse_json(path, read_text(path, _FLAG)) if is_json else _parse_lines(path, lines)
    return FusionSwitches(
        frozenset(fusion for fusion in Fusion if _is_disabled(fusion, switches)),
        _report_unknown_passes(switches, is_json),
    )
