"""Paddle's operators by their definitions, pixel by pixel. They share nothing with the stub's."""

import itertools
import math

import numpy as np


def same_sides(image, window, strides):
    totals = [
        max((math.ceil(size / stride) - 1) * stride + reach - size, 0)
        for size, reach, stride in zip(image, window, strides, strict=True)
    ]
    return [side for total in totals for side in (total // 2, total - total // 2)]


def convolve(x, weights, sides=(0, 0, 0, 0), strides=(1, 1), groups=1):
    x = np.pad(x, [(0, 0), (0, 0), sides[:2], sides[2:]])
    windows = np.lib.stride_tricks.sliding_window_view(x, weights.shape[2:], (2, 3))
    parts = zip(np.split(windows, groups, 1), np.split(weights, groups), strict=True)
    full = np.concatenate([np.einsum("nchwij,fcij->nfhw", *part) for part in parts], 1)
    return full[:, :, :: strides[0], :: strides[1]]


def over_ranges(x, rows, columns, reduce):
    result = np.empty((*x.shape[:2], len(rows), len(columns)))
    for (i, (top, bottom)), (j, (left, right)) in itertools.product(
        enumerate(rows), enumerate(columns)
    ):
        result[..., i, j] = reduce(x[..., max(top, 0) : bottom, max(left, 0) : right], axis=(2, 3))
    return result


def pool(x, reduce, window, strides, sides=(0, 0, 0, 0)):
    def ranges(size, reach, stride, before, after):
        count = int((size + before + after - reach) / stride) + 1
        return [(at * stride - before, at * stride - before + reach) for at in range(count)]

    rows, columns = map(ranges, x.shape[2:], window, strides, sides[::2], sides[1::2])
    return over_ranges(x, rows, columns, reduce)


def adaptive_pool(x, reduce, counts):
    rows, columns = (
        [(at * size // count, math.ceil((at + 1) * size / count)) for at in range(count)]
        for size, count in zip(x.shape[2:], counts, strict=True)
    )
    return over_ranges(x, rows, columns, reduce)


def resize(x, method, size, *, scales=None, corners=False, centres=False):
    if x.shape[2:] == tuple(size):
        return x
    for axis, new in zip((2, 3), size, strict=True):
        old = x.shape[axis]
        step = 1 / np.float32(scales[axis - 2]) if scales else old / new
        step = np.float32(0 if new == 1 else (old - 1) / (new - 1) if corners else step)
        lines = []
        for at in range(new):
            place = float(step * np.float32(at))
            if method == "nearest":
                lines.append(x.take(int(place + 0.5 * corners), axis))
                continue
            if centres and not corners:
                place = max(float(step) * (at + 0.5) - 0.5, 0)
            share, lower = math.modf(place)
            first, second = (x.take(min(int(lower) + n, old - 1), axis) for n in (0, 1))
            lines.append(first * (1 - share) + second * share)
        x = np.stack(lines, axis)
    return x


def decode_boxes(offsets, priors, variances, normalized):
    extra = 0 if normalized else 1
    left, top, right, bottom = priors.T
    width, height = right - left + extra, bottom - top + extra
    dx, dy, dw, dh = np.moveaxis(offsets * variances, -1, 0)
    x, y = left + width * (dx + 0.5), top + height * (dy + 0.5)
    w, h = width * np.exp(dw), height * np.exp(dh)
    return np.stack([x - w / 2, y - h / 2, x + w / 2 - extra, y + h / 2 - extra], -1)


def suppress(boxes, scores, *, background, least, overlap, per_class, in_all):
    def iou(a, b):
        shared = max(min(a[2], b[2]) - max(a[0], b[0]), 0) * max(
            min(a[3], b[3]) - max(a[1], b[1]), 0
        )
        return shared / ((a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]) - shared)

    rows = []
    for label in range(len(scores)):
        ranked = sorted(zip(scores[label], boxes.tolist(), strict=True), key=lambda each: -each[0])
        kept = []
        for score, box in ranked[: per_class if per_class >= 0 else None]:
            if label != background and score > least and all(iou(box, b) <= overlap for b in kept):
                kept.append(box)
                rows.append([label, score, *box])
    best = sorted(rows, key=lambda row: -row[1])[: in_all if in_all >= 0 else None]
    return np.reshape([row for row in rows if row in best], (-1, 6))
