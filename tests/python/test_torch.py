import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

torch = pytest.importorskip("torch", reason="PyTorch is not installed")


@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.bfloat16, torch.float16, torch.int64, torch.bool]
)
def test_memory_is_shared_both_ways(pair, dtype):
    x = torch.arange(6).reshape(2, 3).to(dtype)
    back = torch.from_dlpack(pair.unpack(pair.pack([x, x]))[1])
    assert (back.data_ptr(), back.dtype, back.shape) == (x.data_ptr(), dtype, x.shape)
    for result in pair.run(lambda replica: replica.all_reduce(x.T)):
        assert torch.equal(torch.from_dlpack(result), (x + x).T)
    assert torch.equal(torch.from_dlpack(*pair.execute("Cast", [x], dtype=dtype)), x)


def test_in_place_on_a_column(pair):
    xs = [torch.ones(2, 2), torch.full((2, 2), 5.0)]

    def step(replica):
        column = xs[replica.rank][:, 1]
        replica.all_reduce(column, "mean", out=column)

    pair.run(step)
    assert np.array_equal(xs, [[[1, 3], [1, 3]], [[5, 3], [5, 3]]])


def test_a_tensor_that_requires_gradients_must_be_detached(pair, raises_error):
    x = torch.ones(2, requires_grad=True)
    with raises_error("INVALID_ARGUMENT", "detach"):
        pair.all_reduce(x)
    with raises_error("INVALID_ARGUMENT", "detach"):
        pair.all_reduce(x.detach(), out=[x, x])


def test_the_example_gives_the_result_of_one_device():
    def train(devices):
        example = Path(__file__).parents[2] / "examples/train_torch.py"
        # The last batch has two examples, which leaves one of three shares empty.
        flags = ["--devices", devices, "--epochs=1", "--examples=3074"]
        output = subprocess.check_output([sys.executable, example, *flags], text=True)
        return [float(number) for number in re.findall(r"\d\.\d+", output)]

    loss, accuracy = train("cpu:0")
    assert loss < 1.8 and accuracy > 0.3  # By chance, 2.3 and 0.1.
    assert train("cpu:0,cpu:1,cpu:2") == pytest.approx([loss, accuracy], abs=2e-3)
