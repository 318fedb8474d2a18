"""PyTorch's collectives, in terms of those of a Host or of Hosts.

Each takes the peers, and then the arguments of the back end's method. Tensors that
are strided or come in a list are staged through one that is contiguous.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pardev.torch._agreement import Signature, agree
from pardev.torch._errors import invalid
from pardev.torch._host import Host, Rows
from pardev.torch._hosts import Hosts
from pardev.torch._tensors import (
    MEAN,
    SUM,
    dense,
    reduction_of,
    spec,
    to_reduce,
    write,
)

Peers = Host | Hosts
Tensors = list[Tensor]


class Collective(NamedTuple):
    name: str  # As errors and profiles show it.
    run: Callable[..., None]
    # Checks the arguments, and describes the call. It takes the same as `run`.
    sign: Callable[..., Signature]
    # Whether it makes several calls, so that the library cannot compare it.
    is_composite: bool = False

    def perform(self, peers: Peers, *args: Any) -> None:
        if self.is_composite or not peers.compares_calls:
            self.agree(peers, *args)
        self.run(peers, *args)

    def agree(self, peers: Peers, *args: Any) -> None:
        text, give, take = self.sign(peers, *args)
        agree(peers, Signature(f"{self.name}({text})", give, take))


def _only(items: list[Any]) -> Any:
    if len(items) != 1:
        raise invalid(f"the call takes one tensor per rank, but got {len(items)}")
    return items[0]


def _describe(peers: Peers, tensors: Tensors, options: Any) -> Signature:
    words = [spec(tensor) for tensor in tensors]
    if hasattr(options, "reduceOp"):
        words.append(reduction_of(options).name)
    if hasattr(options, "rootRank"):
        if not 0 <= options.rootRank < peers.size:
            raise invalid(f"there is no rank {options.rootRank} in the group")
        words.append(f"root rank {peers.members.global_ranks[options.rootRank]}")
    return Signature(", ".join(words))


def _check_whole(peers: Peers, whole: Tensor, part: Tensor) -> None:
    if whole.dtype != part.dtype or whole.numel() != peers.size * part.numel():
        raise invalid(
            f"on rank {peers.members.global_rank}, {spec(whole)} does not hold "
            f"{spec(part)} for each of {peers.size} ranks; resize or convert it"
        )


def _check_list(peers: Peers, tensors: Tensors, own: Tensor, even: bool) -> None:
    """`tensors` has a part for each rank, and this rank's is like `own`."""
    if (
        len(tensors) != peers.size
        or any(x.dtype != own.dtype for x in tensors)
        or any(
            x.numel() != own.numel()
            for x in (tensors if even else [tensors[peers.rank]])
        )
    ):
        raise invalid(
            f"on rank {peers.members.global_rank}, the list "
            f"[{', '.join(map(spec, tensors[:8]))}] does not go with {spec(own)} on "
            f"{peers.size} ranks; give it one such tensor for each"
        )


def _is_even(tensors: Tensors) -> bool:
    return len({tensor.numel() for tensor in tensors}) <= 1


def _join(tensors: Tensors) -> Tensor:
    return torch.cat([dense(tensor).detach().flatten() for tensor in tensors])


def _spread(flat: Tensor, tensors: Tensors) -> None:
    parts = flat.split([tensor.numel() for tensor in tensors])
    for tensor, part in zip(tensors, parts, strict=True):
        write(tensor, part)


def _room(like: Tensor, count: int) -> Tensor:
    return torch.empty(count, dtype=like.dtype, device="cpu")


def _apart(x: Tensor, out: Tensor, offset: int | None) -> Tensor:
    """`x`, or a copy if it overlaps `out` other than `offset` bytes into it."""
    begin = x.data_ptr() - out.data_ptr()
    overlaps = begin != offset and -x.nbytes < begin < out.nbytes
    return x.detach().clone() if overlaps else x


def _barrier(peers: Peers, _: Any) -> None:
    peers.barrier()


