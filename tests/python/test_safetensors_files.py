"""pardev_train and Python's safetensors read each other's files."""

import gzip
import json
import os
import signal
import subprocess
import zlib
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

ROOT = Path(__file__).resolve().parents[2]
TRAIN = Path(os.environ.get("PARDEV_TRAIN", ROOT / "build/release/bin/pardev_train"))

pytestmark = pytest.mark.skipif(not TRAIN.exists(), reason=f"{TRAIN} is not built")


def examples(count, classes=3):
    """Returns 4 x 4 images of 0 to 127, whose one bright pixel is the label."""
    random = np.random.default_rng(count)
    labels = np.arange(count) % classes
    images = random.integers(0, 32, (count, 16))
    images[np.arange(count), labels] = 127
    return images.reshape(count, 4, 4), labels


def write_data(path, x=lambda x: x, y=lambda y: y):
    tensors = {"unrelated": np.zeros(2, np.complex64)}
    for part, count in ("train", 300), ("test", 50):
        images, labels = examples(count)
        tensors[f"{part}_x"] = np.ascontiguousarray(x(images))
        tensors[f"{part}_y"] = np.ascontiguousarray(y(labels))
    save_file(tensors, path)
    return path


def run(data, *flags):
    common = ["--json", "--devices", "cpu:0", "--hidden", "8", "--batch", "16"]
    command = [TRAIN, *common, "--data", data, *flags]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def last_epoch(data, *flags):
    result = run(data, *flags)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout.splitlines()[-1])


def checksum(path):
    """Follows docs/training.md."""
    text = b""
    with safe_open(path, "np") as file:
        for key, value in sorted(file.metadata().items()):
            if key.startswith("pardev.") and key != "pardev.crc32":
                text += f"{key}\0{value}\0".encode()
        for name in sorted(file.keys()):
            part = file.get_slice(name)
            shape = ",".join(map(str, part.get_shape()))
            text += f"{name}\0{part.get_dtype()}\0{shape}\0".encode()
            text += file.get_tensor(name).tobytes()
    return f"{zlib.crc32(text):08x}"


@pytest.fixture
def data(tmp_path):
    return write_data(tmp_path / "data.safetensors")


@pytest.mark.parametrize(
    "dtype",
    ["i1", "u1", "i2", "u2", "i4", "u4", "u8", "f2", "f4", "f8", ml_dtypes.bfloat16],
)
def test_the_type_of_the_data_changes_nothing(tmp_path, data, dtype):
    def convert(array):
        return array.astype(dtype)

    expected = last_epoch(data)
    result = last_epoch(write_data(tmp_path / "other", convert, convert))
    assert result["loss"] == expected["loss"]
    assert result["accuracy"] == 1


@pytest.mark.parametrize(
    ("x", "y"),
    [
        (lambda x: x > 100, lambda y: y[:, None]),
        (lambda x: x[:, None] / 127, lambda y: np.eye(3)[y]),
        (lambda x: x.reshape(-1, 16) * 10.0 ** np.arange(-4, 12), lambda y: y),
        (lambda x: x[:, 0, 0], lambda y: y == 0),
        (lambda x: x, lambda y: y * 150),
        (lambda x: x.reshape(-1, 16) + 1_700_000_000_000, lambda y: y),
        (lambda x: x * 1e-9 + 48, lambda y: y),
    ],
    ids=["bool", "one-hot", "table", "one feature", "301 classes", "times", "places"],
)
def test_learns_data_of_any_shape_and_scale(tmp_path, x, y):
    assert last_epoch(write_data(tmp_path / "data", x, y))["accuracy"] == 1


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"x": lambda x: np.where(x == 127, np.nan, x)}, "0 of example 0 is nan"),
        ({"x": lambda x: x * 1e300}, "not a finite float32"),
        ({"x": lambda x: x[:0]}, "train_x: holds no images"),
        (
            {"x": lambda x: x.reshape((-1, 2, 8) if len(x) == 50 else (-1, 8, 2))},
            "test_x: holds int64[50, 2, 8], but the training images are",
        ),
        ({"y": lambda y: y / 2}, "label 0.5 of example 1 is not an integer"),
        ({"y": lambda y: y - 1}, "label -1 of example 0 is out of range"),
        ({"y": lambda y: y << 40}, "out of range"),
        (
            {"y": lambda y: np.where(np.arange(len(y)) == 60, 200, y).astype("u1")},
            "train_y: label 200 of example 60 is out of range",
        ),
        (
            {"y": lambda y: np.append(y[:-1], 200 if len(y) == 50 else 0)},
            "test_y: label 200 of example 49 is out of range",
        ),
        (
            {"y": lambda y: np.eye(3 if len(y) == 50 else 4)[y]},
            "one-hot rows of 3 classes, but the training labels have 4",
        ),
        ({"y": lambda y: y[1:]}, "train_y: holds 299 labels for 300"),
        ({"y": lambda y: np.ones((len(y), 2))}, "not one-hot"),
    ],
)
def test_names_what_is_wrong_with_the_data(tmp_path, change, cause):
    result = run(write_data(tmp_path / "data", **change))
    assert (result.returncode, result.stdout) == (1, "")
    assert cause in result.stderr


