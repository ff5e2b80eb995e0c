import numpy as np
import pytest
import torch
from lines import quick_profile, run

import hcm_monitor
from hcm_monitor.profile import TrainingSettings
from hcm_monitor.training import backbone, distil, heads, kernel, teachers
from hcm_monitor.training.problem import Problem, Task

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA GPU")


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a CUDA GPU")
def test_cuda_without_a_gpu_is_a_clear_error(past, tmp_path):
    past.write_parquet(tmp_path / "logs.parquet")
    result = run(
        "train",
        tmp_path,
        "--profile",
        hcm_monitor.sample.line.PROFILE,
        "--model",
        tmp_path / "m",
        "--device",
        "cuda",
    )
    assert (result.exit_code, "no CUDA GPU" in result.stderr) == (1, True)


STAGES = {
    "teachers": lambda p, y: teachers.network_teacher(p, y, np.ones(2), waves=2).unseen,
    "kernel": lambda p, y: kernel.kernel_teacher(p, y, np.arange(len(y)))[0].unseen,
    "trunk": lambda p, y: distil.distil(p, p.x, y, 50, np.ones(2), rough=True)(p.x),
    "head": lambda p, y: heads.fit_head(p, Task(y), 0 * y, []).unseen.prediction,
    "published head": lambda p, y: heads.fit_head(p, Task(y, published=True), 0 * y, []).unseen.prediction,
}


class OneDevice(torch.overrides.TorchFunctionMode):
    """Stricter than the meta device itself, which lets some CPU operands through."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        operands = torch.utils._pytree.tree_leaves((args, kwargs))
        devices = {t.device.type for t in operands if isinstance(t, torch.Tensor) and t.ndim}
        assert len(devices) <= 1 or "shallow_copy" in function.__name__, function
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("stage", STAGES)
def test_training_keeps_every_tensor_on_its_device_and_reads_none_back(stage, monkeypatch):
    """A meta tensor has no values, so a step that waited for one would raise."""
    exported = []

    def to_array(values):
        exported.append(values.device.type)
        return np.zeros(values.shape, dtype=np.float32)

    for module in (backbone, kernel, heads):
        monkeypatch.setattr(module, "to_array", to_array)
    rng, lot = np.random.default_rng(0), np.arange(400) // 10
    problem = Problem(
        rng.random((400, 3), dtype=np.float32), lot, lot % 5, TrainingSettings(steps=10), torch.device("meta")
    )
    with OneDevice():
        assert STAGES[stage](problem, rng.normal(size=(400, 2))).shape == (400, 2)
    assert set(exported) == {"meta"}


@pytest.mark.gpu
@needs_gpu
def test_a_gpu_model_is_as_good_as_the_cpus_and_scores_without_a_gpu(past, night, tmp_path):
    profile = quick_profile() | {"training": {}}
    cpu, gpu = (
        hcm_monitor.train(past, profile=profile, model=tmp_path / d, device=d) for d in ("cpu", "cuda")
    )
    assert gpu.device == "cuda"
    for name, quality in cpu.quality.items():
        assert gpu.quality[name].error == pytest.approx(quality.error, rel=0.03)
    hcm_monitor.calibrate(model=gpu.model)
    assert hcm_monitor.score(night, model=gpu.model, out=tmp_path / "run").summary["counts"]["scored"] == 200
