"""`tflrun evaluate`: a classifier's accuracy on a folder, and what quantisation costs each layer of a model."""
