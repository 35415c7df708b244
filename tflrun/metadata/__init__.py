"""What a model says about itself: its metadata, its packed files, its labels and its inputs and outputs."""
