"""Download the public models and pictures of models/manifest.json, and check their SHA-256."""

import hashlib
import json
import subprocess
import sys
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.request import urlopen
from zipfile import ZipFile

import click

MODELS = Path(__file__).parent.parent / "models"


@cache
def wheel(requirement, scratch):
    folder = Path(scratch) / requirement
    platform = ["--only-binary=:all:", "--python-version=3.11", "--platform=manylinux2014_x86_64"]
    subprocess.run(
        [sys.executable, "-m", "pip", "download", "-q", "--no-deps", *platform, "-d", folder, requirement], check=True
    )
    return next(folder.glob("*.whl"))


def download(source, path, scratch):
    if "wheel" in source:
        with ZipFile(wheel(source["wheel"], scratch)) as archive:
            return archive.read(path)
    with urlopen(source["url"] + path, timeout=60) as response:
        return response.read()


@click.command(help=__doc__)
@click.option("--folder", type=Path, default=MODELS / "public", help="[default: models/public]")
@click.option("--manifest", type=Path, default=MODELS / "manifest.json", hidden=True)
@click.argument("prefixes", nargs=-1)
def main(folder, manifest, prefixes):
    listed = json.loads(manifest.read_text())
    with TemporaryDirectory() as scratch:
        for entry in listed["files"]:
            file = folder / entry["name"]
            if not entry["name"].startswith(prefixes or ""):
                continue
            if file.exists() and hashlib.sha256(file.read_bytes()).hexdigest() == entry["sha256"]:
                continue
            try:
                content = download(listed["sources"][entry["source"]], entry["path"], scratch)
            except (OSError, subprocess.CalledProcessError) as error:
                raise click.ClickException(f"cannot download {entry['name']} from {entry['source']}: {error}") from None
            if hashlib.sha256(content).hexdigest() != entry["sha256"]:
                raise click.ClickException(f"{entry['name']} from {entry['source']} has the wrong SHA-256")
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(content)
            click.echo(f"{file} ({entry['licence']})")


if __name__ == "__main__":
    main()
