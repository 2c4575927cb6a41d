"""The kernels of a dense MLP and of a mixture of experts."""

from .builder import Activation, StepBuilder
from .config import Experts
from .graph import EXPERT_PLACEHOLDER, Axis, Extent
from .quantization import Scheme
from .step import LayerSchemes


def get_expert_module(experts: Experts) -> str:
    return "block_sparse_moe" if experts.style == "mixtral" else "mlp"


def get_expert_projections(experts: Experts) -> tuple[str, str, str]:
    return ("w1", "w3", "w2") if experts.style == "mixtral" else ("gate_proj", "up_proj", "down_proj")


def get_shared_module(experts: Experts) -> str:
    return "shared_expert" if experts.style == "qwen" else "shared_experts"


def apply_mlp(builder: StepBuilder, name: str, source: Activation, size: int, scheme: Scheme | None) -> str:
    channels, hidden_size, has_bias = (
        Extent(Axis("channels", size)),
        builder.config.hidden_size,
        builder.config.has_mlp_bias,
    )
    sizes = {f"{name}.gate_proj": channels, f"{name}.up_proj": channels}
    projected = builder.apply_linear(f"{name}.gate_up_proj", source, hidden_size, sizes, scheme, has_bias)
    activated = builder.apply_swiglu(f"{name}/swiglu", projected, scheme)
    return builder.apply_linear(f"{name}.down_proj", activated, channels, hidden_size, scheme, has_bias)


def _apply_routed_experts(
    builder: StepBuilder, name: str, tokens: str, experts: Experts, scheme: Scheme | None
) -> str:
    graph, hidden_size = builder.graph, builder.config.hidden_size
    stack, channels = (
        Extent(Axis("experts", experts.expert_count)),
        Extent(Axis("expert_channels", experts.intermediate_size)),
    )
    logits = builder.apply_linear(f"{name}.gate", Activation(tokens), hidden_size, experts.expert_count)
    bias = ""
    if experts.has_selection_bias:
        bias = builder.add_weight(
            f"{name}.gate.e_score_correction_bias", experts.expert_count, dtype="float32"
        )
    weights, indices = graph.add_node(
        f"{name}/top_k", "npuflow.MoeGatingTopK", logits, bias, output_count=2, role="gating",
        top_k=experts.top_k, scoring=experts.scoring, normalize=int(experts.normalizes_weights),
        scale=experts.scale, group_count=experts.group_count, top_group_count=experts.top_group_count,
    )  # fmt: skip
    rows, row_indices, group_sizes = graph.add_node(
        f"{name}/route", "npuflow.MoeInitRouting", tokens, indices, output_count=3, role="routing",
        expert_count=experts.expert_count,
    )  # fmt: skip

    def multiply_rows(
        suffix: str,
        source: Activation,
        modules: list[str],
        output_size: int | Extent,
        input_size: int | Extent,
    ) -> str:
        node_name = f"{name}.experts.{suffix}"
        sizes = {f"{name}.experts.{EXPERT_PLACEHOLDER}.{module}": output_size for module in modules}
        weight, scale = builder.add_matrix(node_name, sizes, input_size, scheme, (stack,))
        source = builder.quantize_activation(f"{node_name}/quantize", source, scheme)
        quantization = {"bits": scheme.weight_bits, "dtype": builder.dtype} if scheme else {}
        return graph.apply_op(
            node_name, "npuflow.GroupedMatmul", source.tensor, weight, group_sizes, scale, source.scale,
            role="expert_product", token_count=graph.token_count, top_k=experts.top_k,
            expert_count=experts.expert_count, **quantization,
        )  # fmt: skip

    gate, up, down = get_expert_projections(experts)
    rows = multiply_rows("gate_up_proj", Activation(rows), [gate, up], channels, hidden_size)
    rows = multiply_rows(
        "down_proj", builder.apply_swiglu(f"{name}/swiglu", rows, scheme), [down], hidden_size, channels
    )
    return graph.apply_op(
        f"{name}/combine", "npuflow.MoeFinalizeRouting", rows, row_indices, weights, role="combination"
    )


def apply_experts(
    builder: StepBuilder, name: str, tokens: str, experts: Experts, schemes: LayerSchemes
) -> str:
    graph, output = builder.graph, _apply_routed_experts(builder, name, tokens, experts, schemes.experts)
    if not experts.shared_size:
        return output
    shared_name = f"{name}.{get_shared_module(experts)}"
    shared = apply_mlp(builder, shared_name, Activation(tokens), experts.shared_size, schemes.mlp)
    if experts.style == "qwen":
        gate = builder.apply_linear(f"{shared_name}_gate", Activation(tokens), builder.config.hidden_size, 1)
        gate = graph.apply_op(f"{shared_name}/sigmoid", "Sigmoid", gate)
        shared = graph.apply_op(f"{shared_name}/gated", "Mul", shared, gate, role="linear")
    return graph.apply_op(f"{name}/sum", "Add", output, shared, role="linear")
