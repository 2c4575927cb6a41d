"""Which linear layers are quantized, and how: from --quantization or from the checkpoint's own fields."""

import re
from fnmatch import fnmatchcase
from typing import NamedTuple

from .fields import ConfigFields

DEFAULT_GROUP_SIZE = 128
_ALL_MODULES = "Linear"


class Scheme(NamedTuple):
    weight_bits: int
    activation_bits: int
    group_size: int = 0  # the input channels that share a scale; 0 is all of them

    @property
    def name(self) -> str:
        return f"w{self.weight_bits}a{self.activation_bits}"


_SCHEMES = {
    scheme.name: scheme
    for scheme in (
        Scheme(8, 8),
        Scheme(8, 16),
        Scheme(4, 8, DEFAULT_GROUP_SIZE),
        Scheme(4, 16, DEFAULT_GROUP_SIZE),
    )
}
_MINDIE_NAMES = {
    **{name: name for name in _SCHEMES},
    **dict.fromkeys(("w8a8_dynamic", "w8a8_mix", "w8a8s", "w8a8sc"), "w8a8"),
    "w4a8_dynamic": "w4a8",
}


class QuantizationPlan(NamedTuple):
    """The embedding, the head, routers, norms and the key and value matrices of MLA are never quantized."""

    rules: tuple[tuple[str, Scheme], ...]  # module patterns; the first that matches applies
    excluded_patterns: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        """The name of the scheme with the fewest bits."""
        return min(scheme for _, scheme in self.rules).name

    def select_scheme(self, module_name: str) -> Scheme | None:
        if any(_matches_module(pattern, module_name) for pattern in self.excluded_patterns):
            return None
        return next((scheme for pattern, scheme in self.rules if _matches_module(pattern, module_name)), None)


def _matches_module(pattern: str, module_name: str) -> bool:
    if pattern == _ALL_MODULES:
        return True
    if pattern.startswith("re:"):
        return re.match(pattern.removeprefix("re:"), module_name) is not None
    pattern = pattern.replace("language_model.", "").strip(".")
    if "*" in pattern:
        return fnmatchcase(module_name, f"{pattern}*")
    return f".{pattern}." in f".{module_name}."


def create_flag_plan(name: str, has_experts: bool) -> QuantizationPlan:
    """In a mixture of experts, only the routed experts get 4 bits, as in the checkpoints for Ascend."""
    scheme = _SCHEMES[name]
    if not has_experts or scheme.weight_bits == 8:
        return QuantizationPlan(((_ALL_MODULES, scheme),))
    other_rules = [(_ALL_MODULES, _SCHEMES["w8a8"])] if scheme.activation_bits == 8 else []
    return QuantizationPlan((("experts", scheme), *other_rules))


def _read_group_size(fields: ConfigFields, default: int) -> int:
    return max(fields.get_integer("group_size", default, minimum=-1), 0)


def _read_compressed_rules(fields: ConfigFields, notes: list[str]) -> list[tuple[str, Scheme]]:
    groups, rules = fields.get_object("config_groups"), []
    for group in map(groups.get_object, groups.values):
        weights, activations = group.get_object("weights"), group.get_object("input_activations")
        weight_bits = weights.get_choice("num_bits", (4, 8))
        activation_bits = activations.get_choice("num_bits", (8, 16), 16)
        scheme = Scheme(int(weight_bits), int(activation_bits), _read_group_size(weights, 0))
        if weights.get_value("type") == "float":
            notes.append(_describe_conversion(weight_bits, scheme))
        rules += [(pattern, scheme) for pattern in _read_patterns(group, "targets") or [_ALL_MODULES]]
    if not rules:
        fields.reject_field("config_groups", "an object with at least one group")
    return sorted(rules, key=lambda rule: rule[0] == _ALL_MODULES)


def _describe_conversion(bits: int, scheme: Scheme) -> str:
    return f"The checkpoint is FP{bits}, which the chip lacks. It is modelled as converted to {scheme.name}."


def _read_patterns(fields: ConfigFields, name: str) -> tuple[str, ...]:
    patterns = fields.get_list(name, str)
    for pattern in patterns:
        if pattern.startswith("re:"):
            try:
                re.compile(pattern.removeprefix("re:"))
            except re.error:
                fields.reject_field(name, "module names, or re: and a regular expression")
    return tuple(patterns)


def read_checkpoint_plan(
    fields: ConfigFields, has_experts: bool, notes: list[str]
) -> QuantizationPlan | None:
    """Read `quantization_config`, or MindIE's `quantize`. Append what is assumed to `notes`."""
    if fields.get_value("quantize"):
        name = fields.get_choice("quantize", _MINDIE_NAMES)
        if name in ("w8a8s", "w8a8sc"):
            notes.append(f"quantize is {name}. It is modelled as w8a8, without the gain from sparsity.")
        return create_flag_plan(_MINDIE_NAMES[name], has_experts)
    settings = fields.get_object("quantization_config")
    if not settings.values:
        return None
    method = settings.get_choice("quant_method", ("awq", "compressed-tensors", "fp8", "gptq"))
    if method == "compressed-tensors":
        rules = _read_compressed_rules(settings, notes)
    elif method == "fp8":
        rules = [(_ALL_MODULES, _SCHEMES["w8a8"])]
        notes.append(_describe_conversion(8, _SCHEMES["w8a8"]))
    else:
        bits = settings.get_choice(settings.select_spelling("bits", "w_bit"), (4, 8))
        rules = [(_ALL_MODULES, Scheme(int(bits), 16, _read_group_size(settings, DEFAULT_GROUP_SIZE)))]
    for name in ("kv_cache_scheme", "sparsity_config", "dynamic", "lm_head", "modules_in_block_to_quantize"):
        if settings.get_value(name):
            notes.append(f"quantization_config.{name} is not modelled.")
    excluded_name = settings.select_spelling("ignore", "modules_to_not_convert", "ignored_layers")
    return QuantizationPlan(tuple(rules), _read_patterns(settings, excluded_name))
