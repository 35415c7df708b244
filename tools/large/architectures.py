"""ResNet50, MiniLM-L6, ViT-Base and Whisper-tiny's encoder. Weights have the names that they have on Hugging Face."""

import numpy as np

from tools.builder import Builder, Tensor, const
from tools.large.layers import Network, Weights, floats, random_weights


def resnet50(weights: Weights, size: int = 224, width: int = 64, blocks: tuple[int, ...] = (3, 4, 6, 3)) -> bytes:
    """From a normalised picture, channels first, to the logits of ImageNet's classes."""
    net = Network(weights)
    x = net.transpose(net.input("pixel_values", (1, 3, size, size)), 0, 2, 3, 1)
    x = net.pad(net.conv_batch_norm(x, "conv1", "bn1", width, 7, 2, "RELU"), 1, 1, -np.inf)
    window = {"padding": "VALID", "stride_w": 2, "stride_h": 2, "filter_width": 3, "filter_height": 3}
    x = net.op("MAX_POOL_2D", [x], (1, size // 4, size // 4, width), **window)
    for stage, count in enumerate(blocks):
        for block in range(count):
            name, channels, stride = f"layer{stage + 1}.{block}", width << stage, 2 if stage and not block else 1
            y = net.conv_batch_norm(x, f"{name}.conv1", f"{name}.bn1", channels, 1, 1, "RELU")
            y = net.conv_batch_norm(y, f"{name}.conv2", f"{name}.bn2", channels, 3, stride, "RELU")
            y = net.conv_batch_norm(y, f"{name}.conv3", f"{name}.bn3", 4 * channels, 1)
            if not block:
                x = net.conv_batch_norm(x, f"{name}.downsample.0", f"{name}.downsample.1", 4 * channels, 1, stride)
            x = net.elementwise("ADD", y, x, fused_activation_function="RELU")
    return net.finish(net.linear(net.reduce("MEAN", x, [2, 1]), "fc", 1000))


def minilm(
    weights: Weights, tokens: int = 128, width: int = 384, heads: int = 12, layers: int = 6, vocabulary: int = 30522
) -> bytes:
    """From a sentence's tokens, and a mask that is 0 for padding, to an embedding of length 1."""
    net = Network(weights)
    ids, mask = (net.input(name, (1, tokens), "int32") for name in ("input_ids", "attention_mask"))
    words, kinds, positions = (
        weights(f"embeddings.{table}_embeddings.weight", (rows, width))
        for table, rows in (("word", vocabulary), ("token_type", 2), ("position", 512))
    )
    x = net.op("EMBEDDING_LOOKUP", [net.reshape(ids, tokens), floats(words)], (tokens, width))
    x = net.elementwise("ADD", net.reshape(x, 1, tokens, width), floats(np.tile(kinds[0], (1, tokens, 1))))
    normal = net.layer_norm(net.elementwise("ADD", x, floats(positions[None, :tokens])), "embeddings.LayerNorm", 1e-12)
    places = const([[[[(0, token) for token in range(tokens)]]]])
    keys = net.op("GATHER_ND", [net.elementwise("CAST", mask, dtype="bool"), places], (1, 1, 1, tokens), "bool")
    allowed = net.elementwise("LOGICAL_AND", const(np.ones((1, 1, tokens, 1)), "bool"), keys, dtype="bool")
    additive = net.additive_mask(allowed)
    for name in (f"encoder.layer.{layer}" for layer in range(layers)):
        projections = [f"{name}.attention.{part}" for part in ("self.query", "self.key", "self.value", "output.dense")]
        x = net.elementwise("ADD", net.attention(normal, projections, heads, additive), net.affine(normal))
        normal = net.layer_norm(x, f"{name}.attention.output.LayerNorm", 1e-12)
        x = net.feed_forward(normal, f"{name}.intermediate.dense", f"{name}.output.dense")
        normal = net.layer_norm(net.elementwise("ADD", x, net.affine(normal)), f"{name}.output.LayerNorm", 1e-12)
    counted = net.elementwise("CAST", net.reshape(mask, 1, tokens, 1))
    total = net.reduce("SUM", net.elementwise("MUL", net.affine(normal), counted), [1])
    mean = net.elementwise("DIV", total, net.elementwise("MAXIMUM", net.reduce("SUM", counted, [1]), floats([[1e-9]])))
    length = net.elementwise("POW", net.reduce("SUM", net.elementwise("MUL", mean, mean), [1], True), floats([[0.5]]))
    return net.finish(net.elementwise("DIV", mean, net.elementwise("MAXIMUM", length, floats([[1e-12]]))))


def vit_base(weights: Weights, size: int = 224, width: int = 768, heads: int = 12, layers: int = 12) -> bytes:
    """From a picture in [-1, 1], channels first, to the logits of ImageNet's classes."""
    net, tokens = Network(weights), (size // 16) ** 2 + 1
    x = net.transpose(net.input("pixel_values", (1, 3, size, size)), 0, 2, 3, 1)
    x = net.conv(x, net.parameters("vit.embeddings.patch_embeddings.projection", width, 3, 16, 16), (16, 16), False)
    x = net.transpose(net.reshape(net.transpose(x, 0, 3, 1, 2), 1, width, tokens - 1), 0, 2, 1)
    first = floats(weights("vit.embeddings.cls_token", (1, 1, width)))
    x = net.op("CONCATENATION", [first, x], (1, tokens, width), axis=1)
    x = net.elementwise("ADD", x, floats(weights("vit.embeddings.position_embeddings", (1, tokens, width))))
    square = (1, 1, tokens, tokens)
    allowed = net.op("BROADCAST_TO", [const(np.ones((1, 1, tokens, 1)), "bool"), const(square)], square, "bool")
    additive = net.additive_mask(allowed)
    parts = ("attention.query", "attention.key", "attention.value", "output.dense")
    for name in (f"vit.encoder.layer.{layer}" for layer in range(layers)):
        normal = net.layer_norm(x, f"{name}.layernorm_before", 1e-12)
        x = net.elementwise("ADD", net.attention(normal, [f"{name}.attention.{p}" for p in parts], heads, additive), x)
        normal = net.layer_norm(x, f"{name}.layernorm_after", 1e-12)
        x = net.elementwise("ADD", net.feed_forward(normal, f"{name}.intermediate.dense", f"{name}.output.dense"), x)
    x = net.affine(net.layer_norm(x, "vit.layernorm", 1e-12))
    x = net.op("SLICE", [x, const([0, 0, 0]), const([1, 1, width])], (1, 1, width))
    return net.finish(net.linear(x, "classifier", 1000, flat=True))


def whisper_tiny_encoder(
    weights: Weights, frames: int = 3000, width: int = 384, heads: int = 6, layers: int = 4
) -> bytes:
    """From a log-mel spectrogram of 30 seconds to the states that the decoder attends to."""
    net = Network(weights)
    x = net.input("input_features", (1, 80, frames))
    for stride in (1, 2):
        channels = net.shape(x)[1]
        filters, bias = net.parameters(f"model.encoder.conv{stride}", width, channels, 3)
        x = net.transpose(net.reshape(x, 1, channels, 1, frames), 0, 2, 3, 1)
        x = net.transpose(net.conv(x, (filters[:, :, None], bias), (1, stride)), 0, 3, 1, 2)
        x = net.elementwise("GELU", net.reshape(x, 1, width, frames // stride))
    positions = floats(weights("model.encoder.embed_positions.weight", (frames // 2, width)))
    x = net.elementwise("ADD", net.transpose(x, 0, 2, 1), positions)
    for name in (f"model.encoder.layers.{layer}" for layer in range(layers)):
        normal = net.layer_norm(x, f"{name}.self_attn_layer_norm", 1e-5)
        projections = [f"{name}.self_attn.{part}_proj" for part in ("q", "k", "v", "out")]
        x = net.elementwise("ADD", x, net.attention(normal, projections, heads, key_bias=False))
        normal = net.layer_norm(x, f"{name}.final_layer_norm", 1e-5)
        x = net.elementwise("ADD", x, net.feed_forward(normal, f"{name}.fc1", f"{name}.fc2"))
    return net.finish(net.affine(net.layer_norm(x, "model.encoder.layer_norm", 1e-5)))


def product(size: int) -> bytes:
    """One float16 product of two square matrices, of which the second is constant."""
    b, spec = Builder(), Tensor("float16", (size, size))
    matrix = const(random_weights(0)("weight", (size, size)), "float16")
    return b.finish(b.op("FULLY_CONNECTED", [b.input(spec), matrix, None], spec))


ARCHITECTURES = {build.__name__: build for build in (resnet50, minilm, vit_base, whisper_tiny_encoder)}
