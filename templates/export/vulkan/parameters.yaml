# What each shader reads from binding 0, for the manifest of `opforge export --to vulkan`.
#
# An entry is named after the file of templates/glsl that reads the rows. It has:
#   groups     the number of workgroups, from the fields and the specialisation constants;
#              or several such rules, by the value of one constant
#   constants  the meaning of each specialisation constant that is the shader's own
#   rows       each a row of four words, as `TYPE name: meaning` in order; or
#              `nest` for a loop nest, or `each` for a row for every tensor from some binding on; or
#              `pass` for those that a pass of an `indexed` or `scan` op has; or
#              `numbers`, with their meaning, for those of a formula that fusion made
#   operands   of a nest, after the tensors: they count something, and have no binding

map.comp.j2:
  groups: &each_element ceil_div(count, 128)
  constants: &width
    OF_WIDTH: >-
      Elements of an invocation. With 4, the innermost extent counts fours and the innermost
      strides are four times as long; with 1, any shapes and strides will do.
  rows:
    - nest: {prefix: "", over: elements}

nest.glsl:
  groups: *each_element
  rows:
    - uint count: "The number of invocations: the product of all the extents."
      uint turns: In a shader that resumes, the turns of its loops that one dispatch takes.
      uint round: In a shader that resumes, the number of this dispatch, from 1.
    - pass: true

copy.glsl:
  groups:
    TRANSPOSES:
      0: *each_element
      1: ceil_div(plane[0], 32) * ceil_div(plane[1], 32) * count
  constants:
    <<: *width
    TRANSPOSES: Whether a workgroup turns a tile of 32 x 32 elements.
  rows:
    - when: TRANSPOSES
      uvec2 plane: The sizes of x, along which the target is dense, and y, along which the source is.
      int source_step: The source's stride along x.
      int target_step: The target's stride along y.
    - nest: {prefix: "", over: "elements, or the planes of a transpose"}

gather.glsl:
  groups: *each_element
  constants: *width
  rows:
    - uint window_start: The first index that this dispatch serves. Others are skipped.
      uint window_length: How many it serves; the size of the indexed dim, if one binding holds that.
      int window_step: The stride of the indexed dim.
    - nest: {prefix: "", over: elements}

reduce.glsl:
  groups: ceil_div(rows_count, 128 >> lane_bits) * parts_here
  constants:
    OF_SPLIT: Whether rows are cut into parts, with a dispatch for each stage.
  rows:
    - uint lane_bits: 1 << lane_bits invocations share a row; 0 to 7, and any will do.
      uint across: 1 if neighbouring invocations take neighbouring rows; either will do.
      uint along_row: Where `along_count` lies, in rows of 16 bytes after that of `lane_bits`.
      uint stage: With OF_SPLIT, the pass over the rows that this dispatch makes.
    - uint first_part: The first part of each row that this dispatch takes.
      uint parts_here: How many it takes.
      uint parts: How many a row has in all; 1 without OF_SPLIT.
      uint part_length: Elements of a part. Without OF_SPLIT, at least `along_count`.
    - nest: {prefix: rows_, over: rows}
    - nest: {prefix: along_, over: the elements of a row}

matmul.glsl:
  groups:
    OF_PATH:
      0: ceil_div(size[0], 64) * ceil_div(size[1], 8 * OF_ROWS) * size[2] * parts
      1: &dots ceil_div(size[0] * size[1] * size[2], 128 >> lane_bits) * parts
      2: *dots
  constants:
    OF_PATH: 0 for tiles, 1 for dot products, and 2 to add up the parts in `of_partials`.
    OF_SPLIT: Whether the sums go to `of_partials`.
    OF_ROWS: Of an invocation's tile.
    OF_LEFT_ALONG_K: Whether the left factor is dense along k. It changes only the speed.
    OF_RIGHT_ALONG_K: Whether the right factor is dense along k. It changes only the speed.
  rows:
    - uvec3 size: >-
        The result's columns, rows and matrices. A thin product may be transposed, with its
        factors exchanged.
      uint depth: Terms of each sum, or the parts to add up.
    - uint parts: Into how many parts each sum is cut.
      uint part_depth: Terms of a part, a multiple of 16. The parts must cover `depth`.
      uint resumes: 1 if an earlier dispatch has left totals for these parts.
      uint lane_bits: 1 << lane_bits invocations share a dot product.
    - ivec3 left_strides: Of the left factor, along k, rows and matrices.
      uint left_start: &start Its first element, counted from the start of the binding.
    - ivec3 right_strides: Of the right factor, along k, columns and matrices.
      uint right_start: *start
    - each: 4
      ivec3 {}_strides: Along columns, rows and matrices; 0 where it is broadcast.
      uint {}_start: *start

