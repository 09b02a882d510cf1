"""What the op of detection.yaml must compute. Floats arrive as float64."""

import numpy as np


def nms(boxes, scores, iou_threshold):
    """Boxes are (x1, y1, x2, y2). The best score comes first: NaN, and of equals the earliest."""
    is_nan = np.isnan(scores)
    waiting = np.lexsort((np.where(is_nan, 0, -scores), ~is_nan))
    areas = (boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1])
    keep = []
    while len(waiting):
        best, waiting = waiting[0], waiting[1:]
        keep.append(best)
        low = np.maximum(boxes[best, :2], boxes[waiting, :2])
        high = np.minimum(boxes[best, 2:], boxes[waiting, 2:])
        shared = np.maximum(high - low, 0).prod(axis=1)
        waiting = waiting[~(shared / (areas[best] + areas[waiting] - shared) > iou_threshold)]
    return np.array(keep, np.int64)
