"""The hardware profile selects the Gram implementation, and can be measured and stored."""

import subprocess
import sys
from dataclasses import replace

import netket as nk
import optax
import pytest

import netket_otf_sr as otf
from benchmarks.models import Transformer
from tests.internals import DENSE, TILED
from tests.models import MODES


def test_profile_selects_the_gram_implementation():
    state = MODES["real"].state()
    for name, hardware in {"dense": DENSE, "tiled": TILED}.items():
        assert name in otf.explain(state, method="sample_space", hardware=hardware).method
    with pytest.raises(TypeError, match=r"hardware must be an otf\.HardwareProfile"):
        otf.QGTOnTheFly(state, hardware="profile.json")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_saved_profile_loads(tmp_path, encoding):
    path, profile = tmp_path / "profile.json", replace(DENSE, tile_sizes=(64, 8))
    profile.save(path)
    path.write_text(path.read_text("utf-8"), encoding, newline="\r\n")
    assert {otf.HardwareProfile.load(path)} == {profile}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "Expecting value"),
        ("[1]", "must be a mapping"),
        ('{"seconds_per_flop": 1}', "seconds_per_flop"),
        ('{"seconds_per_fma": 0}', "invalid seconds_per_fma: 0"),
        ('{"seconds_per_byte": NaN}', "invalid seconds_per_byte: nan"),
        ('{"operation_seconds": "1e-6"}', "invalid operation_seconds: '1e-6'"),
        ('{"tile_sizes": []}', "invalid tile_sizes"),
    ],
)
def test_invalid_profile_names_its_cause(tmp_path, text, cause):
    (path := tmp_path / "profile.json").write_text(text)
    with pytest.raises(ValueError, match=f"is not a hardware profile: .*{cause}"):
        otf.HardwareProfile.load(path)


@pytest.mark.slow
def test_command_writes_a_usable_profile(tmp_path):
    subprocess.run([sys.executable, "-m", "netket_otf_sr", tmp_path / "profile.json"], check=True)
    hardware, state = otf.HardwareProfile.load(tmp_path / "profile.json"), MODES["real"].state()
    assert hardware != otf.HardwareProfile.get_default()
    sr = nk.optimizer.SR(otf.QGTOnTheFly(hardware=hardware))
    sr(state, state.parameters)
    assert sr.info.converged


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::netket.errors.InsufficientSamplesForSRWarning")
@pytest.mark.parametrize("hardware", [DENSE, TILED], ids=["dense", "tiled"])
@pytest.mark.parametrize(
    ("model", "method"),
    [(nk.models.RBM(), "parameter_space"), (Transformer(8, 2, 1), "sample_space")],
    ids=["RBM", "transformer"],
)
def test_heisenberg_chain_trains(model, method, hardware):
    graph, hilbert = nk.graph.Chain(8), nk.hilbert.Spin(0.5, 8, total_sz=0)
    hamiltonian = nk.operator.Heisenberg(hilbert, graph).to_jax_operator()
    state = nk.vqs.MCState(
        nk.sampler.ExactSampler(hilbert), model, n_samples=256, seed=0, sampler_seed=0
    )
    sr = nk.optimizer.SR(otf.QGTOnTheFly(hardware=hardware, method=method), diag_shift=1e-3)
    driver = nk.driver.VMC(hamiltonian, optax.sgd(0.01), variational_state=state, preconditioner=sr)
    driver.run(150, show_progress=False)
    psi = state.to_array()
    energy = psi @ hamiltonian.to_dense() @ psi
    assert energy == pytest.approx(nk.exact.lanczos_ed(hamiltonian)[0], rel=2e-3)
    assert "factor" in sr.info.method
