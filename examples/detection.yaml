# An op with a kernel of its own. Try: opforge check --registry examples/detection.yaml 'acme::*'
ops:
  acme::nms:
    doc: Non-maximum suppression. The boxes that no better one overlaps by more than the threshold.
    args: "boxes: Float[N, 4], scores: Float[N], iou_threshold: float"
    rules: keep = new([N], i64)  # at most
    compute: f64
    own: nms(keep, boxes, scores, iou_threshold, N)
    template: nms.c.j2
    trim: keep
    work: N * N
    reference: detection.py:nms
