"""Measure this machine, and write a profile that `HardwareProfile.load` reads."""

import argparse
from pathlib import Path

import jax

from netket_otf_sr._linalg.calibration import measure_profile
from netket_otf_sr._linalg.hardware import HardwareProfile


def main() -> None:
    parser = argparse.ArgumentParser("python -m netket_otf_sr", description=__doc__)
    parser.add_argument("path", type=Path, help="the JSON file to write")
    path = parser.parse_args().path
    jax.config.update("jax_enable_x64", True)
    measure_profile(HardwareProfile.get_default()).save(path)
    print(f"{jax.devices()[0].device_kind}: {path.read_text('utf-8')}", end="")


if __name__ == "__main__":
    main()