attention.glsl:
  groups:
    OF_PATH:
      0: matrices_count * ceil_div(rows_count, 8 * OF_ROWS) * parts
      1: matrices_count * ceil_div(keys, 64)
      2: ceil_div(matrices_count * rows_count * width, 128)
  constants:
    OF_PATH: 0 to attend, 1 to find the largest key and value of each block, and 2 to merge the parts.
    OF_SPLIT: Whether the sums go to `of_partials`.
    OF_ROWS: Of an invocation's tile.
    OF_SPANS: The width, in units of 64 columns.
    OF_SKIPS: Whether hidden blocks are skipped. That needs their sizes in `of_partials`.
    OF_KEYS_ALONG_K: Whether the keys are dense along their depth. It changes only the speed.
    OF_VALUES_ALONG_K: Whether the values are dense from key to key. It changes only the speed.
  rows:
    - numbers: A number of the formula on the scores.
    - uint keys: How many this dispatch takes.
      uint depth: Of the queries and keys.
      uint width: Columns of the values and the result that this dispatch takes.
      uint shift: Until they are divided by their sum, weights are scaled by 2 to the minus this.
    - uint parts: Into how many parts the keys are cut.
      uint part_keys: Keys of a part, a multiple of 64. The parts must cover `keys`.
      uint resumes: 1 if an earlier dispatch has left records for these parts.
      uint is_guarded: 1 if a wholly masked row has weights of 0, not NaN.
    - real query_factor: Multiplies the queries.
    - real key_factor: Multiplies the keys.
    - uint rows_nest: Where `rows_count` lies, in rows of 16 bytes after that of `keys`.
      uint records: Where the parts' records start in `of_partials`, after the blocks' sizes.
    - each: 2
      int {}_key_step: The stride from key to key.
      int {}_inner_step: The stride along the depth or the width.
    - nest: {prefix: matrices_, over: heads with keys or values of their own}
    - nest: {prefix: rows_, over: queries of all the heads that share those}

scatter.glsl:
  groups: ceil_div(count * lanes, 128)
  rows:
    - uint length: Updates of each line.
      int source_step: The source's stride along a line.
      int picks_step: The indices' stride along a line.
      uint lanes: Invocations that share a line; a power of two up to 128.
    - uint window_start: The first index that this dispatch serves. Others are skipped.
      uint window_length: How many it serves.
      int window_step: The target's stride along a line.
      uint combine: 0 sets, 1 adds, 2 multiplies, 3 keeps the larger and 4 the smaller.
    - nest: {prefix: "", over: lines}

window.glsl:
  groups: ceil_div(box[0] * box[1] * box[2] * planes, 128)
  constants:
    REDUCER: 0 for a sum or a pick, 1 for the maximum, and 2 for the minimum.
    IS_WEIGHTED: Whether `numbers` has a weight for each tap.
    GIVES_POSITIONS: Whether `positions` is written.
    HAS_ORIGINS: Whether an earlier dispatch has left positions in `origins`.
  rows:
    - uvec3 box: >-
        The size of a plane of results, x first. `windows` has a uvec4 for each x, then each y
        and z: its first tap, their count, their step, and where `numbers` has its divisor and
        then its weights.
      uint planes: How many planes.
    - ivec4 target_strides: Along x, y, z and planes.
    - ivec4 source_strides: Along x, y, z and planes.
    - int target_start: *start
      int source_start: *start
      int positions_start: *start
      int origins_start: *start

own/convolution.glsl:
  groups: ceil_div(invocations, 128)
  constants:
    SPLIT: Whether sums are carried from one dispatch to the next in `partials`.
    CHANNELS: Result channels of an invocation, which makes four pixels of each.
    TRANSPOSED: Whether it is a transposed convolution.
    ROWS: Result rows of an invocation.
    HEIGHT: The window's height, if rows share their loads; or else 0.
    STEP: The stride down the image, if HEIGHT is not 0.
  rows:
    - uvec3 grid: >-
        Of invocations. Depthwise: the result's x, ceil_div(y, ROWS), and its planes. Otherwise:
        ceil_div(pixels, 4), ceil_div(result_channels, CHANNELS), and channel_groups times the batch.
      uint invocations: The product of `grid`.
    - uvec3 result_size: Along x, y and z, where x is the last dim.
      uint result_channels: In one group.
    - uvec3 image_size: Along x, y and z.
      uint image_channels: In one group.
    - uvec3 window: Taps along x, y and z.
      uint channel_groups: The op's `groups`.
    - uvec3 stride: Along x, y and z.
      uint resumes: 1 if an earlier dispatch has begun the sums.
    - uvec3 dilation: Along x, y and z.
      uint finishes: 1 if this dispatch ends the sums.
    - ivec3 origin: Where the first result's first tap falls; minus the padding, unless transposed.
      uint has_bias: 1 or 0.
    - ivec3 result_strides: Along x, y and z.
      uint result_start: *start
    - ivec3 result_planes: Its strides along channels, groups and the batch.
    - ivec3 image_strides: Along x, y and z.
      uint image_start: *start
    - ivec3 image_planes: Its strides along channels, groups and the batch.
    - ivec3 weight_strides: Along x, y and z.
      uint weight_start: *start
    - ivec3 weight_planes: Its strides along result channels, groups and image channels.
    - ivec3 bias_planes: Its strides along channels and groups; the third is not read.
      uint bias_start: *start