def _broadcast(peers: Peers, tensors: Tensors, options: Any) -> None:
    x = dense(tensor := _only(tensors))
    peers.broadcast(x, options.rootRank)
    if peers.rank != options.rootRank:
        write(tensor, x)


def _all_reduce(peers: Peers, tensors: Tensors, options: Any) -> None:
    for tensor in tensors:
        if tensor.is_sparse:
            _all_reduce_sparse(peers, tensor, options)
        else:
            x, how = to_reduce(tensor, options)
            peers.all_reduce(x, how)
            if x is not tensor:
                write(tensor, x)


def _all_reduce_sparse(peers: Peers, tensor: Tensor, options: Any) -> None:
    own = tensor.detach().coalesce()
    values, how = to_reduce(own.values(), options)
    if how is not SUM and (how is not MEAN or not values.is_floating_point()):
        raise invalid(f"{spec(tensor)} has no {how.name}; use to_dense()")
    counts = own.indices().new_empty(peers.size)
    peers.all_gather(counts, counts.new_tensor([len(values)]))
    rows = counts.tolist()

    def of_all(x: Tensor) -> Tensor:
        out = x.new_empty([sum(rows), *x.shape[1:]])
        peers.all_gather(out, x, rows)
        return out

    indices = of_all(own.indices().T.contiguous()).T
    total = torch.sparse_coo_tensor(
        indices, of_all(values), tensor.shape, device="cpu", check_invariants=False
    ).coalesce()
    write(tensor, total / peers.size if how is MEAN else total)


def _reduce(peers: Peers, tensors: Tensors, options: Any) -> None:
    x, how = to_reduce(tensor := _only(tensors), options)
    peers.reduce(x, how, options.rootRank)
    if peers.rank == options.rootRank:
        write(tensor, x)


def _sign_all_gather_list(
    peers: Peers, outputs: list[Tensors], inputs: Tensors, options: Any
) -> Signature:
    _check_list(peers, parts := _only(outputs), _only(inputs), even=False)
    return _describe(peers, inputs if _is_even(parts) else parts, options)


def _all_gather_list(
    peers: Peers, outputs: list[Tensors], inputs: Tensors, options: Any
) -> None:
    parts, x = _only(outputs), dense(_only(inputs))
    _check_list(peers, parts, x, even=False)
    rows = [part.numel() for part in parts]
    out = _room(x, sum(rows))
    if _is_even(parts):
        peers.all_gather(out, x)
    else:
        if peers.compares_calls:
            ALL_GATHER_LIST.agree(peers, outputs, inputs, options)
        peers.all_gather(out, x.detach().flatten(), rows)
    _spread(out, parts)


def _sign_all_gather_lists(
    peers: Peers, outputs: list[Tensors], inputs: Tensors, options: Any
) -> Signature:
    if any(len(tensors) != len(inputs) for tensors in outputs):
        raise invalid(f"each rank's list of outputs must have {len(inputs)} tensors")
    for index, x in enumerate(inputs):
        _check_list(peers, [tensors[index] for tensors in outputs], x, even=True)
    return _describe(peers, inputs, options)


def _all_gather_lists(
    peers: Peers, outputs: list[Tensors], inputs: Tensors, options: Any
) -> None:
    for index, x in enumerate(inputs):
        _all_gather_list(peers, [[tensors[index] for tensors in outputs]], [x], options)


def _sign_all_gather(peers: Peers, out: Tensor, x: Tensor, options: Any) -> Signature:
    _check_whole(peers, out, x)
    return _describe(peers, [x], options)


def _all_gather(peers: Peers, output: Tensor, x: Tensor, _: Any) -> None:
    _check_whole(peers, output, x)
    out = dense(output)
    peers.all_gather(out, _apart(dense(x), out, peers.rank * x.nbytes))
    write(output, out)


