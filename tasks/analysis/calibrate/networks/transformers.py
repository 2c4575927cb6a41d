"""The vision transformer, with attention decomposed as in exported models."""

from math import sqrt

from .builder import NetworkBuilder
from .classifiers import Outputs

HEAD_SIZE, LAYER_COUNT = 64, 12


def _add_linear(net: NetworkBuilder, hidden: str, input_width: int, output_width: int) -> str:
    product = net.add_node("MatMul", hidden, net.add_weight(input_width, output_width))
    return net.add_node("Add", product, net.add_weight(output_width))


def _add_layer_norm(net: NetworkBuilder, hidden: str, width: int) -> str:
    return net.add_node("LayerNormalization", hidden, net.add_weight(width), net.add_weight(width), axis=-1)


def _add_attention(net: NetworkBuilder, hidden: str, tokens: int, width: int) -> str:
    def split_heads(*perm: int) -> str:
        heads = net.add_reshape(_add_linear(net, hidden, width, width), tokens, width // HEAD_SIZE, HEAD_SIZE)
        return net.add_node("Transpose", heads, perm=perm)

    scores = net.add_node("MatMul", split_heads(0, 2, 1, 3), split_heads(0, 2, 3, 1))
    scores = net.add_node("Div", scores, net.add_scalar(sqrt(HEAD_SIZE)))
    probabilities = net.add_node("Softmax", scores, axis=-1)
    context = net.add_node("MatMul", probabilities, split_heads(0, 2, 1, 3))
    context = net.add_node("Transpose", context, perm=(0, 2, 1, 3))
    return _add_linear(net, net.add_reshape(context, tokens, width), width, width)


def _add_feed_forward(net: NetworkBuilder, hidden: str, width: int) -> str:
    hidden = _add_linear(net, hidden, width, 4 * width)
    erf = net.add_node("Erf", net.add_node("Div", hidden, net.add_scalar(sqrt(2))))
    gated = net.add_node("Mul", hidden, net.add_node("Add", erf, net.add_scalar(1)))
    return _add_linear(net, net.add_node("Mul", gated, net.add_scalar(0.5)), 4 * width, width)


def build_vit(net: NetworkBuilder, width: int, patch: int, size: int) -> Outputs:
    tokens = (size // patch) ** 2 + 1
    patches = net.add_conv(net.add_image_input(size), width, patch, patch, "", pad=0)
    hidden = net.add_node("Transpose", net.add_reshape(patches.name, width, tokens - 1), perm=(0, 2, 1))
    hidden = net.add_node("Concat", net.add_weight(net.batch, 1, width), hidden, axis=1)
    hidden = net.add_node("Add", hidden, net.add_weight(1, tokens, width))
    for _ in range(LAYER_COUNT):
        branch = _add_attention(net, _add_layer_norm(net, hidden, width), tokens, width)
        hidden = net.add_node("Add", hidden, branch)
        branch = _add_feed_forward(net, _add_layer_norm(net, hidden, width), width)
        hidden = net.add_node("Add", hidden, branch)
    class_token = net.add_node("Gather", _add_layer_norm(net, hidden, width), net.add_constant(0), axis=1)
    return (_add_linear(net, class_token, width, 1000),)
