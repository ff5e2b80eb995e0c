from functools import partial

import numpy as np
import pytest
import torch
from lines import quick_profile, run

import hcm_monitor
from hcm_monitor.profile import TrainingSettings
from hcm_monitor.training import blend, heads, job, networks, teachers
from hcm_monitor.training.folds import FoldData, Problem, Task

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


@pytest.fixture
def card(monkeypatch):
    """torch counts a GPU. Call this with what its first operation raises."""
    eye = torch.eye

    def install(error):
        def on_card(*args, device=None, **options):
            if device == "cuda" and error:
                raise error
            return eye(*args, device=None if device == "cuda" else device, **options)

        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch, "eye", on_card)

    return install


def test_a_card_that_torch_cannot_use_gives_way_to_the_cpu_with_a_note(card, past, tmp_path):
    card(RuntimeError("CUDA error: no kernel image is available for execution on the device\nFor debugging"))
    options = {"profile": quick_profile(only=["bow"], steps=10), "model": tmp_path / "model"}
    with pytest.raises(hcm_monitor.HcmError, match=r"cannot run on this GPU .*no kernel image.*--device cpu"):
        hcm_monitor.train(past[:300], device="cuda", **options)
    result = hcm_monitor.train(past[:300], **options)
    assert result.device == "cpu"
    assert result.notes[0].startswith("The GPU was not used") and "debugging" not in result.notes[0]


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB"), "--device cpu"),
        (RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling cublasCreate"), "--device cpu"),
        (RuntimeError("DefaultCPUAllocator: can't allocate memory"), "computer ran out of memory"),
        (MemoryError(), "computer ran out of memory"),
    ],
)
def test_running_out_of_memory_is_a_message_and_leaves_no_model(card, monkeypatch, tmp_path, error, message):
    def fit_model(*_):
        raise error

    card(None)
    monkeypatch.setattr(job, "fit_model", fit_model)
    result = run("demo", "--out", tmp_path, "--device", "cuda")
    assert (result.exit_code, message in result.stderr) == (1, True)
    assert not (tmp_path / "model").exists()


def fold_data(y):
    return [FoldData(0, np.arange(len(y)), y)]


def head(problem, y, published):
    _, scores = heads.fit_head(problem, Task(y, 0 * y, fold_data(y), published=published), 0 * y)
    return scores.prediction


STAGES = {
    "teachers": lambda p, y: teachers.fit_networks(p, fold_data(y), periodic=True)[0](p.x),
    "kernel": lambda p, y: teachers.GaussianProcess(p, *fold_data(y))(p.x),
    "trunk": lambda p, y: blend.distil(p, blend.Examples(p.x, y, 50, np.ones(2)), is_rough=True)(p.x),
    "head": lambda p, y: head(p, y, published=False),
    "published head": lambda p, y: head(p, y, published=True),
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

    for module in (networks, teachers, heads):
        monkeypatch.setattr(module, "to_array", to_array)
    rng, lot = np.random.default_rng(0), np.arange(400) // 10
    problem = Problem(
        rng.random((400, 3), dtype=np.float32), lot, lot % 5, TrainingSettings(steps=10), torch.device("meta")
    )
    with OneDevice():
        assert STAGES[stage](problem, rng.normal(size=(400, 2))).shape == (400, 2)
    assert set(exported) == {"meta"}


def test_the_kernel_factorises_without_tf32_and_puts_the_setting_back(monkeypatch, request):
    matmul = torch.backends.cuda.matmul
    request.addfinalizer(partial(setattr, matmul, "fp32_precision", matmul.fp32_precision))
    matmul.fp32_precision = "tf32"
    factorise = torch.linalg.cholesky_ex
    in_force = set()

    def watched(matrix):
        in_force.add(matmul.fp32_precision)
        return factorise(matrix)

    monkeypatch.setattr(torch.linalg, "cholesky_ex", watched)
    x = np.random.default_rng(0).random((30, 2), dtype=np.float32)
    lot = np.arange(30)
    problem = Problem(x, lot, lot % 5, TrainingSettings(steps=10), torch.device("cpu"))
    teachers.GaussianProcess(problem, *fold_data(x))
    assert (in_force, matmul.fp32_precision) == ({"ieee"}, "tf32")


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
    assert hcm_monitor.score(night, model=gpu.model, out=tmp_path / "run").summary["counts"]["scored"] == 200