def _sign_gather_list(
    peers: Peers, outputs: list[Tensors], inputs: Tensors, options: Any
) -> Signature:
    if peers.rank == options.rootRank:
        _check_list(peers, _only(outputs), _only(inputs), even=True)
    return _describe(peers, inputs, options)


def _gather_list(
    peers: Peers, outputs: list[Tensors], inputs: Tensors, options: Any
) -> None:
    x, is_root = dense(_only(inputs)), peers.rank == options.rootRank
    if is_root:
        _check_list(peers, _only(outputs), x, even=True)
    out = _room(x, is_root * peers.size * x.numel())
    peers.gather(out, x, options.rootRank)
    if is_root:
        _spread(out, outputs[0])


def _sign_gather(peers: Peers, out: Tensor, x: Tensor, options: Any) -> Signature:
    if peers.rank == options.rootRank:
        _check_whole(peers, out, x)
    return _describe(peers, [x], options)


def _gather(peers: Peers, output: Tensor, x: Tensor, options: Any) -> None:
    if peers.rank == options.rootRank:
        _check_whole(peers, output, x)
    else:
        output = _room(x, 0)
    out = dense(output)
    peers.gather(out, _apart(dense(x), out, None), options.rootRank)
    write(output, out)


def _sign_scatter(
    peers: Peers, outputs: Tensors, inputs: list[Tensors], options: Any
) -> Signature:
    if peers.rank == options.rootRank:
        _check_list(peers, _only(inputs), _only(outputs), even=True)
    return _describe(peers, outputs, options)


def _scatter(
    peers: Peers, outputs: Tensors, inputs: list[Tensors], options: Any
) -> None:
    out = dense(output := _only(outputs))
    x = _room(out, 0)
    if peers.rank == options.rootRank:
        _check_list(peers, _only(inputs), out, even=True)
        x = _join(inputs[0])
    peers.scatter(out, x, options.rootRank)
    write(output, out)


def _sign_reduce_scatter(
    peers: Peers, out: Tensor, x: Tensor, options: Any
) -> Signature:
    _check_whole(peers, x, out)
    return _describe(peers, [x], options)


def _reduce_scatter(peers: Peers, output: Tensor, x: Tensor, options: Any) -> None:
    _check_whole(peers, x, output)
    (x, how), out = to_reduce(x, options), dense(output)
    if x.dim() == 0 or x.shape[0] % peers.size != 0:
        x = x.detach().flatten()
    peers.reduce_scatter(out, _apart(x, out, -peers.rank * out.nbytes), how)
    write(output, out)


def _sign_reduce_scatter_list(
    peers: Peers, outputs: Tensors, inputs: list[Tensors], options: Any
) -> Signature:
    _check_list(peers, _only(inputs), _only(outputs), even=False)
    return _describe(peers, inputs[0], options)


def _reduce_scatter_list(
    peers: Peers, outputs: Tensors, inputs: list[Tensors], options: Any
) -> None:
    output, parts = outputs[0], inputs[0]
    if _is_even(parts):
        _reduce_scatter(peers, output, _join(parts), options)
    else:
        x, how = to_reduce(_join(parts), options)
        peers.all_reduce(x, how)
        write(output, x.split([part.numel() for part in parts])[peers.rank])


