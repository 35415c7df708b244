"""`tflrun exec` puts this folder first in PYTHONPATH, so every Python that the program starts runs this file first."""

import os
import sys

sys.path[:] = [entry for entry in sys.path if entry != os.path.dirname(__file__)]
try:
    from tflrun.redirect import install
except ImportError:
    sys.stderr.write("tflrun: " + sys.executable + " has no tflrun installed, so its imports are not redirected\n")
else:
    install()

# Run the sitecustomize that this one hides. If there is none, `site` passes over the ImportError.
del sys.modules["sitecustomize"]
__import__("sitecustomize")