def test_warns_of_test_labels_that_training_lacks(tmp_path):
    result = run(write_data(tmp_path / "data", y=lambda y: y + (len(y) == 50)))
    assert result.returncode == 0
    assert "16 of 50 labels, such as 3, occur in no training example" in result.stderr


def test_resumes_only_on_data_that_is_scaled_alike(tmp_path, data):
    flags = "--checkpoint", tmp_path / "model", "--resume", "--epochs"
    last_epoch(data, *flags, "1")
    flat = write_data(tmp_path / "flat", lambda x: x.reshape(-1, 16))
    result = run(flat, *flags, "2")
    assert result.returncode == 1
    assert "scaling was that of images, but is now by feature" in result.stderr


def test_a_tiny_last_batch_hardly_moves_a_normalized_model(tmp_path, data):
    def weights(*flags):
        path = tmp_path / "model"
        common = "--batch-norm", "--momentum", "0", "--epochs", "1", "--overwrite"
        last_epoch(data, *common, "--checkpoint", path, *flags)
        return load_file(path)["layers.1.bias"]

    # Each example pulls a bias by at most 1, and the rate is 0.05. With the
    # weight of 2 examples in 32, the last step moves it by at most 0.05 / 16.
    assert np.abs(weights("--batch", "298") - weights("--batch", "300")).max() < 0.004


def test_never_saves_over_the_data(data):
    before = data.read_bytes()
    assert "both" in run(data, "--checkpoint", data, "--overwrite").stderr
    assert data.read_bytes() == before


def test_python_opens_a_checkpoint_and_applies_its_model(tmp_path, data):
    path = tmp_path / "model.safetensors"
    flags = ["--optimizer", "adam", "--epochs", "1", "--checkpoint", path]
    accuracy = last_epoch(data, *flags)["accuracy"]
    assert 0 < accuracy < 1

    w = load_file(path)
    images, labels = examples(50)
    x = (images.reshape(50, -1) - w["input.center"]) * w["input.scale"]
    x = np.maximum(x @ w["layers.0.weight"] + w["layers.0.bias"], 0)
    x = x @ w["layers.1.weight"] + w["layers.1.bias"]
    assert np.mean(x.argmax(axis=1) == labels) == accuracy
    assert w["optimizer.first_moment.layers.0.weight"].shape == (16, 8)
    with safe_open(path, "np") as file:
        metadata = file.metadata()
    assert metadata["pardev.format"] == "1"
    assert metadata["pardev.step"] == "19"
    assert metadata["pardev.crc32"] == checksum(path)

    save_file(w, path, {**metadata, "mine": "too"})
    assert last_epoch(data, *flags, "--resume", "--epochs", "2")["epoch"] == 2


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
def test_loads_weights_that_python_wrote(tmp_path, data, dtype):
    # Unit i copies pixel i, and class i copies unit i: always right.
    weights = {
        "layers.0.weight": np.eye(16, 8, dtype=dtype),
        "layers.0.bias": np.zeros(8, dtype),
        "layers.1.weight": np.eye(8, 3, dtype=dtype),
        "layers.1.bias": np.zeros(3, dtype),
    }
    save_file(weights, tmp_path / "weights", {"format": "np"})
    assert last_epoch(data, "--lr", "0")["accuracy"] < 1
    result = last_epoch(data, "--lr", "0", "--weights", tmp_path / "weights")
    assert result["accuracy"] == 1

    weights["layers.1.bias"][1] = np.nan
    save_file(weights, tmp_path / "weights")
    result = run(data, "--weights", tmp_path / "weights")
    assert (result.returncode, result.stdout) == (1, "")
    assert "weights: with these weights the loss is not finite" in result.stderr


def write_idx_set(folder, stem, test="test", labels="idx1-ubyte"):
    folder.mkdir(parents=True, exist_ok=True)
    for part, count in ("train", 300), (test, 50):
        x, y = (array.astype("u1") for array in examples(count))
        if labels == "idx2-int":
            y = np.stack([y, 1000 + np.arange(count)], 1).astype(">i4")
        for name, array in ("images-idx3-ubyte", x), (f"labels-{labels}", y):
            magic = (0x800 if array.itemsize == 1 else 0xC00) + array.ndim
            header = np.array([magic, *array.shape], ">u4").tobytes()
            file = folder / f"{stem}{part}-{name}.gz"
            file.write_bytes(gzip.compress(header + array.tobytes()))


