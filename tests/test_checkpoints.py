"""A resumed run continues exactly, and loading an incompatible checkpoint changes nothing."""

from collections import OrderedDict
from pathlib import Path
from unittest import mock

import flax.serialization
import jax.numpy as jnp
import netket as nk
import numpy as np
import optax
import pytest

import netket_otf_sr as otf
from netket_otf_sr._netket import files
from netket_otf_sr._netket.checkpoint_format import decode_checkpoint
from tests.checks import mark_slow
from tests.models import MODES
from tests.reference import make_state, random_like, relative_error, to_real

SPINS = nk.hilbert.Spin(0.5, 4)
ISING = nk.operator.IsingJax(SPINS, nk.graph.Chain(4), h=1.0)
OPTIMIZER = optax.sgd(optax.linear_schedule(0.03, 0.01, 6))
FIXTURE_DIRECTORY = Path(__file__).parent / "checkpoints"
"""Files that a release has written. Add one for each new format, and never rewrite one."""


def build_march():
    shift = optax.linear_schedule(1e-1, 1e-2, 6)
    return otf.SR(diag_shift=shift, momentum=0.9, adaptive=True, max_norm=2)


def build_vmc_driver(**options):
    sampler = nk.sampler.MetropolisLocal(SPINS, n_chains=8)
    state = nk.vqs.MCState(sampler, nk.models.RBM(**options), n_samples=32, seed=0, sampler_seed=1)
    return nk.driver.VMC(ISING, OPTIMIZER, variational_state=state, preconditioner=build_march())


def build_full_sum_driver():
    state = nk.vqs.FullSumState(SPINS, nk.models.RBM(param_dtype=complex), seed=0)
    state.parameters = random_like(state.parameters, scale=0.2)
    return nk.driver.VMC(ISING, OPTIMIZER, variational_state=state, preconditioner=build_march())


def build_steady_state_driver():
    spin = nk.hilbert.Spin(0.5, 1)
    jump = nk.operator.spin.sigmam(spin, 0)
    decay = nk.operator.LocalLiouvillian(nk.operator.spin.sigmax(spin, 0), [jump])
    sampler = nk.sampler.MetropolisLocal(decay.hilbert, n_chains=8)
    state = nk.vqs.MCMixedState(sampler, nk.models.NDM(), n_samples=32, seed=0, sampler_seed=1)
    return nk.driver.SteadyState(
        decay, OPTIMIZER, variational_state=state, preconditioner=build_march()
    )


def finish_run(driver, **options):
    driver.run(6 - driver.step_count, show_progress=False, **options)
    return to_real(driver.state.parameters)


@pytest.mark.parametrize("build", [build_vmc_driver, mark_slow(build_steady_state_driver)])
def test_resuming_between_runs(build, tmp_path):
    first, second, path = build(), build(), tmp_path / "run ψ.msgpack"
    state, sr = second.state, second.preconditioner
    first.run(3, show_progress=False)
    first.state.sample()
    otf.save_checkpoint(path, first)
    otf.load_checkpoint(str(path), second)
    assert (second.state, second.preconditioner, second.step_count) == (state, sr, 3)
    np.testing.assert_array_equal(finish_run(second), finish_run(first))
    assert list(tmp_path.iterdir()) == [path]


def build_netket_sr(**options):
    return nk.optimizer.SR(otf.QGTOnTheFly, diag_shift=optax.linear_schedule(1, 0.1, 6), **options)


@pytest.mark.parametrize("build_preconditioner", [build_march, build_netket_sr, lambda: None])
def test_resuming_from_any_callback(build_preconditioner, tmp_path):
    hooks = ["on_step_start", "on_compute_update_start", "on_compute_update_end"]
    hooks += ["before_parameter_update", "on_step_end"]

    def build_driver():
        driver = build_vmc_driver()
        driver.preconditioner = build_preconditioner()
        return driver

    def create_save_hook(hook):
        def save(self, step, log, driver):
            if step == 3:
                otf.save_checkpoint(tmp_path / hook, driver)

        return save

    callback = type(
        "Saving", (nk.callbacks.AbstractCallback,), {h: create_save_hook(h) for h in hooks}
    )
    expected = finish_run(build_driver(), callback=callback())
    for hook in hooks:
        otf.load_checkpoint(tmp_path / hook, driver := build_driver())
        np.testing.assert_array_equal(finish_run(driver), expected, hook)


@pytest.mark.filterwarnings("ignore:Raising StopRun")
@pytest.mark.parametrize("hook", ["before_parameter_update", "on_step_end"])
def test_resuming_after_a_stop_within_a_step(hook, tmp_path):
    def stop(self, step, log, driver):
        if step == 3:
            raise nk.callbacks.StopRun("step 3")

    finish_run(
        stopped := build_vmc_driver(),
        callback=type("Stop", (nk.callbacks.AbstractCallback,), {hook: stop})(),
    )
    otf.save_checkpoint(tmp_path / "run", stopped)
    otf.load_checkpoint(tmp_path / "run", resumed := build_vmc_driver())
    np.testing.assert_array_equal(finish_run(resumed), finish_run(build_vmc_driver()))