def _splits(peers: Peers, x: Tensor, splits: Rows) -> Rows:
    rows = x.shape[0] if x.dim() > 0 else -1
    result = splits or [rows // peers.size] * peers.size
    if len(result) != peers.size or sum(result) != rows or min(result) < 0:
        raise invalid(
            f"on rank {peers.members.global_rank}, the rows of {spec(x)} do not split "
            f"{f'as {splits}' if splits else 'evenly'} over {peers.size} ranks"
        )
    return result


def _sign_all_to_all(
    peers: Peers, out: Tensor, x: Tensor, take: Rows, give: Rows, _: Any
) -> Signature:
    give, take = _splits(peers, x, give), _splits(peers, out, take)
    if out.dtype != x.dtype:
        raise invalid(f"the output is {spec(out)}, but the input is {spec(x)}")
    # In elements, since the output's rows may be of another length.
    given, taken = x.shape[1:].numel(), out.shape[1:].numel()
    text = spec(x).replace(f"[{x.shape[0]}", "[*")
    return Signature(text, [n * given for n in give], [n * taken for n in take])


def _all_to_all(
    peers: Peers, output: Tensor, x: Tensor, take: Rows, give: Rows, options: Any
) -> None:
    _, given, taken = _sign_all_to_all(peers, output, x, take, give, options)
    x, out = dense(x), dense(output)
    if x.shape[1:] == out.shape[1:]:
        given, taken = _splits(peers, x, give), _splits(peers, out, take)
    else:
        x = x.detach().flatten()
    peers.all_to_all(out, _apart(x, out, None), given, taken)
    write(output, out)


def _sign_all_to_all_list(
    peers: Peers, outputs: Tensors, inputs: Tensors, _: Any
) -> Signature:
    for tensors in outputs, inputs:
        if len(tensors) != peers.size or any(
            x.dtype != inputs[0].dtype for x in tensors
        ):
            raise invalid(f"each list must have {peers.size} tensors, of one dtype")
    text = spec(inputs[0]).partition("[")[0]
    return Signature(text, [x.numel() for x in inputs], [x.numel() for x in outputs])


def _all_to_all_list(
    peers: Peers, outputs: Tensors, inputs: Tensors, options: Any
) -> None:
    _, give, take = _sign_all_to_all_list(peers, outputs, inputs, options)
    out = _room(inputs[0], sum(take))
    peers.all_to_all(out, _join(inputs), give, take)
    _spread(out, outputs)


def _coalesced(each: Collective) -> Collective:
    """The same for lists of outputs and of inputs."""

    def run(peers: Peers, outputs: Tensors, inputs: Tensors, options: Any) -> None:
        if len(inputs) != 1 and peers.compares_calls:
            result.agree(peers, outputs, inputs, options)
        for out, x in zip(outputs, inputs, strict=True):
            each.run(peers, out, x, options)

    def sign(
        peers: Peers, outputs: Tensors, inputs: Tensors, options: Any
    ) -> Signature:
        for out, x in zip(outputs, inputs, strict=True):
            each.sign(peers, out, x, options)
        return _describe(peers, inputs, options)

    result = Collective(each.name, run, sign)
    return result


BARRIER = Collective("barrier", _barrier, lambda *_: Signature(""))
BROADCAST = Collective("broadcast", _broadcast, _describe)
ALL_REDUCE = Collective("all_reduce", _all_reduce, _describe)
ALL_REDUCE_MANY = ALL_REDUCE._replace(is_composite=True)
REDUCE = Collective("reduce", _reduce, _describe)
ALL_GATHER = Collective("all_gather", _all_gather, _sign_all_gather)
ALL_GATHER_MANY = _coalesced(ALL_GATHER)
ALL_GATHER_LIST = Collective("all_gather", _all_gather_list, _sign_all_gather_list)
ALL_GATHER_LISTS = Collective(
    "all_gather", _all_gather_lists, _sign_all_gather_lists, is_composite=True
)
GATHER = Collective("gather", _gather, _sign_gather)
GATHER_LIST = Collective("gather", _gather_list, _sign_gather_list)
SCATTER = Collective("scatter", _scatter, _sign_scatter)
REDUCE_SCATTER = Collective("reduce_scatter", _reduce_scatter, _sign_reduce_scatter)
REDUCE_SCATTER_MANY = _coalesced(REDUCE_SCATTER)
REDUCE_SCATTER_LIST = Collective(
    "reduce_scatter", _reduce_scatter_list, _sign_reduce_scatter_list, is_composite=True
)
ALL_TO_ALL = Collective("all_to_all", _all_to_all, _sign_all_to_all)
ALL_TO_ALL_LIST = Collective("all_to_all", _all_to_all_list, _sign_all_to_all_list)
