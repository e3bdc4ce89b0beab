"""The part of rknn_simulator.py that runs in the toolkit's environment: it builds the network and runs images."""

import json
import runpy
import sys

import numpy as np

script, chip, options, images, results = sys.argv[1:]
toolkit = runpy.run_path(script)["build"](chip, **json.loads(options))
# Without a target, the toolkit simulates, and looks for no board.
if toolkit.init_runtime():
    sys.exit("The simulator did not start.")
outputs = [toolkit.inference([image[None]], data_format="nhwc") for image in np.load(images)]
np.savez(results, *map(np.concatenate, zip(*outputs, strict=True)))