def test_finds_the_idx_sets_that_torchvision_downloads(tmp_path):
    write_idx_set(tmp_path / "MNIST/raw", "", "t10k")
    (tmp_path / "MNIST/model.safetensors").touch()
    loss = last_epoch(tmp_path)["loss"]
    write_idx_set(tmp_path / "QMNIST/raw", "qmnist-", labels="idx2-int")
    write_idx_set(tmp_path / "EMNIST/raw", "emnist-digits-")
    for name in "MNIST", "QMNIST", "EMNIST", "EMNIST/raw":
        assert last_epoch(tmp_path / name)["loss"] == loss

    write_idx_set(tmp_path / "EMNIST/raw", "emnist-letters-")
    choices = run(tmp_path).stderr.strip().split("name one of ")[1].split(", ")
    assert len(choices) == 4
    assert all(last_epoch(choice)["loss"] == loss for choice in choices)
    (tmp_path / "QMNIST/raw/qmnist-train-images-idx3-ubyte.gz").unlink()
    assert (
        "qmnist-train-images-idx3-ubyte is missing" in run(tmp_path / "QMNIST").stderr
    )


def test_says_which_formats_it_reads(tmp_path, data):
    (tmp_path / "images/cats").mkdir(parents=True)
    (tmp_path / "images/cats/1.png").touch()
    (tmp_path / "data.csv").write_text("width,label\n1,2\n")
    for name in "images", "data.csv":
        message = run(tmp_path / name).stderr
        assert all(word in message for word in ("train_x", "IDX", "pardev.save"))
        assert "pardev.save" in run(data, "--weights", tmp_path / name).stderr
    write_data(data, x=lambda x: x.astype(np.complex64))
    assert "train_x: holds complex64" in run(data).stderr


def test_the_scaling_can_be_turned_off(tmp_path, data):
    def with_an_outlier(images):
        x = images.reshape(-1, 16) / 127
        x[0] *= 1000 if len(x) == 300 else 1
        return x

    write_data(data, x=with_an_outlier)
    file = tmp_path / "model"
    flags = ["--clip", "1", "--epochs", "5"]
    assert last_epoch(data, *flags)["accuracy"] < 0.7
    flags += ["--checkpoint", file]
    assert last_epoch(data, *flags, "--scaling", "none", "--mmap")["accuracy"] == 1
    assert "scaling was none" in run(data, *flags, "--resume").stderr


def test_the_second_of_two_jobs_on_a_new_checkpoint_fails(tmp_path, data):
    file = tmp_path / "model"
    command = [TRAIN, "--devices", "cpu:0", "--data", data, "--checkpoint", file]
    command += [
        "--resume",
        "--batch",
        "1",
        "--accumulate",
        "300",
        "--hidden",
        "999,999",
    ]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **pipes) as slow:
        assert "does not exist yet" in slow.stderr.readline()
        slow.send_signal(signal.SIGSTOP)
        try:
            last_epoch(data, "--checkpoint", file, "--overwrite")
            saved = file.read_bytes()
        finally:
            slow.send_signal(signal.SIGCONT)
        assert (slow.wait(), slow.stdout.read()) == (1, "")
        assert "another job" in slow.stderr.read()
    assert file.read_bytes() == saved


def test_predicts_with_the_model_of_a_checkpoint(tmp_path, data):
    file, inputs = tmp_path / "model", tmp_path / "inputs"
    flags = ["--checkpoint", file, "--hidden", "8,5", "--batch-norm", "--epochs", "1"]
    accuracy = last_epoch(data, *flags, "--lr", "0.002")["accuracy"]

    def predict(examples, *flags):
        command = [TRAIN, "--predict", examples, *flags]
        result = subprocess.run(command, capture_output=True, text=True, check=False)
        return result.stdout.splitlines() if result.returncode == 0 else result.stderr

    lines = predict(data, "--checkpoint", file, "--json")
    classes = [json.loads(line)["class"] for line in lines]
    assert np.mean(classes == examples(50)[1]) == pytest.approx(accuracy)

    last_epoch(data, "--checkpoint", file, "--overwrite")
    model, images = load_file(file), examples(601)[0]
    x = (images.reshape(-1, 16) - model["input.center"]) * model["input.scale"]
    x = np.maximum(x @ model["layers.0.weight"] + model["layers.0.bias"], 0)
    x = np.exp(x @ model["layers.1.weight"] + model["layers.1.bias"])
    save_file({"anything": images}, inputs)
    header, *rows = predict(inputs, "--weights", file, "--devices", "cpu:0,cpu:1")
    table = np.loadtxt(rows, delimiter=",")
    assert header == "class,p0,p1,p2" and (table[:, 0] == x.argmax(1)).all()
    np.testing.assert_allclose(table[:, 1:], x / x.sum(1, keepdims=True), rtol=1e-4)

    write_idx_set(tmp_path / "set", "")
    expected = predict(data, "--weights", file)
    for place in "set", "set/test-images-idx3-ubyte.gz":
        assert predict(tmp_path / place, "--weights", file) == expected
    save_file({"x": np.zeros((2, 15))}, inputs)
    assert "takes examples of 16 values" in predict(inputs, "--weights", file)
    assert "--checkpoint or --weights" in predict(inputs)
    save_file({k: x for k, x in model.items() if k.startswith("layers")}, file)
    assert "--scaling none" in predict(data, "--weights", file)
    assert len(predict(data, "--weights", file, "--scaling", "none")) == 51
