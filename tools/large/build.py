"""Write ResNet50, MiniLM-L6, ViT-Base and Whisper-tiny's encoder as .tflite files, in the PyTorch converter's form.

python -m tools.large.build FOLDER [NAME...] [--pretrained]
"""

from pathlib import Path

import click

from tools.large.architectures import ARCHITECTURES
from tools.large.layers import Weights, random_weights, stored_weights

REPOSITORIES = {
    "resnet50": "timm/resnet50.a1_in1k",
    "minilm": "sentence-transformers/all-MiniLM-L6-v2",
    "vit_base": "google/vit-base-patch16-224",
    "whisper_tiny_encoder": "openai/whisper-tiny",
}


def pretrained_weights(name: str) -> Weights:
    try:
        from huggingface_hub import hf_hub_download
        from safetensors.numpy import load_file
    except ImportError as error:
        raise click.ClickException(f"{error}: --pretrained needs `pip install huggingface_hub safetensors`") from None
    return stored_weights(load_file(hf_hub_download(REPOSITORIES[name], "model.safetensors")))


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(file_okay=False, path_type=Path))
@click.argument("names", nargs=-1, type=click.Choice(list(ARCHITECTURES)))
@click.option("--pretrained", is_flag=True, help="Take the real weights from Hugging Face, in place of random ones.")
@click.option("--seed", default=0, help="Of the random weights.")
def main(folder: Path, names: tuple[str, ...], pretrained: bool, seed: int) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name in names or ARCHITECTURES:
        weights, path = pretrained_weights(name) if pretrained else random_weights(seed), folder / f"{name}.tflite"
        click.echo(f"{path}: {path.write_bytes(ARCHITECTURES[name](weights)) / 1e6:.0f} MB")


if __name__ == "__main__":
    main()
