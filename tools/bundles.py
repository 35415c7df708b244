"""Writes .litertlm bundles, with their makers' builder, and .task archives."""

import io
import zipfile
from pathlib import Path
from tempfile import TemporaryDirectory

from litert_lm_builder import LitertLmFileBuilder, Metadata, TfLiteModelType, litertlm_builder
from litert_lm_builder.runtime.proto.executor_metadata_pb2 import ExecutorMetadata
from litert_lm_builder.runtime.proto.llm_metadata_pb2 import LlmMetadata


def litertlm(models, tokenizer_json=None, sentencepiece=None, sliding_window=0, **metadata):
    """`models` maps names such as "prefill_decode" to .tflite bytes. The keywords are the fields of LlmMetadata."""
    with TemporaryDirectory() as folder:

        def saved(name, content):
            (path := Path(folder, name)).write_bytes(content)
            return str(path)

        builder = LitertLmFileBuilder()
        builder.add_system_metadata(Metadata("Authors", "tflrun", litertlm_builder.DType.STRING))
        if metadata:
            builder.add_llm_metadata(saved("metadata.pb", LlmMetadata(**metadata).SerializeToString()))
        if sliding_window:
            settings = {"attention_mask_settings": {"sliding_window_size": sliding_window}}
            executor = ExecutorMetadata(llm_executor_metadata=settings)
            builder.add_executor_metadata(saved("executor.pb", executor.SerializeToString()))
        if tokenizer_json:
            builder.add_hf_tokenizer(saved("tokenizer.json", tokenizer_json))
        if sentencepiece:
            builder.add_sentencepiece_tokenizer(saved("tokenizer.model", sentencepiece))
        for name, content in models.items():
            builder.add_tflite_model(saved(f"{name}.tflite", content), TfLiteModelType[name.upper()])
        builder.build(file := io.BytesIO())
    return file.getvalue()


def archive(members, compress=False):
    """Two bytes of padding come first, as in MediaPipe's archives."""
    file = io.BytesIO()
    file.write(b"\0\0")
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED if compress else zipfile.ZIP_STORED) as written:
        for name, content in members.items():
            written.writestr(name, content)
    return file.getvalue()
