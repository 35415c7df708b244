"""Large models: building them, and measuring their speed and memory beside PyTorch and LiteRT."""
