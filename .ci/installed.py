"""Checks an installed copy of the package, from outside the checkout."""

from importlib import metadata, resources

import netket as nk

import netket_otf_sr as otf

assert "site-packages" in otf.__file__, otf.__file__
assert resources.files(otf).joinpath("py.typed").is_file()
assert any(file.name == "LICENSE" for file in metadata.files("netket_otf_sr"))

hilbert = nk.hilbert.Spin(0.5, 4)
state = nk.vqs.MCState(nk.sampler.MetropolisLocal(hilbert), nk.models.RBM(), seed=0)
sr = nk.optimizer.SR(qgt=otf.QGTOnTheFly)
sr(state, state.parameters)
assert sr.info.converged
print("The installed package solves with", sr.info.method)
