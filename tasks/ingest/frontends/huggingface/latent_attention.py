"""The kernels of multi-head latent attention (MLA), whose cache has one compressed vector per token.

Decoding requests attend to the cache itself, with the key matrix absorbed into the query. Prefill expands
keys and values for each head instead. Sparse attention uses the absorbed form for both.
"""

from .builder import Activation, StepBuilder, count_tokens, describe_sequences
from .config import Indexer, LatentAttention
from .graph import Axis, Extent
from .quantization import Scheme
from .step import StepShape

_LATENT_EPSILON = 1e-6  # the reference implementation does not apply rms_norm_eps to the latent norms


class _LatentKernels:
    """Builds attention for the tokens of `step`. Weights are named after `module`, and nodes after `name`."""

    def __init__(
        self,
        builder: StepBuilder,
        module: str,
        attention: LatentAttention,
        scheme: Scheme | None,
        step: StepShape,
        name: str,
    ) -> None:
        self.builder, self.graph, self.attention, self.scheme = builder, builder.graph, attention, scheme
        self.module, self.name, self.token_count = module, name, count_tokens(step)
        self.step, self.sequences = step, describe_sequences(step)
        self.heads, self.hidden_size = Axis("heads", attention.head_count), builder.config.hidden_size
        self.key_size = attention.unrotated_size + attention.rotated_size
        self.latent_size = attention.kv_rank + attention.rotated_size
        self.tables, rope = builder.get_rotary_tables(step), builder.config.rope
        self.interleaved, self.scale = (
            int(rope.is_interleaved),
            self.key_size**-0.5 * rope.latent_score_factor,
        )
        self.cache = builder.add_cache(f"{name}/cache", step, 1, self.latent_size)
        self.kv_gamma = builder.add_weight(f"{module}.kv_a_layernorm.weight", attention.kv_rank)
        self.expanded_size = Extent(self.heads, attention.unrotated_size + attention.value_size)

    def _apply_linear(
        self,
        suffix: str,
        source: Activation,
        input_size: int,
        output_size: int | Extent,
        has_bias: bool = False,
    ) -> str:
        name = f"{self.module}.{suffix}"
        return self.builder.apply_linear(name, source, input_size, output_size, self.scheme, has_bias)

    def _rotate_heads(self, name: str, tensor: str, head_size: int, offset: int = 0) -> str:
        tensor = self.graph.reshape_tensor(f"{name}/heads", tensor, self.token_count, -1, head_size)
        return self.graph.apply_op(
            name,
            "npuflow.RotaryPositionEmbedding",
            tensor,
            *self.tables,
            interleaved=self.interleaved,
            offset=offset,
        )

    def _project_query(self, source: Activation) -> tuple[str, Activation]:
        """Return the rotated query [tokens, heads, key_size], and the input of its last projection."""
        attention, size = self.attention, Extent(self.heads, self.key_size)
        if rank := attention.query_rank:
            latent = self._apply_linear("q_a_proj", source, self.hidden_size, rank, attention.has_bias)
            source = Activation(
                self.builder.apply_norm(f"{self.module}.q_a_layernorm", latent, rank, _LATENT_EPSILON)
            )
            query = self._apply_linear("q_b_proj", source, rank, size)
        else:
            query = self._apply_linear("q_proj", source, self.hidden_size, size)
        return self._rotate_heads(
            f"{self.name}/query", query, self.key_size, attention.unrotated_size
        ), source

    def _write_cache(self, source: Activation) -> str:
        latent = self._apply_linear(
            "kv_a_proj_with_mqa", source, self.hidden_size, self.latent_size, self.attention.has_bias
        )
        return self.graph.apply_op(
            f"{self.name}/write_cache", "npuflow.KvRmsNormRopeCache", latent, self.kv_gamma, *self.tables,
            self.cache, epsilon=_LATENT_EPSILON, interleaved=self.interleaved, **self.sequences,
        )  # fmt: skip

    def _apply_attention(self, *inputs: str, **attributes: int) -> str:
        return self.graph.apply_op(
            f"{self.name}/attention", "npuflow.FusedInferAttentionScore", *inputs,
            scale=self.scale, **self.sequences, **attributes,
        )  # fmt: skip

    def apply_expanded_form(self, source: Activation) -> str:
        graph, name, attention = self.graph, self.name, self.attention
        query, _ = self._project_query(source)
        latent, rotated_key = graph.split_tensor(
            f"{name}/split_cache", self._write_cache(source), 2, attention.kv_rank, attention.rotated_size
        )
        latent = graph.reshape_tensor(f"{name}/latent", latent, -1, attention.kv_rank)
        expanded = self.builder.apply_linear(
            f"{self.module}.kv_b_proj", Activation(latent), attention.kv_rank, self.expanded_size
        )
        expanded = graph.reshape_tensor(f"{name}/expanded", expanded, 0, -1, self.expanded_size.unit_size)
        key, value = graph.split_tensor(
            f"{name}/split_kv", expanded, 2, attention.unrotated_size, attention.value_size
        )
        head_shape = graph.add_constant(f"{name}/head_shape", (1, Extent(self.heads), 1))
        rotated_key = graph.apply_op(f"{name}/rotated_key", "Expand", rotated_key, head_shape)
        return self._apply_attention(
            query, graph.apply_op(f"{name}/key", "Concat", key, rotated_key, axis=2), value
        )

    def _split_expansion(self) -> tuple[str, str]:
        """Return the key matrices [heads, kv_rank, size] and the value matrices [heads, size, kv_rank]."""
        graph, name, attention = self.graph, self.name, self.attention
        weight = self.builder.add_weight(
            f"{self.module}.kv_b_proj.weight", self.expanded_size, attention.kv_rank
        )
        weight = graph.reshape_tensor(
            f"{name}/kv_up", weight, -1, self.expanded_size.unit_size, attention.kv_rank
        )
        key_up = graph.slice_tensor(f"{name}/key_rows", weight, 1, 0, attention.unrotated_size)
        value_up = graph.slice_tensor(
            f"{name}/value_up", weight, 1, attention.unrotated_size, self.expanded_size.unit_size
        )
        return graph.apply_op(f"{name}/key_up", "Transpose", key_up, perm=[0, 2, 1]), value_up

    def _apply_prolog(self, source: Activation, rank: int, key_up: str) -> tuple[str, ...]:
        def add_matrix(suffix: str, output_size: int | Extent, input_size: int) -> tuple[str, str]:
            module = f"{self.module}.{suffix}"
            return self.builder.add_matrix(module, {module: output_size}, input_size, self.scheme)

        (query_down, query_up, kv_down), scales = zip(
            add_matrix("q_a_proj", rank, self.hidden_size),
            add_matrix("q_b_proj", Extent(self.heads, self.key_size), rank),
            add_matrix("kv_a_proj_with_mqa", self.latent_size, self.hidden_size),
            strict=True,
        )
        query_gamma = self.builder.add_weight(f"{self.module}.q_a_layernorm.weight", rank)
        return self.graph.add_node(
            f"{self.name}/prolog", "npuflow.MlaProlog", source.tensor, query_down, query_up, key_up, kv_down,
            query_gamma, self.kv_gamma, *self.tables, self.cache, *scales,
            output_count=2, epsilon=_LATENT_EPSILON, interleaved=self.interleaved, **self.sequences,
        )  # fmt: skip

    def _select_keys(self, source: Activation, query_latent: Activation, indexer: Indexer) -> str:
        builder, graph, name, size = self.builder, self.graph, f"{self.module}.indexer", indexer.head_size
        query = self._apply_linear(
            "indexer.wq_b", query_latent, self.attention.query_rank or 0, indexer.head_count * size
        )
        key = builder.apply_linear(f"{name}.wk", source, self.hidden_size, size)
        norm_weights = [builder.add_weight(f"{name}.k_norm.{kind}", size) for kind in ("weight", "bias")]
        key = graph.apply_op(f"{name}.k_norm", "LayerNormalization", key, *norm_weights)
        cache = graph.apply_op(
            f"{name}/write_cache", "npuflow.ScatterPaKvCache",
            self._rotate_heads(f"{name}/key", key, size),
            builder.add_cache(f"{name}/cache", self.step, 1, size), **self.sequences,
        )  # fmt: skip
        head_weights = builder.apply_linear(
            f"{name}.weights_proj", source, self.hidden_size, indexer.head_count
        )
        return graph.apply_op(
            name, "npuflow.LightningIndexer", self._rotate_heads(f"{name}/query", query, size), cache,
            head_weights, top_k=indexer.top_k, **self.sequences,
        )  # fmt: skip

    def apply_absorbed_form(self, source: Activation) -> str:
        graph, name, attention, indices = self.graph, self.name, self.attention, ""
        key_up, value_up = self._split_expansion()
        is_prolog_scheme = self.scheme in (None, Scheme(8, 8))
        if attention.query_rank and is_prolog_scheme and not attention.has_bias and not attention.indexer:
            query, cache = self._apply_prolog(source, attention.query_rank, key_up)
        else:
            projection_input = self.builder.quantize_activation(f"{name}/quantize", source, self.scheme)
            query, query_latent = self._project_query(projection_input)
            unrotated, rotated = graph.split_tensor(
                f"{name}/split_query", query, 2, attention.unrotated_size, attention.rotated_size
            )
            absorbed = graph.apply_op(f"{name}/absorb", "npuflow.TransposeBatchMatMul", unrotated, key_up)
            query = graph.apply_op(f"{name}/latent_query", "Concat", absorbed, rotated, axis=2)
            cache = self._write_cache(projection_input)
            if attention.indexer:
                indices = self._select_keys(source, query_latent, attention.indexer)
        output = self._apply_attention(query, cache, "", indices, value_size=attention.kv_rank)
        return graph.apply_op(f"{name}/values", "npuflow.TransposeBatchMatMul", output, value_up)