own/index_picks.glsl:
  groups: *each_element
  constants: *width
  rows:
    - uint stage: What is done to turn indices and masks into picks; see the shader.
      uint adds: 1 if the result is added to the target.
    - uvec3 given: >-
        In stage 0, the divisor, size and scale of a digit. In stages 3, 5 and 6, the start and
        length of a window of the table.
    - nest: {prefix: "", over: elements}

own/chains.glsl:
  groups: *each_element
  constants: *width
  rows:
    - uint kind: >-
        0 for a total, 1 for running sums, 2 for running sums that start from `other`, 3 for the
        total of the squared differences from `other`, and 4 for that of the differences.
      uint length: Terms of a chain.
      int result_step: The result's stride along a chain.
      int terms_step: The terms' stride along a chain.
    - nest: {prefix: "", over: chains}

own/batch_norm.comp.j2:
  groups: *each_element
  constants: *width
  rows:
    - nest: {prefix: "", over: elements}

own/batch_norm.channels.comp.j2:
  groups: *each_element
  constants: *width
  rows:
    - uint step: >-
        With x = given / a: 0 gives x, 1 gives 1 / sqrt(x + b), 2 gives x * b + result * c, 3 is
        as 1 but gives 0 if x and b are, and 4 gives x if it is finite, or else keeps the result.
    - real a: A count of elements, or 1.
    - real b: The op's `eps` or `momentum`.
    - real c: 1 - momentum.
    - nest: {prefix: "", over: channels}

own/grid_sample.comp.j2:
  groups: *each_element
  constants: *width
  rows:
    - uint interpolation: 0 for bilinear, 1 for nearest, and 2 for bicubic.
      uint padding: 0 for zeros, 1 for the border, and 2 for reflection.
      uint aligns_corners: 1 or 0.
      int to_y: From a point's x to its y, in `grid`.
    - uvec2 plane: The image's width and height.
      ivec2 plane_steps: Its strides along them.
    - nest: {prefix: "", over: elements}

own/pdist.comp.j2:
  groups: *each_element
  constants: *width
  operands: [band_row, later_row]
  rows:
    - uint later_rows: How many follow the first row of the band.
      uint features: That this dispatch adds up.
      uint resumes: 1 if an earlier dispatch has begun the sums.
      uint finishes: 1 if this dispatch ends them.
    - real p: The op's `p`.
    - real one_over_p: 1 / p, or 0.
    - nest: {prefix: "", over: pairs of rows}

own/topk.comp.j2:
  groups: *each_element
  constants: *width
  operands: [run, place]
  rows:
    - uint length: Of a row.
      uint k: The op's `k`.
      uint span: Elements of the row in one sorted run.
      uint runs: Of a row, before this dispatch.
    - uint fan: How many runs are merged into one.
      uint largest: 1 or 0.
      int source_step: The source's stride along a row.
      int result_step: The results' stride along a row.
    - nest: {prefix: "", over: the entries of all runs}

own/fft.comp.j2:
  groups: *each_element
  constants: *width
  rows:
    - uint radix: How many numbers of the source go into one result.
      uint source_step: From one of them to the next.
    - nest: {prefix: "", over: the complex results}

own/bisect.comp.j2:
  groups: *each_element
  constants: *width
  rows:
    - uint length: Of a sorted row.
      uint has_order: 1 if `order` holds the op's `sorter`.
      uint passes_equals: 1 if a key goes after the elements that equal it.
    - nest: {prefix: "", over: keys}

own/cummax.comp.j2:
  groups: *each_element
  constants: *width
  operands: [place]
  rows:
    - uint span: How many elements each entry of `earlier` covers. With 1, it is unused.
      uint fan: How many entries this dispatch compares.
      uint largest: 1 or 0.
      uint finishes: 1 if this dispatch writes the values.
    - nest: {prefix: "", over: elements}
