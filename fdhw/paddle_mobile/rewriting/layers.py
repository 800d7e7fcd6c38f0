"""Rules for dense layers, normalisation and dropout."""

from __future__ import annotations

import math

from fdhw.paddle_mobile.rewriting.node import Node, rule
from fdhw.paddle_mobile.rewriting.reshaping import from_the_start


@rule("matmul", "matmul_v2")
def matmul_as_mul(node: Node) -> str:
    x, rank, matrix = node.input("X"), len(node.shape("X")), node.parameter("Y")
    if matrix is None or matrix.ndim != 2 or rank < 2:
        node.refuse("the library multiplies only rows of X by a Y that is a matrix parameter")
    flags = ("transpose_X", "transpose_Y") if node.type == "matmul" else ("trans_x", "trans_y")
    if node.get("head_number", 1) != 1:
        node.refuse_value("head_number", "has no operator for that")
    if node.get(flags[0], False):
        x = node.add("transpose2", x, axis=(*range(rank - 2), rank - 1, rank - 2))
    product = node.matmul(x, matrix.T if node.get(flags[1], False) else matrix, rank - 1)
    return node.scale(product, node.get("alpha", 1.0))


@rule("batch_norm")
def batch_norm_on_an_image(node: Node) -> str | None:
    shape = node.shape()
    if len(shape) not in (2, 3, 5):
        return None
    image = node.reshape(node.input(), (math.prod(shape[2:]), 1), keep=2)
    return node.reshape(node.again({"X": image}), shape[2:], keep=2)


@rule("softmax")
def softmax_on_the_last_axis(node: Node) -> str | None:
    rank = len(node.shape())
    axis = from_the_start(node, "axis", node.get("axis", -1), rank)
    if axis == rank - 1:
        return None
    swap = (*range(axis), rank - 1, *range(axis + 1, rank - 1), axis)
    moved = node.add("transpose2", node.input(), axis=swap)
    return node.add("transpose2", node.again({"X": moved}, axis=-1), axis=swap)


@rule("dropout")
def drop_dropout(node: Node) -> str | None:
    upscales = node.get("dropout_implementation", "") == "upscale_in_train"
    if not (upscales and node.get("is_test", True)):
        return None
    node.ignore("dropout_prob", "seed", "fix_seed")
    return node.input()