def apply_latent_attention(
    builder: StepBuilder, name: str, source: Activation, attention: LatentAttention, scheme: Scheme | None
) -> str:
    """`source` is not quantized, because the fused prolog and the indexer read floats."""
    graph = builder.graph
    absorbed_step = tuple(group for group in builder.step if group.new_tokens == 1 or attention.indexer)
    expanded_step = builder.step[len(absorbed_step) :]
    absorbed_source = expanded_source = source
    if absorbed_step and expanded_step:
        sizes = count_tokens(absorbed_step), count_tokens(expanded_step)
        absorbed_source, expanded_source = map(
            Activation, graph.split_tensor(f"{name}/split", source.tensor, 0, *sizes)
        )
    outputs = []
    if absorbed_step:
        kernels = _LatentKernels(builder, name, attention, scheme, absorbed_step, f"{name}/absorbed")
        outputs.append(kernels.apply_absorbed_form(absorbed_source))
    if expanded_step:
        kernels = _LatentKernels(builder, name, attention, scheme, expanded_step, f"{name}/expanded")
        outputs.append(
            kernels.apply_expanded_form(
                builder.quantize_activation(f"{name}/quantize", expanded_source, scheme)
            )
        )
    output = graph.apply_op(f"{name}/concat", "Concat", *outputs, axis=0) if len(outputs) > 1 else outputs[0]
    output = Activation(graph.reshape_tensor(f"{name}/merge_heads", output, graph.token_count, -1))
    value_size = Extent(Axis("heads", attention.head_count), attention.value_size)
    return builder.apply_linear(
        f"{name}.o_proj", output, value_size, builder.config.hidden_size, scheme, attention.has_bias
    )
