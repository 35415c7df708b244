"""Detectors that leave the decoding and the suppression of their boxes to the caller.

`yolo` and `blaze` each recognise a family and give a `Head`. `tail` adds its operators to the model, so that only the
boxes that are kept leave the device, and `instances` makes the answer of them.
"""