def test_netket_sr_keeps_its_initial_guess(tmp_path):
    first, second = build_vmc_driver(), build_vmc_driver()
    for driver in first, second:
        driver.preconditioner = sr = build_netket_sr(solver_restart=True)
    first.run(3, show_progress=False)
    otf.save_checkpoint(tmp_path / "run", first)
    otf.load_checkpoint(tmp_path / "run", second)
    assert second.preconditioner is sr
    np.testing.assert_array_equal(to_real(sr.x0), to_real(first.preconditioner.x0))
    np.testing.assert_array_equal(finish_run(second), finish_run(first))


def test_subclass_of_sr_serializes():
    class CustomSR(otf.SR):
        pass

    state, sr = MODES["real"].state(), CustomSR(momentum=0.9)
    sr(state, state.parameters)
    restored = flax.serialization.from_bytes(
        CustomSR(momentum=0.9), flax.serialization.to_bytes(sr)
    )
    assert type(restored) is CustomSR
    np.testing.assert_array_equal(*(to_real(x(state, state.parameters)) for x in (restored, sr)))


@pytest.mark.parametrize("build", [build_vmc_driver, mark_slow(build_steady_state_driver)])
def test_loading_keeps_settings(build, tmp_path):
    otf.save_checkpoint(tmp_path / "run", build())
    driver = build()
    states = [driver.state, getattr(driver.state, "diagonal", driver.state)]
    for state in states:
        state.n_samples, state.chunk_size, state.n_discard_per_chain = 128, 16, 2
    otf.load_checkpoint(tmp_path / "run", driver)
    assert getattr(driver.state, "diagonal", driver.state) is states[1]
    for state in states:
        assert (state.n_samples, state.chunk_size, state.n_discard_per_chain) == (128, 16, 2)


@pytest.mark.skipif(not hasattr(nk, "checkpoint"), reason="needs NetKet 3.24")
def test_persistent_callbacks_are_restored_in_place(tmp_path):
    class Counter(nk.callbacks.AbstractCallback, mutable=True):
        count: int = 0

        def on_step_end(self, step, log, driver):
            self.count += 1

    counters = Counter(), Counter()
    first, second = (
        nk.driver.VMC(
            ISING,
            OPTIMIZER,
            variational_state=build_vmc_driver().state,
            preconditioner=build_march(),
            callbacks=[x],
        )
        for x in counters
    )
    first.run(3, show_progress=False)
    otf.save_checkpoint(tmp_path / "run", first)
    otf.load_checkpoint(tmp_path / "run", second)
    finish_run(second)
    assert counters[1].count == 6


def build_driver_on(hilbert, n_chains=8):
    sampler = nk.sampler.MetropolisLocal(hilbert, n_chains=n_chains)
    state = nk.vqs.MCState(sampler, nk.models.RBM(), n_samples=32, sampler_seed=1)
    operator = mock.Mock(hilbert=hilbert)  # The driver takes no step.
    return nk.driver.VMC(operator, OPTIMIZER, variational_state=state, preconditioner=build_march())


@pytest.mark.parametrize(
    "build_hilbert",
    [
        lambda k: nk.hilbert.Spin(0.5, 4, total_sz=k),
        mark_slow(
            lambda k: nk.hilbert.SpinOrbitalFermions(2, s=0.5, n_fermions_per_spin=(1 + k, 1 - k))
        ),
        lambda k: nk.hilbert.Fock(3 - 2 * k, 4),
        mark_slow(lambda k: nk.hilbert.Qubit(2) * nk.hilbert.Spin(0.5, 2, total_sz=k)),
    ],
    ids=["magnetization", "fermion numbers", "local values", "tensor product"],
)
def test_chains_of_another_hilbert_space_are_rejected(build_hilbert, tmp_path):
    otf.save_checkpoint(tmp_path / "run", build_driver_on(build_hilbert(0)))
    otf.load_checkpoint(tmp_path / "run", build_driver_on(build_hilbert(0)))
    driver = build_driver_on(build_hilbert(1))
    before = flax.serialization.to_bytes(driver)
    with pytest.raises(ValueError, match="run is for another Hilbert space"):
        otf.load_checkpoint(tmp_path / "run", driver)
    assert flax.serialization.to_bytes(driver) == before


@pytest.mark.parametrize("n_chains", [4, 16])
def test_another_number_of_chains_is_replaced_with_a_warning(n_chains, tmp_path):
    otf.save_checkpoint(tmp_path / "run", saved := build_driver_on(SPINS))
    driver = build_driver_on(SPINS, n_chains)
    chains = driver.state.sampler_state.σ
    with pytest.warns(UserWarning, match=rf"do not fit the sampler.*\(8, 4\).*\({n_chains}, 4\)"):
        otf.load_checkpoint(tmp_path / "run", driver)
    np.testing.assert_array_equal(driver.state.sampler_state.σ, chains)
    np.testing.assert_array_equal(*(to_real(x.state.parameters) for x in (driver, saved)))


