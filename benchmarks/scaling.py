"""The whole step of a Hubbard model's Slater–Jastrow state, against the number of sites."""

import json
import subprocess
from functools import partial

import flax.linen as nn

from benchmarks import models
from benchmarks.comparison import measure_workload
from benchmarks.peers import Peers
from benchmarks.record import ROOT, Result
from benchmarks.worker import REPLY_TIMEOUT
from benchmarks.workloads import Workload, hubbard

FERMION_COUNTS = {3: 3, 10: 37, 6: 13}
"""Per spin, by the side of the lattice."""
SAMPLE_COUNT, SHIFT = 256, 1e-3


def create_model(side: int) -> nn.Module:
    return models.SlaterJastrow(side, hubbard(side, FERMION_COUNTS[side])[0].hilbert)


def measure_scaling(side: int) -> Result:
    system, model = partial(hubbard, side, FERMION_COUNTS[side]), partial(create_model, side)
    workload = Workload(system, model, SAMPLE_COUNT, SHIFT, real=True, discard_count=0)
    return measure_workload(workload, Peers(["VMC_SR minSR f32"]), is_step_only=True)


def measure_quantax(python: str, side: int) -> Result:
    """`python` is the interpreter of an environment that has Quantax."""
    arguments = map(str, (side, FERMION_COUNTS[side], SAMPLE_COUNT, SHIFT))
    command = [python, "-m", "benchmarks.quantax_step", *arguments]
    output = subprocess.check_output(command, cwd=ROOT, text=True, timeout=REPLY_TIMEOUT)
    return json.loads(output.splitlines()[-1])
