# Bodies whose gradients go wrong if one part of the derivation does.
ops:
  trial::functions:
    args: "x: Float[N], y: Float[N]"
    rules: out = new([N], promote(x, y))
    map: |
      u = tanh(x) * 0.9
      a = asin(u) + 2 * acos(u * u) + atan(x) + atanh(u) + asinh(y) + acosh(2 + y * y) + atan2(x, y)
      b = sin(x) * cos(y) + tan(u) + sinh(x) + cosh(y) + erf(x) + expm1(y) + fmod(x, y) + x % y
      c = log(1 + x * x) + log1p(y * y) + log2(3 + x) + log10(3 + y) + sqrt(3 - x) + rsqrt(3 - y)
      out = a + b + c + (3 + x) ** y + min(x, y) + softplus(x) * sigmoid(y) + floor(y) + x ** 5
    reference: gradient_references.py:functions

  trial::affine_relu:  # broadcasting, an optional tensor, an option, and a view of an argument
    args: "x: Float[M, N], w: Float[N, M], bias: Float[N] | None = None, leaky: bool = False"
    rules: |
      w = permute(w, [1, 0])
      out = new([M, N], promote(x, w))
    map: |
      y = x * w if bias is None else x * w + bias * bias
      out = (y if y > 0 else 0.1 * y) if leaky else relu(y)
    reference: gradient_references.py:affine_relu

  trial::statistics:  # results for each row, and every reducer
    args: "x: Float[M, N]"
    rules: |
      assert N > 0
      spread = new([M], x.dtype)
      place = new([M], i64)
      out = new([M, N], x.dtype)
    reduce:
      over: -1
      do: |
        spread = MAX(x) - MIN(x) + PROD(tanh(x) + 1) + SUM(MEAN(x) + x * 0)
        place = ARGMAX(x)
        out = (x - FIRST(x)) * spread
    reference: gradient_references.py:statistics

  trial::linear_tanh:
    args: "x: Float[M, K], weight: Float[N, K], bias: Float[N]"
    rules: out = new([M, N], promote(x, weight, bias))
    matmul: out = tanh(DOT(x, permute(weight, [1, 0])) + bias)
    reference: gradient_references.py:linear_tanh

  trial::overwrites:  # writes that meet, an array that changes after it is read, and a 0-d tensor
    args: "x: Float[L], rest: Float[N], at: Index[L], gain: Float[()], bias: Float[N] | None"
    rules: out = new([N], promote(x, rest))
    indexed: |
      t[n] = sin(rest[n])
      size = SUM(t[n] * t[n] for n in range(N))
      t[at[l]] = x[l] * x[l]
      out[n] = t[n] * size * gain + default(bias[n], 0)
      if n % 3 == 1:
        out[n] = 7
    reference: gradient_references.py:overwrites

  trial::rnn:  # a state with dims that is read as a whole, both ways, and a last state
    args: "x: Float[T, H], weight: Float[H, H], first: Float[H], backwards: bool = False"
    rules: |
      out = new([T, H], promote(x, weight, first))
      last = new([H], out.dtype)
    scan:
      over: t in range(1, T)
      reverse: backwards
      start: |
        h[i] = first[i]
        c[i] = exp(first[i])
      do: |
        h[i] = tanh(x[t, i] * c[i] + SUM(weight[i, j] * h[j] for j in range(H)) / (H + 1))
        out[t, i] = h[i]
      end: last[i] = h[i] * h[i]
    reference: gradient_references.py:rnn

  trial::gated:  # choices, lists, a name that is set twice, and an op with a `backward`
    args: "x: Float[M, 4], bias: Float[4] | None = None, smooth: bool = True"
    rules: out = new([M, 4], x.dtype)
    compose: |
      x = x if bias is None else add(x, bias)
      gate, up = split_copy(x, 2, -1)
      gate = cubed(gate) if smooth else relu(gate)
      out = cat([mul(gate, up), slice(x, 1, 1, 2, 2)], 1)
    reference: gradient_references.py:gated

  trial::normalized:  # the root's slope is infinite for a row of zeros
    args: "x: Float[M, N]"
    rules: out = new([M, N], x.dtype)
    reduce:
      over: -1
      do: |
        size = sqrt(SUM(x * x))
        out = x / max(size, 0.01)

  trial::normalized_by_index:
    args: "x: Float[M, N]"
    rules: out = new([M, N], x.dtype)
    indexed: |
      size[m] = sqrt(SUM(x[m, n] * x[m, n] for n in range(N)))
      out[m, n] = x[m, n] / max(size[m], 0.01)

  trial::kinks:
    args: "x: Float[M, N], y: Float[M, N]"
    rules: |
      assert N > 0
      elu = new([M, N], x.dtype)
      top = new([M], x.dtype)
    reduce:
      over: -1
      do: |
        elu = max(x, 0) + min(expm1(x), 0)
        top = MAX(y)

  trial::cubed:
    args: "x: Float"
    rules: out = new(x.shape, x.dtype)
    map: out = x * x * x
    backward: grad_x = mul(grad_out, div(mul.Scalar(out, 3), x))
    reference: gradient_references.py:cubed

  trial::round_through:
    args: "x: Float"
    rules: out = new(x.shape, x.dtype)
    map: out = round(x)
    backward: grad_x = clone(grad_out)
    reference: gradient_references.py:round_through
