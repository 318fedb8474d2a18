"""What PyTorch's tensors mean beyond their memory, and how results mix with them."""

import pytest

torch = pytest.importorskip("torch", reason="PyTorch is not installed")


def test_lazy_negation_and_conjugation(pair, raises_error):
    conjugate = torch.tensor([1 + 2j, 3 + 4j]).conj()
    assert pair.all_reduce(conjugate.imag).tolist() == [-4, -8]
    assert pair.all_reduce(conjugate).tolist() == [2 - 4j, 6 - 8j]
    for view in (conjugate, conjugate.imag):
        with raises_error("INVALID_ARGUMENT", "negated or conjugated"):
            pair.run(lambda replica, view=view: replica.broadcast(view, out=view))


@pytest.mark.parametrize("how", ["replica", "list", "packed", "component"])
def test_autograd_learns_of_a_write(pair, how):
    weight = torch.ones(2, requires_grad=True)
    xs = [torch.ones(2), torch.ones(2)]
    packed = pair.pack([x.detach() for x in xs])
    loss = (weight * xs[1]).sum()
    if how == "replica":
        pair.run(lambda r: r.all_reduce(xs[r.rank], out=xs[r.rank].detach()))
    else:
        outs = {"list": xs, "packed": packed, "component": pair.unpack(packed)}
        pair.all_reduce(packed, out=outs[how])
    assert xs[1].tolist() == [2, 2]
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_read_and_inference_mode_do_not_trouble_autograd(pair):
    weight, x = torch.ones(2, requires_grad=True), torch.ones(2)
    loss = (weight * x).sum()
    with torch.inference_mode():
        outs = [torch.zeros(2), torch.zeros(2)]
    pair.all_reduce(x, out=outs)
    loss.backward()
    assert (weight.grad.tolist(), outs[0].tolist()) == ([1, 1], [2, 2])


def test_a_sparse_tensor_is_refused_for_being_sparse(pair, raises_error):
    sparse = torch.ones(2).to_sparse()
    for arguments in ({"x": sparse}, {"x": torch.ones(2), "out": [sparse, sparse]}):
        with raises_error("INVALID_ARGUMENT", "layout other than torch.strided"):
            pair.all_reduce(**arguments)


@pytest.mark.parametrize(
    "name",
    ["complex64", "complex128", *(n for n in dir(torch) if n.startswith("float8_"))],
)
def test_complex_and_float8(pair, name):
    dtype = getattr(torch, name)
    xs = [torch.tensor([1.0, 2.0]).to(dtype), torch.tensor([4.0, 8.0]).to(dtype)]
    gathered = pair.all_gather(pair.pack(xs))
    assert (gathered.dtype.name, gathered.tolist()) == (name, [1, 2, 4, 8])
    assert torch.from_dlpack(gathered).dtype == dtype
    pair.broadcast(xs, root=1, out=xs)
    assert xs[0].to(torch.complex64).tolist() == [4, 8]


@pytest.mark.parametrize("second", [torch.channels_last, torch.contiguous_format])
def test_channels_last_in_place(pair, second):
    values = torch.arange(120.0).reshape(2, 3, 4, 5)
    xs = [values.clone(memory_format=f) for f in (torch.channels_last, second)]
    pair.run(lambda replica: replica.all_reduce(xs[replica.rank], out=xs[replica.rank]))
    assert all(torch.equal(x, 2 * values) for x in xs)


def test_a_result_mixes_with_tensors(pair):
    total, ones = pair.all_reduce(torch.tensor([1.0, 2.0])), torch.ones(2)
    for result, expected in [
        (ones + total, [3, 5]),
        (total - ones, [1, 3]),
        (ones / total, [0.5, 0.25]),
        (total > 3 * ones, [False, True]),
        (torch.add(ones, other=total), [3, 5]),
        (torch.cat([ones, total]), [1, 1, 2, 4]),
        (torch.zeros(2).copy_(total), [2, 4]),
        (torch.as_tensor(total), [2, 4]),
        (torch.tensor(total), [2, 4]),
        (torch.tensor([pair.all_reduce(1.5)], dtype=torch.float32), [3]),
        (torch.arange(5)[: pair.all_reduce(1)], [0, 1]),
    ]:
        assert isinstance(result, torch.Tensor) and result.tolist() == expected
    weight = torch.ones(2, requires_grad=True)
    (total * weight).sum().backward()
    assert weight.grad.tolist() == [2, 4]
