"""PyTorch as a peer: the same architectures from timm and transformers, with random weights, as CUDA graphs.

The text model gets no attention mask, which spares PyTorch a little work.
"""

from collections.abc import Callable, Iterator, Sequence
from copy import deepcopy
from functools import cache
from typing import Any

from tools.large.report import PRODUCT_SIZE, architecture
from tools.large.runners import Case, microseconds
from tools.large.worker import Reply, failure


def _resnet50() -> Any:
    import timm
    import torch

    net = timm.create_model("resnet50").eval()
    for name, norm in list(net.named_modules()):
        if isinstance(norm, torch.nn.BatchNorm2d):
            conv = name.replace("bn", "conv").replace("downsample.1", "downsample.0")
            net.set_submodule(conv, torch.nn.utils.fuse_conv_bn_eval(net.get_submodule(conv), norm))
            net.set_submodule(name, torch.nn.Identity())
    return net


def _vit_base() -> Any:
    import timm

    return timm.create_model("vit_base_patch16_224")


def _minilm() -> Any:
    from transformers import BertConfig, BertModel

    config = BertConfig(hidden_size=384, intermediate_size=1536, num_attention_heads=12, num_hidden_layers=6)
    return BertModel(config, add_pooling_layer=False)


def _whisper_tiny_encoder() -> Any:
    from transformers.models.whisper.modeling_whisper import WhisperConfig, WhisperEncoder

    return WhisperEncoder(WhisperConfig(d_model=384, encoder_ffn_dim=1536, encoder_attention_heads=6, encoder_layers=4))


def _product() -> Any:
    import torch

    return torch.nn.Linear(PRODUCT_SIZE, PRODUCT_SIZE, bias=False)


_NETWORKS = {  # with the shape of one sample
    "resnet50": (_resnet50, (3, 224, 224)),
    "vit_base": (_vit_base, (3, 224, 224)),
    "minilm": (_minilm, (128,)),
    "whisper_tiny_encoder": (_whisper_tiny_encoder, (80, 3000)),
    "product": (_product, (PRODUCT_SIZE, PRODUCT_SIZE)),
}


@cache
def _network(name: str, device: str, half: bool) -> Any:
    """The cache also keeps the weights alive, whose addresses the CUDA graphs hold."""
    import torch

    if half:
        return deepcopy(_network(name, device, False)).half()
    return _NETWORKS[name][0]().eval().to(device, memory_format=torch.channels_last)


@cache
def _step(name: str, mode: str, batch: int, device: str) -> Callable[[], Any]:
    import torch

    torch.set_grad_enabled(False)
    torch.backends.cudnn.benchmark = True
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = mode == "tf32"
    net, shape = _network(name, device, mode == "float16"), (batch, *_NETWORKS[name][1])
    x = torch.rand(shape, device=device, dtype=torch.float16 if mode == "float16" else torch.float32)
    x = (x * 1000).long() if name == "minilm" else x.to(memory_format=torch.channels_last) if x.ndim == 4 else x
    for _ in range(2):
        net(x)
    if device == "cpu":
        return lambda: net(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = net(x)

    def replay() -> Any:
        graph.replay()
        torch.cuda.synchronize()
        return x, y  # the graph holds only their addresses

    return replay


def time_pytorch(cases: Sequence[Case], device: str) -> Iterator[Reply]:
    """One worker has all cases, since two that tuned cuDNN at once would mislead each other."""
    steps: list[Any] = []
    for case in cases:
        try:
            steps.append(_step(architecture(case.path.stem) or "product", case.mode, case.batch, device))
        except Exception as error:
            steps.append(failure(error))
    yield {}
    yield {}  # the first runs are behind it
    for step in steps:
        yield {"device_us": microseconds(step)} if callable(step) else step
