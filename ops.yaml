# The registry. docs/registry.md describes the language; run `opforge gen` after an edit.
# Each op's NumPy reference and test hints are under runner/references/.
# `*key_of_op` is a YAML alias: it repeats what that op has under `&key_of_op`.

defs: |
  # Shapes and lists

  def broadcast(a, b):
      x = [1] * (len(b) - len(a)) + a
      y = [1] * (len(a) - len(b)) + b
      assert all(p == q or p == 1 or q == 1 for p, q in zip(x, y)), "{a=} and {b=} do not broadcast"
      return [q if p == 1 else p for p, q in zip(x, y)]

  def broadcasts_into(a, b):
      return len(a) <= len(b) and all(p == 1 or p == q for p, q in zip(a, b[len(b) - len(a):]))

  def expanded(shape, size):
      lead = len(size) - len(shape)
      assert lead >= 0, "{size=} has fewer dims than {shape=}"
      assert all(n >= 0 for n in size[:lead]), \
          "{size=} has {n} in a new leading dim, which must be 0 or more"
      assert all(n == -1 or n == s or (s == 1 and n >= 0) for s, n in zip(shape, size[lead:])), \
          "cannot expand {shape=} to {size=}: a dim of {s} cannot become {n}"
      return size[:lead] + [s if n == -1 else n for s, n in zip(shape, size[lead:])]

  def replace(shape, d, n):
      return [n if i == d else s for i, s in enumerate(shape)]

  def item_bytes(T):
      return 8 if T in [i64, f64] else 4 if T in [i32, f32] else 2 if T in [i16, f16, bf16] else 1

  def at_least_1d(t):
      return reshape(t, t.shape if t.rank > 0 else [1])

  def reduced(shape, axes, keep):
      return [1 if i in axes else s for i, s in enumerate(shape) if keep or i not in axes]

  def axes_or_all(t, dim):
      return range(t.rank) if dim is None or len(dim) == 0 else dim

  def clamped(index, n):  # a slice bound, counted from the end when negative
      return min(max(index + n if index < 0 else index, 0), n)

  def slice_length(low, high, step):
      return max((high - low - 1) // step + 1, 0)

  def dim_order(memory_format, rank):  # outermost dim first
      if memory_format is None or memory_format in ['contiguous_format', 'preserve_format']:
          return range(rank)
      needed = 4 if memory_format == 'channels_last' else 5
      assert rank == needed, \
          "memory_format {memory_format} needs {needed} dims, but the result has {rank}"
      return [0, *range(2, rank), 1]

  def check_filled(t, axes):
      assert all(t.shape[d] > 0 for d in axes if t.rank > 0), \
          "{t=} is empty in dim {d}, so it has no extreme there"
      return True

  def row_major_strides(shape):
      return [prod(shape[d + 1:]) for d in range(len(shape))]

  def check_strided(self, size, stride, offset):
      assert len(stride) == len(size), "{size=} and {stride=} must have the same length"
      last = -1 if 0 in size else offset + sum((n - 1) * step for n, step in zip(size, stride))
      assert last < self.numel, \
          "{size=} and {stride=} reach element {last}, which is outside {self=}"
      return True

  def diagonal_shape(t, offset, dim1, dim2):
      assert dim1 != dim2, "dim1 and dim2 are both dim {dim1}"
      rows, columns = t.shape[dim1], t.shape[dim2]
      count = max(min(rows, columns - offset) if offset >= 0 else min(rows + offset, columns), 0)
      return reduced(t.shape, [dim1, dim2], False) + [count]

  def diagonal_strides(steps, dim1, dim2):
      return reduced(steps, [dim1, dim2], False) + [steps[dim1] + steps[dim2]]

  def diagonal_start(steps, offset, dim1, dim2):
      return offset * steps[dim2] if offset >= 0 else -offset * steps[dim1]

  def power(base, exponent):
      return prod(base for _ in range(exponent))

  def stored(items):  # computed once, where a long list is computed at each use
      return items

  def rolled_box(t, shift, piece, moved):  # each shifted dim is cut in two, which change places
      wraps = [piece // prod(2 for e in shift[:d] if e > 0) % 2 if s > 0 else 0
               for d, s in enumerate(shift)]
      starts = [(1 - w) * s if moved else w * (n - s) for w, s, n in zip(wraps, shift, t.shape)]
      return box(t, starts, [s if w == 1 else n - s for w, s, n in zip(wraps, shift, t.shape)])

  # Dtypes and numbers

  def fits_truncated(number, T):
      return fits(number, T) if is_float(T) else fits(number, i64) and fits(int(number), T)

  def as_float(T):
      return T if is_float(T) else f32

  def last_whole(T):  # up to which a float dtype holds every whole number
      return 2**53 if T == f64 else 2**24 if T == f32 else 2**11 if T == f16 else 2**8

  def as_total(T):  # the dtype of a sum or a product
      return T if is_float(T) else i64

  def joined_dtype(tensors):
      T = tensors[0].dtype
      assert all(t.dtype == T or not (is_float8(T) or is_float8(t.dtype)) for t in tensors), \
          "tensors has {T} and {t.dtype}, but float8 is never promoted: cast with _to_copy"
      return T if is_float8(T) else promote(*tensors)

  def is_zero_as(n, T):  # once wrapped to T
      return n == 0 or (T != i64 and n % (2**32 if T == i32 else 2**16 if T == i16 else 2**8) == 0)

  def quotient_dtype(a, b, rounding_mode):
      T = promote(a, b)
      assert rounding_mode is None or T != bool, \
          "self and other are both bool, and cannot be divided with rounding"
      return as_float(T) if rounding_mode is None else T

  def check_divisor(divisor, result):
      is_safe = (is_float(result.dtype) or result.numel == 0
                 or (divisor.rank > 0 and count_nonzero(divisor) == divisor.numel))
      assert is_safe or all(not is_zero_as(v, result.dtype) for v in divisor.data), \
          "{divisor=} holds {v}: an integer division by zero"
      return True

  def check_scalar_divisor(divisor, result):
      assert is_float(result.dtype) or result.numel == 0 \
             or not is_zero_as(int(divisor), result.dtype), \
          "{divisor=} makes an integer division by zero"
      return True

  def real_dtype(a, b):
      T = promote(a, b)
      assert T != bool, "{a=} and {b=} must not both be bool"
      return T

  def float_dtype(a, b):
      T = promote(a, b)
      assert is_float(T), "{a=} or {b=} must have a float dtype"
      return T

  def bits_dtype(a, b):
      T = promote(a, b)
      assert not is_float(T), "{a=} and {b=} must be integers or bool"
      return T

  def scaled_sum_dtype(a, b, alpha):
      T = promote(a, b)
      assert T == bool or promote(alpha) != bool, "{alpha=} is a bool, but the result is {T}"
      assert is_float(T) or not is_float(promote(alpha)), \
          "{alpha=} is a float, but the result is {T}"
      return T

  # Padding

  def pads(padding, rank, side):  # for each dim: the pairs in `padding` start from the last
      return [padding[2 * (rank - 1 - d) + side] if 2 * (rank - d) <= len(padding) else 0
              for d in range(rank)]

  def padded_image(t, padding, axes):
      assert len(padding) == 2 * axes, "{padding=} must have {2 * axes} entries"
      check_images(t, axes)
      shape = [n + p + q
               for n, p, q in zip(t.shape, pads(padding, t.rank, 0), pads(padding, t.rank, 1))]
      size = shape[-axes:]
      assert min(size) >= 0 and max(size) > 0, "{padding=} leaves {t=} with a size of {size}"
      return shape

  def check_reflection(t, padding):
      assert all(p < t.shape[-1 - i // 2] for i, p in enumerate(padding)), \
          "{padding=} holds {p}, but can reflect only less than that dim of {t=}"
      return True

  # In each dim, that piece lies 0 before, 1 in or 2 after the input.
  def pad_sides(rank, padding, piece):
      return [piece // power(3, rank - 1 - d) % 3 if 2 * (rank - d) <= len(padding) else 1
              for d in range(rank)]

  # Where those sides start in the result. Side 3 is its end.
  def pad_starts(shape, size, before, sides):
      return [0 if s == 0 else m if s == 3 else min(max(p + (s - 1) * n, 0), m)
              for s, p, n, m in zip(sides, before, size, shape)]

  def pad_counts(shape, size, before, sides):
      ends = pad_starts(shape, size, before, [s + 1 for s in sides])
      return [b - a for a, b in zip(pad_starts(shape, size, before, sides), ends)]

  def pad_target(out, size, padding, piece):
      sides = pad_sides(out.rank, padding, piece)
      before = pads(padding, out.rank, 0)
      return box(out, pad_starts(out.shape, size, before, sides),
                 pad_counts(out.shape, size, before, sides))

  def pad_source(shape, t, padding, piece, reflect):
      sides = pad_sides(t.rank, padding, piece)
      before = pads(padding, t.rank, 0)
      counts = pad_counts(shape, t.shape, before, sides)
      mirrored = [p + 1 - c if s == 0 else 2 * n - 1 + p - m
                  for s, p, c, n, m in zip(sides, before, counts, t.shape, shape)]
      starts = [-p if s == 1 else r if reflect else s // 2 * (n - 1)
                for s, p, r, n in zip(sides, before, mirrored, t.shape)]
      part = box(t, [max(x, 0) for x in starts],
                 [c if reflect or s == 1 else min(c, 1) for s, c in zip(sides, counts)])
      return flip(part, [d for d, s in enumerate(sides) if s != 1])

  # Gather, scatter and indexing

  def scatter_index(t, dim, index):
      target = at_least_1d(t)
      picks = at_least_1d(index) if index.numel > 0 else reshape(index, [0] * target.rank)
      assert picks.rank == target.rank, "{index=} must have as many dims as {t=}"
      assert all(d == dim or picks.shape[d] <= target.shape[d] for d in range(target.rank)), \
          "{index=} is larger than {t=} in dim {d}"
      return picks

  def scatter_source(t, src, index):
      assert src.dtype == t.dtype, "src is {src.dtype}, but self is {t.dtype}"
      values = at_least_1d(src)
      assert index.numel == 0 or values.rank == index.rank, "{src=} must have as many dims as {t=}"
      assert index.numel == 0 or all(n <= m for n, m in zip(index.shape, values.shape)), \
          "index is larger than {src=}: {n} against {m}"
      return box(values, [0] * index.rank, index.shape) if index.numel > 0 else index

  def total_count(repeats):
      assert all(0 <= n < 2**62 for n in repeats.data), "repeats holds {n}, which is no count"
      return sum(repeats.data)

  def is_mask(t):
      return t is not None and t.dtype in [bool, u8]

  def first_dims(indices):  # the dim at which each index starts, and last the end of them all
      return [sum(t.rank if is_mask(t) else 1 for t in indices[:i])
              for i in range(len(indices) + 1)]

  def mask_counts(indices):
      return [count_nonzero(t) if is_mask(t) else 0 for t in indices]

  def index_size(t, count, back):  # its size in the dim that is `back` from the last
      if is_mask(t):
          return count if back == 0 else 1
      return t.shape[-1 - back] if t is not None and back < t.rank else 1

  def check_indices(self, indices):
      assert len(indices) <= self.rank, "indices has {len(indices)} entries: too many for {self=}"
      assert len(indices) < 16, "indices may have at most 15 entries (a limit)"
      assert any(t is not None for t in indices), "indices must hold at least one tensor"
      at = first_dims(indices)
      assert at[-1] <= self.rank, "indices cover {at[-1]} dims: too many for {self=}"
      assert all(t.rank > 0 and t.shape == self.shape[d:d + t.rank]
                 for t, d in zip(indices, at) if is_mask(t)), \
          "the mask {t} does not match {self=} from dim {d} on"
      return at

  def indexed_shape(self, indices, at, counts):
      rank = max(1 if is_mask(t) else t.rank for t in indices if t is not None)
      picked = stored([first([index_size(t, c, rank - 1 - d)
                              for t, c in zip(indices, counts)
                              if index_size(t, c, rank - 1 - d) != 1], 1)
                       for d in range(rank)])
      assert all(index_size(t, c, rank - 1 - d) in [1, n]
                 for t, c in zip(indices, counts) for d, n in enumerate(picked)), \
          "the index {t} does not broadcast with the others to {picked}"
      taken = stored([d for i, t in enumerate(indices) if t is not None
                      for d in range(at[i], at[i + 1])])
      if taken[-1] - taken[0] < len(taken):
          return self.shape[:taken[0]] + picked + self.shape[taken[-1] + 1:]
      return picked + [n for d, n in enumerate(self.shape) if d not in taken]

  def check_index_values(self, indices, at):
      assert all(-self.shape[d] <= v < self.shape[d]
                 for t, d in zip(indices, at) if t is not None and not is_mask(t)
                 for v in t.data), \
          "an index holds {v}, which is outside dim {d} of {self=}"
      return True

  def check_put_shape(self, indices, values, at, counts):
      shape = indexed_shape(self, indices, at, counts)
      assert broadcasts_into(values.shape, shape), \
          "{values=} does not broadcast to {shape}, which the indices select"
      return True

  def check_put(self, indices, values):
      assert values.dtype == self.dtype, "values is {values.dtype}, but self is {self.dtype}"
      at = check_indices(self, indices)
      if not any(is_mask(t) for t in indices):
          check_put_shape(self, indices, values, at, [0] * len(indices))
      return at

  def check_put_data(self, indices, values, at):
      if any(is_mask(t) for t in indices):
          check_put_shape(self, indices, values, at, mask_counts(indices))
      return check_index_values(self, indices, at)

  # Jagged tensors and embedding bags

  def check_offsets(offsets, limit):
      assert all(0 <= o <= limit for o in offsets.data), \
          "{offsets=} holds {o}, which is not from 0 to {limit}"
      assert ascending(offsets.data), "{offsets=} must never fall"
      return True

  def check_segments(offsets, limit):  # of each row
      assert all(0 <= o <= limit for o in offsets.data), \
          "{offsets=} holds {o}, which is not from 0 to {limit}"
      n = offsets.shape[-1]
      assert all(ascending(offsets.data[r * n:r * n + n]) for r in range(offsets.numel // n)), \
          "{offsets=} must never fall along its last dim"
      return True

  def check_lengths(lengths, total, may_fall_short):  # of each row
      assert all(0 <= v <= total for v in lengths.data), \
          "{lengths=} holds {v}, which is not from 0 to {total}"
      n = lengths.shape[-1]
      assert all((0 if may_fall_short else total) <= sum(lengths.data[r * n:r * n + n]) <= total
                 for r in range(prod(lengths.shape[:-1]))), \
          "each row of {lengths=} must add up to {total}, but row {r} does not"
      return True

  def only_level(offsets):
      assert len(offsets) > 0, "the list of offsets is empty"
      assert len(offsets) == 1, "there are {len(offsets)} jagged dims, but 1 is the limit"
      assert offsets[0].rank == 1 and offsets[0].numel > 0, \
          "the offsets are {offsets[0]}, but must be 1-D and not empty"
      return offsets[0]

  def total_length(lengths):
      assert all(0 <= n < 2**62 for n in lengths.data), "{lengths=} holds {n}, which is no length"
      return sum(lengths.data)

  def permuted_total(permute, lengths, values):
      assert total_length(lengths) <= values.numel, \
          "{lengths=} adds up to {total_length(lengths)}, which is more than {values=} holds"
      assert all(0 <= p < lengths.shape[0] for p in permute.data), \
          "permute holds {p}, which is outside {lengths=}"
      width = prod(lengths.shape[1:])
      if lengths.rank == 1:
          return sum(take(lengths.data, permute.data))
      return sum(sum(lengths.data[p * width:p * width + width]) for p in permute.data)

  def bag_count(offsets, include_last_offset):
      assert offsets.numel > 0 or not include_last_offset, "{offsets=} lacks its last offset"
      return offsets.numel - (1 if include_last_offset else 0)

  def names_bags(weight, mode, padding_idx):  # PyTorch's fastest sums leave offset2bag empty
      return mode != 0 or padding_idx >= 0 or weight.dtype == f64

  def check_bags(weight, indices, offsets, mode, per_sample_weights):
      assert 0 <= mode <= 2, "{mode=} must be 0 (sum), 1 (mean) or 2 (max)"
      assert per_sample_weights is None or mode == 0, "per_sample_weights need mode 0, not {mode}"
      assert per_sample_weights is None or per_sample_weights.dtype == weight.dtype, \
          "{per_sample_weights=} must have the dtype of {weight=}"
      return True

  def check_bag_data(weight, indices, offsets):
      assert offsets.numel == 0 or offsets.data[0] == 0, "{offsets=} must start at 0"
      assert all(0 <= i < weight.shape[0] for i in indices.data), \
          "indices holds {i}, but {weight=} has {weight.shape[0]} rows"
      return check_offsets(offsets, indices.numel)

  def codes_per_byte(bit_rate):
      assert bit_rate in [2, 4, 8], "{bit_rate=} must be 2, 4 or 8"
      return 8 // bit_rate

  def row_bytes(kind, width, alignment):  # kinds 0 to 3 are float32, float16, int8 and int4
      bits = 32 if kind == 0 else 16 if kind == 1 else 8 if kind == 2 else 4
      return (width * bits // 8 + (4 if kind >= 2 else 0) + alignment - 1) // alignment * alignment

  def plain_bits(bits, sign, infinity):  # so that no byte depends on the sign of a zero or a NaN
      size = bits & sign - 1
      return infinity | infinity >> 1 if size > infinity else 0 if size == 0 else bits

  # Fourier transforms

  def check_transform(t, rank, dim, normalization):
      dims = axes(dim, rank)
      assert all(d < rank for d in dims), "{t=} has no dim to transform"
      assert all(t.shape[d] > 0 for d in dims), "{t=} is empty in dim {d}, which is transformed"
      assert 0 <= normalization <= 2, "{normalization=} must be 0, 1 or 2"
      return dims

  def last_transformed(dims):
      assert len(dims) > 0, "dim must not be empty"
      return dims[-1]

  def check_spectrum(t, d, length):
      assert t.shape[d] > length // 2, \
          "{t=} needs {length // 2 + 1} frequencies in dim {d}, for a signal of {length}"
      return length // 2 + 1

  # Normalisation and distances

  def statistics_dtype(input, weight, bias):
      P = weight.dtype if weight is not None else bias.dtype if bias is not None else input.dtype
      assert P == input.dtype or (P == f32 and input.dtype != f64), \
          "weight or bias is {P}, but input is {input.dtype}"
      assert bias is None or bias.dtype == P, "bias is {bias.dtype}, but weight is {P}"
      return P

  def running_dtype(input, weight, bias, running_mean, running_var):
      P = running_mean.dtype
      assert P == input.dtype or (P == f32 and input.dtype != f64), \
          "running_mean is {P}, but input is {input.dtype}"
      assert running_var.dtype == P, "running_var is {running_var.dtype}, but running_mean is {P}"
      assert weight is None or weight.dtype == P, \
          "weight is {weight.dtype}, but running_mean is {P}"
      assert bias is None or bias.dtype == P, "bias is {bias.dtype}, but running_mean is {P}"
      return P

  def check_norm_gradient(grad_out, input, mean, rstd, weight, output_mask):
      assert grad_out.shape == input.shape and grad_out.dtype == input.dtype, \
          "{grad_out=} must have the shape and dtype of {input=}"
      P = mean.dtype
      assert P == input.dtype or (P == f32 and input.dtype != f64), \
          "mean is {P}, but input is {input.dtype}"
      assert rstd.dtype == P and rstd.shape == mean.shape, \
          "{rstd=} must have the shape and dtype of {mean=}"
      assert weight is None or weight.dtype == P, "weight is {weight.dtype}, but mean is {P}"
      assert weight is not None or output_mask[1] == 0, "{output_mask=} asks for the gradient of no weight"
      return P

  # A mean summed as offsets from one element is exact for a constant row.
  # The scale prevents overflow.
  def scaled_pivot(element):
      return element * (1 / 4294967296) if abs(element) < inf else 0

  def distances_shape(x1, x2, p, compute_mode):
      assert x1.dtype == x2.dtype, "x1 is {x1.dtype}, but x2 is {x2.dtype}"
      assert p >= 0, "{p=} must be 0 or more"
      assert 0 <= default(compute_mode, 0) <= 2, \
          "compute_mode is {default(compute_mode, 0)}, but must be 0, 1 or 2"
      return [*broadcast(x1.shape[:-2], x2.shape[:-2]), x1.shape[-2], x2.shape[-2]]

  def norm_order(p):  # one that float32 cannot hold is infinite
      return inf if single(p) == inf else p

  # Pooling, resampling and convolution

  def check_images(t, axes):  # channels and that many spatial dims, perhaps in a batch
      assert t.rank in [axes + 1, axes + 2], "{t=} must have {axes + 1} or {axes + 2} dims"
      return check_pixels(t, axes)

  def check_pixels(t, axes):
      assert all(n > 0 for n in t.shape[t.rank - axes - 1:]), \
          "{t=} may be empty only in its batch dim"
      return True

  def window_count(n, k, step, pad, dilation, ceil_mode):
      count = (n + 2 * pad - dilation * (k - 1) - 1 + (step - 1 if ceil_mode else 0)) // step + 1
      return count - 1 if ceil_mode and (count - 1) * step >= n + pad else count

  def pool_stride(stride, kernel_size):
      count = len(kernel_size)
      assert len(stride) in [0, 1, count], \
          "{stride=} must have {count} entries, one for all, or none for kernel_size"
      assert all(s > 0 for s in stride), "{stride=} must be 1 or more"
      return kernel_size if len(stride) == 0 else stride if len(stride) == count else [stride[0]] * count

  def pooled(t, kernel_size, stride, padding, dilation, ceil_mode):
      count = len(kernel_size)
      check_images(t, count)
      assert max(kernel_size + stride + dilation) < 2**31, \
          "kernel sizes, strides and dilations must fit int32 (a limit)"
      assert all(p <= k // 2 for p, k in zip(padding, kernel_size)), \
          "{padding=} must be at most half of {kernel_size=}"
      size = [window_count(n, k, s, p, d, ceil_mode)
              for n, k, s, p, d in zip(t.shape[-count:], kernel_size, stride, padding, dilation)]
      assert min(size) > 0, "{kernel_size=} does not fit {t=}: the result's size would be {size}"
      return t.shape[:-count] + size

  def adapted(t, output_size):
      count = len(output_size)
      assert t.rank in [count + 1, count + 2], "{t=} must have {count + 1} or {count + 2} dims"
      assert min(t.shape[-count:]) > 0, "{t=} must not be empty in its last {count} dims"
      return t.shape[:-count] + output_size

  def adaptive_count(o, n, m):  # of the inputs under output o, as n are cut into m windows
      return ((o + 1) * n - 1) // m + 1 - o * n // m

  def adaptive_share(o, i, n, m):  # that input i has in output o
      return 1 / adaptive_count(o, n, m) if o * n // m <= i else 0.0

  def first_window(i, taps, step, pad):  # that holds input i
      return max((i + pad - taps) // step + 1, 0)

  def averaged_count(start, taps, n, pad):  # that lie within the input and that much padding
      return min(start + taps, n + pad) - max(start, -pad)

  def with_ones(t, dims):  # a view with a dim of size 1 at each of those places
      rank = t.rank + len(dims)
      return reshape(t, [1 if d in dims else t.shape[d - len([e for e in dims if e < d])]
                         for d in range(rank)])

  def resized(t, output_size, scale_factors):
      assert t.rank == 4, "{t=} must have 4 dims"
      assert (output_size is None) != (scale_factors is None), \
          "give exactly one of output_size and scale_factors"
      assert output_size is None or len(output_size) == 2, "{output_size=} must have 2 entries"
      assert scale_factors is None or len(scale_factors) == 2, \
          "scale_factors has {len(scale_factors)} entries, but must have 2"
      size = ([int(n * f) for n, f in zip(t.shape[2:], scale_factors)] if scale_factors is not None
              else default(output_size, []))
      assert min(size) > 0, "the result's size would be {size}, but must not be empty"
      check_pixels(t, 2)
      return t.shape[:2] + size

  def source_step(n, m, factor, align_corners):  # input positions for each output position
      if align_corners:
          return (n - 1) / (m - 1) if m > 1 else 0.0
      return 1 / factor if factor > 0 else n / m

  def linear_source(o, n, m, factor, align_corners):
      step = 1 if n == m else source_step(n, m, factor, align_corners)
      return min(step * o if align_corners else max(step * (o + 0.5) - 0.5, 0), n - 1)

  def nearest_source(o, n, m, factor):  # in float32, as PyTorch finds it
      if m == n or m == 2 * n:
          return o * n // m
      return floor(min(single(single(o) * single(source_step(n, m, factor, False))), n - 1))

  def unless_zero(x):
      return x if x != 0 else 1.0

  def fraction(x):
      return x - floor(x)

  def tent_start(o, step):
      return max(int(step * (o + 0.5) - max(step, 1) + 0.5), 0)

  def tent_weight(o, step, k, n):
      tap = tent_start(o, step) + k
      return max(1 - abs(tap + 0.5 - step * (o + 0.5)) / max(step, 1), 0) if tap < n else 0.0

  def convolved(input, weight, stride, padding, dilation, transposed, output_padding, groups):
      S = input.shape[2:]
      K = weight.shape[2:]
      assert 1 <= len(K) <= 3 and len(S) == len(K), \
          "{input=} and {weight=} must have the same 1 to 3 spatial dims"
      assert weight.numel > 0, "{weight=} must not be empty"
      assert input.shape[0] == 0 or min(S) > 0, "{input=} may be empty only when its batch is"
      assert weight.shape[0] % groups == 0, "dim 0 of {weight=} must be a multiple of {groups=}"
      channels = [weight.shape[0], weight.shape[1] * groups]
      channels_in = channels[0 if transposed else 1]
      assert input.shape[1] == channels_in, \
          "{input=} has {input.shape[1]} channels, but {weight=} with {groups=} takes {channels_in}"
      assert weight.dtype == input.dtype, "weight is {weight.dtype}, but input is {input.dtype}"
      assert not transposed \
             or all(e < max(s, d) for e, s, d in zip(output_padding, stride, dilation)), \
          "{output_padding=} must be below {stride=} or {dilation=}"
      reach = [d * (k - 1) + 1 for k, d in zip(K, dilation)]
      size = [(n - 1) * s + r + e - 2 * p if transposed else (n + 2 * p - r) // s + 1
              for n, r, s, p, e in zip(S, reach, stride, padding, output_padding)]
      assert min(size) > 0, \
          "{weight=} does not fit {input=} with {padding=} and {dilation=}: " \
          "the result's size would be {size}"
      return [input.shape[0], channels[1 if transposed else 0], *size]

  # Attention

  def heads_of(t):
      return t.shape[-3] if t.rank > 2 else 1

  def batch_of(t, heads):  # as if it had that many heads
      return t.shape[:-3] + [heads] if t.rank > 2 else t.shape[:-2]

  def by_head(t, batch):  # a view in which each head is repeated for its group
      heads = heads_of(t)
      group = (batch[-1] if len(batch) > 0 else 1) // max(heads, 1)
      return expand(reshape(t, t.shape[:-2] + [1] + t.shape[-2:]),
                    batch[:-1] + [heads, group] + t.shape[-2:])

  def heads_swapped(t):  # heads and positions change places
      return permute(t, [0, 2, 1, 3])

  def check_groups(query, key, value):
      assert key.dtype == query.dtype and value.dtype == query.dtype, \
          "{query=}, {key=} and {value=} differ in dtype"
      assert key.shape[2] > 0 and query.shape[2] % key.shape[2] == 0, \
          "the heads of {key=} must divide those of {query=}"
      return True

  def check_cache_options(query, key, attn_mask, drpout_p, is_causal):
      assert drpout_p == 0, "{drpout_p=} must be 0"
      assert attn_mask is None or not is_causal, "attn_mask and is_causal cannot both be given"
      assert attn_mask is None or attn_mask.shape == [query.shape[1], key.shape[1]], \
          "attn_mask is {attn_mask}, but must have a row for each query and a column for each key"
      assert attn_mask is None or attn_mask.dtype in [f32, query.dtype], \
          "attn_mask is {attn_mask}, but must be float32 or {query.dtype}"
      return True

  def check_start(start_pos, count, cache):
      assert 0 <= start_pos <= cache.shape[1] - count, \
          "{count} positions from {start_pos=} do not lie within {cache=}"
      return True

  def check_starts(start_pos, count, cache):
      assert all(0 <= v <= cache.shape[1] - count for v in start_pos.data), \
          "{count} positions from start_pos {v} do not lie within {cache=}"
      return True

  # Quantization. A level is one of the integers that stand for floats.

  def lowest_level(T):
      return 0 if T == u8 else -128 if T == i8 else -32768 if T == i16 else -2**31

  def highest_level(T):
      return 255 if T == u8 else 127 if T == i8 else 32767 if T == i16 else 2**31 - 1

  def check_levels(low, high, T):
      assert T in [u8, i8, i16, i32], "{T=} must be uint8, int8, int16 or int32"
      assert lowest_level(T) <= low <= high <= highest_level(T), \
          "the levels from {low} to {high} are not a range within {T}"
      return True

  def level_in(level, T):  # float32 would round the highest int32 up, out of its range
      return level if T == f64 else int(single(min(level, 2147483520)))

  def check_quantizable(t):
      assert t.dtype != f64, "{t=} must be float32, float16 or bfloat16"
      return True

  def check_quantized(t, low, high, T):
      assert t.dtype == T, "{t=} must have {T=}"
      return check_levels(low, high, T)

  def check_qparams(scale, zero_point, low, high):
      assert abs(single(scale)) > 0, "{scale=} is zero or NaN in float32"
      assert low <= zero_point <= high, "{zero_point=} is not among the levels from {low} to {high}"
      return True

  def check_scales(scales):
      assert count_nonzero(scales) == scales.numel and count_within(scales, -inf, inf) == scales.numel, \
          "{scales=} holds a scale of zero or NaN"
      return True

  def check_zero_points(zeros, low, high):
      assert is_float(zeros.dtype) or all(low <= v <= high for v in zeros.data), \
          "{zeros=} holds {v}, which is not among the levels from {low} to {high}"
      return True

  def check_real_zero_points(zeros, low, high):
      assert not is_float(zeros.dtype) or count_within(zeros, low, high) == zeros.numel, \
          "{zeros=} holds NaN, or a value outside the levels from {low} to {high}"
      return check_zero_points(zeros, low, high)

  def the_element(t):
      assert t.numel == 1, "{t=} must have one element"
      return reshape(t, [])

  def per_channel(values, t, axis):
      assert values.shape == [t.shape[axis]], "{values=} must have an element for each of dim {axis} of {t=}"
      return reshape(values, replace([1] * t.rank, axis, values.numel))

  def per_token(values, t):
      assert values.shape == t.shape[:-1] + [1], "{values=} must have one column, and the rows of {t=}"
      return values

  def group_length(group_size, t, scales):  # one group may be said to be longer than its row
      assert group_size > 1, "{group_size=} must be 2 or more"
      length = t.shape[1] if group_size > t.shape[1] and scales.shape[-1] == 1 else group_size
      assert length > 0 and t.shape[1] % length == 0, "{group_size=} does not divide the rows of {t=}"
      return length

  def block_counts(t, block_size):
      assert len(block_size) == t.rank, "{block_size=} must have an entry for each dim of {t=}"
      assert all(b == n or (b > 0 and n % b == 0) for n, b in zip(t.shape, block_size)), \
          "{block_size=} does not divide {t=}: {b} does not go into {n}"
      return [1 if b == n else n // b for n, b in zip(t.shape, block_size)]

  def interleaved(a, b):
      return [a[i // 2] if i % 2 == 0 else b[i // 2] for i in range(2 * len(a))]

  def per_block(values, counts):  # beside a tensor whose dims are each split into blocks
      assert values.numel == prod(counts), "{values=} must have an element for each of {counts} blocks"
      return reshape(flat(values), interleaved(counts, [1] * len(counts)))

  def per_row_group(values, rows, groups):
      assert values.shape == [rows, groups] or (groups == 1 and values.shape == [rows]), \
          "{values=} must have {rows} rows of {groups}"
      return reshape(values, [rows, groups])

  # PyTorch rounds each step, to the dtype that its operands promote to.

  def in_steps(x, scale, S, T):
      return cast(x * cast(1 / scale, S), T)

  def dequantized(level, scale, zero, D, P):
      difference = cast(cast(level, D) - cast(zero, D), D)
      return cast(cast(difference, P) * scale, P)

  def fake_quantized(x, scale, zero, low, high):
      level = low if isnan(x) else clamp(round(x * (1 / scale)) + zero, low, high)
      return (level - 1.0 * zero) * scale

  def in_halves(x, T):
      return cast(x, f16) if T == f16 else cast(x, bf16) if T == bf16 else x

ops:
  # Arithmetic

  add.Tensor:
    doc: Adds `other`, scaled by `alpha`.
    args: "self: Any, other: Any, *, alpha: Scalar = 1"
    rules: |
      T = scaled_sum_dtype(self, other, alpha)
      assert fits(alpha, T), "{alpha=} does not fit {T}"
      out = new(broadcast(self.shape, other.shape), T)
    map: out = self + alpha * other

  sub.Tensor:
    doc: Subtracts `other`, scaled by `alpha`.
    args: "self: Real, other: Real, *, alpha: Scalar = 1"
    rules: |
      T = scaled_sum_dtype(self, other, alpha)
      assert fits(-alpha, T), "{alpha=} does not fit {T} once negated"
      out = new(broadcast(self.shape, other.shape), T)
    map: out = self - alpha * other

  mul.Tensor:
    doc: Multiplies two tensors.
    args: "self: Any, other: Any"
    rules: out = new(broadcast(self.shape, other.shape), promote(self, other))
    map: out = self * other

  mul.Scalar:
    doc: Multiplies by a number.
    args: "self: Any, other: Scalar"
    rules: out = new(self.shape, promote(self, other))
    map: out = self * other

  add.Scalar:
    doc: Adds a number, scaled by `alpha`.
    args: "self: Any, other: Scalar, alpha: Scalar = 1"
    rules: |
      T = scaled_sum_dtype(self, other, alpha)
      assert fits(alpha, T), "{alpha=} does not fit {T}"
      out = new(self.shape, T)
    map: out = self + alpha * other

  sub.Scalar:
    doc: Subtracts a number, scaled by `alpha`.
    args: "self: Real, other: Scalar, alpha: Scalar = 1"
    rules: |
      assert promote(other) != bool, "{other=} must not be a bool"
      T = scaled_sum_dtype(self, other, alpha)
      assert fits(-alpha, T), "{alpha=} does not fit {T} once negated"
      out = new(self.shape, T)
    map: out = self - alpha * other

  rsub.Scalar:
    doc: Subtracts `self`, scaled by `alpha`, from a number.
    args: "self: Real, other: Scalar, alpha: Scalar = 1"
    rules: |
      assert promote(other) != bool, "{other=} must not be a bool"
      T = scaled_sum_dtype(self, other, alpha)
      assert fits(-alpha, T), "{alpha=} does not fit {T} once negated"
      out = new(self.shape, T)
    map: out = other - alpha * self

  div.Tensor:
    doc: Divides, giving floats.
    args: "self: Any, other: Any"
    rules: out = new(broadcast(self.shape, other.shape), as_float(promote(self, other)))
    map: out = self / other

  div.Scalar:
    doc: Divides by a number, giving floats.
    args: "self: Any, other: Scalar"
    rules: out = new(self.shape, as_float(promote(self, other)))
    map: out = self / other

  div.Tensor_mode:
    doc: Divides, and rounds towards zero, down, or not at all.
    args: "self: Any, other: Any, *, rounding_mode: Literal['trunc', 'floor'] | None"
    rules: |
      out = new(broadcast(self.shape, other.shape), quotient_dtype(self, other, rounding_mode))
      check_divisor(other, out)
    map: |
      exact = divide(self, other)
      out = (self // other if rounding_mode == 'floor'
             else trunc(exact) if rounding_mode == 'trunc' else exact)

  div.Scalar_mode:
    doc: Divides by a number, and rounds towards zero, down, or not at all.
    args: "self: Any, other: Scalar, *, rounding_mode: Literal['trunc', 'floor'] | None"
    rules: |
      out = new(self.shape, quotient_dtype(self, other, rounding_mode))
      check_scalar_divisor(other, out)
    map: |
      exact = divide(self, other)
      out = (self // other if rounding_mode == 'floor'
             else trunc(exact) if rounding_mode == 'trunc' else exact)

  floor_divide:
    doc: Divides and rounds down, as Python does.
    args: "self: Any, other: Any"
    rules: |
      out = new(broadcast(self.shape, other.shape), real_dtype(self, other))
      check_divisor(other, out)
    map: out = self // other

  remainder.Tensor:
    doc: The remainder, with the sign of the divisor.
    args: "self: Any, other: Any"
    rules: |
      out = new(broadcast(self.shape, other.shape), real_dtype(self, other))
      check_divisor(other, out)
    map: out = self % other

  remainder.Scalar:
    doc: The remainder by a number, with the sign of the divisor.
    args: "self: Any, other: Scalar"
    rules: |
      out = new(self.shape, real_dtype(self, other))
      check_scalar_divisor(other, out)
    map: out = self % other

  fmod.Tensor:
    doc: The remainder, with the sign of the dividend.
    args: "self: Any, other: Any"
    rules: |
      out = new(broadcast(self.shape, other.shape), real_dtype(self, other))
      check_divisor(other, out)
    map: out = fmod(self, other)

  fmod.Scalar:
    doc: The remainder by a number, with the sign of the dividend.
    args: "self: Any, other: Scalar"
    rules: |
      out = new(self.shape, real_dtype(self, other))
      check_scalar_divisor(other, out)
    map: out = fmod(self, other)

  pow.Tensor_Tensor:
    doc: Raises to a power. A negative power of an integer other than 1 or -1 is 0.
    args: "self: Any, exponent: Any"
    rules: out = new(broadcast(self.shape, exponent.shape), real_dtype(self, exponent))
    map: out = self ** exponent

  pow.Tensor_Scalar:
    doc: Raises each element to one power.
    args: "self: Any, exponent: Scalar"
    rules: |
      T = promote(self, exponent)
      assert is_float(T) or exponent >= 0, "{exponent=} is negative, but self is {self.dtype}"
      assert T in [f32, f64] or fits(exponent, T), "{exponent=} does not fit {T}"
      is_root = T != f16 and exponent in [0.5, -0.5]  # as in PyTorch, which differs at -0 and -inf
      out = new(self.shape, T)
    map: |
      power = (self * self if exponent == 2
               else self * self * self if exponent == 3
               else self ** exponent)
      at_zero = self if exponent > 0 else divide(1, self)
      out = ((at_zero if self == 0 else self - self if self < 0 and isinf(self) else power)
             if is_root else power)

  pow.Scalar:
    doc: Raises a number to each power.
    args: "self: Scalar, exponent: Any"
    rules: out = new(exponent.shape, real_dtype(self, exponent))
    map: out = self ** exponent

  atan2:
    doc: The angle of the point (other, self).
    args: "self: Any, other: Any"
    rules: out = new(broadcast(self.shape, other.shape), as_float(promote(self, other)))
    map: out = atan2(self, other)

  maximum:
    doc: The larger of each pair; NaN if either is.
    args: "self: Any, other: Any"
    rules: out = new(broadcast(self.shape, other.shape), promote(self, other))
    map: out = max(self, other)

  minimum:
    doc: The smaller of each pair; NaN if either is.
    args: "self: Any, other: Any"
    rules: out = new(broadcast(self.shape, other.shape), promote(self, other))
    map: out = min(self, other)

  fmax:
    doc: The larger of each pair; NaN only if both are.
    args: "self: Any, other: Any"
    rules: out = new(broadcast(self.shape, other.shape), promote(self, other))
    map: out = other if other > self or isnan(self) else self

  fmin:
    doc: The smaller of each pair; NaN only if both are.
    args: "self: Any, other: Any"
    rules: out = new(broadcast(self.shape, other.shape), promote(self, other))
    map: out = other if other < self or isnan(self) else self

  copysign.Tensor:
    doc: The size of `self`, with the sign of `other`. NaN counts as positive.
    args: "self: Any, other: Any"
    rules: out = new(broadcast(self.shape, other.shape), as_float(promote(self, other)))
    map: out = copysign(1.0 * self, 1.0 * other)

  hypot:
    doc: The length of the vector (self, other), whose squares need not fit the dtype.
    args: "self: Any, other: Any"
    rules: |
      out = new(broadcast(self.shape, other.shape), float_dtype(self, other))
      large = 1e120 if out.dtype == f64 else 1e15
      up = 4.149515568880993e+180 if out.dtype == f64 else 1.2379400392853803e+27  # powers of two
      small, down = 1 / large, 1 / up
    map: |
      size = max(abs(1.0 * self), abs(1.0 * other))
      scale = down if size > large else up if size < small else 1
      length = sqrt((self * scale) ** 2 + (other * scale) ** 2)
      out = inf if isinf(self) or isinf(other) else length * (up if size > large else down if size < small else 1)

  nextafter:
    doc: The next float after `self` in the direction of `other`.
    args: "self: Any, other: Any"
    rules: |
      T = float_dtype(self, other)
      out = new(broadcast(self.shape, other.shape), T)
      eps = 1 / (2**52 if T == f64 else 2**23 if T == f32 else 2**10 if T == f16 else 2**7)
      largest = (2 - eps) * (8.98846567431158e+307 if T == f64 else 32768 if T == f16 else 1.7014118346046923e+38)
      # Small numbers are scaled by 2**60, so that no step is denormal. This is the least step then.
      least = 2**62 / largest * (1 - eps / 2) * eps
      nudge = 0.625 * eps
    map: |
      x = cast(self, T)
      y = cast(other, T)
      is_small = abs(x) < 1
      scaled = x * 1152921504606846976.0 if is_small else x
      step = max(abs(scaled) * nudge, least if is_small else 0)
      moved = (scaled + step if y > x else scaled - step) * (1 / 1152921504606846976.0 if is_small else 1)
      out = (y if x == y else x + y if isnan(x) or isnan(y)
             else sign(x) * largest if isinf(x) else -abs(moved) if x < 0 else moved)

  clamp:
    doc: Limits to [min, max]. Where `min` is the larger, the result is `max`.
    args: "self: Any, min: Scalar | None = None, max: Scalar | None = None"
    rules: |
      assert min is not None or max is not None, "min and max must not both be None"
      T = promote(self, default(min, False), default(max, False))
      assert T != bool, "self, min and max must not all be bool"
      assert min is None or fits(min, T), "{min=} does not fit {T}"
      assert max is None or fits(max, T), "{max=} does not fit {T}"
      out = new(self.shape, T)
    map: |
      raised = self if min is None else max(self, min)
      out = raised if max is None else min(raised, max)

  clamp.Tensor:
    doc: Limits to [min, max], element by element.
    args: "self: Any, min: Any | None = None, max: Any | None = None"
    rules: |
      assert min is not None or max is not None, "min and max must not both be None"
      T = promote(self, default(min, self), default(max, self))
      assert T != bool or min is None or max is None, "self, min and max must not all be bool"
      with_min = self.shape if min is None else broadcast(self.shape, min.shape)
      out = new(with_min if max is None else broadcast(with_min, max.shape), T)
    map: |
      raised = self if min is None else max(self, min)
      out = raised if max is None else min(raised, max)

  # Comparison, logic and selection

  eq.Tensor:
    doc: Tests whether each element equals its partner.
    args: "self: Any, other: Any"
    rules: out = new(broadcast(self.shape, other.shape), bool)
    map: out = self == other

  eq.Scalar:
    doc: Tests whether each element equals a number.
    args: "self: Any, other: Scalar"
    rules: out = new(self.shape, bool)
    map: out = self == other

  ne.Tensor:
    doc: Tests whether each element differs from its partner.
    args: "self: Any, other: Any"
    rules: out = new(broadcast(self.shape, other.shape), bool)
    map: out = self != other

  ne.Scalar:
    doc: Tests whether each element differs from a number.
    args: "self: Any, other: Scalar"
    rules: out = new(self.shape, bool)
    map: out = self != other

  lt.Tensor:
    doc: Tests whether each element is below its partner.
    args: "self: Any, other: Any"
    rules: out = new(broadcast(self.shape, other.shape), bool)
    map: out = self < other

  lt.Scalar:
    doc: Tests whether each element is below a number.
    args: "self: Any, other: Scalar"
    rules: out = new(self.shape, bool)
    map: out = self < other

  le.Tensor:
    doc: Tests whether each element is at most its partner.
    args: "self: Any, other: Any"
    rules: out = new(broadcast(self.shape, other.shape), bool)
    map: out = self <= other

  le.Scalar:
    doc: Tests whether each element is at most a number.
    args: "self: Any, other: Scalar"
    rules: out = new(self.shape, bool)
    map: out = self <= other

  gt.Tensor:
    doc: Tests whether each element is above its partner.
    args: "self: Any, other: Any"
    rules: out = new(broadcast(self.shape, other.shape), bool)
    map: out = self > other

  gt.Scalar:
    doc: Tests whether each element is above a number.
    args: "self: Any, other: Scalar"
    rules: out = new(self.shape, bool)
    map: out = self > other

  ge.Tensor:
    doc: Tests whether each element is at least its partner.
    args: "self: Any, other: Any"
    rules: out = new(broadcast(self.shape, other.shape), bool)
    map: out = self >= other

  ge.Scalar:
    doc: Tests whether each element is at least a number.
    args: "self: Any, other: Scalar"
    rules: out = new(self.shape, bool)
    map: out = self >= other

  logical_and:
    doc: Tests whether both elements are non-zero.
    args: "self: Any, other: Any"
    rules: out = new(broadcast(self.shape, other.shape), bool)
    map: out = self and other

  logical_or:
    doc: Tests whether either element is non-zero.
    args: "self: Any, other: Any"
    rules: out = new(broadcast(self.shape, other.shape), bool)
    map: out = self or other

  logical_xor:
    doc: Tests whether exactly one element is non-zero.
    args: "self: Any, other: Any"
    rules: out = new(broadcast(self.shape, other.shape), bool)
    map: out = (not self) != (not other)

  logical_not:
    doc: Tests each element for zero.
    args: "self: Any"
    rules: out = new(self.shape, bool)
    map: out = not self

  isnan:
    doc: Tests each element for NaN.
    args: "self: Any"
    rules: out = new(self.shape, bool)
    map: out = isnan(self)

  isinf:
    doc: Tests each element for an infinity.
    args: "self: Any"
    rules: out = new(self.shape, bool)
    map: out = isinf(self)

  where.self:
    doc: Takes `self` where `condition` holds, and `other` elsewhere.
    args: "condition: Mask, self: Any, other: Any"
    rules: |
      out = new(broadcast(condition.shape, broadcast(self.shape, other.shape)),
                promote(self, other))
    map: out = self if condition else other

  masked_fill.Scalar:
    doc: Replaces the elements where `mask` holds by `value`.
    args: "self: Any, mask: Bool, value: Scalar"
    rules: |
      assert fits(value, self.dtype), "{value=} does not fit {self.dtype}"
      out = new(broadcast(self.shape, mask.shape), self.dtype)
    map: out = value if mask else self

  tril:
    doc: Zeroes the elements above a diagonal of each matrix.
    args: "self: Any[*_, M, N], diagonal: int = 0"
    rules: |
      out = new(self.shape, self.dtype)
      below = at_most([M, N], [-1, 1], diagonal)
    map: out = self if below else 0

  # Bits

  bitwise_and.Tensor:
    doc: The bitwise and of each pair.
    args: "self: Any, other: Any"
    rules: out = new(broadcast(self.shape, other.shape), bits_dtype(self, other))
    map: out = self & other

  bitwise_and.Scalar:
    doc: The bitwise and with a number.
    args: "self: Any, other: Scalar"
    rules: out = new(self.shape, bits_dtype(self, other))
    map: out = self & other

  bitwise_or.Tensor:
    doc: The bitwise or of each pair.
    args: "self: Any, other: Any"
    rules: out = new(broadcast(self.shape, other.shape), bits_dtype(self, other))
    map: out = self | other

  bitwise_or.Scalar:
    doc: The bitwise or with a number.
    args: "self: Any, other: Scalar"
    rules: out = new(self.shape, bits_dtype(self, other))
    map: out = self | other

  bitwise_xor.Tensor:
    doc: The bitwise xor of each pair.
    args: "self: Any, other: Any"
    rules: out = new(broadcast(self.shape, other.shape), bits_dtype(self, other))
    map: out = self ^ other

  bitwise_xor.Scalar:
    doc: The bitwise xor with a number.
    args: "self: Any, other: Scalar"
    rules: out = new(self.shape, bits_dtype(self, other))
    map: out = self ^ other

  bitwise_not:
    doc: Inverts every bit; for bool, the logical not.
    args: "self: Any"
    rules: |
      assert not is_float(self.dtype), "{self=} must be an integer or bool"
      out = new(self.shape, self.dtype)
    map: out = ~self

  bitwise_left_shift.Tensor:
    doc: Shifts left. A count that is negative or past the width gives 0.
    args: "self: Any, other: Any"
    rules: |
      T = bits_dtype(self, other)
      assert T != bool, "self and other must not both be bool"
      out = new(broadcast(self.shape, other.shape), T)
    map: out = self << other

  bitwise_left_shift.Tensor_Scalar:
    doc: Shifts left by one count. If that is negative or past the width, it gives 0.
    args: "self: Any, other: Scalar"
    rules: |
      T = bits_dtype(self, other)
      assert T != bool, "self and other must not both be bool"
      out = new(self.shape, T)
    map: out = self << other

  bitwise_right_shift.Tensor:
    doc: Shifts right. A count that is negative or past the width gives the sign.
    args: "self: Any, other: Any"
    rules: |
      T = bits_dtype(self, other)
      assert T != bool, "self and other must not both be bool"
      out = new(broadcast(self.shape, other.shape), T)
    map: out = self >> other

  bitwise_right_shift.Tensor_Scalar:
    doc: Shifts right by one count. If that is negative or past the width, it gives the sign.
    args: "self: Any, other: Scalar"
    rules: |
      T = bits_dtype(self, other)
      assert T != bool, "self and other must not both be bool"
      out = new(self.shape, T)
    map: out = self >> other

  # Functions of one element

  neg:
    doc: The negative.
    args: "self: Real"
    rules: out = new(self.shape, self.dtype)
    map: out = -self

  abs:
    doc: The absolute value.
    args: "self: Real"
    rules: out = new(self.shape, self.dtype)
    map: out = abs(self)

  sign:
    doc: -1, 0 or 1; 0 for NaN.
    args: "self: Any"
    rules: out = new(self.shape, self.dtype)
    map: out = sign(self)

  floor:
    doc: Rounds down.
    args: "self: Real"
    rules: out = new(self.shape, self.dtype)
    map: out = floor(self)

  ceil:
    doc: Rounds up.
    args: "self: Real"
    rules: out = new(self.shape, self.dtype)
    map: out = ceil(self)

  trunc:
    doc: Rounds towards zero.
    args: "self: Real"
    rules: out = new(self.shape, self.dtype)
    map: out = trunc(self)

  round:
    doc: Rounds to the nearest whole number, and halves to the even one.
    args: "self: Real"
    rules: out = new(self.shape, self.dtype)
    map: out = round(self)

  reciprocal:
    doc: One divided by each element.
    args: "self: Any"
    rules: out = new(self.shape, as_float(self.dtype))
    map: out = 1 / self

  sqrt:
    doc: The square root.
    args: "self: Any"
    rules: out = new(self.shape, as_float(self.dtype))
    map: out = sqrt(self)

  rsqrt:
    doc: One divided by the square root.
    args: "self: Any"
    rules: out = new(self.shape, as_float(self.dtype))
    map: out = rsqrt(self)

  exp:
    doc: The exponential.
    args: "self: Any"
    rules: out = new(self.shape, as_float(self.dtype))
    map: out = exp(self)

  exp2:
    doc: Two to the power of each element.
    args: "self: Any"
    rules: out = new(self.shape, as_float(self.dtype))
    map: out = 2 ** self

  expm1:
    doc: The exponential less one, accurate near zero.
    args: "self: Any"
    rules: out = new(self.shape, as_float(self.dtype))
    map: out = expm1(self)

  log:
    doc: The natural logarithm.
    args: "self: Any"
    rules: out = new(self.shape, as_float(self.dtype))
    map: out = log(self)

  log1p:
    doc: The logarithm of one more, accurate near zero.
    args: "self: Any"
    rules: out = new(self.shape, as_float(self.dtype))
    map: out = log1p(self)

  log2:
    doc: The logarithm to base 2.
    args: "self: Any"
    rules: out = new(self.shape, as_float(self.dtype))
    map: out = log2(self)

  log10:
    doc: The logarithm to base 10.
    args: "self: Any"
    rules: out = new(self.shape, as_float(self.dtype))
    map: out = log10(self)

  erf:
    doc: The error function.
    args: "self: Any"
    rules: out = new(self.shape, as_float(self.dtype))
    map: out = erf(self)

  sin:
    doc: The sine.
    args: "self: Any"
    rules: out = new(self.shape, as_float(self.dtype))
    map: out = sin(self)

  cos:
    doc: The cosine.
    args: "self: Any"
    rules: out = new(self.shape, as_float(self.dtype))
    map: out = cos(self)

  tan:
    doc: The tangent.
    args: "self: Any"
    rules: out = new(self.shape, as_float(self.dtype))
    map: out = tan(self)

  asin:
    doc: The inverse sine.
    args: "self: Any"
    rules: out = new(self.shape, as_float(self.dtype))
    map: out = asin(self)

  acos:
    doc: The inverse cosine.
    args: "self: Any"
    rules: out = new(self.shape, as_float(self.dtype))
    map: out = acos(self)

  atan:
    doc: The inverse tangent.
    args: "self: Any"
    rules: out = new(self.shape, as_float(self.dtype))
    map: out = atan(self)

  sinh:
    doc: The hyperbolic sine.
    args: "self: Any"
    rules: out = new(self.shape, as_float(self.dtype))
    map: out = sinh(self)

  cosh:
    doc: The hyperbolic cosine.
    args: "self: Any"
    rules: out = new(self.shape, as_float(self.dtype))
    map: out = cosh(self)

  asinh:
    doc: The inverse hyperbolic sine.
    args: "self: Any"
    rules: out = new(self.shape, as_float(self.dtype))
    map: out = asinh(self)

  acosh:
    doc: The inverse hyperbolic cosine.
    args: "self: Any"
    rules: out = new(self.shape, as_float(self.dtype))
    map: out = acosh(self)

  atanh:
    doc: The inverse hyperbolic tangent.
    args: "self: Any"
    rules: out = new(self.shape, as_float(self.dtype))
    map: out = atanh(self)

  # Special functions. generator/formulas/special.py has their approximations.

  erfc:
    doc: One less the error function, accurate where that is near 1.
    args: "self: Any"
    rules: out = new(self.shape, as_float(self.dtype))
    map: out = erfc(1.0 * self)

  special_erfcx:
    doc: "`exp(self * self) * erfc(self)`, which does not underflow."
    args: "self: Any"
    rules: out = new(self.shape, as_float(self.dtype))
    map: out = erfcx(1.0 * self)

  erfinv:
    doc: The inverse of the error function.
    args: "self: Any"
    rules: out = new(self.shape, as_float(self.dtype))
    work: 1000 * self.numel
    map: out = erfinv(1.0 * self)

  special_ndtri:
    doc: The quantile function of the standard normal distribution.
    args: "self: Any"
    rules: out = new(self.shape, as_float(self.dtype))
    work: 1000 * self.numel
    map: out = ndtri(self)

  lgamma:
    doc: The logarithm of the gamma function's absolute value.
    args: "self: Any"
    rules: out = new(self.shape, as_float(self.dtype))
    work: 1000 * self.numel
    map: out = lgamma(1.0 * self)

  digamma:
    doc: The derivative of `lgamma`.
    args: "self: Any"
    rules: out = new(self.shape, as_float(self.dtype))
    work: 1000 * self.numel
    map: out = digamma(1.0 * self)

  _trigamma:
    doc: The derivative of `digamma`. A step of `polygamma`.
    args: "self: Any"
    rules: out = new(self.shape, as_float(self.dtype))
    work: 4000 * self.numel
    map: out = trigamma(1.0 * self)

  polygamma:
    doc: Derivative number `n` of `digamma`.
    args: "n: Nat, self: Any"
    rules: |
      out = new(self.shape, as_float(self.dtype))
      wide, factors = promote(out.dtype, f32), min(n, 172 + n % 2)  # whose product overflows
    work: 4000 * self.numel
    compose: |
      factorial = None if n < 2 else prod(arange.start_step(-factors, 0, dtype=wide))
      out = (digamma(self) if n == 0 else _trigamma(self) if factorial is None
             else mul(special_zeta(n + 1.0, _to_copy(self, dtype=wide)), neg(factorial)))

  special_zeta:
    doc: The Hurwitz zeta function, which is the sum of `(other + k) ** -self` for every k from 0 on.
    args: "self: Any, other: Any"
    rules: |
      out = new(broadcast(self.shape, other.shape), as_float(promote(self, other)))
      left, right = expand(self, out.shape), expand(other, out.shape)
      s, q = reshape(left, out.shape + [1]), reshape(right, out.shape + [1])
      length = 10 if out.dtype == f64 else 5
      term = positions([3 * length])
    compute: out.dtype
    work: 4000 * prod(broadcast(self.shape, other.shape))
    reduce:
      over: -1
      # A few terms and a tail make a sum. The terms below 0 are the difference of two more sums.
      do: |
        place = 1.0 * term
        is_first = place < length
        is_last = place >= 2 * length
        k = place - (0 if is_first else 2 * length if is_last else length)
        base = k + (1.0 * q if not q < 0 else q - floor(q) if is_first else 1.0 - q if is_last else ceil(q) - q)
        is_tail = k == length - 1
        raised = base ** (1.0 - s if is_tail else -1.0 * s)
        size = raised * _zeta_tail(1.0 * s, base) if is_tail and raised > 0 else raised
        is_added = (floor(0.5 * s) == 0.5 * s) != is_last
        is_infinite = s == 1 or (not s < 1 and q <= 0 and q == floor(q))
        is_undefined = s < 1 or isnan(s) or (q < 0 and s != floor(s))
        out = SUM(inf if is_infinite else inf - inf if is_undefined
                  else size if is_first else 0 if not q < 0 else size if is_added else -size)

  igamma:
    doc: The regularised lower incomplete gamma function of shape `self`, at `other`.
    args: "self: Any, other: Any"
    rules: &rules_of_igamma |
      out = new(broadcast(self.shape, other.shape), float_dtype(self, other))
    work: &work_of_igamma 4000 * prod(broadcast(self.shape, other.shape))
    map: out = _incomplete_gamma(cast(self, out.dtype), cast(other, out.dtype), 0)

  igammac:
    doc: One less `igamma`, accurate where that is near 1.
    args: "self: Any, other: Any"
    rules: *rules_of_igamma
    work: *work_of_igamma
    map: out = _incomplete_gamma(cast(self, out.dtype), cast(other, out.dtype), 1)

  special_i0e:
    doc: The modified Bessel function of order 0, times `exp(-abs(self))`.
    args: "self: Any"
    rules: out = new(self.shape, as_float(self.dtype))
    work: 1000 * self.numel
    map: out = i0e(1.0 * self)

  special_i1e:
    doc: The modified Bessel function of order 1, times `exp(-abs(self))`.
    args: "self: Any"
    rules: out = new(self.shape, as_float(self.dtype))
    work: 1000 * self.numel
    map: out = i1e(1.0 * self)

  i0:
    doc: The modified Bessel function of order 0.
    args: "self: Any"
    rules: out = new(self.shape, as_float(self.dtype))
    map: |
      root = exp(0.5 * abs(1.0 * self))  # whose square may overflow before the result does
      out = inf if root == inf else i0e(1.0 * self) * root * root

  # Complex numbers and FFTs

  view_as_real_copy:
    doc: The real and imaginary parts, as a new last dim.
    args: "self: Complex"
    rules: |
      pairs = parts(self)
      out = new(pairs.shape, pairs.dtype)
    copy: {from: pairs, to: out}

  _conj_physical:
    doc: Negates the imaginary parts, if there are any.
    args: "self: Any | Complex"
    rules: |
      out = new(self.shape, self.dtype)
      pairs = parts(self)
      conjugates = parts(out)
      is_real = at_most(pairs.shape[-1:], [1], 0)
    map: conjugates = pairs if is_real else -pairs

  view_as_complex_copy:
    doc: Complex numbers from a last dim of real and imaginary parts.
    args: "self: (f32 | f64)[*S, 2]"
    rules: out = new(S, c64 if self.dtype == f32 else c128)
    copy: {from: self, to: parts(out)}

  _fft_parts:
    doc: An FFT of numbers whose parts are the last dim, to `length` in `dim[-1]`. A step of the FFTs.
    args: >
      self: (f32 | f64)[*S, P], dim: Ints, normalization: int,
      kind: Literal['forward', 'inverse', 'from_real', 'to_real'], length: Pos
    rules: |
      assert P == (1 if kind == 'from_real' else 2), \
          "{self=} must end with a dim of 2 parts, or of 1 if kind is 'from_real'"
      dims = check_transform(self, len(S), dim, normalization)
      last = last_transformed(dims)
      n = S[last]
      assert kind == 'to_real' or length == n or (kind == 'from_real' and length == n // 2 + 1), \
          "{length=} must be {n}, or for half the spectrum of a real signal, {n // 2 + 1}"
      used = check_spectrum(self, last, length) if kind == 'to_real' else n
      out = new(replace(S, last, length) + [1 if kind == 'to_real' else 2], self.dtype)
      source = slice(self, last, 0, used, 1)
      is_inverse = kind in ['inverse', 'to_real']
    own: fft(out, source, dims, is_inverse, normalization)

  _fft_c2c:
    doc: The FFT of complex numbers over dims, or its inverse.
    args: "self: Complex, dim: Ints, normalization: int, forward: bool"
    rules: |
      dims = check_transform(self, self.rank, dim, normalization)
      out = new(self.shape, self.dtype)
    compose: |
      kind = 'forward' if forward else 'inverse'
      out = view_as_complex_copy(parts(self) if len(dims) == 0 else _fft_parts(
          parts(self), dims, normalization, kind, self.shape[dims[-1]]))

  _fft_r2c:
    doc: The FFT of real numbers over dims. With `onesided`, the last of those keeps its first half.
    args: "self: f32 | f64, dim: Ints, normalization: int, onesided: bool"
    rules: |
      last = last_transformed(check_transform(self, self.rank, dim, normalization))
      length = self.shape[last] // 2 + 1 if onesided else self.shape[last]
      out = new(replace(self.shape, last, length), c64 if self.dtype == f32 else c128)
    compose: |
      out = view_as_complex_copy(_fft_parts(parts(self), dim, normalization, 'from_real', length))

  _fft_c2r:
    doc: The inverse of a one-sided `_fft_r2c`, for a signal that has `last_dim_size` in `dim[-1]`.
    args: "self: Complex, dim: Ints, normalization: int, last_dim_size: Pos"
    rules: |
      last = last_transformed(check_transform(self, self.rank, dim, normalization))
      check_spectrum(self, last, last_dim_size)
      out = new(replace(self.shape, last, last_dim_size), f32 if self.dtype == c64 else f64)
    compose: |
      out = reshape(_fft_parts(parts(self), dim, normalization, 'to_real', last_dim_size), out.shape)

  # Activations

  relu:
    doc: Replaces negative elements by zero.
    args: "self: Real"
    rules: out = new(self.shape, self.dtype)
    map: out = max(self, 0)

  leaky_relu:
    doc: Scales negative elements by `negative_slope`.
    args: "self: Float, negative_slope: Scalar = 0.01"
    rules: |
      assert fits(negative_slope, f64 if self.dtype == f64 else f32), \
          "{negative_slope=} does not fit float32"
      out = new(self.shape, self.dtype)
    map: out = self if self > 0 else self * negative_slope

  elu:
    doc: The exponential linear unit.
    args: "self: Float, alpha: Scalar = 1, scale: Scalar = 1, input_scale: Scalar = 1"
    rules: |
      assert all(fits(factor, f64 if self.dtype == f64 else f32)
                 for factor in [alpha, scale, input_scale]), \
          "alpha, scale and input_scale must fit float32, but one is {factor}"
      out = new(self.shape, self.dtype)
    map: out = expm1(self * input_scale) * (alpha * scale) if self < 0 else self * scale

  sigmoid:
    doc: The logistic function.
    args: "self: Any"
    rules: out = new(self.shape, as_float(self.dtype))
    map: out = 1 / (1 + exp(-self))

  logit:
    doc: The inverse of the logistic function. A non-negative `eps` first limits to [eps, 1 - eps].
    args: "self: Any, eps: float | None = None"
    rules: |
      edge = default(eps, -1)
      assert self.dtype == f64 or fits(edge, f32), "eps {edge} does not fit float32"
      out = new(self.shape, as_float(self.dtype))
    map: |
      p = self if edge < 0 else edge if self < edge else 1 - edge if self > 1 - edge else self
      out = log(p / (1 - p))

  glu:
    doc: Gates the first half of a dim by the sigmoid of the second.
    args: "self: Float[_, *_], dim: Dim[self] = -1"
    rules: |
      half = self.shape[dim] // 2
      assert self.shape[dim] % 2 == 0, "dim {dim} of {self=} must have an even size"
      value = slice(self, dim, 0, half, 1)
      gate = slice(self, dim, half, half, 1)
      out = new(value.shape, self.dtype)
    map: out = value / (1 + exp(-gate))

  hardtanh:
    doc: Clamps to [min_val, max_val].
    args: "self: Real, min_val: Scalar = -1, max_val: Scalar = 1"
    rules: |
      assert fits_truncated(min_val, self.dtype), "{min_val=} does not fit {self.dtype}"
      assert fits_truncated(max_val, self.dtype), "{max_val=} does not fit {self.dtype}"
      assert self.dtype != u8 or (min_val > -1 and max_val > -1), \
          "{min_val=} and {max_val=} must not be negative for uint8"
      out = new(self.shape, self.dtype)
    map: out = min(max(self, min_val), max_val)

  tanh:
    doc: The hyperbolic tangent.
    args: "self: Any"
    rules: out = new(self.shape, as_float(self.dtype))
    map: out = tanh(self)

  gelu:
    doc: The Gaussian error linear unit, exact or by its tanh approximation.
    args: "self: Float, *, approximate: Literal['none', 'tanh'] = 'none'"
    rules: out = new(self.shape, self.dtype)
    map: |
      inner = sqrt(2 / pi) * (self + 0.044715 * self * self * self)
      out = 0.5 * self * (1 + (tanh(inner) if approximate == 'tanh' else erf(self * sqrt(0.5))))

  # Creation

  empty.memory_format:
    doc: A tensor whose contents are undefined.
    args: >
      size: Shape, *, dtype: DType | None = None, layout: Layout | None = None,
      device: Device | None = None, pin_memory: bool | None = None,
      memory_format: Literal['contiguous_format', 'channels_last', 'channels_last_3d'] | None = None
    rules: out = new(size, default(dtype, f32), dim_order(memory_format, len(size)))
    copy: []

  scalar_tensor:
    doc: A 0-d tensor that holds `s`.
    args: >
      s: Scalar, *, dtype: DType | None = None, layout: Layout | None = None,
      device: Device | None = None, pin_memory: bool | None = None
    rules: |
      out = new([], default(dtype, f32))
      assert fits(s, out.dtype), "{s=} does not fit {out.dtype}"
    map: out = s

  full:
    doc: A tensor filled with `fill_value`.
    args: >
      size: Shape, fill_value: Scalar, *, dtype: DType | None = None, layout: Layout | None = None,
      device: Device | None = None, pin_memory: bool | None = None
    rules: |
      out = new(size, default(dtype, promote(fill_value)))
      assert fits(fill_value, out.dtype), "{fill_value=} does not fit {out.dtype}"
    map: out = fill_value

  full_like:
    doc: A tensor of the same shape, filled with `fill_value`.
    args: >
      self: Any, fill_value: Scalar, *, dtype: DType | None = None, layout: Layout | None = None,
      device: Device | None = None, pin_memory: bool | None = None,
      memory_format: MemoryFormat | None = None
    rules: |
      out = new(self.shape, default(dtype, self.dtype), dim_order(memory_format, self.rank))
      assert fits(fill_value, out.dtype), "{fill_value=} does not fit {out.dtype}"
    map: out = fill_value

  zeros:
    doc: A tensor of zeros.
    args: >
      size: Shape, *, dtype: DType | None = None, layout: Layout | None = None,
      device: Device | None = None, pin_memory: bool | None = None
    rules: out = new(size, default(dtype, f32))
    map: out = 0

  ones:
    doc: A tensor of ones.
    args: >
      size: Shape, *, dtype: DType | None = None, layout: Layout | None = None,
      device: Device | None = None, pin_memory: bool | None = None
    rules: out = new(size, default(dtype, f32))
    map: out = 1

  fill.Scalar:
    doc: A tensor like `self`, filled with a number.
    args: "self: Any, value: Scalar"
    rules: |
      assert fits(value, self.dtype), "{value=} does not fit {self.dtype}"
      out = new(self.shape, self.dtype)
    map: out = value

  fill.Tensor:
    doc: A tensor like `self`, filled with a 0-d tensor.
    args: "self: Any | Float8, value: (Any | Float8)[()]"
    rules: out = new(self.shape, self.dtype)
    copy: {from: value, to: out}

  arange:
    doc: The whole numbers from 0 up to, but not including, `end`.
    args: >
      end: Scalar, *, dtype: DType | None = None, layout: Layout | None = None,
      device: Device | None = None, pin_memory: bool | None = None
    rules: |
      whole = not is_float(promote(end))
      T = default(dtype, i64 if whole else f32)
      assert T != bool, "dtype must not be bool"
      assert 0 <= end < inf, "{end=} must be finite, and 0 or more"
      out = new([int(end) if whole or T == i64 else ceil(end)], T)
      index = positions(out.shape)
    map: out = index

  arange.start_step:
    doc: The numbers from `start` up to, but not including, `end`.
    args: >
      start: Scalar, end: Scalar, step: Scalar = 1, *, dtype: DType | None = None,
      layout: Layout | None = None, device: Device | None = None, pin_memory: bool | None = None
    rules: |
      whole = not is_float(promote(start, end, step))
      T = default(dtype, i64 if whole else f32)
      assert T != bool, "dtype must not be bool"
      assert -inf < start < inf and -inf < end < inf, "{start=} and {end=} must be finite"
      assert step > 0 or step < 0, "{step=} must be above or below zero"
      assert end >= start if step > 0 else end <= start, \
          "{step=} leads away from {end=}, with {start=}"
      assert is_float(T) or (fits(start, i64) and fits(step, i64)), \
          "{start=} and {step=} must fit int64 for a result of {T}"
      truncated = whole or T == i64  # as PyTorch counts
      assert not truncated or int(step) != 0, "{step=} is 0 as {T}"
      out = new([-((int(start) - int(end)) // int(step)) if truncated
                 else ceil((end - start) / step)], T)
      index = positions(out.shape)
    compute: f64 if is_float(T) else i64
    map: out = start + step * index

  # Random. `noise` is the same on every backend, and depends only on the seed and the position.

  rand:
    doc: Random numbers, uniform in [0, 1).
    args: >
      size: Shape, *, dtype: DType | None = None, layout: Layout | None = None,
      device: Device | None = None, pin_memory: bool | None = None, seed: Seed
    rules: |
      T = default(dtype, f32)
      assert is_float(T), "dtype is {T}, but must be a float dtype"
      out = new(size, T)
      u = noise(size, seed, 0)
      v = noise(size if T == f64 else [], seed, 1)
      levels = 2**11 if T == f16 else 2**8 if T == bf16 else 2**24  # so that none rounds up to 1
    compute: promote(T, f32)
    map: out = u + v / levels if T == f64 else floor(u * levels) / levels

  randn:
    doc: Random numbers from the standard normal distribution.
    args: >
      size: Shape, *, dtype: DType | None = None, layout: Layout | None = None,
      device: Device | None = None, pin_memory: bool | None = None, seed: Seed
    rules: |
      T = default(dtype, f32)
      assert is_float(T), "dtype is {T}, but must be a float dtype"
      out = new(size, T)
      u = noise(size, seed, 0)
      v = noise(size, seed, 1)
    compute: promote(T, f32)
    map: out = sqrt(-2 * log(1 - u)) * cos(2 * pi * v)

  native_dropout:
    doc: Zeroes each element with probability `p`, scales the rest, and returns which it kept.
    args: "input: Float, p: float, train: bool | None, *, seed: Seed"
    rules: |
      assert 0 <= p <= 1, "{p=} must be from 0 to 1"
      chance = p if default(train, True) else 0.0
      out = new(input.shape, input.dtype)
      mask = new(input.shape, bool)
      u = noise(input.shape, seed, 0)
      least = ceil(chance * 2**24) / 2**24  # exact in float32, as u is
      scale = 1 / (1 - chance) if chance < 1 else 0.0
    compute: promote(input.dtype, f32)
    map: |
      mask = u >= least
      out = input * mask * scale

  randint.low:
    doc: Random whole numbers from `low` up to, but not including, `high`.
    args: >
      low: int, high: int, size: Shape, *, dtype: DType | None = None, layout: Layout | None = None,
      device: Device | None = None, pin_memory: bool | None = None, seed: Seed
    rules: |
      T = default(dtype, i64)
      assert low < high, "{low=} must be below {high=}"
      assert (0 <= low and high <= 2 if T == bool else
              fits(low, T) and fits(high - 1, T) and (T != u8 or low >= 0)), \
          "the numbers from {low=} up to {high=} do not fit {T}"
      assert not is_float(T) or -last_whole(T) <= low and high - 1 <= last_whole(T), \
          "{T} does not hold every number from {low=} up to {high=}"
      out = new(size, T)
      N = out.numel
      span = high - low
      is_wide = span > 2**16
    compute: f32
    own: randint(out, low, span, is_wide, seed)
    compose: |
      # Each row has 24 random bits. The remainder is of 31 of them, or of 63.
      shares = rand([3 if is_wide else 2, N], seed=seed)
      words = _to_copy(mul(shares, 2**24), dtype=i64 if is_wide else i32)
      top = add.Tensor(bitwise_right_shift(slice(words, 0, 1, 1, 1), 0 if is_wide else 17),
                       slice(words, 0, 0, 1, 1), alpha=2**24 if is_wide else 2**7)
      bits = (add.Tensor(bitwise_right_shift(slice(words, 0, 2, 1, 1), 9), top, alpha=2**15)
              if is_wide else top)
      drawn = _to_copy(remainder(bits, span), dtype=i64)
      out = reshape(drawn if low == 0 else add.Scalar(drawn, low), size)

  randperm:
    doc: The numbers below `n` in a random order.
    args: >
      n: Nat, *, dtype: DType | None = None, layout: Layout | None = None,
      device: Device | None = None, pin_memory: bool | None = None, seed: Seed
    rules: |
      T = default(dtype, i64)
      assert T != bool, "dtype must not be bool"
      assert n <= last_whole(T) + 1 if is_float(T) else fits(max(n - 1, 0), T), \
          "{T} does not hold every number below {n=}"
      assert n < 2**32, "{n=} must be below 2^32 (a limit)"
      out = new([n], T)
    compute: f32
    own: randperm(out, seed)
    compose: |
      # Keys of 24 bits often tie, so second keys break the ties.
      first_keys, second_keys = unbind_copy(rand([2, n], seed=seed))
      order = sort(second_keys)[1]
      out = index_select(order, 0, sort(index_select(first_keys, 0, order))[1])

  bernoulli.p:
    doc: A tensor like `self`, in which each element is 1 with probability `p`, and otherwise 0.
    args: "self: Any, p: float, *, seed: Seed"
    rules: |
      assert 0 <= p <= 1, "{p=} must be from 0 to 1"
      out = new(self.shape, self.dtype)
      u = noise(self.shape, seed, 0)
      limit = ceil(p * 2**24) / 2**24  # exact in float32, as u is
    compute: f32
    map: out = 1 if u < limit else 0

  exponential:
    doc: A tensor like `self`, of random numbers from the exponential distribution of rate `lambd`.
    args: "self: Float, lambd: float = 1.0, *, seed: Seed"
    rules: |
      assert lambd > 0, "{lambd=} must be above 0"
      out = new(self.shape, self.dtype)
      is_wide = self.dtype == f64
      u = noise(self.shape, seed, 0)
      v = noise(self.shape if is_wide else [], seed, 1)
      least = 1 / 2**49 if is_wide else 1 / 2**25  # half a step, so that no result is 0
    compute: promote(self.dtype, f32)
    map: out = -log1p(-max(u + v / 16777216 if is_wide else u, least)) / lambd

  multinomial:
    doc: Random positions in each row, with chances in proportion to the row's elements.
    args: "self: Float[*B, N], num_samples: Pos, replacement: bool = False, *, seed: Seed"
    rules: |
      assert self.rank <= 2 and N > 0, "{self=} must have 1 or 2 dims, and rows that are not empty"
      assert replacement or num_samples <= N, \
          "{num_samples=} is more than a row of {self=} can give without replacement"
      out = new(B + [num_samples], i64)
      wide = promote(self.dtype, f32)
      rows = reshape(self, [prod(B), N])
      assert count_within(self, 0, 1.7976931348623157e308) == self.numel, \
          "{self=} holds a weight that is negative, infinite or NaN"
      assert all(count_nonzero(box(rows, [r, 0], [1, min(N, 16)])) > 0  # which usually settles it
                 or count_nonzero(slice(rows, 0, r, 1, 1)) > 0 for r in range(prod(B))), \
          "every weight in row {r} of {self=} is 0"
    compute: wide
    own: multinomial(reshape(out, [prod(B), num_samples]), rows, replacement, seed)
    compose: |
      given = self if self.dtype == wide else _to_copy(self, dtype=wide)
      largest, likeliest = max.dim(given, -1, True)
      weights = div.Tensor(given, largest)
      totals = cumsum(weights, -1) if replacement else None
      drawn = (topk(div.Tensor(weights, exponential(weights, seed=seed)), num_samples)[1]
               if totals is None else searchsorted(totals, mul.Tensor(
                   rand(out.shape, dtype=wide, seed=seed), slice(totals, self.rank - 1, N - 1, 1, 1)),
                   right=True))
      # By rounding, a running sum may rise at a weight of 0, which must never be drawn.
      out = where(gt(gather(weights, -1, drawn), 0), drawn, likeliest) if replacement else drawn

  # Copies and conversions

  clone:
    doc: A copy.
    args: "self: Any | Float8, *, memory_format: MemoryFormat | None = None"
    rules: out = new(self.shape, self.dtype, dim_order(memory_format, self.rank))
    copy: {from: self, to: out}
    fold: {to: self}

  _to_copy:
    doc: A copy in another dtype. Integers wrap, and floats are truncated on the way to one.
    args: >
      self: Any | Float8, *, dtype: DType | Float8 | None = None, layout: Layout | None = None,
      device: Device | None = None, pin_memory: bool | None = None, non_blocking: bool = False,
      memory_format: MemoryFormat | None = None
    rules: out = new(self.shape, default(dtype, self.dtype), dim_order(memory_format, self.rank))
    copy: {from: self, to: out}
    fold: {to: self, when: out.dtype == self.dtype}

  alias_copy:
    doc: A copy, for an alias.
    args: "self: Any | Float8"
    rules: out = new(self.shape, self.dtype)
    copy: {from: self, to: out}
    fold: {to: self}

  detach_copy:
    doc: A copy, for a detached view.
    args: "self: Any | Float8"
    rules: out = new(self.shape, self.dtype)
    copy: {from: self, to: out}
    fold: {to: self}
    backward: grad_self = full(self.shape, 0, dtype=grad_out.dtype)

  lift_fresh_copy:
    doc: A copy of a constant.
    args: "self: Any | Float8"
    rules: out = new(self.shape, self.dtype)
    copy: {from: self, to: out}
    fold: {to: self}

  copy:
    doc: "`src`, broadcast to the shape of `self` and converted to its dtype."
    args: "self: Any | Float8, src: Any | Float8, non_blocking: bool = False"
    rules: |
      assert broadcasts_into(src.shape, self.shape), "{src=} does not broadcast into {self=}"
      out = new(self.shape, self.dtype)
    copy: {from: src, to: out}

  copy_:
    doc: Broadcasts and converts `src` into `self`.
    args: "self: Mut[Any | Float8], src: Any | Float8, non_blocking: bool = False"
    rules: |
      assert broadcasts_into(src.shape, self.shape), "{src=} does not broadcast into {self=}"
      return self
    copy: {from: src, to: self}

  # Views, as copies

  broadcast_to:
    doc: Repeats dims of size 1 and adds leading dims. A size of -1 keeps that dim.
    args: "self: Any | Float8, size: Ints"
    rules: out = new(expanded(self.shape, size), self.dtype)
    copy: {from: self, to: out}
    fold: &folds_of_broadcast_to
      - {to: self, when: out.shape == self.shape}
      - {after: self = broadcast_to(x), to: "broadcast_to(x, out.shape)"}
      - {after: self = expand_copy(x), to: "broadcast_to(x, out.shape)"}
      - {after: "self = full(_, value)", to: "full(out.shape, value, dtype=out.dtype)"}
      - {after: "self = full_like(_, value)", to: "full(out.shape, value, dtype=out.dtype)"}
      - {after: self = scalar_tensor(value), to: "full(out.shape, value, dtype=out.dtype)"}

  expand_copy:
    doc: Repeats dims of size 1 and adds leading dims. A size of -1 keeps that dim.
    args: "self: Any | Float8, size: Ints, *, implicit: bool = False"
    rules: out = new(expanded(self.shape, size), self.dtype)
    copy: {from: self, to: out}
    fold: *folds_of_broadcast_to

  view_copy:
    doc: The same elements in another shape. One size may be -1, and is then inferred.
    args: "self: Any | Float8, size: Ints"
    rules: |
      assert all(n >= -1 for n in size), "{size=} holds {n}, but sizes must be -1 or more"
      unknown = len([n for n in size if n == -1])
      known = prod(n for n in size if n != -1)
      assert unknown <= 1, "{size=} may hold only one -1"
      assert unknown == 0 or known > 0, "the -1 in {size=} could be anything, as another size is 0"
      assert known == self.numel if unknown == 0 else self.numel % known == 0, \
          "{size=} cannot hold the {self.numel} elements of {self=}"
      out = new([self.numel // known if n == -1 else n for n in size], self.dtype)
    copy: {from: self, to: "reshape(out, self.shape)"}
    fold: {to: self, when: out.shape == self.shape}

  view_copy.dtype:
    doc: The same bytes as another dtype. If its size differs, the last dim grows or shrinks.
    args: "self: Real | Float8, dtype: DType | Float8"
    rules: |
      assert dtype != bool, "dtype must not be bool, whose bytes hold only 0 or 1"
      before = item_bytes(self.dtype)
      after = item_bytes(dtype)
      assert self.rank > 0 or before == after, "{self=} has no last dim to hold elements of {dtype=}"
      row = before * (self.shape[-1] if self.rank > 0 else 1)
      assert row % after == 0, "a row of {self=} is not a whole number of elements of {dtype=}"
      out = new(replace(self.shape, self.rank - 1, row // after), dtype)
    compute: f32  # it only moves bytes, so one build serves every dtype
    own: bitcast(out, self)

  unsqueeze_copy:
    doc: Inserts a dim of size 1.
    args: "self: Any | Float8, dim: int"
    rules: |
      d = axis(dim, self.rank + 1)
      out = new(self.shape[:d] + [1] + self.shape[d:], self.dtype)
    copy: {from: self, to: "reshape(out, self.shape)"}

  squeeze_copy.dim:
    doc: Removes a dim if its size is 1.
    args: "self: Any | Float8, dim: Dim[self]"
    rules: out = new([n for d, n in enumerate(self.shape) if n != 1 or d != dim], self.dtype)
    copy: {from: self, to: "reshape(out, self.shape)"}
    fold: {to: self, when: out.shape == self.shape}

  squeeze_copy.dims:
    doc: Removes those of the dims whose size is 1.
    args: "self: Any | Float8, dim: Dims[self]"
    rules: out = new([n for d, n in enumerate(self.shape) if n != 1 or d not in dim], self.dtype)
    copy: {from: self, to: "reshape(out, self.shape)"}
    fold: {to: self, when: out.shape == self.shape}

  t_copy:
    doc: Transposes a matrix. A vector or a number stays as it is.
    args: "self: Any | Float8"
    rules: |
      assert self.rank <= 2, "{self=} must have at most 2 dims"
      moved = permute(self, [self.rank - 1 - d for d in range(self.rank)])
      out = new(moved.shape, self.dtype)
    copy: {from: moved, to: out}
    fold: {to: self, when: self.rank < 2}

  transpose_copy.int:
    doc: Swaps two dims.
    args: "self: Any | Float8, dim0: Dim[self], dim1: Dim[self]"
    rules: |
      moved = permute(self, [dim1 if d == dim0 else dim0 if d == dim1 else d
                             for d in range(self.rank)])
      out = new(moved.shape, self.dtype)
    copy: {from: moved, to: out}
    fold: {to: self, when: dim0 == dim1}

  permute_copy:
    doc: Reorders the dims.
    args: "self: Any | Float8, dims: Dims[self]"
    rules: |
      assert len(dims) == self.rank, "{dims=} must name each dim of {self=}"
      moved = permute(self, dims)
      out = new(moved.shape, self.dtype)
    copy: {from: moved, to: out}
    fold:
      to: self
      when: ascending(d for d in dims if self.shape[d] != 1) and out.shape == self.shape

  slice_copy.Tensor:
    doc: Every `step`-th element from `start` to `end` along a dim.
    args: >
      self: (Any | Float8)[_, *_], dim: Dim[self] = 0, start: int | None = None,
      end: int | None = None, step: Pos = 1
    rules: |
      n = self.shape[dim]
      low = clamped(default(start, 0), n)
      high = clamped(default(end, n), n)
      part = slice(self, dim, low, slice_length(low, high, step), step)
      out = new(part.shape, self.dtype)
    copy: {from: part, to: out}
    fold: {to: self, when: out.shape == self.shape}

  narrow_copy:
    doc: "`length` elements from `start` on, along a dim."
    args: "self: (Any | Float8)[_, *_], dim: Dim[self], start: int, length: Nat"
    rules: |
      n = self.shape[dim]
      assert -n <= start <= n, "{start=} is outside dim {dim} of {self=}"
      low = start + n if start < 0 else start
      assert length <= n - low, "{length=} from {start=} runs past dim {dim} of {self=}"
      part = slice(self, dim, low, length, 1)
      out = new(part.shape, self.dtype)
    copy: {from: part, to: out}
    fold: {to: self, when: out.shape == self.shape}

  select_copy.int:
    doc: One position along a dim, with that dim removed.
    args: "self: (Any | Float8)[_, *_], dim: Dim[self], index: int"
    rules: |
      n = self.shape[dim]
      assert -n <= index < n, "{index=} is outside dim {dim} of {self=}"
      part = slice(self, dim, index + n if index < 0 else index, 1, 1)
      out = new(reduced(self.shape, [dim], False), self.dtype)
    copy: {from: part, to: "reshape(out, part.shape)"}

  as_strided_copy:
    doc: Reads `self`, taken in row-major order, with other sizes and strides.
    args: "self: Any | Float8, size: Shape, stride: Shape, storage_offset: Nat | None = None"
    rules: |
      out = new(size, self.dtype)
      offset = default(storage_offset, 0)
      check_strided(self, size, stride, offset)
    copy: {from: "strided(flat(self), size, stride, offset)", to: out}

  diagonal_copy:
    doc: The diagonal of two dims, as the last dim. A positive `offset` is above the main one.
    args: "self: Any | Float8, offset: int = 0, dim1: Dim[self] = 0, dim2: Dim[self] = 1"
    rules: |
      out = new(diagonal_shape(self, offset, dim1, dim2), self.dtype)
      steps = row_major_strides(self.shape)
      start = 0 if out.shape[-1] == 0 else diagonal_start(steps, offset, dim1, dim2)
      diagonal = strided(flat(self), out.shape, diagonal_strides(steps, dim1, dim2), start)
    copy: {from: diagonal, to: out}

  unfold_copy:
    doc: Windows of `size` elements, `step` apart along a dim, with each window as a new last dim.
    args: "self: Any | Float8, dimension: Dim[self], size: Nat, step: Pos"
    rules: |
      n = at_least_1d(self).shape[dimension]
      assert size <= n, "{size=} is larger than dim {dimension} of {self=}"
      out = new(replace(self.shape, dimension, (n - size) // step + 1) + [size], self.dtype)
      steps = row_major_strides(self.shape)
      inner = prod(self.shape[dimension + 1:])
      windows = strided(flat(self), out.shape,
                        replace(steps, dimension, inner * min(step, n)) + [inner], 0)
    copy: {from: windows, to: out}

  # Splitting and joining

  split_with_sizes_copy:
    doc: Cuts a dim into chunks of the given sizes.
    args: "self: (Any | Float8)[_, *_], split_sizes: list[Nat], dim: Dim[self] = 0"
    rules: |
      assert sum(split_sizes) == self.shape[dim], \
          "{split_sizes=} add up to {sum(split_sizes)}, " \
          "but self is {self} and dim {dim} has {self.shape[dim]}"
      parts = chunks(self, dim, split_sizes)
      out = [new(part.shape, self.dtype) for part in parts]
    copy: {from: parts, to: out}

  split_with_sizes_copy.out:
    doc: Cuts a dim into chunks, and broadcasts and converts each into the caller's buffer.
    args: >
      self: (Any | Float8)[_, *_], split_sizes: list[Nat], dim: Dim[self] = 0, *,
      out: Mut[list[Any | Float8]]
    rules: |
      assert sum(split_sizes) == self.shape[dim], \
          "{split_sizes=} add up to {sum(split_sizes)}, " \
          "but self is {self} and dim {dim} has {self.shape[dim]}"
      assert len(out) == len(split_sizes), \
          "out has {len(out)} tensors, but {split_sizes=} makes {len(split_sizes)} chunks"
      parts = chunks(self, dim, split_sizes)
      assert all(broadcasts_into(part.shape, out[i].shape) for i, part in enumerate(parts)), \
          "chunk {i} has shape {part.shape}, which does not broadcast into out[{i}], {out[i]}"
      assert all(can_cast(self.dtype, o.dtype) for i, o in enumerate(out)), \
          "self is {self.dtype}, which cannot be cast to out[{i}], {o}"
      return out
    copy: {from: parts, to: out}

  split_copy.Tensor:
    doc: Cuts a dim into chunks of one size. The last may be smaller.
    args: "self: (Any | Float8)[_, *_], split_size: Nat, dim: Dim[self] = 0"
    rules: |
      n = self.shape[dim]
      assert split_size > 0 or n == 0, "split_size is 0, but dim {dim} of {self=} is not empty"
      count = (n - 1) // split_size + 1 if n > 0 else 1
      parts = chunks(self, dim, [min(split_size, n - i * split_size) for i in range(count)])
      out = [new(part.shape, self.dtype) for part in parts]
    copy: {from: parts, to: out}

  unbind_copy.int:
    doc: Every position along a dim, with that dim removed.
    args: "self: (Any | Float8)[_, *_], dim: Dim[self] = 0"
    rules: |
      parts = chunks(self, dim, [1 for _ in range(self.shape[dim])])
      out = [new(reduced(self.shape, [dim], False), self.dtype) for _ in parts]
    copy: {from: parts, to: "[reshape(each, replace(self.shape, dim, 1)) for each in out]"}

  stack:
    doc: Joins tensors of one shape along a new dim.
    args: "tensors: list[Any | Float8], dim: int = 0"
    rules: |
      assert len(tensors) > 0, "tensors is empty, but at least one tensor is needed"
      model = tensors[0].shape
      d = axis(dim, len(model) + 1)
      assert all(t.shape == model for i, t in enumerate(tensors)), \
          "tensors[{i}] is {t}, but the first has shape {model}"
      slot = model[:d] + [1] + model[d:]
      out = new(replace(slot, d, len(tensors)), joined_dtype(tensors))
    copy:
      from: "[reshape(t, slot) for t in tensors]"
      to: chunks(out, d, [1 for _ in tensors])

  cat:
    doc: Joins tensors along a dim. Tensors of shape [0] are skipped.
    args: "tensors: list[(Any | Float8)[_, *_]], dim: int = 0"
    rules: |
      assert len(tensors) > 0, "tensors is empty, but at least one tensor is needed"
      model = first([t.shape for t in tensors if t.shape != [0]], [0])
      d = axis(dim, len(model)) if model != [0] else 0
      assert all(t.shape == [0] or replace(t.shape, d, 0) == replace(model, d, 0)
                 for i, t in enumerate(tensors)), \
          "tensors[{i}] is {t}, which differs from {model} outside dim {d}"
      sizes = [0 if t.shape == [0] else t.shape[d] for t in tensors]
      out = new(replace(model, d, sum(sizes)), joined_dtype(tensors))
    copy: {from: tensors, to: "chunks(out, d, sizes)"}
    fold: {to: "tensors[0]", when: len(tensors) == 1}

  # Rearranging

  flip:
    doc: Reverses the order of the elements along dims.
    args: "self: Any | Float8, dims: Dims[self]"
    rules: out = new(self.shape, self.dtype)
    copy: {from: "flip(self, dims)", to: out}

  roll:
    doc: Shifts elements along dims, wrapping round; in row-major order when `dims` is empty.
    args: "self: Any | Float8, shifts: OneOrMore, dims: OneOrMore = []"
    rules: |
      assert len(shifts) == max(len(dims), 1), \
          "{shifts=} must have an entry for each of {dims=}, or one when there are none"
      assert self.rank > 0 or len(dims) == 0, "{self=} has no dims to roll along"
      out = new(self.shape, self.dtype)
      source = self if len(dims) > 0 else flat(self)
      along = [axis(dim, self.rank) for dim in dims] if len(dims) > 0 else [0]
      shift = [sum(s % n for s, e in zip(shifts, along) if e == d) % n if n > 0 else 0
               for d, n in enumerate(source.shape)]
      pieces = range(prod(2 for s in shift if s > 0))
      target = reshape(out, source.shape)
    copy:
      from: "[rolled_box(source, shift, piece, False) for piece in pieces]"
      to: "[rolled_box(target, shift, piece, True) for piece in pieces]"

  repeat:
    doc: Tiles a tensor, as many times along each dim as `repeats` says.
    args: "self: Any | Float8, repeats: Shape"
    rules: |
      assert len(repeats) >= self.rank, "{repeats=} has fewer entries than {self=} has dims"
      shape = [1] * (len(repeats) - self.rank) + self.shape
      out = new([r * n for r, n in zip(repeats, shape)], self.dtype)
      tiles = [size for r, n in zip(repeats, shape) for size in [r, n] if size != 1]
      tile = [n if inner else 1
              for r, n in zip(repeats, shape) for inner in [False, True]
              if (n if inner else r) != 1]
    copy: {from: "reshape(self, tile)", to: "reshape(out, tiles)"}

  pixel_shuffle:
    doc: Moves blocks of channels into squares of pixels.
    args: "self: (Any | Float8)[*B, C, H, W], upscale_factor: Pos"
    rules: |
      r = upscale_factor
      assert C % (r * r) == 0, \
          "{self=} has {C} channels, which is no multiple of {r * r}, the square of upscale_factor"
      out = new([*B, C // (r * r), H * r, W * r], self.dtype)
      blocks = reshape(self, [*B, C // (r * r), r, r, H, W])
      squares = permute(blocks, [*range(len(B) + 1)] + [len(B) + d for d in [3, 1, 4, 2]])
    copy: {from: squares, to: "reshape(out, squares.shape)"}

  pixel_unshuffle:
    doc: Moves squares of pixels into blocks of channels.
    args: "self: (Any | Float8)[*B, C, H, W], downscale_factor: Pos"
    rules: |
      r = downscale_factor
      assert H % r == 0 and W % r == 0, \
          "the height and width of {self=} must be multiples of {downscale_factor=}"
      out = new([*B, C * r * r, H // r, W // r], self.dtype)
      squares = reshape(self, [*B, C, H // r, r, W // r, r])
      blocks = permute(squares, [*range(len(B) + 1)] + [len(B) + d for d in [2, 4, 1, 3]])
    copy: {from: blocks, to: "reshape(out, blocks.shape)"}

  # Padding. The pairs of amounts start from the last dim, and a negative one crops.

  constant_pad_nd:
    doc: Pads the last dims with a number.
    args: "self: Any | Float8, pad: list[int], value: Scalar = 0"
    rules: |
      assert len(pad) % 2 == 0, "{pad=} must hold pairs"
      assert len(pad) <= 2 * self.rank, "{pad=} has more pairs than {self=} has dims"
      before = pads(pad, self.rank, 0)
      after = pads(pad, self.rank, 1)
      kept = [n + min(p, 0) + min(q, 0) for n, p, q in zip(self.shape, before, after)]
      assert all(n >= 0 for n in kept), "{pad=} crops more than there is of {self=}"
      assert all(p <= 0 for p in pad) or fits(value, self.dtype), \
          "{value=} does not fit {self.dtype}"
      out = new([n + p + q for n, p, q in zip(self.shape, before, after)], self.dtype)
    copy:
      from: "[constant(value), box(self, [max(-p, 0) for p in before], kept)]"
      to: "[out, box(out, [max(p, 0) for p in before], kept)]"

  reflection_pad1d:
    doc: Pads the last dim with mirror images of the elements inside its edges.
    args: "self: Real, padding: list[int]"
    rules: |
      shape = padded_image(self, padding, 1)
      check_reflection(self, padding)
      out = new(shape, self.dtype)
      pieces = range(3)
    copy: &copies_of_reflection_pad1d
      from: "[pad_source(shape, self, padding, piece, True) for piece in pieces]"
      to: "[pad_target(out, self.shape, padding, piece) for piece in pieces]"

  reflection_pad2d:
    doc: Pads the last 2 dims with mirror images of the elements inside their edges.
    args: "self: Real, padding: list[int]"
    rules: |
      shape = padded_image(self, padding, 2)
      check_reflection(self, padding)
      out = new(shape, self.dtype)
      pieces = range(9)
    copy: *copies_of_reflection_pad1d

  reflection_pad3d:
    doc: Pads the last 3 dims with mirror images of the elements inside their edges.
    args: "self: Real, padding: list[int]"
    rules: |
      shape = padded_image(self, padding, 3)
      check_reflection(self, padding)
      out = new(shape, self.dtype)
      pieces = range(27)
    copy: *copies_of_reflection_pad1d

  replication_pad1d:
    doc: Pads the last dim with copies of the elements at its edges.
    args: "self: Real, padding: list[int]"
    rules: |
      shape = padded_image(self, padding, 1)
      out = new(shape, self.dtype)
      pieces = range(3)
    copy: &copies_of_replication_pad1d
      from: "[pad_source(shape, self, padding, piece, False) for piece in pieces]"
      to: "[pad_target(out, self.shape, padding, piece) for piece in pieces]"

  replication_pad2d:
    doc: Pads the last 2 dims with copies of the elements at their edges.
    args: "self: Real, padding: list[int]"
    rules: |
      shape = padded_image(self, padding, 2)
      out = new(shape, self.dtype)
      pieces = range(9)
    copy: *copies_of_replication_pad1d

  replication_pad3d:
    doc: Pads the last 3 dims with copies of the elements at their edges.
    args: "self: Real, padding: list[int]"
    rules: |
      shape = padded_image(self, padding, 3)
      out = new(shape, self.dtype)
      pieces = range(27)
    copy: *copies_of_replication_pad1d

  # Gather, scatter and indexing

  embedding:
    doc: Looks up rows of `weight`. The last three arguments only affect gradients.
    args: >
      weight: (Any | Float8)[V, D], indices: Index, padding_idx: int = -1,
      scale_grad_by_freq: bool = False, sparse: bool = False
    rules: |
      out = new([*indices.shape, D], weight.dtype)
      rows = at_least_1d(indices)
      assert all(0 <= v < V for v in indices.data), "indices holds {v}, but {weight=} has {V} rows"
    gather:
      from: weight
      dim: 0
      index: reshape(rows, [*rows.shape, 1])
      to: reshape(out, [*rows.shape, D])
    backward: |
      grad_weight = embedding_dense_backward(grad_out, indices, V, padding_idx, scale_grad_by_freq)

  index_select:
    doc: Picks whole slices along a dim.
    args: "self: Any | Float8, dim: Dim[self], index: Index"
    rules: |
      source = at_least_1d(self)
      assert index.rank <= 1, "{index=} must have 0 or 1 dims"
      assert self.rank > 0 or index.numel == 1, \
          "{self=} takes exactly one index, but index is {index}"
      out = new(replace(self.shape, dim, index.numel), self.dtype)
      assert all(0 <= v < source.shape[dim] for v in index.data), \
          "index holds {v}, which is outside dim {dim} of {self=}"
    gather:
      from: source
      dim: dim
      index: reshape(index, [index.numel] + [1] * (source.rank - 1 - dim))
      to: at_least_1d(out)

  gather:
    doc: Picks elements along a dim, one for each element of `index`.
    args: "self: Any | Float8, dim: Dim[self], index: Index, *, sparse_grad: bool = False"
    rules: |
      source = at_least_1d(self)
      picks = at_least_1d(index)
      assert index.numel == 0 or picks.rank == source.rank, \
          "{index=} must have as many dims as {self=}"
      assert index.numel == 0 \
             or all(d == dim or picks.shape[d] <= source.shape[d] for d in range(source.rank)), \
          "{index=} is larger than {self=} in dim {d}"
      out = new(index.shape, self.dtype)
      assert all(0 <= v < source.shape[dim] for v in index.data), \
          "index holds {v}, which is outside dim {dim} of {self=}"
    gather:
      from: source
      dim: dim
      index: picks
      to: reshape(out, picks.shape)
    backward: grad_self = scatter_add(full(self.shape, 0, dtype=grad_out.dtype), dim, index, grad_out)

  scatter.src:
    doc: A copy with elements of `src` written at `index` along a dim. The last of duplicates wins.
    args: "self: Any, dim: Dim[self], index: Index, src: Any"
    rules: &rules_of_scatter_src |
      picks = scatter_index(self, dim, index)
      values = scatter_source(self, src, picks)
      out = new(self.shape, self.dtype)
      target = reshape(out, at_least_1d(self).shape)
    scatter: {onto: self, from: values, dim: dim, index: picks, to: target}

  scatter.value:
    doc: A copy with a number written at `index` along a dim.
    args: "self: Any, dim: Dim[self], index: Index, value: Scalar"
    rules: |
      picks = scatter_index(self, dim, index)
      assert index.numel == 0 or fits(value, self.dtype), "{value=} does not fit {self.dtype}"
      out = new(self.shape, self.dtype)
      target = reshape(out, at_least_1d(self).shape)
    scatter: {onto: self, from: constant(value), dim: dim, index: picks, to: target}

  scatter_add:
    doc: A copy with elements of `src` added at `index` along a dim.
    args: "self: Any, dim: Dim[self], index: Index, src: Any"
    rules: *rules_of_scatter_src
    scatter: {onto: self, from: values, dim: dim, index: picks, to: target, combine: add}

  _scatter_combine:
    doc: A copy with elements of `src` multiplied in, or the extremes kept. A step of `scatter_reduce`.
    args: "self: Any, dim: Dim[self], index: Index, src: Any, reduce: Literal['prod', 'amax', 'amin']"
    rules: *rules_of_scatter_src
    scatter:
      onto: self
      from: values
      dim: dim
      index: picks
      to: target
      combine: mul if reduce == 'prod' else max if reduce == 'amax' else min

  scatter_reduce.two:
    doc: A copy in which each element that `index` reaches is reduced with those from `src`. NaN wins.
    args: >
      self: Any, dim: Dim[self], index: Index, src: Any,
      reduce: Literal['sum', 'mean', 'prod', 'amax', 'amin'], *, include_self: bool = True
    rules: |
      assert reduce != 'mean' or self.dtype != bool, "{self=} has no mean"
      out = new(self.shape, self.dtype)
    compose: |
      start = (self if include_self
               else scatter.src(self, dim, index, src) if reduce in ['amax', 'amin']
               else scatter.value(self, dim, index, int(reduce == 'prod')))
      total = (scatter_add(start, dim, index, src) if reduce in ['sum', 'mean']
               else _scatter_combine(start, dim, index, src, reduce))
      counts = None if reduce != 'mean' else clamp(scatter_add(
          full(self.shape, int(include_self), dtype=i32), dim, index, ones(index.shape, dtype=i32)), 1)
      out = (total if counts is None
             else div.Tensor(total, counts) if is_float(self.dtype)
             else floor_divide(total, counts))

  index_reduce:
    doc: A copy in which each slice that `index` names is reduced with slices of `source`.
    args: >
      self: Any, dim: Dim[self], index: Index, source: Any,
      reduce: Literal['mean', 'prod', 'amax', 'amin'], *, include_self: bool = True
    rules: |
      base, slices = at_least_1d(self), at_least_1d(source)
      assert index.rank <= 1, "{index=} must have 0 or 1 dims"
      assert source.dtype == self.dtype, "source is {source.dtype}, but self is {self.dtype}"
      assert reduce != 'mean' or self.dtype != bool, "{self=} has no mean"
      assert source.rank == self.rank and slices.shape == replace(base.shape, dim, index.numel), \
          "{source=} must have the shape of {self=}, with a slice in dim {dim} for each of {index=}"
      out = new(self.shape, self.dtype)
      after = [1] * (base.rank - 1 - dim)
      assert all(0 <= v < base.shape[dim] for v in index.data), \
          "index holds {v}, which is outside dim {dim} of {self=}"
    compose: |
      picks = expand(reshape(index, [index.numel] + after), slices.shape)
      total = (scatter_reduce(base, dim, picks, slices, 'sum', include_self=include_self) if reduce == 'mean'
               else scatter_reduce(base, dim, picks, slices, reduce, include_self=include_self))
      counts = None if reduce != 'mean' else reshape(clamp(scatter_add(
          full([base.shape[dim]], int(include_self), dtype=i32), 0, at_least_1d(index),
          ones([index.numel], dtype=i32)), 1), [base.shape[dim]] + after)
      out = reshape(total if counts is None
                    else div.Tensor(total, counts) if is_float(self.dtype)
                    else floor_divide(total, counts), out.shape)

  _reduce_segments:
    doc: Reduces the rows between neighbouring offsets, for each matrix. A step of `segment_reduce`.
    args: >
      data: Float[A, L, B], offsets: Index[A, P], reduce: Literal['sum', 'mean', 'prod', 'max', 'min'],
      initial: Scalar | None = None
    rules: |
      assert P > 0, "{offsets=} lacks its last offset"
      has_initial = initial is not None
      first = 1.0 * default(initial, 1 if reduce == 'prod' else -inf if reduce == 'max'
                                     else inf if reduce == 'min' else 0)
      assert fits(first, data.dtype), "initial is {first}, which does not fit {data.dtype}"
      out = new([A, P - 1, B], data.dtype)
      check_segments(offsets, L)
    indexed: |
      low, high = offsets[a, s], offsets[a, s + 1]
      if reduce == 'sum' or reduce == 'mean':
          out[a, s, b] = ((first + SUM(data[a, j, b] for j in range(low, high)))
                          / (1 if reduce == 'sum' else max(high - low, 1) if has_initial else high - low))
      if reduce == 'prod':
          out[a, s, b] = first * PROD(data[a, j, b] for j in range(low, high))
      if reduce == 'max':
          out[a, s, b] = max(first, MAX(data[a, j, b] for j in range(low, high)))
      if reduce == 'min':
          out[a, s, b] = min(first, MIN(data[a, j, b] for j in range(low, high)))

  segment_reduce:
    doc: Reduces consecutive segments of a dim, given their `lengths` or `offsets` in a last dim.
    args: >
      data: Float[_, *_], reduce: Literal['sum', 'mean', 'prod', 'max', 'min'], *,
      lengths: Index | None = None, indices: Index | None = None, offsets: Index | None = None,
      axis: Dim[data] = 0, unsafe: bool = False, initial: Scalar | None = None
    rules: |
      assert indices is None, "indices must be None; give lengths or offsets"
      assert (lengths is None) != (offsets is None), "give exactly one of lengths and offsets"
      given = offsets if offsets is not None else default(lengths, data)
      assert given.rank == axis + 1 and given.shape[:-1] == data.shape[:axis], \
          "the lengths or offsets are {given}, but need the dims of {data=} before {axis=}, and one more"
      A, L, B, width = prod(data.shape[:axis]), data.shape[axis], prod(data.shape[axis + 1:]), given.shape[-1]
      assert offsets is None or width > 0, "offsets is {offsets}, which lacks its last offset"
      out = new(replace(data.shape, axis, width if offsets is None else width - 1), data.dtype)
      if lengths is not None:
          check_lengths(lengths, L, unsafe)
      if offsets is not None:
          check_segments(offsets, L)
    compose: |
      rows = view_copy(given, [A, width])
      edges = constant_pad_nd(cumsum(rows, 1), [1, 0]) if offsets is None else rows
      matrices = reshape(data, [A, L, B]) if axis < 2 and data.rank < axis + 3 else view_copy(data, [A, L, B])
      out = reshape(_reduce_segments(matrices, edges, reduce, initial), out.shape)

  embedding_dense_backward:
    doc: The gradient of `embedding`, which is the sum of the gradients that each row's lookups got.
    args: >
      grad_output: Float[*S, D], indices: Index, num_weights: Nat, padding_idx: int,
      scale_grad_by_freq: bool
    rules: |
      assert S == indices.shape, "{grad_output=} must have a row for each of {indices=}"
      out = new([num_weights, D], grad_output.dtype)
      rows, ids = reshape(flat(grad_output), [indices.numel, D]), flat(indices)
      counted = num_weights if scale_grad_by_freq else 0
      assert all(0 <= v < num_weights for v in indices.data), "indices holds {v}, but {num_weights=}"
    indexed: |
      for v in range(counted):
          uses[v] = 0
      if scale_grad_by_freq:
          uses[ids[j]] += 1
      if ids[j] != padding_idx:
          out[ids[j], d] += rows[j, d] / uses[ids[j]] if scale_grad_by_freq else rows[j, d]

  select_scatter:
    doc: A copy with one position along a dim replaced by `src`.
    args: "self: (Any | Float8)[_, *_], src: Any | Float8, dim: Dim[self], index: int"
    rules: |
      n = self.shape[dim]
      assert -n <= index < n, "{index=} is outside dim {dim} of {self=}"
      shape = reduced(self.shape, [dim], False)
      assert src.shape == shape, "{src=} must have shape {shape}"
      out = new(self.shape, self.dtype)
      part = slice(out, dim, index % n, 1, 1)
    copy: {from: "[self, reshape(src, part.shape)]", to: "[out, part]"}

  slice_scatter:
    doc: A copy with a slice along a dim replaced by `src`.
    args: >
      self: (Any | Float8)[_, *_], src: Any | Float8, dim: Dim[self] = 0, start: int | None = None,
      end: int | None = None, step: Pos = 1
    rules: |
      n = self.shape[dim]
      low = clamped(default(start, 0), n)
      out = new(self.shape, self.dtype)
      part = slice(out, dim, low, slice_length(low, clamped(default(end, n), n), step), step)
      assert src.shape == part.shape, "{src=} must have the slice's shape, {part.shape}"
    copy: {from: "[self, src]", to: "[out, part]"}

  diagonal_scatter:
    doc: A copy with the diagonal of two dims replaced by `src`.
    args: "self: Any, src: Any, offset: int = 0, dim1: Dim[self] = 0, dim2: Dim[self] = 1"
    rules: |
      shape = diagonal_shape(self, offset, dim1, dim2)
      assert src.shape == shape, "{src=} must have the diagonal's shape, {shape}"
      out = new(self.shape, self.dtype)
      steps = row_major_strides(self.shape)
    compose: |
      out = clone(self) if src.numel == 0 else as_strided_scatter(
          self, src, shape, diagonal_strides(steps, dim1, dim2), diagonal_start(steps, offset, dim1, dim2))

  as_strided_scatter:
    doc: A copy with the elements that `as_strided_copy` reads replaced by `src`. The last write wins.
    args: "self: Any, src: Any, size: Shape, stride: Shape, storage_offset: Nat | None = None"
    rules: |
      offset = default(storage_offset, 0)
      check_strided(self, size, stride, offset)
      assert src.shape == size, "{src=} must have {size=}"
      out = new(self.shape, self.dtype)
      elements, updates = flat(self), flat(src)
    compose: |
      numbers = arange(self.numel, dtype=i32 if self.numel < 2**31 else i64)
      places = as_strided_copy(numbers, size, stride, offset)
      values = updates if src.dtype == self.dtype else _to_copy(updates, dtype=self.dtype)
      out = reshape(scatter.src(elements, 0, reshape(places, [src.numel]), values), out.shape)

  index.Tensor:
    doc: Advanced indexing, by integer tensors and masks. None keeps a dim whole.
    args: "self: Any | Float8, indices: list[Index | Mask | None]"
    rules: |
      at = check_indices(self, indices)
      out = new(indexed_shape(self, indices, at, mask_counts(indices)), self.dtype)
      check_index_values(self, indices, at)
    compute: f32  # it only moves bytes, so one build serves every dtype
    own: index(out, self, indices)

  index_put:
    doc: A copy with `values` written, or added, where advanced indexing selects.
    args: "self: Any, indices: list[Index | Mask | None], values: Any, accumulate: bool = False"
    rules: |
      at = check_put(self, indices, values)
      out = new(self.shape, self.dtype)
      check_put_data(self, indices, values, at)
    own: index_put(out, self, indices, values, accumulate)

  index_put_:
    doc: Writes, or adds, `values` into `self` where advanced indexing selects.
    args: >
      self: Mut[Any], indices: list[Index | Mask | None], values: Any, accumulate: bool = False
    rules: |
      at = check_put(self, indices, values)
      check_put_data(self, indices, values, at)
      return self
    own: index_put(self, self, indices, values, accumulate)

  masked_select:
    doc: The elements where `mask` is true, in row-major order.
    args: "self: Any, mask: Bool"
    rules: |
      shape = broadcast(self.shape, mask.shape)
      chosen = expand(mask, shape)
      out = new([count_nonzero(chosen)], self.dtype)
    compute: f32
    own: masked_select(out, expand(self, shape), chosen)

  masked_scatter:
    doc: A copy with the elements where `mask` is true replaced by those of `source`, in order.
    args: "self: Any, mask: Bool, source: Any"
    rules: |
      assert source.dtype == self.dtype, "source is {source.dtype}, but self is {self.dtype}"
      out = new(broadcast(self.shape, mask.shape), self.dtype)
      base = expand(self, out.shape)
      chosen = expand(mask, out.shape)
      assert source.numel >= out.numel or source.numel >= count_nonzero(chosen), \
          "{source=} has fewer elements than mask selects"
    compute: f32
    own: masked_scatter(out, base, chosen, source)

  nonzero:
    doc: The position of each element that is not zero, as a row.
    args: "self: Any"
    rules: out = new([count_nonzero(self), self.rank], i64)
    compute: f32
    own: nonzero(out, self)

  repeat_interleave.Tensor:
    doc: Each position, as many times as `repeats` says there.
    args: "repeats: Index[_], *, output_size: Nat | None = None"
    rules: |
      out = new([total_count(repeats) if output_size is None else output_size], repeats.dtype)
      assert output_size is None or output_size == total_count(repeats), \
          "repeats add up to {total_count(repeats)}, not to {output_size=}"
    compute: f32
    own: repeat_interleave(out, repeats)

  # Reductions

  sum.dim_IntList:
    doc: Sums over dims; over all of them when `dim` is None or empty.
    args: "self: Any, dim: Dims[self] | None, keepdim: bool = False, *, dtype: DType | None = None"
    rules: |
      axes = axes_or_all(self, dim)
      out = new(reduced(self.shape, axes, keepdim), default(dtype, as_total(self.dtype)))
    compute: out.dtype
    reduce: {over: axes, do: out = SUM(self)}

  mean.dim:
    doc: Averages over dims; over all of them when `dim` is None or empty.
    args: "self: Any, dim: Dims[self] | None, keepdim: bool = False, *, dtype: DType | None = None"
    rules: |
      T = default(dtype, self.dtype)
      assert is_float(T), "dtype, or self when there is none, must be a float, but is {T}"
      axes = axes_or_all(self, dim)
      out = new(reduced(self.shape, axes, keepdim), T)
    compute: f64 if T == f64 else f32
    reduce: {over: axes, do: out = SUM(self) / COUNT}

  mean:
    doc: Averages every element.
    args: "self: Any, *, dtype: DType | None = None"
    rules: |
      T = default(dtype, self.dtype)
      assert is_float(T), "dtype, or self when there is none, must be a float, but is {T}"
      out = new([], T)
    compute: f64 if T == f64 else f32
    reduce: {over: range(self.rank), do: out = SUM(self) / COUNT}

  prod:
    doc: Multiplies every element.
    args: "self: Any, *, dtype: DType | None = None"
    rules: out = new([], default(dtype, as_total(self.dtype)))
    compute: out.dtype
    reduce: {over: range(self.rank), do: out = PROD(self)}

  prod.dim_int:
    doc: Multiplies along a dim.
    args: "self: Any, dim: Dim[self], keepdim: bool = False, *, dtype: DType | None = None"
    rules: out = new(reduced(self.shape, [dim], keepdim), default(dtype, as_total(self.dtype)))
    compute: out.dtype
    reduce: {over: dim, do: out = PROD(self)}

  max:
    doc: The largest element; NaN if there is one.
    args: "self: Any"
    rules: |
      check_filled(self, range(self.rank))
      out = new([], self.dtype)
    reduce: {over: range(self.rank), do: out = MAX(self)}

  amax:
    doc: The largest element over dims; over all of them when `dim` is empty.
    args: "self: Any, dim: Dims[self] = [], keepdim: bool = False"
    rules: |
      axes = axes_or_all(self, dim)
      check_filled(self, axes)
      out = new(reduced(self.shape, axes, keepdim), self.dtype)
    reduce: {over: axes, do: out = MAX(self)}

  min:
    doc: The smallest element; NaN if there is one.
    args: "self: Any"
    rules: |
      check_filled(self, range(self.rank))
      out = new([], self.dtype)
    reduce: {over: range(self.rank), do: out = MIN(self)}

  amin:
    doc: The smallest element over dims; over all of them when `dim` is empty.
    args: "self: Any, dim: Dims[self] = [], keepdim: bool = False"
    rules: |
      axes = axes_or_all(self, dim)
      check_filled(self, axes)
      out = new(reduced(self.shape, axes, keepdim), self.dtype)
    reduce: {over: axes, do: out = MIN(self)}

  var.correction:
    doc: The variance over dims, with `correction` fewer degrees of freedom (1 by default).
    args: >
      self: Float, dim: Dims[self] | None = None, *, correction: Scalar | None = None,
      keepdim: bool = False
    rules: |
      axes = axes_or_all(self, dim)
      out = new(reduced(self.shape, axes, keepdim), self.dtype)
    reduce:
      over: axes
      do: &formula_of_var_correction |
        pivot = scaled_pivot(FIRST(self))
        share = 1 / COUNT
        rough = (pivot + SUM(self * (1 / 4294967296) - pivot) * share) * 4294967296
        # Large values are scaled by a power of two, so that their squares can be summed.
        is_large = abs(rough) > 1e12
        grow = 4294967296 if is_large else 1
        shrink = 1 / 4294967296 if is_large else 1
        centre = rough * shrink
        deviation = self * shrink - centre
        # The mean's rounding shifts every deviation alike, and is taken out.
        missed = SUM(deviation) * share
        mean = rough + missed * grow if abs(missed) < inf else rough
        squares = SUM(deviation * deviation)
        spread = max(squares - missed * missed * COUNT, 0) if squares < inf else squares
        out = spread / (max(COUNT - default(correction, 1), 0) if COUNT > 0 else 0) * grow * grow

  var.dim:
    doc: The variance over dims.
    args: "self: Float, dim: Dims[self] | None, unbiased: bool = True, keepdim: bool = False"
    rules: |
      axes = axes_or_all(self, dim)
      out = new(reduced(self.shape, axes, keepdim), self.dtype)
      correction = 1 if unbiased else 0
    reduce: {over: axes, do: *formula_of_var_correction}

  var_mean.correction:
    doc: The variance and the mean over dims.
    args: >
      self: Float, dim: Dims[self] | None = None, *, correction: Scalar | None = None,
      keepdim: bool = False
    rules: |
      axes = axes_or_all(self, dim)
      out = new(reduced(self.shape, axes, keepdim), self.dtype)
      mean = new(out.shape, self.dtype)
    reduce: {over: axes, do: *formula_of_var_correction}

  any:
    doc: Tests whether any element is non-zero.
    args: "self: Any"
    rules: out = new([], u8 if self.dtype == u8 else bool)
    reduce: {over: range(self.rank), do: out = ANY(self)}

  any.dims:
    doc: Tests whether any element over dims is non-zero. None is every dim, and [] is none.
    args: "self: Any, dim: Dims[self] | None = None, keepdim: bool = False"
    rules: |
      axes = range(self.rank) if dim is None else dim
      out = new(reduced(self.shape, axes, keepdim), u8 if self.dtype == u8 else bool)
    reduce: {over: axes, do: out = ANY(self)}

  any.dim:
    doc: Tests whether any element along a dim is non-zero.
    args: "self: Any, dim: Dim[self], keepdim: bool = False"
    rules: out = new(reduced(self.shape, [dim], keepdim), u8 if self.dtype == u8 else bool)
    reduce: {over: dim, do: out = ANY(self)}

  argmax:
    doc: The position of the first largest element along a dim, or in row-major order. NaN wins.
    args: "self: Real, dim: Dim[self] | None = None, keepdim: bool = False"
    rules: |
      axes = range(self.rank) if dim is None else [dim]
      check_filled(self, axes)
      out = new(reduced(self.shape, axes, keepdim), i64)
    reduce: {over: axes, do: out = ARGMAX(self)}

  max.dim:
    doc: The largest element along a dim, and its first position. NaN wins.
    args: "self: Any, dim: Dim[self], keepdim: bool = False"
    rules: |
      check_filled(self, [dim])
      values = new(reduced(self.shape, [dim], keepdim), self.dtype)
      indices = new(values.shape, i64)
    reduce:
      over: dim
      do: |
        values = MAX(self)
        indices = ARGMAX(self)

  argmin:
    doc: The position of the first smallest element along a dim, or in row-major order. NaN wins.
    args: "self: Real, dim: Dim[self] | None = None, keepdim: bool = False"
    rules: |
      axes = range(self.rank) if dim is None else [dim]
      check_filled(self, axes)
      out = new(reduced(self.shape, axes, keepdim), i64)
    reduce: {over: axes, do: out = ARGMIN(self)}

  min.dim:
    doc: The smallest element along a dim, and its first position. NaN wins.
    args: "self: Any, dim: Dim[self], keepdim: bool = False"
    rules: |
      check_filled(self, [dim])
      values = new(reduced(self.shape, [dim], keepdim), self.dtype)
      indices = new(values.shape, i64)
    reduce:
      over: dim
      do: |
        values = MIN(self)
        indices = ARGMIN(self)

  # Ranks and scans

  topk:
    doc: The `k` largest or smallest elements along a dim, in order, and their positions.
    args: "self: Real, k: Nat, dim: Dim[self] = -1, largest: bool = True, sorted: bool = True"
    rules: |
      source = at_least_1d(self)
      assert k <= source.shape[dim], "{k=} is larger than dim {dim} of {self=}"
      values = new(replace(self.shape, dim, k), self.dtype)
      indices = new(values.shape, i64)
    own: topk(at_least_1d(values), at_least_1d(indices), source, dim, largest)

  sort:
    doc: The elements along a dim in order, and their positions. Equal ones keep their order.
    args: "self: Any, dim: Dim[self] = -1, descending: bool = False"
    rules: &rules_of_sort |
      values = new(self.shape, self.dtype)
      indices = new(self.shape, i64)
    compose: &steps_of_sort |
      numbers = _to_copy(self, dtype=u8) if self.dtype == bool else self
      values, indices = topk(numbers, at_least_1d(self).shape[dim], dim, descending)

  sort.stable:
    doc: The same as `sort`, which is always stable.
    args: "self: Any, *, stable: bool | None, dim: Dim[self] = -1, descending: bool = False"
    rules: *rules_of_sort
    compose: *steps_of_sort

  kthvalue:
    doc: The `k`-th smallest element along a dim, counting from 1, and its position.
    args: "self: Real, k: Pos, dim: Dim[self] = -1, keepdim: bool = False"
    rules: |
      n = at_least_1d(self).shape[dim]
      assert k <= n, "{k=} is larger than dim {dim} of {self=}"
      values = new(reduced(self.shape, [dim], keepdim), self.dtype)
      indices = new(values.shape, i64)
    own: pick(values, indices, at_least_1d(self), dim, 'rank', k - 1)
    compose: |
      least, places = topk(at_least_1d(self), k, dim, False)
      values = reshape(slice(least, dim, k - 1, 1, 1), values.shape)
      indices = reshape(slice(places, dim, k - 1, 1, 1), values.shape)

  median.dim:
    doc: The middle element along a dim, or the lower of two, and its position. NaN wins.
    args: "self: Real, dim: Dim[self], keepdim: bool = False"
    rules: |
      check_filled(self, [dim])
      values = new(reduced(self.shape, [dim], keepdim), self.dtype)
      indices = new(values.shape, i64)
      n = at_least_1d(self).shape[dim]
      skips_nan = False
    own: pick(values, indices, at_least_1d(self), dim, 'median', 0)
    compose: &steps_of_median_dim |
      ranked, places = topk(at_least_1d(self), n, dim, False)
      numbers = sum(eq.Tensor(ranked, ranked), [dim], True, dtype=i32 if n < 2**31 else i64)
      rank = (bitwise_right_shift(sub.Scalar(clamp(numbers, 1, n), 1), 1) if skips_nan
              else masked_fill(numbers, eq(numbers, n), (n - 1) // 2))
      values = reshape(gather(ranked, dim, rank), values.shape)
      indices = reshape(gather(places, dim, rank), values.shape)

  nanmedian.dim:
    doc: The same as `median.dim`, but of the elements that are not NaN, if there are any.
    args: "self: Real, dim: Dim[self], keepdim: bool = False"
    rules: |
      check_filled(self, [dim])
      values = new(reduced(self.shape, [dim], keepdim), self.dtype)
      indices = new(values.shape, i64)
      n = at_least_1d(self).shape[dim]
      skips_nan = True
    own: pick(values, indices, at_least_1d(self), dim, 'nanmedian', 0)
    compose: *steps_of_median_dim

  mode:
    doc: The commonest element along a dim, or the smallest of those, and its last position.
    args: "self: Any, dim: Dim[self] = -1, keepdim: bool = False"
    rules: |
      check_filled(self, [dim])
      values = new(reduced(self.shape, [dim], keepdim), self.dtype)
      indices = new(values.shape, i64)
      source = at_least_1d(self)
      n = source.shape[dim]
    own: pick(values, indices, source, dim, 'mode', 0)
    compose: |
      ranked, places = sort(source, dim)
      ranks = reshape(arange(n, dtype=i32 if n < 2**31 else i64), replace([1] * source.rank, dim, n))
      run_starts = cummax(mul.Tensor(ne.Tensor(ranked, roll(ranked, [1], [dim])), ranks), dim)[0]
      rank = argmax(sub.Tensor(ranks, run_starts), dim, True)
      values = reshape(gather(ranked, dim, rank), values.shape)
      indices = reshape(gather(places, dim, rank), values.shape)

  cumsum:
    doc: Running sums along a dim. Integers and bools are summed as int64.
    args: "self: Any, dim: Dim[self], *, dtype: DType | None = None"
    rules: |
      out = new(self.shape, default(dtype, as_total(self.dtype)))
      assert out.dtype != bool or self.rank == 0 or self.numel == 0, "dtype must not be bool"
    compute: out.dtype
    scan:
      over: dim
      start: total = 0
      do: |
        total = total + self
        out = total

  cumprod:
    doc: Running products along a dim. Integers and bools are multiplied as int64.
    args: "self: Any, dim: Dim[self], *, dtype: DType | None = None"
    rules: |
      T = default(dtype, as_total(self.dtype))
      out = new(self.shape, T)
      assert T != bool or self.rank == 0 or self.numel == 0, "dtype must not be bool"
    compute: T
    own: cumprod(at_least_1d(out), at_least_1d(self), dim)

  cummax:
    doc: The largest element so far along a dim, and its last position. NaN wins.
    args: "self: Any, dim: Dim[self]"
    rules: *rules_of_sort
    own: cummax(at_least_1d(values), at_least_1d(indices), at_least_1d(self), dim, True)

  cummin:
    doc: The smallest element so far along a dim, and its last position. NaN wins.
    args: "self: Any, dim: Dim[self]"
    rules: *rules_of_sort
    own: cummax(at_least_1d(values), at_least_1d(indices), at_least_1d(self), dim, False)

  logcumsumexp:
    doc: The logarithm of the running sum of exponentials along a dim.
    args: "self: Float, dim: Dim[self]"
    rules: out = new(self.shape, self.dtype)
    scan:
      over: dim
      start: top, others = -inf, -1.0
      do: |
        # `others` is the sum without its largest term, as a multiple of that term.
        ratio = 1 if self == top else exp(-abs(self - top))
        others = (others + 1) * ratio if self > top else others + ratio
        top = max(top, self)
        out = top + log1p(others)

  # Bins

  searchsorted.Tensor:
    doc: Where each element would go in a sorted row; after its equals if `right`, else before them.
    args: >
      sorted_sequence: Real[*B, N], self: Real, *, out_int32: bool = False, right: bool = False,
      side: Literal['left', 'right'] | None = None, sorter: i64[*B, N] | None = None
    rules: |
      assert len(B) == 0 or self.rank > 0 and self.shape[:-1] == B, \
          "{sorted_sequence=} must have 1 dim, or the dims of {self=} before the last"
      assert not right or side is None or side == 'right', "side is 'left', but right is True"
      assert not out_int32 or N < 2**31, "the positions in {sorted_sequence=} do not fit int32"
      out = new(self.shape, i32 if out_int32 else i64)
      shape = [prod(B), self.numel if len(B) == 0 else self.shape[-1]]
      rows = reshape(flat(sorted_sequence), [prod(B), N])
      order = reshape(flat(sorter), rows.shape)
      keys = reshape(flat(self), shape)
      found = reshape(out, shape)
      T = promote(sorted_sequence, self)
      passes_equals = right or (side is not None and side == 'right')
      assert sorter is None or all(0 <= v < N for v in sorter.data), \
          "sorter holds {v}, which is outside a row of {sorted_sequence=}"
    compute: T
    own: bisect(found, rows, order, keys, T, passes_equals)

  bincount:
    doc: How often each whole number from 0 up occurs, or the sum of its weights.
    args: "self: Integer[N], weights: Any[N] | None = None, minlength: Nat = 0"
    rules: |
      assert all(0 <= v < 2**62 for v in self.data), "self holds {v}, which is no bin"
      T = i64 if weights is None or N == 0 else f32 if weights.dtype == f32 else f64
      out = new([max(max(self.data) + 1 if N > 0 else 0, minlength)], T)
    compute: f32
    own: bincount(out, self, weights)
    compose: |
      terms = expand(ones([], dtype=T), [N]) if weights is None else _to_copy(weights, dtype=T)
      bins = self if self.dtype == i64 else _to_copy(self, dtype=i32)
      out = scatter_add(zeros(out.shape, dtype=T), 0, bins, terms)

  histc:
    doc: Counts the elements in equal bins from `min` to `max`; if those are equal, over all of them.
    args: "self: Float, bins: Pos = 100, min: Scalar = 0, max: Scalar = 0"
    rules: |
      assert -inf < min <= max < inf, "{min=} and {max=} must be finite, and in order"
      out = new([bins], self.dtype)
      x = flat(self)
      N = self.numel
      is_given = min < max
      assert is_given or count_within(self, -1.7976931348623157e308, 1.7976931348623157e308) == N, \
          "{self=} holds an infinity or NaN, so it needs a min and a max"
    indexed: |
      for k in range(1):
          least[k] = min if is_given else MIN(x[j] for j in range(N))
          most[k] = max if is_given else MAX(x[j] for j in range(N))
      margin = 1 if least[0] == most[0] else 0
      low = least[0] - margin
      high = most[0] + margin
      shrink = 1 if (high - low) * bins < inf else 1 / 2**40
      for i in range(N):
          place = (x[i] * shrink - low * shrink) * bins / (high * shrink - low * shrink)
          # Large ends may be equal even after the margin. The last bin is for those outside.
          inside = min(max(int(min(max(place, 0), bins)), 0), bins - 1) if low < high else bins // 2
          chosen[i] = inside if low <= x[i] and x[i] <= high else bins
      for b in range(bins + 1):
          count[b] = 0
      count[chosen[i]] += 1
      out[b] = count[b]

  # Softmax and normalisation

  _softmax:
    doc: Exponentiates and normalises along a dim.
    args: "self: Float, dim: Dim[self], half_to_float: bool"
    rules: |
      assert not half_to_float, "half_to_float must be False on the CPU"
      out = new(self.shape, self.dtype)
    reduce:
      over: dim
      do: |
        e = exp(self - MAX(self))
        scale = 1 / SUM(e)
        out = e * scale

  _log_softmax:
    doc: The logarithm of the softmax along a dim.
    args: "self: Float, dim: Dim[self], half_to_float: bool"
    rules: |
      assert not half_to_float, "half_to_float must be False on the CPU"
      out = new(self.shape, self.dtype)
    reduce:
      over: dim
      do: |
        shifted = self - MAX(self)
        total = log(SUM(exp(shifted)))
        out = shifted - total

  native_layer_norm:
    doc: Normalises over the trailing dims, and returns the mean and reciprocal deviation too.
    args: >
      input: Float, normalized_shape: Shape, weight: Float | None, bias: Float | None, eps: float
    rules: |
      lead = input.rank - len(normalized_shape)
      assert len(normalized_shape) > 0, "normalized_shape must not be empty"
      assert lead >= 0 and input.shape[lead:] == normalized_shape, \
          "{input=} must end with {normalized_shape=}"
      assert weight is None or weight.shape == normalized_shape, \
          "{weight=} must have {normalized_shape=}"
      assert bias is None or bias.shape == normalized_shape, "{bias=} must have {normalized_shape=}"
      P = statistics_dtype(input, weight, bias)
      axes = range(lead, input.rank)
      out = new(input.shape, input.dtype)
      mean = new(reduced(input.shape, axes, True), P)
      rstd = new(mean.shape, P)
      x = input
      y = out
      gain = weight
      shift = bias
      zeroes_flat_rows = False
    compute: P
    reduce:
      over: axes
      do: &formula_of_native_layer_norm |
        pivot = scaled_pivot(FIRST(x))
        offset = x * (1 / 4294967296) - pivot
        # Both are 1, unless a difference or a square might overflow.
        shrink = 1 / max(SUM(abs(offset)) * 4, 1)
        half = 1 if shrink == 1 else 0.5
        n = max(COUNT, 1)
        shrink_half = shrink / half
        # What rounding took from the first mean shows in the deviations, and is put back.
        rough = (pivot + SUM(offset) / n) * 4294967296
        rough_half = rough * half
        deviation = (x * half - rough_half) * shrink_half
        missed = SUM(deviation) / n
        mean = rough + missed / shrink if missed == missed else rough
        mean_half = mean * half
        variance = max(SUM(deviation * deviation) / COUNT - missed * missed, 0)
        scale = 0 if zeroes_flat_rows and variance == 0 else rsqrt(variance + eps * shrink * shrink)
        rstd = shrink * scale
        y = (x * half - mean_half) * shrink_half * scale * default(gain, 1) + default(shift, 0)

  native_group_norm:
    doc: Normalises groups of channels, and returns each one's mean and reciprocal deviation too.
    args: >
      input: Float, weight: Float | None, bias: Float | None, N: Nat, C: Nat, HxW: Nat, group: Pos,
      eps: float
    rules: |
      assert C % group == 0, "{C=} must be a multiple of {group=}"
      assert input.rank >= 2 and input.numel == N * C * HxW, \
          "{input=} must have 2 dims or more, and hold {N=} by {C=} by {HxW=} elements"
      assert weight is None or weight.shape == [C], "{weight=} must have {C=} elements in one dim"
      assert bias is None or bias.shape == [C], "{bias=} must have {C=} elements in one dim"
      P = statistics_dtype(input, weight, bias)
      out = new(input.shape, input.dtype)
      mean = new([N, group], P)
      rstd = new([N, group], P)
      x = reshape(flat(input), [N, group, C // group, HxW])
      y = reshape(out, x.shape)
      gain = reshape(weight, [group, C // group, 1])
      shift = reshape(bias, [group, C // group, 1])
      zeroes_flat_rows = False
    compute: P
    reduce:
      over: "[2, 3]"
      do: *formula_of_native_layer_norm

  native_layer_norm_backward:
    doc: The gradients of `native_layer_norm`. One that `output_mask` leaves out is empty.
    args: >
      grad_out: Float, input: Float, normalized_shape: Shape, mean: Float, rstd: Float,
      weight: Float | None, bias: Float | None, output_mask: bool[3]
    rules: |
      lead = input.rank - len(normalized_shape)
      assert len(normalized_shape) > 0 and lead >= 0 and input.shape[lead:] == normalized_shape, \
          "{input=} must end with {normalized_shape=}, which must not be empty"
      P = check_norm_gradient(grad_out, input, mean, rstd, weight, output_mask)
      M, N = prod(input.shape[:lead]), prod(normalized_shape)
      assert mean.numel == M, "{mean=} must have an element for each of {M} rows"
      assert weight is None or weight.shape == normalized_shape, \
          "{weight=} must have {normalized_shape=}"
      assert bias is None or (bias.shape == normalized_shape and bias.dtype == P), \
          "bias is {bias}, but must be {P} with {normalized_shape=}"
      assert bias is not None or output_mask[2] == 0, "{output_mask=} asks for the gradient of no bias"
      grad_input = new(input.shape if output_mask[0] == 1 else [0], input.dtype)
      grad_weight = new(normalized_shape if output_mask[1] == 1 else [0], P)
      grad_bias = new(normalized_shape if output_mask[2] == 1 else [0], P)
      dy, x = reshape(flat(grad_out), [M, N]), reshape(flat(input), [M, N])
      centre, scale, gain = flat(mean), flat(rstd), flat(weight)
      rows = M * output_mask[0]
      dx = reshape(grad_input, [rows, N])
      dw, db = reshape(grad_weight, [grad_weight.numel]), reshape(grad_bias, [grad_bias.numel])
    indexed: |
      normal, g = (x[m, n] - centre[m]) * scale[m], dy[m, n] * default(gain[n], 1)
      for m in range(rows):
          level[m] = SUM(g for n in range(N)) / N
          slope[m] = SUM(g * normal for n in range(N)) / N
          dx[m, n] = (g - level[m] - normal * slope[m]) * scale[m]
      dw[n] = SUM(dy[m, n] * normal for m in range(M))
      db[n] = SUM(dy[m, n] for m in range(M))

  native_group_norm_backward:
    doc: The gradients of `native_group_norm`. One that `output_mask` leaves out is empty.
    args: >
      grad_out: Float, input: Float, mean: Float, rstd: Float, weight: Float | None, N: Nat, C: Nat,
      HxW: Nat, group: Pos, output_mask: bool[3]
    rules: |
      assert C % group == 0, "{C=} must be a multiple of {group=}"
      assert input.rank >= 2 and input.numel == N * C * HxW, \
          "{input=} must have 2 dims or more, and hold {N=} by {C=} by {HxW=} elements"
      P = check_norm_gradient(grad_out, input, mean, rstd, weight, output_mask)
      assert mean.shape == [N, group], "{mean=} must have {N=} rows of {group=} elements"
      assert weight is None or weight.shape == [C], "{weight=} must have {C=} elements in one dim"
      grad_input = new(input.shape if output_mask[0] == 1 else [0], input.dtype)
      grad_weight = new([C * output_mask[1]], P)
      grad_bias = new([C * output_mask[2]], P)
      K = C // group
      dy, x = reshape(flat(grad_out), [N, group, K, HxW]), reshape(flat(input), [N, group, K, HxW])
      gain = reshape(weight, [group, K])
      dx = reshape(grad_input, [N * output_mask[0], group, K, HxW])
      dw = reshape(grad_weight, [group * output_mask[1], K])
      db = reshape(grad_bias, [group * output_mask[2], K])
    indexed: |
      normal, factor = (x[n, g, k, i] - mean[n, g]) * rstd[n, g], default(gain[g, k], 1)
      total[n, g, k] = SUM(dy[n, g, k, i] for i in range(HxW))
      moment[n, g, k] = SUM(dy[n, g, k, i] * normal for i in range(HxW))
      level[n, g] = SUM(total[n, g, k] * factor for k in range(K)) / (K * HxW)
      slope[n, g] = SUM(moment[n, g, k] * factor for k in range(K)) / (K * HxW)
      dx[n, g, k, i] = (dy[n, g, k, i] * factor - level[n, g] - normal * slope[n, g]) * rstd[n, g]
      dw[g, k] = SUM(moment[n, g, k] for n in range(N))
      db[g, k] = SUM(total[n, g, k] for n in range(N))

  _native_batch_norm_legit.no_stats:
    doc: Normalises each channel by the batch's statistics, and returns those too.
    args: >
      input: Float[_, C, *_], weight: Float[C] | None, bias: Float[C] | None, training: bool,
      momentum: float, eps: float
    rules: |
      assert training, "training must be true, as there are no running statistics"
      assert input.numel > 0, "{input=} must not be empty"
      P = statistics_dtype(input, weight, bias)
      out = new(input.shape, input.dtype)
      mean = new([C], P)
      rstd = new([C], P)
      x = input
      y = out
      gain = reshape(weight, [C] + [1] * (input.rank - 2))
      shift = reshape(bias, [C] + [1] * (input.rank - 2))
      zeroes_flat_rows = eps == 0  # where the other norms give NaN, as in PyTorch
    compute: P
    reduce: {over: "[0, *range(2, input.rank)]", do: *formula_of_native_layer_norm}

  _native_batch_norm_legit:
    doc: >-
      Normalises each channel. Training uses the batch's statistics, and updates the running ones.
    args: >
      input: Float[_, C, *_], weight: Float[C] | None, bias: Float[C] | None,
      running_mean: Mut[Float[C]], running_var: Mut[Float[C]], training: bool, momentum: float,
      eps: float
    rules: |
      assert input.numel > 0 or not training, "{input=} must not be empty in training"
      P = running_dtype(input, weight, bias, running_mean, running_var)
      out = new(input.shape, input.dtype)
      save_mean = new([C if training else 0], P)
      save_invstd = new(save_mean.shape, P)
    own: >
      batch_norm(out, save_mean, save_invstd, input, weight, bias, running_mean, running_var,
                 training, momentum, eps)

  _native_batch_norm_legit_no_training:
    doc: Normalises each channel by its running statistics. The two saved statistics are empty.
    args: >
      input: Float[_, C, *_], weight: Float[C] | None, bias: Float[C] | None,
      running_mean: Float[C], running_var: Float[C], momentum: float, eps: float
    rules: |
      P = running_dtype(input, weight, bias, running_mean, running_var)
      per_channel = [C] + [1] * (input.rank - 2)
      gain = reshape(weight, per_channel)
      shift = reshape(bias, per_channel)
      mean = reshape(running_mean, per_channel)
      variance = reshape(running_var, per_channel)
      out = new(input.shape, input.dtype)
      save_mean = new([0], P)
      save_invstd = new([0], P)
    compute: P
    map: out = (input - mean) * (rsqrt(variance + eps) * default(gain, 1)) + default(shift, 0)

  # Distances

  _cdist_forward:
    doc: The p-norm distance from each row of `x1` to each row of `x2`.
    args: &args_of_cdist "x1: Float[*A, P, M], x2: Float[*B, R, M], p: float, compute_mode: int | None"
    rules: |
      out = new(distances_shape(x1, x2, p, compute_mode), x1.dtype)
    compute: promote(x1.dtype, f32)
    own: cdist(out, x1, x2, norm_order(p))
    compose: out = _cdist_by_rows(x1, x2, p, compute_mode)

  opforge::_cdist_by_rows:
    doc: The same, as a reduction of each pair's row of differences. It serves the other backends.
    args: *args_of_cdist
    rules: |
      out = new(distances_shape(x1, x2, p, compute_mode), x1.dtype)
      left = expand(reshape(x1, [*A, P, 1, M]), [*out.shape, M])
      right = reshape(x2, [*B, 1, R, M])
      p = norm_order(p)
    compute: promote(x1.dtype, f32)
    reduce:
      over: -1
      do: |
        d = abs(left - right)
        total = SUM(d * d if p == 2
                    else d if p == 1 or p == inf
                    else min(ceil(d), 1) if p == 0
                    else d ** p)
        out = (sqrt(total) if p == 2
               else max(MAX(d), 0) if p == inf
               else total if p == 0 or p == 1
               else total ** (1 / p))

  _pdist_forward:
    doc: The p-norm distance between each pair of rows.
    args: "self: Any[N, M], p: float = 2.0"
    rules: |
      assert is_float(self.dtype) or N < 2 or M == 0, "{self=} must have a float dtype"
      assert p >= 0, "{p=} must be 0 or more"
      out = new([N * (N - 1) // 2], self.dtype)
    compute: as_float(self.dtype)
    own: pdist(out, self, norm_order(p))

  linalg_vector_norm:
    doc: The norm of order `ord` over dims; over all of them when `dim` is None or empty.
    args: >
      self: Float, ord: Scalar = 2, dim: Dims[self] | None = None, keepdim: bool = False, *,
      dtype: DType | None = None
    rules: |
      axes = axes_or_all(self, dim)
      T = default(dtype, self.dtype)
      assert promote(self.dtype, T) == T, "dtype is {T}, but must be a float that holds {self.dtype}"
      if ord < 0 or ord == inf:
          check_filled(self, axes)
      out = new(reduced(self.shape, axes, keepdim), T)
      wide = f64 if T == f64 else f32
    compose: |
      x = self if self.dtype == wide else _to_copy(self, dtype=wide)
      out = (sqrt(sum(mul(x, x), axes, keepdim)) if ord == 2
             else sum(abs(x), axes, keepdim) if ord == 1
             else sum(ne(x, 0), axes, keepdim) if ord == 0
             else amax(abs(x), axes, keepdim) if ord == inf
             else amin(abs(x), axes, keepdim) if ord == -inf
             else pow(sum(pow(abs(x), ord), axes, keepdim), 1 / ord))

  # Pooling

  avg_pool2d:
    doc: The mean of each window.
    args: >
      self: Float | i64, kernel_size: Pos[2], stride: OneOrMore = [], padding: Nat[2] = 0,
      ceil_mode: bool = False, count_include_pad: bool = True, divisor_override: int | None = None
    rules: |
      assert default(divisor_override, 1) != 0, "divisor_override must not be zero"
      steps = pool_stride(stride, kernel_size)
      out = new(pooled(self, kernel_size, steps, padding, [1, 1], ceil_mode), self.dtype)
      counted = padding if count_include_pad else [0, 0]
    window:
      axes: 2
      start: o * steps[a] - padding[a]
      count: kernel_size[a]
      divisor: >
        (divisor_override if a == 0 else 1) if divisor_override is not None else
        averaged_count(o * steps[a] - padding[a], kernel_size[a], self.shape[a - 2], counted[a])
      do: out = SUM(self)

  avg_pool2d_backward:
    doc: The gradient of `avg_pool2d`. Each element gets its share from every window that holds it.
    args: >
      grad_output: Float, self: Float, kernel_size: Pos[2], stride: OneOrMore, padding: Nat[2],
      ceil_mode: bool, count_include_pad: bool, divisor_override: int | None
    rules: |
      assert default(divisor_override, 1) != 0, "divisor_override must not be zero"
      steps = pool_stride(stride, kernel_size)
      shape = pooled(self, kernel_size, steps, padding, [1, 1], ceil_mode)
      assert grad_output.shape == shape and grad_output.dtype == self.dtype, \
          "grad_output is {grad_output}, but must be {self.dtype} of the pooled shape, {shape}"
      out = new(self.shape, self.dtype)
      counted = padding if count_include_pad else [0, 0]
    window:
      axes: 2
      start: first_window(o, kernel_size[a], steps[a], padding[a])
      count: min((kernel_size[a] - 1) // steps[a] + 1, shape[a - 2])
      weight: >
        0.0 if first_window(o, kernel_size[a], steps[a], padding[a]) + k > (o + padding[a]) // steps[a] else
        1 / ((divisor_override if a == 0 else 1) if divisor_override is not None else
             averaged_count((first_window(o, kernel_size[a], steps[a], padding[a]) + k) * steps[a] - padding[a],
                            kernel_size[a], self.shape[a - 2], counted[a]))
      do: out = SUM(grad_output)

  avg_pool1d:
    doc: The mean of each window along the last dim.
    args: >
      self: Float | i64, kernel_size: Pos[1], stride: OneOrMore = [], padding: Nat[1] = 0,
      ceil_mode: bool = False, count_include_pad: bool = True
    rules: |
      steps = pool_stride(stride, kernel_size)
      out = new(pooled(self, kernel_size, steps, padding, [1], ceil_mode), self.dtype)
    compose: |
      row = avg_pool2d(with_ones(self, [self.rank - 1]), [1, *kernel_size], [1, *steps],
                       [0, *padding], ceil_mode, count_include_pad)
      out = reshape(row, out.shape)

  avg_pool3d:
    doc: The mean of each window over the last three dims.
    args: >
      self: Float | i64, kernel_size: Pos[3], stride: OneOrMore = [], padding: Nat[3] = 0,
      ceil_mode: bool = False, count_include_pad: bool = True, divisor_override: int | None = None
    rules: |
      assert default(divisor_override, 1) != 0, "divisor_override must not be zero"
      steps = pool_stride(stride, kernel_size)
      out = new(pooled(self, kernel_size, steps, padding, [1, 1, 1], ceil_mode), self.dtype)
      counted = padding if count_include_pad else [0, 0, 0]
    window:
      axes: 3
      start: o * steps[a] - padding[a]
      count: kernel_size[a]
      divisor: >
        (divisor_override if a == 0 else 1) if divisor_override is not None else
        averaged_count(o * steps[a] - padding[a], kernel_size[a], self.shape[a - 3], counted[a])
      do: out = SUM(self)

  max_pool2d_with_indices:
    doc: The largest element of each window, and its position in its image. NaN wins.
    args: >
      self: Real, kernel_size: Pos[2], stride: OneOrMore = [], padding: Nat[2] = 0,
      dilation: Pos[2] = 1, ceil_mode: bool = False
    rules: |
      steps = pool_stride(stride, kernel_size)
      out = new(pooled(self, kernel_size, steps, padding, dilation, ceil_mode), self.dtype)
      indices = new(out.shape, i64)
    window:
      axes: 2
      start: o * steps[a] - padding[a]
      count: kernel_size[a]
      step: dilation[a]
      do: |
        out = MAX(self)
        indices = ARGMAX(self)

  max_pool3d_with_indices:
    doc: The largest element of each window, and its position in its volume. NaN wins.
    args: >
      self: Real, kernel_size: Pos[3], stride: OneOrMore = [], padding: Nat[3] = 0,
      dilation: Pos[3] = 1, ceil_mode: bool = False
    rules: |
      steps = pool_stride(stride, kernel_size)
      out = new(pooled(self, kernel_size, steps, padding, dilation, ceil_mode), self.dtype)
      indices = new(out.shape, i64)
      B, D, H, W = prod(self.shape[:-3]), self.shape[-3], self.shape[-2], self.shape[-1]
      area, along, across = prod(out.shape[-2:]), [kernel_size[0], 1], kernel_size[1:]
    # Each plane and then the depth, which is quicker than one window with three axes.
    compose: |
      planes, in_plane = max_pool2d_with_indices(
          view_copy(self, [B, D, H, W]), across, steps[1:], padding[1:], dilation[1:], ceil_mode)
      pooled, among = max_pool2d_with_indices(
          reshape(planes, [B, 1, D, area]), along, [steps[0], 1], [padding[0], 0], [dilation[0], 1],
          ceil_mode)
      picks = reshape(among, [B, out.shape[-3] * area])
      places = reshape(add(gather(reshape(in_plane, [B, D * area]), 1, picks),
                           div(picks, area, rounding_mode='trunc'), alpha=H * W), out.shape)
      # A dilated window may miss the input, and then has position 0.
      indices = places if max(dilation) == 1 else mul(mul(places, max_pool2d_with_indices(
          ones([1, H, W], dtype=u8), across, steps[1:], padding[1:], dilation[1:], ceil_mode)[0]),
          reshape(max_pool2d_with_indices(
              ones([1, D, 1], dtype=u8), along, [steps[0], 1], [padding[0], 0], [dilation[0], 1],
              ceil_mode)[0], [out.shape[-3], 1, 1]))
      out = reshape(pooled, out.shape)

  max_pool2d_with_indices_backward:
    doc: Adds each gradient at the position that max pooling chose.
    args: >
      grad_output: Float, self: Float, kernel_size: Pos[2], stride: OneOrMore, padding: Nat[2],
      dilation: Pos[2], ceil_mode: bool, indices: i64
    rules: |
      shape = pooled(self, kernel_size, pool_stride(stride, kernel_size),
                     padding, dilation, ceil_mode)
      assert grad_output.dtype == self.dtype, \
          "grad_output is {grad_output.dtype}, but self is {self.dtype}"
      assert grad_output.shape == shape, "{grad_output=} must have the pooled shape, {shape}"
      assert indices.shape == shape, "{indices=} must have the pooled shape, {shape}"
      out = new(self.shape, self.dtype)
      images = reshape(out, [prod(shape[:-2]), prod(self.shape[-2:])])
      rows = [prod(shape[:-2]), prod(shape[-2:])]
    scatter:
      onto: constant(0)
      from: reshape(flat(grad_output), rows)
      dim: 1
      index: reshape(flat(indices), rows)
      to: images
      combine: add

  _adaptive_avg_pool2d:
    doc: The mean of each of `output_size` windows that cover the image.
    args: "self: Float, output_size: Nat[2]"
    rules: |
      assert self.rank in [3, 4], "{self=} must have 3 or 4 dims"
      size = self.shape[-2:]
      assert min(size) > 0, "{self=} must have a height and a width"
      out = new(self.shape[:-2] + output_size, self.dtype)
    window:
      axes: 2
      start: o * size[a] // output_size[a]
      count: adaptive_count(o, size[a], output_size[a])
      divisor: adaptive_count(o, size[a], output_size[a])
      do: out = SUM(self)

  _adaptive_avg_pool2d_backward:
    doc: The gradient of `_adaptive_avg_pool2d`.
    args: "grad_output: Float, self: Float"
    rules: |
      assert self.rank in [3, 4], "{self=} must have 3 or 4 dims"
      assert grad_output.rank == self.rank and grad_output.shape[:-2] == self.shape[:-2], \
          "{grad_output=} may differ from {self=} only in its height and width"
      assert grad_output.dtype == self.dtype, \
          "grad_output is {grad_output.dtype}, but self is {self.dtype}"
      check_pixels(self, 2)
      check_pixels(grad_output, 2)
      out = new(self.shape, self.dtype)
      size, counts = self.shape[-2:], grad_output.shape[-2:]
      taps = [1 if n % m == 0 else min((m - 1) // n + 2, m) for n, m in zip(size, counts)]
    window:
      axes: 2
      start: o * counts[a] // size[a]
      count: taps[a]
      weight: adaptive_share(o * counts[a] // size[a] + k, o, size[a], counts[a])
      do: out = SUM(grad_output)

  adaptive_avg_pool1d:
    doc: The mean of each of `output_size` windows that cover the last dim.
    args: "self: Float, output_size: Nat[1]"
    rules: out = new(adapted(self, output_size), self.dtype)
    compose: |
      row = _adaptive_avg_pool2d(with_ones(self, [self.rank - 1]), [1, *output_size])
      out = reshape(row, out.shape)

  _adaptive_avg_pool3d:
    doc: The mean of each of `output_size` windows that cover the volume.
    args: "self: Float, output_size: Nat[3]"
    rules: |
      out = new(adapted(self, output_size), self.dtype)
      size = self.shape[-3:]
    window:
      axes: 3
      start: o * size[a] // output_size[a]
      count: adaptive_count(o, size[a], output_size[a])
      divisor: adaptive_count(o, size[a], output_size[a])
      do: out = SUM(self)

  adaptive_max_pool2d:
    doc: The largest element of each of `output_size` windows, and its position in its image.
    args: "self: Float, output_size: Nat[2]"
    rules: &rules_of_adaptive_max_pool |
      out = new(adapted(self, output_size), self.dtype)
      indices = new(out.shape, i64)
      size = self.shape[-len(output_size):]
    window: &window_of_adaptive_max_pool
      axes: len(output_size)
      start: o * size[a] // output_size[a]
      count: adaptive_count(o, size[a], output_size[a])
      do: |
        out = MAX(self)
        indices = ARGMAX(self)

  adaptive_max_pool3d:
    doc: The largest element of each of `output_size` windows, and its position in its volume.
    args: "self: Float, output_size: Nat[3]"
    rules: *rules_of_adaptive_max_pool
    window: *window_of_adaptive_max_pool

  col2im:
    doc: Adds each column of `self` into its window of an image, as `fold` does.
    args: >
      self: Float, output_size: Pos[2], kernel_size: Pos[2], dilation: Pos[2], padding: Nat[2],
      stride: Pos[2]
    rules: |
      check_images(self, 1)
      taps = prod(kernel_size)
      assert self.shape[-2] % taps == 0, "the rows of {self=} must be a multiple of the {taps} taps"
      counts = [window_count(n, k, s, p, d, False)
                for n, k, s, p, d in zip(output_size, kernel_size, stride, padding, dilation)]
      assert min(counts) > 0, "{kernel_size=} with {dilation=} does not fit {output_size=}"
      assert self.shape[-1] == prod(counts), "{self=} must have a column for each of {counts} windows"
      out = new(self.shape[:-2] + [self.shape[-2] // taps] + output_size, self.dtype)
      planes, H, W = prod(out.shape[:-2]), output_size[0], output_size[1]
      images = reshape(out, [planes, H, W])
      columns = reshape(flat(self), [planes] + kernel_size + counts)
      top, down, below = -padding[0], stride[0], dilation[0]
      left, across, beside = -padding[1], stride[1], dilation[1]
      KH, KW, I, J = kernel_size[0], kernel_size[1], counts[0], counts[1]
    indexed: |
      row, column = top + p * below, left + q * beside  # of this tap in the first window
      for c in range(planes):
          for p in range(KH):
              for q in range(KW):
                  for i in range(max(-(row // down), 0), min((H - 1 - row) // down + 1, I)):
                      if across == 1:  # which is vectorised
                          for j in range(max(-column, 0), min(W - column, J)):
                              images[c, row + i * down, column + j] += columns[c, p, q, i, j]
                      else:
                          for j in range(max(-(column // across), 0), min((W - 1 - column) // across + 1, J)):
                              images[c, row + i * down, column + j * across] += columns[c, p, q, i, j]

  # Resampling

  upsample_nearest2d.vec:
    doc: Resizes images, taking the nearest pixel at or before each position.
    args: "input: Float | u8, output_size: Ints | None, scale_factors: list[float] | None"
    rules: out = new(resized(input, output_size, scale_factors), input.dtype)
    window:
      axes: 2
      start: |
        nearest_source(o, input.shape[2 + a], out.shape[2 + a],
                       0.0 if scale_factors is None else scale_factors[a])
      do: out = input

  upsample_bilinear2d.vec:
    doc: Resizes images by bilinear interpolation.
    args: >
      input: Float, output_size: Ints | None, align_corners: bool,
      scale_factors: list[float] | None
    rules: |
      out = new(resized(input, output_size, scale_factors), input.dtype)
      factors = [0.0 if scale_factors is None else scale_factors[0],
                 0.0 if scale_factors is None else scale_factors[1]]
    window:
      axes: 2
      start: |
        floor(linear_source(o, input.shape[2 + a], out.shape[2 + a], factors[a], align_corners))
      count: 2
      weight: |
        abs(1 - k - fraction(
            linear_source(o, input.shape[2 + a], out.shape[2 + a], factors[a], align_corners)))
      do: out = SUM(input)

  _upsample_bilinear2d_aa:
    doc: Resizes images with a tent filter that widens as they shrink, against aliasing.
    args: >
      self: Float[_, _, H, W], output_size: Pos[2], align_corners: bool,
      scales_h: float | None = None, scales_w: float | None = None
    rules: |
      check_pixels(self, 2)
      out = new(self.shape[:2] + output_size, self.dtype)
      size = [H, W]
      steps = [1.0 if H == output_size[0]
               else source_step(H, output_size[0], default(scales_h, 0), align_corners),
               1.0 if W == output_size[1]
               else source_step(W, output_size[1], default(scales_w, 0), align_corners)]
      assert all(step < 2**31 for step in steps), \
          "scales_h or scales_w is so small that a pixel would span {step} others (a limit)"
      taps = [ceil(min(2 * max(step, 1) + 1, n)) for step, n in zip(steps, size)]
    window:
      axes: 2
      start: tent_start(o, steps[a])
      count: taps[a]
      weight: tent_weight(o, steps[a], k, size[a])
      divisor: unless_zero(sum(tent_weight(o, steps[a], k, size[a]) for k in range(taps[a])))
      do: out = SUM(self)

  grid_sampler_2d:
    doc: Samples images at the points of `grid`, where -1 and 1 are their edges.
    args: >
      input: Float[N, C, H, W], grid: Float[N, _, _, 2], interpolation_mode: Nat, padding_mode: Nat,
      align_corners: bool
    rules: |
      assert grid.dtype == input.dtype, "grid is {grid.dtype}, but input is {input.dtype}"
      assert H > 0 and W > 0, "{input=} must have a height and a width"
      assert interpolation_mode <= 2, \
          "{interpolation_mode=} must be 0 (bilinear), 1 (nearest) or 2 (bicubic)"
      assert padding_mode <= 2, "{padding_mode=} must be 0 (zeros), 1 (border) or 2 (reflection)"
      out = new([N, C, *grid.shape[1:3]], input.dtype)
    own: grid_sample(out, input, grid, interpolation_mode, padding_mode, align_corners)

  # Matmul and convolution

  mm:
    doc: The matrix product.
    args: "self: Real[M, K], mat2: Real[K, N]"
    rules: |
      assert self.dtype == mat2.dtype, "self is {self.dtype}, but mat2 is {mat2.dtype}"
      out = new([M, N], self.dtype)
    matmul: out = DOT(self, mat2)

  bmm:
    doc: A batch of matrix products.
    args: "self: Real[B, M, K], mat2: Real[B, K, N]"
    rules: |
      assert self.dtype == mat2.dtype, "self is {self.dtype}, but mat2 is {mat2.dtype}"
      out = new([B, M, N], self.dtype)
    matmul: out = DOT(self, mat2)

  addmm:
    doc: >-
      `beta * self + alpha * (mat1 @ mat2)`. A term whose factor is zero is ignored, NaN included.
    args: "self: Real, mat1: Real[M, K], mat2: Real[K, N], *, beta: Scalar = 1, alpha: Scalar = 1"
    rules: |
      T = mat1.dtype
      assert mat2.dtype == T, "mat2 is {mat2.dtype}, but mat1 is {T}"
      assert self.dtype == T, "self is {self.dtype}, but mat1 is {T}"
      assert broadcasts_into(self.shape, [M, N]), \
          "{self=} does not broadcast to the product's shape {[M, N]}"
      factor = f32 if T in [f16, bf16] else T
      assert fits(beta, factor), "{beta=} does not fit {factor}"
      assert fits(alpha, factor), "{alpha=} does not fit {factor}"
      out = new([M, N], T)
    matmul: |
      out = ((0 if beta == 0 else beta * self)
             + (0 if alpha == 0 or K == 0 else alpha * DOT(mat1, mat2)))

  addmv:
    doc: "`beta * self + alpha * (mat @ vec)`, as `addmm` does it."
    args: "self: Real, mat: Real[M, K], vec: Real[K], *, beta: Scalar = 1, alpha: Scalar = 1"
    rules: |
      assert broadcasts_into(self.shape, [M]), "{self=} does not broadcast to the product's {[M]}"
      out = new([M], mat.dtype)
    compose: |
      column = addmm(reshape(self, [self.numel, 1]), mat, reshape(vec, [K, 1]), beta=beta, alpha=alpha)
      out = reshape(column, [M])

  _trilinear:
    doc: Sums the product of three tensors, each with dims of size 1 put in. `bilinear` calls it.
    args: >
      i1: Float, i2: Float, i3: Float, expand1: Ints, expand2: Ints, expand3: Ints, sumdim: Ints,
      unroll_dim: int = 1
    rules: |
      assert i2.dtype == i1.dtype and i3.dtype == i1.dtype, "{i1=}, {i2=} and {i3=} differ in dtype"
      rank = i1.rank + len(expand1)
      assert i2.rank + len(expand2) == rank and i3.rank + len(expand3) == rank, \
          "{i1=}, {i2=} and {i3=} must have the same number of dims once expanded"
      assert 0 <= unroll_dim < rank, "{unroll_dim=} must be one of the {rank} dims"
      new1, new2, new3 = axes(expand1, rank), axes(expand2, rank), axes(expand3, rank)
      summed = axes(sumdim, rank)
      a, b, c = with_ones(i1, new1), with_ones(i2, new2), with_ones(i3, new3)
      shape = broadcast(broadcast(a.shape, b.shape), c.shape)
      out = new(reduced(shape, summed, False), i1.dtype)
      is_bilinear = ([*new1, -1, *new2, -1, *new3, -1, *summed] == [1, 3, -1, 0, -1, 1, 2, -1, 2, 3]
                     and rank == 4 and i1.shape + i3.shape == [shape[0], shape[2], shape[0], shape[3]]
                     and i2.shape == shape[1:] and i2.numel > 0)
      W = f32 if i1.dtype == f16 else i1.dtype  # a product of two may overflow float16
    compose: |
      # Two matrix products never hold all the terms at once.
      x = _to_copy(i1, dtype=W)
      y = _to_copy(i2, dtype=W)
      z = _to_copy(i3, dtype=W)
      halfway = mm(x, view_copy(permute(y, [1, 0, 2]), [shape[2], shape[1] * shape[3]])) \
          if is_bilinear else mul(mul(with_ones(x, new1), with_ones(y, new2)), with_ones(z, new3))
      out = (reshape(bmm(reshape(halfway, [*out.shape, shape[3]]), with_ones(z, [2])), out.shape)
             if is_bilinear else sum(halfway, summed) if len(summed) > 0 else halfway)

  convolution:
    doc: Convolution, or its transpose, over 1 to 3 spatial dims.
    args: >
      input: Real[_, _, *_], weight: Real[_, _, *K], bias: Real[_] | None,
      stride: Pos[len(K)], padding: Nat[len(K)], dilation: Pos[len(K)],
      transposed: bool, output_padding: Nat[len(K)], groups: Pos
    rules: |
      out = new(convolved(input, weight, stride, padding, dilation, transposed,
                          output_padding, groups), input.dtype)
      assert bias is None or (bias.shape == [out.shape[1]] and bias.dtype == input.dtype), \
          "bias is {bias}, but must be {input.dtype}[{out.shape[1]}]"
    own: convolution(out, input, weight, bias, stride, padding, dilation, transposed, groups)

  convolution_backward:
    doc: The gradients of a convolution. One that `output_mask` leaves out is empty.
    args: >
      grad_output: Float, input: Float[_, _, *_], weight: Float[_, _, *K], bias_sizes: Ints | None,
      stride: Pos[len(K)], padding: Nat[len(K)], dilation: Pos[len(K)], transposed: bool,
      output_padding: Nat[len(K)], groups: Pos, output_mask: bool[3]
    rules: |
      shape = convolved(input, weight, stride, padding, dilation, transposed,
                        output_padding, groups)
      assert grad_output.shape == shape and grad_output.dtype == input.dtype, \
          "grad_output is {grad_output}, but must be {input.dtype} of shape {shape}"
      grad_input = new(input.shape if output_mask[0] == 1 else [0], input.dtype)
      grad_weight = new(weight.shape if output_mask[1] == 1 else [0], input.dtype)
      grad_bias = new([shape[1] * output_mask[2]], input.dtype)
    own: >
      convolution_backward(grad_input, grad_weight, grad_bias, grad_output, input, weight, stride,
                           padding, dilation, transposed, groups)

  # Attention. ExecuTorch's ops put positions before heads. Each `.tensor` form takes the position
  # as data, as a model does.

  scaled_dot_product_attention:
    doc: "`softmax(query @ key.T * scale + mask) @ value`. A wholly masked row has weights of 0."
    args: >
      query: Float[*_, L, E], key: Float[*_, S, E], value: Float[*_, S, W],
      attn_mask: Float | Bool | None = None, dropout_p: float = 0.0, is_causal: bool = False, *,
      scale: float | None = None, enable_gqa: bool = False
    rules: |
      T = query.dtype
      assert key.dtype == T and value.dtype == T, "{query=}, {key=} and {value=} differ in dtype"
      assert dropout_p == 0, "{dropout_p=} must be 0"
      H = heads_of(query)
      assert not enable_gqa or min([query.rank, key.rank, value.rank]) > 2, \
          "enable_gqa needs a dim of heads in each of {query=}, {key=} and {value=}"
      assert not enable_gqa or all(n > 0 and H % n == 0 for n in [heads_of(key), heads_of(value)]), \
          "the heads of {key=} and {value=} must divide those of {query=}"
      key_batch = batch_of(key, H if enable_gqa else heads_of(key))
      value_batch = batch_of(value, H if enable_gqa else heads_of(value))
      batch = broadcast(broadcast(query.shape[:-2], key_batch), value_batch)
      assert attn_mask is None or attn_mask.dtype in [bool, f32, T], \
          "attn_mask is {attn_mask}, but must be bool, float32 or {T}"
      assert attn_mask is None or broadcasts_into(attn_mask.shape, batch + [L, S]), \
          "attn_mask is {attn_mask}, which does not broadcast to the scores' shape {batch + [L, S]}"
      out = new(batch + [L, W], T)
    compose: |
      wide, N = f64 if T == f64 else f32, prod(batch)
      q = reshape(_to_copy(by_head(query, batch), dtype=wide), [N, L, E])
      k = reshape(_to_copy(by_head(key, batch), dtype=wide), [N, S, E])
      v = reshape(_to_copy(by_head(value, batch), dtype=wide), [N, S, W])
      dots = reshape(bmm(q, permute(k, [0, 2, 1])), batch + [L, S])
      scores = mul(dots, rsqrt(full([], max(E, 1), dtype=wide))) if scale is None else mul(dots, scale)
      scores = (scores if attn_mask is None
                else where(attn_mask, scores, -inf) if attn_mask.dtype == bool
                else add(scores, attn_mask))
      scores = where(le.Tensor(arange(S), reshape(arange(L), [L, 1])), scores, -inf) if is_causal else scores
      is_masked = logical_not(any.dim(logical_not(eq(scores, -inf)), -1, True))
      weights = where(is_masked, 0, _softmax(scores, -1, False))
      out = reshape(bmm(reshape(weights, [N, L, S]), v), out.shape)

  llama::update_cache:
    doc: Writes `value` into a cache, from a position on. The result is a 0 that means nothing.
    args: "value: Any[B, T, H, D], cache: Mut[Any[B, S, H, D]], start_pos: int"
    rules: |
      assert value.dtype == cache.dtype, "{value=} must have the dtype of {cache=}"
      check_start(start_pos, T, cache)
      out = new([1], value.dtype)
    indexed: &lines_of_update_cache |
      cache[b, start_pos + t, h, d] = value[b, t, h, d]
      out[i] = 0

  llama::update_cache.tensor:
    doc: As `update_cache`, with the position in a 0-d tensor.
    args: "value: Any[B, T, H, D], cache: Mut[Any[B, S, H, D]], start_pos: Index[()]"
    rules: |
      assert value.dtype == cache.dtype, "{value=} must have the dtype of {cache=}"
      out = new([1], value.dtype)
      check_starts(start_pos, T, cache)
    indexed: *lines_of_update_cache

  llama::_attend_in_place:
    doc: "`custom_sdpa` with no mask, one query at a time. It is that op's step for decoding."
    args: >
      query: Float[B, T, H, D], key: Float[B, S, G, D], value: Float[B, S, G, D], start_pos: int,
      is_causal: bool = False, scale: float | None = None
    rules: |
      check_groups(query, key, value)
      check_start(start_pos, T, key)
      out = new(query.shape, query.dtype)
      R, has_scale, given = H // G, scale is not None, default(scale, 1.0)
      N = start_pos + T
      keys, values = slice(key, 1, 0, N, 1), slice(value, 1, 0, N, 1)
    indexed: &lines_of_attend_in_place |
      filled, factor = min(start_pos + T, N), given if has_scale else rsqrt(D)
      for s in range(filled):
          dot[b, t, h, s] = SUM(query[b, t, h, d] * keys[b, s, h // R, d] for d in range(D))
      score = -inf if is_causal and s > start_pos + t else dot[b, t, h, s] * factor
      top[b, t, h] = MAX(score for s in range(filled))
      for s in range(filled):
          power[b, t, h, s] = 0 if top[b, t, h] == -inf else exp(score - top[b, t, h])
      total[b, t, h] = 1 if top[b, t, h] == -inf else SUM(power[b, t, h, s] for s in range(filled))
      out[b, t, h, d] = SUM(power[b, t, h, s] * values[b, s, h // R, d] for s in range(filled)) / total[b, t, h]

  llama::_attend_in_place.tensor:
    doc: As `_attend_in_place`, with the position in a 0-d tensor.
    args: >
      query: Float[B, T, H, D], key: Float[B, S, G, D], value: Float[B, S, G, D],
      start_pos: Index[()], is_causal: bool = False, scale: float | None = None
    rules: |
      check_groups(query, key, value)
      out = new(query.shape, query.dtype)
      R, has_scale, given = H // G, scale is not None, default(scale, 1.0)
      N, keys, values = S, key, value
      check_starts(start_pos, T, key)
    indexed: *lines_of_attend_in_place

  llama::custom_sdpa:
    doc: Attention of queries from `start_pos` on, over a cache up to their end, or all of it under a mask.
    args: >
      query: Float[B, T, H, D], key: Float[B, S, G, D], value: Float[B, S, G, D], start_pos: int,
      attn_mask: Float | None = None, drpout_p: float = 0.0, is_causal: bool = False,
      scale: float | None = None
    rules: |
      check_groups(query, key, value)
      check_cache_options(query, key, attn_mask, drpout_p, is_causal)
      if attn_mask is None:
          check_start(start_pos, T, key)
      out = new(query.shape, query.dtype)
    compose: |
      is_step, seen = attn_mask is None and T < 8, start_pos + T if attn_mask is None else S
      mask = (le.Tensor(arange(seen), reshape(arange.start_step(start_pos, seen), [T, 1]))
              if is_causal and not is_step else attn_mask)
      out = (_attend_in_place(query, key, value, start_pos, is_causal, scale) if is_step
             else heads_swapped(scaled_dot_product_attention(
                 heads_swapped(query), heads_swapped(slice(key, 1, 0, seen, 1)), heads_swapped(slice(value, 1, 0, seen, 1)),
                 mask, scale=scale, enable_gqa=True)))

  llama::custom_sdpa.tensor:
    doc: As `custom_sdpa`, with the position in a 0-d tensor.
    args: >
      query: Float[B, T, H, D], key: Float[B, S, G, D], value: Float[B, S, G, D],
      start_pos: Index[()], attn_mask: Float | None = None, drpout_p: float = 0.0,
      is_causal: bool = False, scale: float | None = None
    rules: |
      check_groups(query, key, value)
      check_cache_options(query, key, attn_mask, drpout_p, is_causal)
      out = new(query.shape, query.dtype)
      if attn_mask is None:
          check_starts(start_pos, T, key)
    compose: |
      is_step = attn_mask is None and T < 8
      # Each key's place among the queries. What is not yet filled may hold anything, even NaN.
      place = None if is_step or attn_mask is not None else sub(arange(S), start_pos)
      mask = (attn_mask if place is None
              else le.Tensor(place, reshape(arange(T), [T, 1])) if is_causal else lt(place, T))
      values = value if place is None else where(reshape(lt(place, T), [S, 1, 1]), value, 0)
      out = (_attend_in_place.tensor(query, key, value, start_pos, is_causal, scale) if is_step
             else heads_swapped(scaled_dot_product_attention(
                 heads_swapped(query), heads_swapped(key), heads_swapped(values), mask, scale=scale, enable_gqa=True)))

  llama::sdpa_with_kv_cache:
    doc: "`update_cache` of both caches, and then `custom_sdpa` over them."
    args: >
      query: Float[B, T, H, D], key: Float[B, T, G, D], value: Float[B, T, G, D],
      key_cache: Mut[Float[B, S, G, D]], value_cache: Mut[Float[B, S, G, D]], start_pos: int,
      seq_len: int, attn_mask: Float | None = None, drpout_p: float = 0.0, is_causal: bool = False,
      scale: float | None = None
    rules: |
      assert seq_len == T, "{seq_len=} must be the number of positions in {key=}"
      out = new(query.shape, query.dtype)
    compose: |
      update_cache(key, key_cache, start_pos)
      update_cache(value, value_cache, start_pos)
      out = custom_sdpa(query, key_cache, value_cache, start_pos, attn_mask, drpout_p, is_causal, scale)

  # Quantization

  quantized_decomposed::quantize_per_tensor:
    doc: "`round(input * (1 / scale)) + zero_point`, clamped to the levels."
    args: "input: Float, scale: float, zero_point: int, quant_min: int, quant_max: int, dtype: DType"
    rules: |
      check_quantizable(input)
      check_levels(quant_min, quant_max, dtype)
      check_qparams(scale, zero_point, quant_min, quant_max)
      inverse = 1 / scale
      high = level_in(quant_max, f32)
      out = new(input.shape, dtype)
    compute: f32
    map: out = clamp(round(input * inverse) + zero_point, quant_min, high)

  quantized_decomposed::quantize_per_tensor.tensor:
    doc: As `quantize_per_tensor`, with the scale and the zero point in tensors.
    args: "input: Float, scale: Float, zero_point: Integer, quant_min: int, quant_max: int, dtype: DType"
    rules: |
      check_quantizable(input)
      check_levels(quant_min, quant_max, dtype)
      step = the_element(scale)
      zero = the_element(zero_point)
      low = level_in(quant_min, f32)
      high = level_in(quant_max, f32)
      out = new(input.shape, dtype)
      check_scales(scale)
      check_zero_points(zero_point, quant_min, quant_max)
    compute: promote(f32, scale.dtype)
    map: out = clamp(cast(round(in_steps(input, step, f32, f32)) + cast(zero, f32), f32), low, high)

  quantized_decomposed::quantize_per_channel:
    doc: Quantizes with a scale and a zero point for each position along a dim.
    args: >
      input: Float[_, *_], scales: Float, zero_points: Integer, axis: Dim[input], quant_min: int,
      quant_max: int, dtype: DType
    rules: |
      check_quantizable(input)
      check_levels(quant_min, quant_max, dtype)
      step = per_channel(scales, input, axis)
      zero = per_channel(zero_points, input, axis)
      T = promote(f32, scales.dtype)
      low = level_in(quant_min, T)
      high = level_in(quant_max, T)
      out = new(input.shape, dtype)
      check_scales(scales)
      check_zero_points(zero_points, quant_min, quant_max)
    compute: T
    map: out = clamp(round(input * cast(1 / step, scales.dtype)) + zero, low, high)

  quantized_decomposed::quantize_per_token:
    doc: Quantizes each row with its own scale. The zero point is added before rounding.
    args: >
      input: Float[*_, _], scales: Float, zero_points: Real, quant_min: int, quant_max: int,
      dtype: DType
    rules: |
      check_levels(quant_min, quant_max, dtype)
      step = per_token(scales, input)
      zero = per_token(zero_points, input)
      T = promote(input.dtype, scales.dtype)
      U = promote(T, zero_points.dtype)
      low = level_in(quant_min, U)
      high = level_in(quant_max, U)
      out = new(input.shape, dtype)
      x = input
      y = out
      check_scales(scales)
      check_real_zero_points(zero_points, quant_min, quant_max)
    compute: promote(f32, U)
    map: &formula_of_quantize_per_token |
      product = in_steps(x, step, scales.dtype, T)
      y = clamp(round(cast(product + cast(zero, U), U)), low, high)

  quantized_decomposed::quantize_per_channel_group:
    doc: Quantizes each group of a row with its own scale. The zero point is added before rounding.
    args: >
      input: Float[N, K], scales: Float[*_, _], zero_points: Real[*_, _], quant_min: int,
      quant_max: int, dtype: DType, group_size: int
    rules: |
      check_levels(quant_min, quant_max, dtype)
      length = group_length(group_size, input, scales)
      step = per_block(scales, [N, K // length])
      zero = per_block(zero_points, [N, K // length])
      T = promote(input.dtype, scales.dtype)
      U = promote(T, zero_points.dtype)
      low = level_in(quant_min, U)
      high = level_in(quant_max, U)
      out = new(input.shape, dtype)
      x = reshape(input, [N, 1, K // length, length])
      y = reshape(out, x.shape)
      check_scales(scales)
      check_real_zero_points(zero_points, quant_min, quant_max)
    compute: promote(f32, U)
    map: *formula_of_quantize_per_token

  torchao::quantize_affine:
    doc: Quantizes each block with its own scale and zero point.
    args: >
      input: Float, block_size: Shape, scale: Float, zero_point: Real | None, output_dtype: DType,
      quant_min: int | None = None, quant_max: int | None = None
    rules: |
      check_quantizable(input)
      lowest = default(quant_min, lowest_level(output_dtype))
      highest = default(quant_max, highest_level(output_dtype))
      check_levels(lowest, highest, output_dtype)
      counts = block_counts(input, block_size)
      step = per_block(scale, counts)
      zero = step if zero_point is None else per_block(zero_point, counts)
      T = promote(input.dtype, scale.dtype)
      U = T if zero_point is None else promote(T, zero_point.dtype)
      low = level_in(lowest, U)
      high = level_in(highest, U)
      out = new(input.shape, output_dtype)
      x = reshape(input, interleaved(counts, block_size))
      y = reshape(out, x.shape)
      check_scales(scale)
      if zero_point is not None:
          check_real_zero_points(zero_point, lowest, highest)
    compute: promote(f32, U)
    map: |
      whole = round(in_steps(x, cast(step, scale.dtype), scale.dtype, T))
      y = clamp(whole if zero_point is None else cast(whole + cast(zero, U), U), low, high)

  quantized_decomposed::dequantize_per_tensor:
    doc: "`(input - zero_point) * scale`."
    args: >
      input: Integer, scale: float, zero_point: int, quant_min: int, quant_max: int, dtype: DType,
      *, out_dtype: DType | None = None
    rules: |
      check_quantized(input, quant_min, quant_max, dtype)
      check_qparams(scale, zero_point, quant_min, quant_max)
      T = default(out_dtype, f32)
      assert is_float(T), "out_dtype must be a float"
      out = new(input.shape, T)
    compute: promote(f32, T)
    map: out = cast(cast(input, T) - cast(zero_point, T), T) * scale

  quantized_decomposed::dequantize_per_tensor.tensor:
    doc: As `dequantize_per_tensor`, with the scale and the zero point in tensors.
    args: >
      input: Integer, scale: Float, zero_point: Integer, quant_min: int, quant_max: int,
      dtype: DType, *, out_dtype: DType | None = None
    rules: |
      check_quantized(input, quant_min, quant_max, dtype)
      step = the_element(scale)
      zero = the_element(zero_point)
      T = default(out_dtype, f32)
      assert is_float(T), "out_dtype must be a float"
      out = new(input.shape, T)
      check_scales(scale)
      check_zero_points(zero_point, quant_min, quant_max)
    compute: promote(f32, T)
    map: out = cast(cast(input, T) - cast(zero, T), T) * cast(step, scale.dtype)

  quantized_decomposed::dequantize_per_channel:
    doc: Dequantizes with a scale and a zero point for each position along a dim.
    args: >
      input: Integer[_, *_], scales: Float, zero_points: Real | None, axis: Dim[input],
      quant_min: int, quant_max: int, dtype: DType, *, out_dtype: DType | None = None
    rules: |
      check_quantized(input, quant_min, quant_max, dtype)
      assert out_dtype is None or is_float(out_dtype), "out_dtype must be a float"
      step = per_channel(scales, input, axis)
      zero = step if zero_points is None else per_channel(zero_points, input, axis)
      D = i32 if zero_points is None else zero_points.dtype
      P = promote(D, scales.dtype)
      out = new(input.shape, default(out_dtype, f32))
      check_scales(scales)
      if zero_points is not None:
          check_real_zero_points(zero_points, quant_min, quant_max)
    compute: promote(f32, P)
    map: out = dequantized(1.0 * input, step, 0 if zero_points is None else zero, D, P)

  quantized_decomposed::dequantize_per_token:
    doc: Dequantizes each row with its own scale and zero point.
    args: >
      input: Integer[*_, _], scales: Float, zero_points: Real, quant_min: int, quant_max: int,
      dtype: DType, output_dtype: DType
    rules: |
      check_quantized(input, quant_min, quant_max, dtype)
      assert is_float(output_dtype), "{output_dtype=} must be a float"
      step = per_token(scales, input)
      zero = per_token(zero_points, input)
      D = zero_points.dtype
      P = promote(D, scales.dtype)
      out = new(input.shape, output_dtype)
      check_scales(scales)
      check_real_zero_points(zero_points, quant_min, quant_max)
    compute: promote(f32, P)
    map: out = dequantized(1.0 * input, step, zero, D, P)

  quantized_decomposed::dequantize_per_channel_group:
    doc: Dequantizes each group of a row with its own scale and zero point.
    args: >
      input: Integer[N, K], scales: Float[*_, _], zero_points: Real[*_, _] | None, quant_min: int,
      quant_max: int, dtype: DType, group_size: int, output_dtype: DType
    rules: |
      check_quantized(input, quant_min, quant_max, dtype)
      assert is_float(output_dtype), "{output_dtype=} must be a float"
      length = group_length(group_size, input, scales)
      step = per_block(scales, [N, K // length])
      zero = step if zero_points is None else per_block(zero_points, [N, K // length])
      D = i32 if zero_points is None else zero_points.dtype
      P = promote(D, scales.dtype)
      out = new(input.shape, output_dtype)
      x = reshape(input, [N, 1, K // length, length])
      y = reshape(out, x.shape)
      check_scales(scales)
      if zero_points is not None:
          check_real_zero_points(zero_points, quant_min, quant_max)
    compute: promote(f32, P)
    map: y = dequantized(1.0 * x, step, 0 if zero_points is None else zero, D, P)

  torchao::dequantize_affine:
    doc: Dequantizes each block with its own scale and zero point.
    args: >
      input: Integer, block_size: Shape, scale: Float, zero_point: Real | None, input_dtype: DType,
      quant_min: int | None = None, quant_max: int | None = None, output_dtype: DType = f32
    rules: |
      lowest = default(quant_min, lowest_level(input_dtype))
      highest = default(quant_max, highest_level(input_dtype))
      check_quantized(input, lowest, highest, input_dtype)
      assert output_dtype in [f32, f16, bf16], "{output_dtype=} must be float32, float16 or bfloat16"
      counts = block_counts(input, block_size)
      step = per_block(scale, counts)
      zero = step if zero_point is None else per_block(zero_point, counts)
      P = promote(output_dtype, scale.dtype)
      out = new(input.shape, output_dtype)
      x = reshape(input, interleaved(counts, block_size))
      y = reshape(out, x.shape)
      check_scales(scale)
      if zero_point is not None:
          check_real_zero_points(zero_point, lowest, highest)
    compute: promote(f32, P)
    map: y = dequantized(x, step, 0 if zero_point is None else zero, output_dtype, P)

  quantized_decomposed::choose_qparams.tensor:
    doc: The scale and the zero point with which the levels span a tensor's values and 0.
    args: &args_of_choose_qparams "input: Float, quant_min: int, quant_max: int, eps: float, dtype: DType"
    rules: &rules_of_choose_qparams |
      check_quantizable(input)
      assert input.numel > 0, "{input=} is empty, so it has no range"
      assert dtype in [u8, i8, i16], "{dtype=} must be uint8, int8 or int16"
      check_levels(quant_min, quant_max, dtype)
      assert quant_min <= 0 <= quant_max and quant_min < quant_max, \
          "the levels from {quant_min} to {quant_max} must hold 0 and another"
      assert single(eps) > 0, "{eps=} must be above 0 in float32"
      T = input.dtype
      steps = quant_max - quant_min
      scale = new([1], f64)
      zero_point = new([1], i64)
    compute: f32
    reduce:
      over: range(input.rank)
      do: |
        least = min(MIN(input), 0)
        scale = max(cast(cast(max(MAX(input), 0) - least, T) / steps, T), eps)
        zero_point = clamp(quant_min - round(least / scale), quant_min, quant_max)

  quantized_decomposed::choose_qparams_symmetric.tensor:
    doc: The scale with which the levels span a tensor's largest magnitude, on both sides of 0.
    args: *args_of_choose_qparams
    rules: *rules_of_choose_qparams
    compute: f32
    reduce:
      over: range(input.rank)
      do: |
        scale = max(cast(MAX(abs(input)) / (steps / 2), T), eps)
        zero_point = 128 if dtype == u8 else 0

  quantized_decomposed::choose_qparams_per_token:
    doc: A symmetric int8 scale for each row, and zero points of 0.
    args: "input: Float[*B, D], dtype: DType"
    rules: |
      assert dtype == i8, "{dtype=} must be int8"
      assert D > 0, "the rows of {input=} are empty, so they have no range"
      T = f32 if input.dtype == f16 else input.dtype
      scales = new(B + [1], T)
      zero_points = new(B + [1], T)
    compute: promote(f32, T)
    reduce:
      over: -1
      do: |
        scales = cast(max(MAX(abs(input)), 1e-5), T) / 127
        zero_points = 0

  quantized_decomposed::choose_qparams_per_token_asymmetric:
    doc: An int8 scale and zero point for each row.
    args: "input: Float[*B, D], dtype: DType"
    rules: |
      assert dtype == i8, "{dtype=} must be int8"
      assert D > 0, "the rows of {input=} are empty, so they have no range"
      T = input.dtype
      scales = new(B + [1], f64)
      zero_points = new(B + [1], i64)
    compute: promote(f32, T)
    reduce:
      over: -1
      do: |
        least = min(MIN(input), 0)
        most = max(MAX(input), 0)
        scales = max(cast(cast(most - least, T) / 255, T), 1 / 8388608)
        below = cast(least / scales, T)
        above = cast(most / scales, T)
        leans_up = cast(below - 128, T) + cast(above + 127, T) > 0
        zero_points = round(clamp(cast(-128 - below if leans_up else 127 - above, T), -128, 127))

  torchao::choose_qparams_affine:
    doc: A scale and a zero point for each block.
    args: >
      input: Float, mapping_type: Literal['SYMMETRIC', 'SYMMETRIC_NO_CLIPPING_ERR', 'ASYMMETRIC'],
      block_size: Shape, target_dtype: DType, quant_min: int | None = None,
      quant_max: int | None = None, eps: float | None = None, scale_dtype: DType | None = None,
      zero_point_dtype: DType | None = None, keepdim: bool = False
    rules: |
      check_quantizable(input)
      low = default(quant_min, lowest_level(target_dtype))
      highest = default(quant_max, highest_level(target_dtype))
      check_levels(low, highest, target_dtype)
      assert low < highest, "the levels from {low} to {highest} must be two or more"
      counts = block_counts(input, block_size)
      assert prod(block_size) > 1, "{block_size=} must hold 2 or more elements"
      T = input.dtype
      least_scale = default(eps, 1 / 16384 if T == f16 else 1.1754943508222875e-38)
      assert single(least_scale) > 0, "eps is {least_scale}, but must be above 0 in float32"
      is_asymmetric = mapping_type == 'ASYMMETRIC'
      S = default(scale_dtype, T)
      Z = default(zero_point_dtype, i32 if is_asymmetric else T)
      assert is_float(S), "scale_dtype must be a float, not {S}"
      assert Z != bool, "zero_point_dtype must not be bool"
      steps = highest - low
      middle = int((highest + low + 1) / 2)
      high = level_in(highest, f32)
      shape = [c for c, b, n in zip(counts, block_size, input.shape) if keepdim or b == 1 or b != n]
      scale = new(shape, S)
      zero_point = new(shape, Z)
      x = reshape(input, interleaved(counts, block_size))
    compute: f32
    reduce:
      over: "[2 * d + 1 for d in range(input.rank)]"
      do: |
        least = min(MIN(x), 0)
        most = max(MAX(x), 0)
        below = cast(least / low, T)
        above = cast(most / highest, T)
        spanning = (cast(most - least, T) / steps if is_asymmetric
                    else max(-least, most) / (steps / 2) if mapping_type == 'SYMMETRIC'
                    else below if below > above else above)
        scale = cast(max(spanning, least_scale), T)
        shifted = cast(cast(low, T) - round(cast(least / scale, T)), T)
        zero_point = clamp(shifted, low, high) if is_asymmetric else cast(middle, T)

  quantized_decomposed::embedding_byte:
    doc: Looks up rows of 8-bit levels, and dequantizes them in groups.
    args: >
      weight: Integer[V, W], weight_scales: Float[V, *_], weight_zero_points: Float | None,
      weight_quant_min: int, weight_quant_max: int, indices: Index
    rules: |
      assert weight.dtype in [u8, i8], "{weight=} must be uint8 or int8"
      check_levels(weight_quant_min, weight_quant_max, weight.dtype)
      width = W
      check_quantizable(weight_scales)
      T = weight_scales.dtype
      assert weight_zero_points is None or weight_zero_points.dtype == T, \
          "{weight_zero_points=} must have the dtype of {weight_scales=}"
      groups = weight_scales.shape[1] if weight_scales.rank > 1 else 1
      assert groups > 0 and width % groups == 0 and width > groups, \
          "{weight_scales=} does not divide rows of {width} into groups of 2 or more"
      group = width // groups
      scales = per_row_group(weight_scales, V, groups)
      zeros = scales if weight_zero_points is None else per_row_group(weight_zero_points, V, groups)
      out = new(indices.shape + [width], T)
      assert all(0 <= v < V for v in indices.data), "indices holds {v}, but {weight=} has {V} rows"
      check_scales(weight_scales)
      if weight_zero_points is not None:
          check_real_zero_points(weight_zero_points, weight_quant_min, weight_quant_max)
    indexed: |
      row = indices[...]
      zero = 0 if weight_zero_points is None else zeros[row, d // group]
      out[..., d] = in_halves(weight[row, d] - zero, T) * scales[row, d // group]

  quantized_decomposed::embedding_byte.dtype:
    doc: As `embedding_byte`, with a result of that dtype.
    args: >
      weight: Integer[V, W], weight_scales: Float[V, *_], weight_zero_points: Float | None,
      weight_quant_min: int, weight_quant_max: int, indices: Index, *, dtype: DType | None = None
    rules: |
      assert dtype is None or is_float(dtype), "dtype must be a float"
      out = new(indices.shape + [W], default(dtype, weight_scales.dtype))
    compose: |
      out = embedding_byte(weight, weight_scales, weight_zero_points, weight_quant_min, weight_quant_max, indices)

  quantized_decomposed::embedding_4bit:
    doc: Looks up rows of 4-bit levels, with the first of two in a byte's high half, and dequantizes them.
    args: >
      weight: u8[V, W], weight_scales: Float[V, *_], weight_zero_points: Float | None,
      weight_quant_min: int, weight_quant_max: int, indices: Index
    rules: |
      assert weight_quant_min == -8 and weight_quant_max == 7, "the levels must be from -8 to 7"
      width = 2 * W
      check_quantizable(weight_scales)
      T = weight_scales.dtype
      assert weight_zero_points is None or weight_zero_points.dtype == T, \
          "{weight_zero_points=} must have the dtype of {weight_scales=}"
      groups = weight_scales.shape[1] if weight_scales.rank > 1 else 1
      assert groups > 0 and width % groups == 0 and width > groups, \
          "{weight_scales=} does not divide rows of {width} into groups of 2 or more"
      group = width // groups
      scales = per_row_group(weight_scales, V, groups)
      zeros = scales if weight_zero_points is None else per_row_group(weight_zero_points, V, groups)
      out = new(indices.shape + [width], T)
      assert all(0 <= v < V for v in indices.data), "indices holds {v}, but {weight=} has {V} rows"
      check_scales(weight_scales)
      if weight_zero_points is not None:
          check_real_zero_points(weight_zero_points, weight_quant_min, weight_quant_max)
    indexed: |
      row = indices[...]
      zero = 0 if weight_zero_points is None else zeros[row, d // group]
      out[..., d] = in_halves(((weight[row, d // 2] >> 4 * (1 - d % 2)) & 15) - 8 - zero, T) * scales[row, d // group]

  quantized_decomposed::embedding_4bit.dtype:
    doc: As `embedding_4bit`, with a result of that dtype.
    args: >
      weight: u8[V, W], weight_scales: Float[V, *_], weight_zero_points: Float | None,
      weight_quant_min: int, weight_quant_max: int, indices: Index, *, dtype: DType | None = None
    rules: |
      assert dtype is None or is_float(dtype), "dtype must be a float"
      out = new(indices.shape + [2 * W], default(dtype, weight_scales.dtype))
    compose: |
      out = embedding_4bit(weight, weight_scales, weight_zero_points, weight_quant_min, weight_quant_max, indices)

  _int_mm:
    doc: The product of 8-bit matrices, summed exactly in int32.
    args: "self: Integer[M, K], mat2: i8[K, N]"
    rules: |
      assert self.dtype in [u8, i8], "{self=} must be uint8 or int8"
      out = new([M, N], i32)
    matmul: out = DOT(self, mat2)

  _weight_int8pack_mm:
    doc: A linear layer with int8 weights, and a scale for each of their rows.
    args: "self: Float[M, K], mat2: i8[N, K], scales: Float[N]"
    rules: |
      check_quantizable(self)
      assert scales.dtype == self.dtype, "{scales=} must have the dtype of {self=}"
      weight = permute(mat2, [1, 0])
      out = new([M, N], self.dtype)
      check_scales(scales)
    matmul: out = DOT(self, weight) * scales

  _scaled_mm:
    doc: >-
      The product of float8 matrices, times their scales, plus a bias. If `out_dtype` is a float8,
      that is divided by `scale_result`.
    args: >
      self: Float8[M, K], mat2: Float8[K, N], scale_a: f32, scale_b: f32,
      bias: f16 | bf16 | f32 | None = None, scale_result: f32 | None = None,
      out_dtype: DType | Float8 | None = None, use_fast_accum: bool = False
    rules: |
      is_tensor_wise = scale_a.numel == 1 and scale_b.numel == 1
      assert is_tensor_wise or (scale_a.shape == [M, 1] and scale_b.shape == [1, N]), \
          "{scale_a=} and {scale_b=} must each have one element, or shapes {[M, 1]} and {[1, N]}"
      assert bias is None or (bias.numel == N and broadcasts_into(bias.shape, [M, N])), \
          "{bias=} must have an element for each of the {N} columns"
      assert scale_result is None or scale_result.numel == 1, \
          "{scale_result=} must have one element"
      T = default(out_dtype, self.dtype)
      assert is_float(T) and T != f64, "out_dtype is {T}, but must be a float of 32 bits or fewer"
      by_row = reshape(scale_a, [] if is_tensor_wise else [M, 1])
      by_column = reshape(scale_b, [] if is_tensor_wise else [1, N])
      divides = scale_result is not None and is_float8(default(out_dtype, f32))
      divisor = reshape(default(scale_result, constant(1.0)), [])
      out = new([M, N], T)
      check_scales(scale_a)
      check_scales(scale_b)
      if scale_result is not None:
          check_scales(scale_result)
    compute: f32
    matmul: |
      total = DOT(self, mat2) * by_row * by_column + default(bias, 0)
      out = total / divisor if divides else total

  fake_quantize_per_tensor_affine:
    doc: Quantizes and dequantizes. NaN takes the lowest level.
    args: "self: Float, scale: float, zero_point: int, quant_min: int, quant_max: int"
    rules: |
      check_quantizable(self)
      check_levels(quant_min, quant_max, i32)
      check_qparams(scale, zero_point, quant_min, quant_max)
      out = new(self.shape, self.dtype)
    compute: f32
    map: out = fake_quantized(self, scale, zero_point, quant_min, quant_max)

  fake_quantize_per_tensor_affine.tensor_qparams:
    doc: As `fake_quantize_per_tensor_affine`, with the scale and the zero point in tensors.
    args: "self: Float, scale: f32, zero_point: Index, quant_min: int, quant_max: int"
    rules: |
      check_quantizable(self)
      check_levels(quant_min, quant_max, i32)
      step = the_element(scale)
      zero = the_element(zero_point)
      out = new(self.shape, self.dtype)
      check_scales(scale)
      check_zero_points(zero_point, quant_min, quant_max)
    compute: f32
    map: out = fake_quantized(self, step, zero, quant_min, quant_max)

  fake_quantize_per_channel_affine:
    doc: Quantizes and dequantizes, with a scale and a zero point for each position along a dim.
    args: >
      self: Float[_, *_], scale: f32, zero_point: i32, axis: Dim[self], quant_min: int, quant_max: int
    rules: |
      check_quantizable(self)
      check_levels(quant_min, quant_max, i32)
      step = per_channel(scale, self, axis)
      zero = per_channel(zero_point, self, axis)
      out = new(self.shape, self.dtype)
      check_scales(scale)
      check_zero_points(zero_point, quant_min, quant_max)
    compute: f32
    map: out = fake_quantized(self, step, zero, quant_min, quant_max)

  # Recommendation models

  fbgemm::remap_indices_update_utils:
    doc: Maps embedding indices through a table, in place, and counts how often each row is used.
    args: >
      iter: int, buffer_idx: Any, feature_lengths: Any, feature_offsets: Any, values: Mut[Any],
      address_lookup: Any, row_util: Mut[Any], buffer_offsets: Any,
      full_values_list: list[Any] | None = None, update_util: bool | None = None
    rules: |
      if buffer_offsets.numel <= 1 or values.numel == 0:
          return values
      buffer_idx: i32[F]
      feature_lengths: i64[F]
      feature_offsets: i64[F]
      values: Index[V]
      address_lookup: i64[R]
      row_util: f32[R]
      buffer_offsets: i64[E]
      due = iter < 10 or (iter < 100 and (iter + 1) % 19 == 0) or iter % 39 == 38
      update = default(update_util, due)
      full = default(full_values_list, [])
      assert full_values_list is None or len(full) == F, \
          "full_values_list has {len(full)} tensors, but there are {F} features"
      edge = buffer_offsets.data
      table = buffer_idx.data
      start = feature_offsets.data
      count = feature_lengths.data
      assert all(0 <= e <= R for e in edge), \
          "buffer_offsets holds {e}, but address_lookup has {R} rows"
      assert all(edge[t] <= edge[t + 1] for t in range(E - 1)), \
          "buffer_offsets must not fall, but {edge[t]} is followed by {edge[t + 1]}"
      live = [f for f in range(F) if count[f] != 0]
      assert all(0 <= table[f] < E - 1 for f in live), \
          "buffer_idx[{f}] is {table[f]}, but there are {E - 1} tables"
      assert all(0 <= start[f] <= V and 0 < count[f] <= V - start[f] for f in live), \
          "feature_offsets[{f}] is {start[f]} and feature_lengths[{f}] is {count[f]}, " \
          "but values has {V} elements"
      shared = first_shared(start, count)
      assert shared < 0, \
          "feature_offsets and feature_lengths make two features overlap, at values[{shared}]"
      end = [s + n for s, n in zip(start, count)]
      base = [edge[t] for t in table]
      rows = [edge[t + 1] - edge[t] for t in table]
      assert all(0 <= v < rows[f] for f in live for v in values.data[start[f]:end[f]]), \
          "values holds {v} in feature {f}, whose table has {rows[f]} rows"
      assert len(full) == 0 or not update \
             or all(full[f].rank == 1 and full[f].dtype in [i32, i64] for f in live), \
          "full_values_list[{f}] is {full[f]}, but must be 1-D int32 or int64"
      assert len(full) == 0 or not update \
             or all(0 <= v < rows[f] for f in live for v in full[f].data), \
          "full_values_list[{f}] holds {v}, but its table has {rows[f]} rows"
      assert values.dtype == i64 \
             or all(-2147483648 <= a <= 2147483647
                    for f in live
                    for a in take(address_lookup.data[base[f]:base[f] + rows[f]],
                                  values.data[start[f]:end[f]])), \
          "address_lookup holds {a} for feature {f}, which does not fit values, {values}"
      return values
    torch_returns: values
    own: >
      remap(values, buffer_idx, feature_lengths, feature_offsets, address_lookup, row_util,
            buffer_offsets, full, update)

  fbgemm::asynchronous_inclusive_cumsum:
    doc: Running sums of the elements in row-major order, in their own dtype.
    args: "t_in: Index | Float"
    rules: out = new(t_in.shape, t_in.dtype)
    compose: |
      out = cumsum(t_in, 0, dtype=t_in.dtype) if t_in.rank <= 1 else \
            reshape(cumsum(view_copy(t_in, [t_in.numel]), 0, dtype=t_in.dtype), t_in.shape)

  fbgemm::asynchronous_exclusive_cumsum:
    doc: The sum of the elements before each, in row-major order.
    args: "t_in: Index | Float"
    rules: out = new(t_in.shape, t_in.dtype)
    compose: |
      terms = t_in if t_in.rank == 1 else view_copy(t_in, [t_in.numel])
      totals = asynchronous_complete_cumsum(terms)
      out = reshape(slice(totals, 0, 0, t_in.numel, 1), t_in.shape)

  fbgemm::asynchronous_complete_cumsum:
    doc: Turns lengths into offsets, which are 0 and then the running sums, for a vector or each row.
    args: "t_in: Index | Float"
    rules: |
      assert t_in.rank in [1, 2], "{t_in=} must have 1 or 2 dims"
      out = new([*t_in.shape[:-1], t_in.shape[-1] + 1], t_in.dtype)
    compose: out = constant_pad_nd(cumsum(t_in, -1, dtype=t_in.dtype), [1, 0])

  fbgemm::offsets_range:
    doc: Counts from 0 within each segment. The last segment ends at `range_size`.
    args: "offsets: Index[N], range_size: Nat"
    rules: |
      assert fits(range_size, offsets.dtype), "{range_size=} does not fit {offsets.dtype}"
      out = new([range_size], offsets.dtype)
      check_offsets(offsets, range_size)
    indexed: |
      for s in range(N):
          for j in range(offsets[s], offsets[s + 1] if s + 1 < N else range_size):
              out[j] = j - offsets[s]

  fbgemm::lengths_range:
    doc: Counts from 0 up to each length. `shape` has as many elements as the result.
    args: "t_in: Index[_], shape: Shape | None = None"
    rules: |
      out = new([total_length(t_in) if shape is None else prod(shape)], t_in.dtype)
      assert shape is None or total_length(t_in) == out.numel, \
          "t_in adds up to {total_length(t_in)}, but {shape=} has {out.numel} elements"
    compose: out = offsets_range(asynchronous_complete_cumsum(t_in), out.numel)

  fbgemm::segment_sum_csr:
    doc: Sums each segment of `values`. The offsets in `csr_seg` count batches of values.
    args: "batch_size: Pos, csr_seg: Index[P], values: (Index | Float)[L]"
    rules: |
      assert P > 0, "{csr_seg=} lacks its last offset"
      out = new([P - 1], values.dtype)
      check_offsets(csr_seg, L // batch_size)
    indexed: |
      out[s] = SUM(values[j] for j in range(csr_seg[s] * batch_size, csr_seg[s + 1] * batch_size))

  fbgemm::invert_permute:
    doc: The position of each number in a permutation.
    args: "permute: Index[N]"
    rules: out = new([N], permute.dtype)
    indexed: out[permute[i]] = i

  fbgemm::_copy_segments_:
    doc: Copies each segment that ends at `source_ends` to end at `ends`. A step of the permute ops.
    args: "target: Mut[Any[_]], ends: i64[N], source: Any[_], source_ends: i64[N], sizes: Index[N]"
    rules: |
      assert source.dtype == target.dtype, "{source=} must have the dtype of {target=}"
      return target
    indexed: |
      for s in range(N):
          for k in range(sizes[s]):
              target[ends[s] - sizes[s] + k] = source[source_ends[s] - sizes[s] + k]

  fbgemm::permute_1D_sparse_data:
    doc: Reorders, repeats or drops the segments of a jagged tensor and of its weights.
    args: >
      permute: Index[N], lengths: Index[T], values: Any[L], weights: Any[L] | None = None,
      permuted_lengths_sum: Nat | None = None
    rules: &rules_of_permute_sparse |
      permuted_lengths = new([N, *lengths.shape[1:]], lengths.dtype)
      total = permuted_total(permute, lengths, values) if permuted_lengths_sum is None \
              else permuted_lengths_sum
      permuted_values = new([total], values.dtype)
      permuted_weights = new([0 if weights is None else total], default(weights, values).dtype)
      assert permuted_lengths_sum is None or total == permuted_total(permute, lengths, values), \
          "the permuted lengths add up to {permuted_total(permute, lengths, values)}, " \
          "not to {permuted_lengths_sum=}"
    torch_returns: &returns_of_permute_sparse >
      permuted_lengths, permuted_values, None if weights is None else permuted_weights
    compose: &steps_of_permute_sparse |
      permuted_lengths = index_select(lengths, 0, permute)
      sizes = lengths if lengths.rank == 1 else sum(lengths, [1])
      permuted_sizes = permuted_lengths if lengths.rank == 1 else index_select(sizes, 0, permute)
      source_ends = index_select(cumsum(sizes, 0), 0, permute)
      ends = cumsum(permuted_sizes, 0)
      permuted_values = empty([total], dtype=values.dtype)
      _copy_segments_(permuted_values, ends, values, source_ends, permuted_sizes)
      permuted_weights = empty([0 if weights is None else total], dtype=default(weights, values).dtype)
      if weights is not None:
          _copy_segments_(permuted_weights, ends, weights, source_ends, permuted_sizes)

  fbgemm::permute_2D_sparse_data:
    doc: The same for features, each of which has a row of `lengths`.
    args: >
      permute: Index[N], lengths: Index[T, B], values: Any[L], weights: Any[L] | None = None,
      permuted_lengths_sum: Nat | None = None
    rules: *rules_of_permute_sparse
    torch_returns: *returns_of_permute_sparse
    compose: *steps_of_permute_sparse

  fbgemm::jagged_to_padded_dense:
    doc: Cuts or pads each segment of rows to one length.
    args: "values: Any[L, *D], offsets: list[Index], max_lengths: Shape, padding_value: float = 0.0"
    rules: |
      assert len(max_lengths) == len(offsets), "{max_lengths=} needs a length for each of offsets"
      edges = only_level(offsets)
      assert fits_truncated(padding_value, values.dtype), \
          "{padding_value=} does not fit {values.dtype}"
      out = new([edges.numel - 1, max_lengths[0], *D], values.dtype)
      width = prod(D)
      source = flat(values)
      rows = reshape(out, [edges.numel - 1, max_lengths[0] * width])
      check_offsets(offsets[0], L)
    indexed: |
      at = edges[b] * width + k
      rows[b, k] = source[at] if at < edges[b + 1] * width else padding_value

  fbgemm::dense_to_jagged:
    doc: Joins the first rows of each matrix, as many as its segment has. The rest of it is 0.
    args: "dense: Any[B, M, D], x_offsets: list[Index], total_L: Nat | None = None"
    rules: |
      edges = only_level(x_offsets)
      assert edges.numel == B + 1, "x_offsets holds {edges}, but {dense=} needs {B + 1} offsets"
      out = new([max(edges.data[B], 0) if total_L is None else total_L, D], dense.dtype)
      check_offsets(x_offsets[0], out.shape[0])
    torch_returns: out, x_offsets
    indexed: |
      for b in range(B):
          for m in range(min(edges[b + 1] - edges[b], M)):
              out[edges[b] + m, d] = dense[b, m, d]

  fbgemm::FloatToFused8BitRowwiseQuantized:
    doc: Each row as a byte for each element, and then its scale and its minimum as float32.
    args: "t: (f32 | f16 | bf16)[*R, D]"
    rules: |
      assert t.rank >= 2 and D > 0, "{t=} must have 2 or more dims, and rows that are not empty"
      out = new([*R, D + 8], u8)
    indexed: |
      low[...] = MIN(t[..., d] for d in range(D))
      span[...] = MAX(t[..., d] for d in range(D)) - low[...]
      scale[...] = span[...] / 255
      inverse[...] = 255 / (span[...] + 1e-8)
      for d in range(D):
          out[..., d] = int(round(clamp((t[..., d] - low[...]) * inverse[...], 0, 255)))
      for k in range(4):
          out[..., D + k] = plain_bits(to_bits(scale[...], f32), 2**31, 0x7f800000) >> 8 * k
          out[..., D + 4 + k] = plain_bits(to_bits(low[...], f32), 2**31, 0x7f800000) >> 8 * k

  fbgemm::Fused8BitRowwiseQuantizedToFloat:
    doc: Each byte of a row times the row's scale, plus its bias.
    args: "input: u8[*R, W]"
    rules: |
      assert input.rank >= 2 and W >= 8, "{input=} must have 2 or more dims, and rows of 8 or more"
      D = W - 8
      out = new([*R, D], f32)
    indexed: |
      word[..., k] = input[..., k] | input[..., k + 1] << 8 \
                     | input[..., k + 2] << 16 | input[..., k + 3] << 24
      out[..., d] = input[..., d] * from_bits(word[..., D], f32) + from_bits(word[..., D + 4], f32)

  fbgemm::FloatToFusedNBitRowwiseQuantizedSBHalf:
    doc: Each row as codes of `bit_rate` bits, and then its scale and its minimum as float16.
    args: "input: (f32 | f16 | bf16)[R, D], bit_rate: int"
    rules: |
      per_byte = codes_per_byte(bit_rate)
      assert D > 0 and D % (2 * per_byte) == 0, \
          "the rows of {input=} must be a positive multiple of {2 * per_byte} long"
      W = D // per_byte
      top = 3 if bit_rate == 2 else 15 if bit_rate == 4 else 255
      out = new([R, W + 4], u8)
    indexed: |
      least[r] = MIN(input[r, d] for d in range(D))
      most[r] = MAX(input[r, d] for d in range(D))
      low[r] = cast(least[r], f16)
      step[r] = cast((most[r] - low[r]) / top, f16)
      scale[r] = 1 if step[r] == 0 else step[r]
      inverse[r] = 1 / scale[r]
      code[r, d] = round((input[r, d] - low[r]) * inverse[r])
      if bit_rate == 8:
          for w in range(W):
              out[r, w] = int(clamp(code[r, w], 0, 255))
      if bit_rate == 4:
          for w in range(W):
              out[r, w] = int(clamp(code[r, 2 * w], 0, 15)) \
                          | int(clamp(code[r, 2 * w + 1], 0, 15)) << 4
      if bit_rate == 2:
          for w in range(W):
              out[r, w] = int(clamp(code[r, 4 * w], 0, 3)) \
                          | int(clamp(code[r, 4 * w + 1], 0, 3)) << 2 \
                          | int(clamp(code[r, 4 * w + 2], 0, 3)) << 4 \
                          | int(clamp(code[r, 4 * w + 3], 0, 3)) << 6
      for k in range(2):
          out[r, W + k] = plain_bits(to_bits(scale[r], f16), 2**15, 0x7c00) >> 8 * k
          out[r, W + 2 + k] = plain_bits(to_bits(low[r], f16), 2**15, 0x7c00) >> 8 * k

  fbgemm::FusedNBitRowwiseQuantizedSBHalfToFloat:
    doc: Each code of a row times the row's scale, plus its bias.
    args: "input: u8[R, W], bit_rate: int"
    rules: |
      assert W >= 4, "the rows of {input=} have no room for a scale and a bias"
      out = new([R, (W - 4) * codes_per_byte(bit_rate)], f32)
    indexed: |
      half[r, k] = from_bits(input[r, k] | input[r, k + 1] << 8, f16)
      code = input[r, d] if bit_rate == 8 else \
             input[r, d // 2] >> 4 * (d % 2) & 15 if bit_rate == 4 else \
             input[r, d // 4] >> 2 * (d % 4) & 3
      out[r, d] = code * half[r, W - 4] + half[r, W - 2]

  _embedding_bag:
    doc: The sum, mean or maximum of the rows that each bag picks, and what a backward pass needs.
    args: &args_of_embedding_bag >
      weight: Float[E, D], indices: Index[L], offsets: Index[P], scale_grad_by_freq: bool = False,
      mode: int = 0, sparse: bool = False, per_sample_weights: Float[L] | None = None,
      include_last_offset: bool = False, padding_idx: int = -1
    rules: |
      check_bags(weight, indices, offsets, mode, per_sample_weights)
      B = bag_count(offsets, include_last_offset)
      T = promote(indices, offsets)
      output = new([B, D], weight.dtype)
      offset2bag = new([L if names_bags(weight, mode, padding_idx) else 0], T)
      bag_size = new([B], T)
      max_indices = new([B, D] if mode == 2 else [B], T)
      winners = reshape(max_indices, [B, D if mode == 2 else 1])
      check_bag_data(weight, indices, offsets)
    indexed: &body_of_embedding_bag |
      stop = offsets[b + 1] if b + 1 < P else L
      row = weight[indices[j], d]
      is_used = indices[j] != padding_idx
      size = stop - offsets[b] if padding_idx < 0 else \
             SUM(1 for j in range(offsets[b], stop) if is_used)
      for b in range(B):
          if mode != 0:
              bag_size[b] = size
          if mode != 2:
              output[b, d] = SUM(row * default(per_sample_weights[j], 1)
                                 for j in range(offsets[b], stop) if is_used) \
                             * (1 / max(size, 1) if mode == 1 else 1)
          if mode == 1:
              winners[b, 0] = size
          if mode == 2 and size > 0:
              for d in range(D):
                  output[b, d] = MAX(row for j in range(offsets[b], stop) if is_used)
                  winners[b, d] = indices[min(ARGMAX(row for j in range(offsets[b], stop)
                                                     if is_used), L - 1)]
      if offset2bag.numel > 0:
          for j in range(L):
              offset2bag[j] = B - 1  # stays where an index is in no bag, as in PyTorch
          for b in range(B):
              for j in range(offsets[b], stop):
                  offset2bag[j] = b

  _embedding_bag_forward_only:
    doc: The same. For sums, `bag_size` and `max_indices` have a zero for each offset.
    args: *args_of_embedding_bag
    rules: |
      check_bags(weight, indices, offsets, mode, per_sample_weights)
      B = bag_count(offsets, include_last_offset)
      T = promote(indices, offsets)
      output = new([B, D], weight.dtype)
      offset2bag = new([L if names_bags(weight, mode, padding_idx) else 0], T)
      bag_size = new([P if mode == 0 else B], T)
      max_indices = new([B, D] if mode == 2 else bag_size.shape, T)
      winners = reshape(max_indices, [bag_size.numel, D if mode == 2 else 1])
      check_bag_data(weight, indices, offsets)
    indexed: *body_of_embedding_bag

  fbgemm::int_nbit_split_embedding_codegen_lookup_function:
    doc: Embedding bags of many tables at once, whose rows are float32, float16, int8 or int4.
    args: >
      dev_weights: u8[N], uvm_weights: Any, weights_placements: i32[T], weights_offsets: i64[T],
      weights_tys: u8[T], D_offsets: i32[E], total_D: Nat, max_int2_D: int, max_int4_D: int,
      max_int8_D: int, max_float16_D: int, max_float32_D: int, indices: Index[L],
      offsets: Index[P], pooling_mode: int, indice_weights: f32[L] | None, output_dtype: int = 1,
      lxu_cache_weights: Any | None = None, lxu_cache_locations: Any | None = None,
      row_alignment: Pos | None = None, max_float8_D: int | None = 0,
      fp8_exponent_bits: int | None = -1, fp8_exponent_bias: int | None = -1
    rules: |
      assert T > 0 and E == T + 1, "{D_offsets=} needs an offset for each of {T} tables, and one more"
      assert P > 0 and (P - 1) % T == 0, "{offsets=} needs as many bags for each of {T} tables"
      assert 0 <= pooling_mode <= 2, "{pooling_mode=} must be 0 (sum) or 1 (mean)"
      assert pooling_mode != 2, "pooling_mode 2, for no pooling, is not supported (a limit)"
      assert output_dtype in [0, 1, 5], \
          "{output_dtype=} must be 0 (float32), 1 (float16) or 5 (bfloat16)"
      B = (P - 1) // T
      alignment = default(row_alignment, 1)
      lefts = reshape(slice(D_offsets, 0, 0, T, 1), [T])
      rights = reshape(slice(D_offsets, 0, 1, T, 1), [T])
      out = new([B, total_D], f32 if output_dtype == 0 else f16 if output_dtype == 1 else bf16)
      assert all(p == 3 for p in weights_placements.data), \
          "weights_placements holds {p}, but each table must be on the host, which is 3"
      kinds = weights_tys.data
      assert all(k <= 3 for k in kinds), \
          "weights_tys holds {k}, but must be 0 (float32), 1 (float16), 2 (int8) or 3 (int4)"
      columns = D_offsets.data
      assert columns[0] == 0 and columns[T] == total_D, "D_offsets must run from 0 to {total_D=}"
      widths = [columns[t + 1] - columns[t] for t in range(T)]
      assert all(n > 0 and (k != 3 or n % 2 == 0) for n, k in zip(widths, kinds)), \
          "D_offsets gives a table {n} columns, which must be positive, and even for int4"
      starts = weights_offsets.data
      assert all(0 <= s <= N for s in starts), "weights_offsets holds {s}, outside {dev_weights=}"
      check_offsets(offsets, L)
      ends = [starts[t + 1] if t + 1 < T and starts[t + 1] > starts[t] else N for t in range(T)]
      rows = [(ends[t] - starts[t]) // row_bytes(kinds[t], widths[t], alignment) for t in range(T)]
      assert all(-1 <= i < rows[t] for t in range(T)
                 for i in indices.data[offsets.data[t * B]:offsets.data[t * B + B]]), \
          "indices holds {i} for table {t}, which has {rows[t]} rows"
    indexed: |
      kind, width = weights_tys[t], rights[t] - lefts[t]
      stride = row_bytes(kind, width, alignment)
      at = weights_offsets[t] + indices[j] * stride
      half[k] = dev_weights[k] | dev_weights[k + 1] << 8
      factor = default(indice_weights[j], 1)
      scale, bias = from_bits(half[at], f16), from_bits(half[at + 2], f16)
      first, stop = offsets[t * B + b], offsets[t * B + b + 1]
      share = 1 / max(stop - first, 1) if pooling_mode == 1 else 1
      for t in range(T):
          if kind == 0:
              for b in range(B):
                  for d in range(width):
                      out[b, lefts[t] + d] = share * SUM(
                          factor * from_bits(half[at + 4 * d] | half[at + 4 * d + 2] << 16, f32)
                          for j in range(first, stop) if indices[j] >= 0)
          if kind == 1:
              for b in range(B):
                  for d in range(width):
                      out[b, lefts[t] + d] = share * SUM(
                          factor * from_bits(half[at + 2 * d], f16)
                          for j in range(first, stop) if indices[j] >= 0)
          if kind == 2:
              for b in range(B):
                  for d in range(width):
                      out[b, lefts[t] + d] = share * SUM(
                          factor * (scale * dev_weights[at + 4 + d] + bias)
                          for j in range(first, stop) if indices[j] >= 0)
          if kind == 3:
              for b in range(B):
                  for d in range(width):
                      out[b, lefts[t] + d] = share * SUM(
                          factor * (scale * (dev_weights[at + 4 + d // 2] >> 4 * (d % 2) & 15) + bias)
                          for j in range(first, stop) if indices[j] >= 0)
