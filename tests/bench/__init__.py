"""Benchmarks. As in an engine, no library may fetch a program from Hugging Face through `kernels`."""

import os
import sys

os.environ["USE_HUB_KERNELS"], sys.modules["kernels"] = "NO", None