def test_state_round_trips_through_flax():
    state, sr = MODES["mixed"].state(), otf.SR(diag_shift=1e-2, momentum=0.9, adaptive=True)
    for step in range(3):
        fresh = otf.SR(diag_shift=1e-2, momentum=0.9, adaptive=True)
        restored = flax.serialization.from_bytes(fresh, flax.serialization.to_bytes(sr))
        gradient = random_like(state.parameters, step)
        np.testing.assert_array_equal(*(to_real(x(state, gradient)) for x in (restored, sr)))
    other = MODES["real"].state()
    with pytest.raises(ValueError, match=r"momentum is for another model: c is complex128\[3\]"):
        restored(other, other.parameters)


def test_leaves_in_another_order_are_rejected():
    sr, leaves = otf.SR(momentum=0.9), [("a", np.ones(6)), ("b", np.ones(6))]
    first, second = (
        make_state(
            lambda p, x: x @ p["p"]["a"] + jnp.sin(x @ p["p"]["b"]), {"p": OrderedDict(order)}
        )
        for order in (leaves, leaves[::-1])
    )
    sr(first, first.parameters)
    with pytest.raises(ValueError, match="another order"):
        sr(second, second.parameters)


@pytest.mark.parametrize("name", ["format-1", "format-2"])
def test_released_formats_resume_identically(name):
    otf.load_checkpoint(FIXTURE_DIRECTORY / f"{name}.msgpack", driver := build_full_sum_driver())
    assert driver.step_count == 3
    assert (
        relative_error(finish_run(driver), np.load(FIXTURE_DIRECTORY / f"{name}-finished.npy"))
        < 1e-3
    )


def test_every_modified_byte_is_detected():
    data = (FIXTURE_DIRECTORY / "format-2.msgpack").read_bytes()
    assert decode_checkpoint(data, "run")["sr"]["format"] == 2
    for index in range(len(data)):
        for mask in 0x03, 0xFF:  # 0x03 turns format 2 into format 1.
            with pytest.raises(ValueError, match="run is damaged"):
                decode_checkpoint(
                    data[:index] + bytes([data[index] ^ mask]) + data[index + 1 :], "run"
                )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"alpha": 2}, r"Dense/bias is float64\[4\] in the saved state and float64\[8\] in"),
        ({"param_dtype": complex}, r"float64\[4\] in the saved state and complex128\[4\] in"),
        ({"use_visible_bias": False}, "visible_bias is .* and missing in the model"),
    ],
)
def test_another_model_is_rejected(options, message, tmp_path):
    otf.save_checkpoint(tmp_path / "run", build_vmc_driver())
    driver = build_vmc_driver(**options)
    before = flax.serialization.to_bytes(driver)
    with pytest.raises(ValueError, match=f"run is for another model: .*{message}"):
        otf.load_checkpoint(tmp_path / "run", driver)
    assert flax.serialization.to_bytes(driver) == before


def test_other_files_are_rejected(tmp_path):
    driver, path, valid = (
        build_full_sum_driver(),
        tmp_path / "run",
        (FIXTURE_DIRECTORY / "format-1.msgpack").read_bytes(),
    )
    for data in (b"", b"energy,step\n", valid[:-40], flax.serialization.to_bytes(driver)):
        path.write_bytes(data)
        with pytest.raises(ValueError, match="damaged, or was not written by save_checkpoint"):
            otf.load_checkpoint(path, driver)
    path.write_bytes(valid.replace(b"\xa6format\x01", b"\xa6format\x03"))
    with pytest.raises(ValueError, match=r"has format 3.*Upgrade"):
        otf.load_checkpoint(path, driver)
    with pytest.raises(TypeError, match="takes a preconditioner, got FullSumState"):
        otf.save_checkpoint(path, driver.state)


def test_a_failed_save_keeps_the_old_checkpoint(tmp_path, monkeypatch):
    def fail(_):
        raise OSError("No space left on device")

    (path := tmp_path / "run").write_bytes(b"old")
    monkeypatch.setattr("os.fsync", fail)
    with pytest.raises(OSError, match="No space"):
        otf.save_checkpoint(path, build_full_sum_driver())
    assert path.read_bytes() == b"old"
    assert list(tmp_path.iterdir()) == [path]


def test_overlapping_writers_leave_a_complete_file(tmp_path, monkeypatch):
    def run_second_writer(_):
        monkeypatch.undo()
        files.write(path, b"second")
        assert path.read_bytes() == b"second"

    path = tmp_path / "run"
    monkeypatch.setattr("os.fsync", run_second_writer)
    files.write(path, b"the first writer")
    assert path.read_bytes() == b"the first writer"
