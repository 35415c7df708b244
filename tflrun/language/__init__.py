"""Text from language models: their signatures, sampling on the device, the KV cache, tokenisers and templates."""
