"""Padding a matmul's operand without copying it.

Inductor pads an odd size, such as a vocabulary, with a copy. For the logits' gradient that is a copy of the largest
tensor of a training step. Here the kernel that computes the operand writes it into the padded tensor instead.
"""

from typing import Any

import torch
from torch import Tensor
from torch._inductor import config, ir, lowering
from torch.fx import Graph, Node
from torch.nn import functional

from autotune.runtime.inductor.nodes import (
    CAST,
    add_node,
    aten,
    before_reshapes,
    equal,
    erase_if_unused,
    users_through,
    value,
)
from autotune.runtime.inductor.ops import FUSED_MM, PLAIN_MM


def _pad_rows(inputs: list[Tensor], columns: int) -> Tensor:
    return functional.pad(inputs[0], (0, columns)).contiguous()


def _lower(inputs: list[Any], columns: int) -> Any:
    """Inductor's concatenation has each input's kernel store into its slice of the result."""
    [x] = inputs
    zeros = lowering.full([*x.get_size()[:-1], columns], 0, dtype=x.get_dtype(), device=x.get_device())
    with config.patch(comprehensive_padding=False):  # The result stays dense, as the matmul's winner was timed.
        return ir.TensorBox(ir.ConcatKernel.create([x, zeros], len(x.get_size()) - 1))


_library = torch.library.Library("autotune", "FRAGMENT")
_library.define("pad_rows(Tensor[] inputs, int columns) -> Tensor")  # `ConcatKernel` expects its node to have a list.
_library.impl("pad_rows", _pad_rows, "CompositeExplicitAutograd")
torch.library.register_fake("autotune::pad_rows", _pad_rows, lib=_library)
PAD_ROWS = torch.ops.autotune.pad_rows.default
lowering.register_lowering(PAD_ROWS, type_promotion_kind=None)(_lower)


def pad_without_copies(graph: Graph) -> None:
    """Rewrite the padding of each operand that a rewritten matmul reads."""
    for pad in graph.find_nodes(op="call_function", target=aten.constant_pad_nd.default):
        match pad.args:
            case Node() as matrix, [0, int(columns), 0, 0], *fill if columns > 0 and not any(fill):
                if _is_computed_by_rows(matrix) and _feeds_our_matmul(pad):
                    padded = add_node(pad, PAD_ROWS, [before_reshapes(matrix)], columns)
                    pad.replace_all_uses_with(add_node(pad, aten.reshape.default, padded, [-1, value(pad).shape[1]]))
                    erase_if_unused([pad])


def _is_computed_by_rows(matrix: Node) -> bool:
    """Return whether a pointwise kernel writes the matrix, in rows of the same length."""
    source = before_reshapes(matrix)
    is_pointwise = source.target is CAST or torch.Tag.pointwise in getattr(source.target, "tags", ())
    width = value(matrix).shape[-1]
    return (
        is_pointwise and value(matrix).dim() == 2 and type(width) is int and equal(value(source).shape[-1:], (width,))
    )


def _feeds_our_matmul(node: Node) -> bool:
    return any(user.target in (PLAIN_MM, FUSED_MM) for user in users_through(node, {aten.permute.default}))
